"""Pickles name a class by its module. This keeps the released names of the modules that moved."""

import sys
from importlib import import_module

MOVED = {
    "distributed.parameters": "tensor.parameters",
    "propagation": "engine",
    "propagation.placed": "engine.placed",
    "propagation.propagator": "engine.propagator",
}

for old, new in MOVED.items():
    sys.modules[f"{__package__}.{old}"] = import_module(f"{__package__}.{new}")
