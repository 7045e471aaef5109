"""Times dropout beside torch's, forward and backward, on the products-like hidden layer."""

import argparse

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer
from torch_geometric.data import Data

import pyg_neutron as pn

from workloads import SHAPES


def step(x, grad):
    torch.autograd.grad(F.dropout(x, 0.5), x, grad)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
shape = SHAPES["products-like"]
plain = torch.randn(shape.nodes, shape.widths[1], device=parser.parse_args().device)
for name, x in (("torch", plain), ("pyg_neutron", pn.FeatureSlicedData.from_data(Data(x=plain)).x)):
    names = {"step": step, "x": x.detach().requires_grad_(), "grad": torch.ones_like(x)}
    timer = Timer("step(x, grad)", globals=names, num_threads=torch.get_num_threads())
    print(f"{name}: {timer.blocked_autorange(min_run_time=3).median * 1000:.0f} ms")
