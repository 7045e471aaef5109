import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch_geometric.nn import SAGEConv

import pyg_neutron as pn

from support import assert_same, random_data, rank, size, traffic

OPTIMIZERS = {
    "Adam": lambda p: torch.optim.Adam(p, 0.05, weight_decay=0.01, amsgrad=True),
    "AdamW, foreach": lambda p: torch.optim.AdamW(p, 0.05, foreach=True),
    "Adam, fused": lambda p: torch.optim.Adam(p, 0.05, fused=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, nesterov=True),
    "Adagrad": lambda p: torch.optim.Adagrad(p, 0.05),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 0.01, centered=True),
}


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_a_whole_table(name):
    data, pairs = random_data(), torch.randint(23, (size(), 2, 9))
    reference = torch.nn.ModuleList([torch.nn.Embedding(23, 4), SAGEConv(4, 3)]).double()
    ours = pn.parallelize(torch.nn.ModuleList([pn.NodeEmbedding(23, 4), SAGEConv(4, 3)])).double()
    ours.load_state_dict(reference.state_dict())
    for model, scored in ((reference, pairs.transpose(0, 1).flatten(1)), (ours, pairs[rank()])):
        optimizer = OPTIMIZERS[name](model.parameters())
        for step in range(5):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            z = model[1](model[0]() if model is ours else model[0].weight, data.edge_index)
            (z[scored[0]] * z[scored[1]]).sum(1).sigmoid().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with traffic() as sent:
                optimizer.step()
            if step == 2:
                state = [x for x in optimizer.state[model[0].weight].values() if x.dim()]
                assert sent == [] and all(type(x) is type(model[0].weight.grad) for x in state)
                optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(list(ours.parameters()), list(reference.parameters()))
    assert len(ours[0].weight.grad.local()) <= 23 // size() + 1


@pytest.mark.ranks(2, 4)
def test_initial_values_copies_and_files():
    alone = [dist.new_group([r]) for r in range(size())][rank()]
    tables = []
    for group in (alone, None):
        torch.manual_seed(2)
        tables.append(pn.NodeEmbedding(3, 900, group=group))
    expected, table = tables[0]().full(), tables[1]
    assert abs(expected.std() - 1) < 0.1
    for same in (table, copy.deepcopy(table), through_a_file(table)):
        assert isinstance(same(), pn.NodeTensor) and next(same.parameters()) is same.weight
        assert_same(same(), expected, tol=0)
        same().sum().backward()
        assert_same(same.weight.grad, torch.ones(3, 900))
    stock = torch.nn.Embedding(3, 900)
    for state in (table.state_dict(), through_a_file(table.state_dict())):
        stock.reset_parameters()
        stock.load_state_dict(state)
        assert_same(stock.weight, expected, tol=0)
    table.load_state_dict({"weight": 2 * expected}, assign=True)
    assert isinstance(table(), pn.NodeTensor)
    assert_same(table(), 2 * expected, tol=0)
