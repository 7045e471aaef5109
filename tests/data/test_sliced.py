import copy

import pytest
import torch
from torch_geometric.data import Data

import pyg_neutron as pn

from support import assert_same, in_form, random_data, rank, size


def full_data():
    data = random_data(nodes=7, edges=7)
    data.update(
        Data(pos=torch.rand(7, 2), train_idx=torch.randperm(7), name="toy", words=list("abcdefg"))
    )
    data.adj_t = in_form("coo", data.edge_index, None, 7)[0]
    return data


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("from_last", [False, True])
def test_what_is_divided_and_what_is_whole(from_last):
    data, src = full_data(), size() - 1 if from_last else None
    sliced = pn.FeatureSlicedData.from_data(data if src in (None, rank()) else None, src=src)
    assert isinstance(sliced, Data) and type(data.x) is torch.Tensor
    assert (sliced.num_nodes, sliced.num_edges, sliced.num_features) == (7, data.num_edges, 5)
    assert "x=[7, 5]" in repr(sliced) and sliced.validate()
    for same in (sliced, sliced.to("cpu"), sliced.clone(), copy.deepcopy(sliced)):
        assert {key for key, x in same if isinstance(x, pn.NodeTensor)} == {"x", "y", "pos"}
        assert (same.name, same.words) == (data.name, data.words)
        for key in sorted(set(data.keys()) - {"name", "words"}):
            assert_same(same[key], data[key], tol=0)
    assert_same(sliced.feature_slice(), data.x.tensor_split(size(), 1)[rank()], tol=0)
    assert sliced.x.untyped_storage().nbytes() == sliced.x.local().nbytes


@pytest.mark.ranks(1, 2)
def test_features_that_need_a_gradient():
    data = random_data()
    data.x.requires_grad_()
    sliced = pn.FeatureSlicedData.from_data(data)
    sliced.x.square().sum().backward()
    assert_same((sliced.x.grad, data.x.grad), (2 * data.x, 2 * data.x))
    torch.optim.SGD([data.x], 0.1).step()
    assert_same(sliced.x, data.x)
    sliced.x.sum().backward()


@pytest.mark.ranks(1, 2)
def test_the_original_is_left_alone():
    data = random_data()
    before = data.x.clone()
    x = pn.FeatureSlicedData.from_data(data).x.requires_grad_()
    x.square().sum().backward()
    assert_same(x.grad, 2 * before)
    assert not data.x.requires_grad


@pytest.mark.ranks(3)
@pytest.mark.parametrize("key", ["x", "y", "edge_index", "train_mask", "name", "extra"])
def test_ranks_whose_data_differ(key):
    data = full_data()
    if rank() == 2:
        data[key] = (
            data[key].roll(1, -1) if isinstance(getattr(data, key, None), torch.Tensor) else "other"
        )
    with pytest.raises(ValueError, match=rf"differ in data\.{key}\. Rank 0 .* rank 2"):
        pn.FeatureSlicedData.from_data(data)


@pytest.mark.ranks(1, 2)
def test_bad_input():
    data = random_data()
    with pytest.raises(TypeError, match="src=0"):
        pn.FeatureSlicedData.from_data(None if rank() == 0 else data)
    with pytest.raises(TypeError, match="got list"):
        pn.FeatureSlicedData.from_data([data])
    with pytest.raises(ValueError, match="got 5"):
        pn.FeatureSlicedData.from_data(data, src=5)
    data.edge_index[1, 4] = 23
    with pytest.raises(IndexError, match="names node 23"):
        pn.FeatureSlicedData.from_data(data, src=0)
