"""The Triton kernels compile for sm_80 and sm_90, into code of the kind that was fast on a card.

The package launches them as usual, and each launch is compiled in place of being run.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

KERNELS = ["reduce", "join", "pack", "sddmm", "forward", "join_softmax", "backward", "features"]
KERNELS += ["dropout", "fold", "fused"]
GATHERING = ("reduce", "sddmm", "forward", "backward")


def test_kernels_compile_with_vector_gathers_and_no_layout_conversion_in_their_loops(tmp_path):
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)

    def compiled(capability):
        command = [sys.executable, __file__, capability]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    with ThreadPoolExecutor() as pool:
        for done in pool.map(compiled, ["80", "90"]):
            assert done.returncode == 0, done.stderr
            lines = [line.split() for line in done.stdout.splitlines()]
            assert {line[0] for line in lines} == set(KERNELS)
            for name, vectors, conversions, of_lanes in lines:
                # The SDDMM's store and GAT's one-channel keys shuffle a number for each lane.
                shuffles = name == "sddmm" or (name != "reduce" and done.args[-1] == "80")
                if name == "fused":
                    assert int(vectors) > 0 and conversions == "0", done.stdout
                if name in GATHERING:
                    assert int(vectors) > 0, done.stdout
                    assert conversions == (of_lanes if shuffles else "0"), done.stdout


def edge_loop(ttgir):
    """The lines of the outermost loop, except a fused kernel's over its groups of segments."""
    ttgir = re.sub(r"scf\.for", "", ttgir, count=1) if "fused_kernel" in ttgir else ttgir
    found = re.search(r"^( +)(%\S+ = )?scf\.for .*?^\1}", ttgir, re.M | re.S)
    return found[0] if found else ""


def compile_launches(capability, run):
    """Prints each kernel's name, 16-byte loads, conversions in its loop, and those of one axis."""
    import triton
    from triton.backends.compiler import GPUTarget

    from support import cuda_code

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def start(kernel, grid):
        def compile_only(*args, **options):
            code = kernel.warmup(*args, grid=grid, **options).asm
            vectors = len(re.findall(r"ld\.global\.(v4\.b32|v2\.b64)", code["ptx"]))
            loop = edge_loop(code["ttgir"])
            added = re.findall(r"atomic_rmw .*?, %\w+, (%\w+)", loop)  # These go number by number.
            found = re.findall(r"(%\w+) = ttg.convert_layout \S+ : tensor<(\w+)", loop)
            shapes = [shape for name, shape in found if name not in added]
            of_lanes = [shape for shape in shapes if shape.count("x") == 1]
            print(kernel.fn.__name__.removesuffix("_kernel"), vectors, len(shapes), len(of_lanes))

        return compile_only

    kind = triton.runtime.jit.KernelInterface
    with cuda_code(triton=True), mock.patch.object(kind, "__getitem__", start):
        run()


def usual_calls(dtype, gat):
    """Each architecture takes one type, and one of the two scores."""
    import pyg_neutron as pn
    from pyg_neutron import kernels
    from pyg_neutron.graph import read_edges
    from pyg_neutron.graph.attention import attention_graph
    from pyg_neutron.kernels.counter import Key
    from pyg_neutron.kernels.cuda import triton_spmm
    from pyg_neutron.kernels.cuda.one_pass import OnePass
    from pyg_neutron.kernels.keys import EdgeDropout, Keys
    from pyg_neutron.ops.attention import attend

    triton_spmm.PACK_ENTRIES = 0
    index = torch.stack([torch.arange(200) % 7 + 1, torch.zeros(200, dtype=torch.int64)])
    edges = read_edges(index, None, (8, 8))

    def learned(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    pn.propagate(learned(8, 41), index, learned(200, dtype=torch.float32)).sum().backward()
    pn.propagate(learned(8, 64), index, reduce="max").sum().backward()
    kernels.dropout(learned(64), 0.5, Key(1, 2), 0)
    kernels.digest.fold(torch.zeros(4096, dtype=torch.int32), 4096)

    value, att = learned(8, 4, 64), learned(4, 1 if gat else 64, dtype=torch.float32)
    keys = Keys(value, learned(8, 4, 64), att, 0.2)
    dropout = None
    if gat:
        source, target, weight = (
            learned(*s, dtype=att.dtype) for s in [(8, 4, 1)] * 2 + [(4, 1, 3)]
        )
        keys = Keys(source, target, att, 0.2, learned(208, 3), weight)
        dropout = EdgeDropout(0.5, Key(1, 2), 0, 208)
    attend(attention_graph(edges, True), keys, value, dropout).sum().backward()
    if not gat:
        keys = keys._replace(features=learned(208, 3), weight=learned(4, 64, 3, dtype=att.dtype))
        a = attention_graph(edges, True).matrix
        OnePass(keys, None).feature_gradients(a, torch.zeros(208, 4))


def compiled_messages(dtype, attends):
    from torch_geometric.nn import MessagePassing, TransformerConv

    import pyg_neutron as pn

    from support import as_large

    class Relational(MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x, kind=edge_index[0] % 3)

        def message(self, x_i, x_j, kind):
            return (x_j * table[kind] + x_i * gain).tanh()

    table, gain, x = (torch.zeros(n, 64, dtype=dtype, requires_grad=True) for n in (3, 1, 8))
    layer = TransformerConv(64, 16, 4, dropout=0.1) if attends else Relational("max")
    # No kernel runs, so the count of bad ids is whatever its buffer held.
    with as_large(), mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        pn.parallelize(layer)(x, torch.randint(8, (2, 200))).sum().backward()


if __name__ == "__main__":
    newer = sys.argv[1] == "90"
    dtype = torch.float32 if newer else torch.bfloat16
    compile_launches(int(sys.argv[1]), lambda: usual_calls(dtype, gat=not newer))
    compile_launches(int(sys.argv[1]), lambda: compiled_messages(dtype, attends=newer))
