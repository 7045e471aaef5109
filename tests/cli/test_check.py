"""`pyg-neutron check`, and through it the CUDA path on a stand-in for a GPU."""

import re
from unittest import mock

import pytest
import torch

import pyg_neutron as pn
from pyg_neutron import kernels
from pyg_neutron.cli import check, comparisons, main
from pyg_neutron.nn.base import SWAPS
from pyg_neutron.planning import hardware

from support import needs_cuda, needs_stand_in, rank


def test_every_layer_has_a_check():
    modules = [module for make, _ in comparisons.LAYERS.values() for module in make().modules()]
    assert set(map(type, modules)) >= {kind for kind in SWAPS if ".conv." in kind.__module__}


def test_one_process_reports_versions_devices_and_errors(capsys):
    assert main(["check", "--device", "cpu", "--ranks", "1", "--only", "csr"]) == 0
    out = capsys.readouterr().out
    assert f"pyg-neutron {pn.__version__}" in out and "torch-geometric" in out
    assert re.search(r"Rank 0: .*cpu.*ok +GCNConv, CSR matrix: error \de", out, re.DOTALL)
    assert main(["check", "--device", "cpu", "--ranks", "1", "--only", "not overlapped"]) == 0
    assert "0 passed, 0 failed, 1 skipped" in capsys.readouterr().out


def test_bad_arguments(capsys):
    assert main(["check", "--only", "nothing"]) == 1
    assert "No check has 'nothing'" in capsys.readouterr().err
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        assert main(["check", "--device", "cuda"]) == 1
    assert "--device cpu" in capsys.readouterr().err
    assert main(["check", "--device", "cpu", "--nccl"]) == 1
    assert "--nccl needs a GPU" in capsys.readouterr().err


@pytest.mark.ranks(2)
@pytest.mark.parametrize("factor", [1 + 1e-6, torch.nan])
def test_a_wrong_kernel_on_one_rank_fails_on_all(factor):
    product = kernels.product

    def wrong(a):
        return lambda x, *rest: product(a)(x * factor, *rest)

    with mock.patch.object(kernels, "product", wrong if rank() else product):
        assert main(["check", "--device", "cpu", "--only", "LGConv"]) == 1
    assert main(["check", "--device", "cpu", "--only", "LGConv"]) == 0


@pytest.mark.ranks(4)
def test_the_checks_that_need_four_ranks():
    for name in ("in stages", "grid"):
        assert main(["check", "--device", "cpu", "--only", name]) == 0


def on_a_stand_in():
    import device

    kernels.digest.COPIED = 256  # So that small tensors take the path of large ones too.
    hardware.NODES["cuda"] = 256
    # On such a device torch has no sparse tensors, no autocast and no profiler.
    names = [name for name in comparisons.CHECKS if not re.search("CSR|autocast|timeline", name)]
    with pytest.raises(RuntimeError, match="got tensors on"):
        torch.ones(2, device=device.install()) + torch.ones(2)
    status, generator = check.report(f"{device.NAME}:0", names), torch.Generator()
    with mock.patch.object(torch, "Generator", lambda *device: generator):
        return status or check.report(f"{device.NAME}:0", ["rates"])


@needs_stand_in
def test_every_check_on_a_stand_in_for_a_gpu(capsys):
    status, out = pn.launch(on_a_stand_in), capsys.readouterr().out
    assert status == 0, out
    assert re.search(r" 0 failed, 4 skipped.*GFLOP/s.*exchange.*Overlap", out, re.DOTALL)


@needs_cuda
@pytest.mark.parametrize("flags", [[], ["--nccl"]])
def test_every_check_on_the_gpus(flags, capsys):
    assert main(["check", *flags]) == 0
    out = capsys.readouterr().out
    assert "cannot compile" not in out and not (flags and "NCCL was not checked" in out)
