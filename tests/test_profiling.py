"""The timeline."""

from itertools import pairwise

import pytest
import torch
from torch_geometric.nn import GATv2Conv, GCNConv

import pyg_neutron as pn
from pyg_neutron.data.placing import place
from pyg_neutron.distributed.placement import Placement

from support import random_data, rank, size


@pytest.mark.ranks(2)
def test_a_timeline_shows_who_does_which_tasks(tmp_path):
    pytest.importorskip("matplotlib")
    model = pn.DecoupledSequential(GCNConv(5, 4), torch.relu, GATv2Conv(4, 3), reorder=False)
    model, data = pn.parallelize(model.double()), random_data()
    tasks = {None: [{"T", "P"}] * 2, Placement(2, 1): [{"T"}, {"P"}]}
    for placement, expected in tasks.items():
        placed = place(data, placement)
        with pn.timeline(tmp_path / "step.svg") as spans:
            model(placed.x, placed.edge_index).sum().backward()
        assert "P task" in (tmp_path / "step.svg").read_text()
        for at in range(size()):
            own = [span for span in spans if span.rank == at]
            assert {span.kind for span in own} == {*expected[at], "exchange"}
            assert all(0 <= a.start < a.end <= b.start for a, b in pairwise(own)), own


@pytest.mark.ranks(2)
def test_a_bad_path_fails_on_every_rank_before_the_block(tmp_path):
    pytest.importorskip("matplotlib")
    with pytest.raises(FileNotFoundError, match="no folder"), pn.timeline(tmp_path / "a/b.png"):
        pytest.fail(f"rank {rank()} ran the block")
    with pytest.raises(ValueError, match=r"must end in one of .*\.png"), pn.timeline("step.json"):
        pytest.fail(f"rank {rank()} ran the block")
