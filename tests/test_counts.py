"""The benchmarks' counts are those of real exchanges."""

import sys
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import pyg_neutron as pn

from support import ROOT, divide, random_data, rank, size


def benchmark(name):
    with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
        return import_module(name)


@pytest.mark.ranks(3)
def test_the_counted_bytes_of_a_partition_are_those_sent():
    data, owner = random_data(features=16), torch.randint(size(), (23,))
    placed = pn.FeatureSlicedData.from_data(data, divide_edges=True, partition=owner)
    x, propagate = placed.x.float(), pn.ChunkedPropagator(2)
    propagate(x, placed.edge_index)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        propagate(x, placed.edge_index)
    sizes = [call.args[3] for call in exchange.call_args_list]
    sent = sum(sum(each) for each in sizes if each[rank()] == 0)
    counted = benchmark("counts").partitioned(data.edge_index, owner, size())
    assert sent == 16 * counted["sent"][rank()]


@pytest.mark.ranks(3)
def test_the_counted_bytes_are_those_sent():
    data = random_data(features=70)
    x = divide(data.x.float())
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        pn.ChunkedPropagator(2)(x, data.edge_index)
    sizes = [call.args[3] for call in exchange.call_args_list]
    sent = sum(sum(each) for each in sizes if each[rank()] == 0)
    assert sent == benchmark("counts").sliced(23, 90, 70, size())["sent"][rank()]
