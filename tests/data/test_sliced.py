import copy
import pickle

import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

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


class Molecule(Data):
    def __init__(self, unit=None, **values):
        super().__init__(**values)
        self._unit = unit

    def mass(self):
        return self.x.sum() * self._unit

    def __inc__(self, key, value, *args, **kwargs):
        return 1 if key == "ring" else super().__inc__(key, value, *args, **kwargs)


class Library(HeteroData):
    def mass(self):
        return self["book"].x.sum()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("src", [None, 0])
def test_the_class_of_the_data_survives(src):
    def divided(data, **options):
        return pn.FeatureSlicedData.from_data(
            data if src in (None, rank()) else None, src=src, **options
        )

    molecule = Molecule(2.0, **random_data().to_dict())
    library = Library(book={"x": torch.randn(5, 2)})
    for data in (molecule, library):
        sliced = divided(data)
        assert isinstance(sliced.node_stores[0].x, pn.NodeTensor)
        for same in (sliced, sliced.clone(), pickle.loads(pickle.dumps(sliced))):
            assert isinstance(same, type(data)) and hasattr(type(same), "write_table")
            assert_same(same.mass(), data.mass(), 1e-6)

        batch = divided(Batch.from_data_list([data] * 3))
        for same in (batch, pickle.loads(pickle.dumps(batch))):
            assert isinstance(same, Batch) and same.num_graphs == len(same) == 3
            assert isinstance(same[1], type(data))
            assert_same(same[1].node_stores[0].x, data.node_stores[0].x)

    assert type(divided(random_data())) is pn.FeatureSlicedData
    again = pn.FeatureSlicedData.from_data(divided(molecule), divide_edges=True)
    assert type(again) is type(divided(molecule))
    assert isinstance(again.edge_index, pn.Graph) == (size() > 1)

    class Local(Data):
        def kind(self):
            return "local"

    assert divided(Local(x=torch.ones(3, 1))).kind() == "local"
