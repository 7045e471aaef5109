"""`launch`, called as a notebook calls it: after torch has run, and again after each failure."""

import atexit
import io
import linecache
import multiprocessing
import os
import re
import signal
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout

import psutil
import pytest
import torch

import pyg_neutron as pn

from support import assert_same, random_data

CELL = """
import os, subprocess, sys, time
import psutil, torch
from torch_geometric.nn import GCNConv
import pyg_neutron as pn

classes = 3  # Also the name of one of torch's modules.

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GCNConv(5, classes).to(torch.float64)

    def forward(self, data):
        return self.conv(data.x, data.edge_index)

class Mistake(Exception):
    pass

def announce():
    child = subprocess.Popen(["sleep", "600"])
    print("processes", os.getpid(), os.getppid(), child.pid)
    torch.distributed.barrier()

def fail(data):
    data = pn.FeatureSlicedData.from_data(data)
    announce()
    if os.environ["RANK"] == "2":
        raise Mistake("on " + "purpose")
    time.sleep(600) if os.environ["RANK"] == "1" else Net()(data)

def forever():
    announce()
    print("ready")
    time.sleep(600)

def work(model, data, flag):
    print("\\rhalf é", end="", file=sys.stderr, flush=True)
    deadline = time.monotonic() + 60
    while not flag.exists():  # The caller makes it when it sees that text.
        assert time.monotonic() < deadline
        time.sleep(0.01)
    model = pn.parallelize(model)
    out = model(pn.FeatureSlicedData.from_data(data))
    out.sum().backward()
    found = [psutil.Process(), psutil.Process().parent()]
    addresses = {x.laddr.ip for process in found for x in process.net_connections()}
    return model, out.detach(), model.conv.lin.weight.grad, addresses
"""


@pytest.fixture
def cell(monkeypatch):
    name, names = "<cell-1>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(True), name))
    exec(compile(CELL, name, "exec"), names)
    (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item()  # Starts torch's threads.
    return names


class Output(io.StringIO):
    """Acts once, when `text` arrives."""

    def __init__(self, text=None, action=None):
        super().__init__()
        self.text, self.action = text, action

    def write(self, text):
        super().write(text)
        if self.text and self.text in self.getvalue():
            self.text = None
            self.action()

    def assert_no_process_is_left(self, count):
        lines = re.findall(r"processes (.*)", self.getvalue())
        assert len(lines) == count
        for pid in map(int, " ".join(lines).split()):
            for _ in range(100):
                try:
                    if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                        break
                except psutil.NoSuchProcess:
                    break
                threading.Event().wait(0.05)
            else:
                pytest.fail(f"Process {pid} is left")


def test_the_first_cause_shows_with_the_line_of_the_cell(cell):
    with redirect_stdout(Output()) as output, pytest.raises(RuntimeError) as caught:
        pn.launch(cell["fail"], random_data(), nprocs=3)
    message = str(caught.value)
    assert message.startswith("Rank 2 of 3 failed") and message.endswith("Mistake: on purpose")
    assert 'raise Mistake("on " + "purpose")' in message and "<cell-1>" in message
    assert isinstance(caught.value.__context__, cell["Mistake"])
    output.assert_no_process_is_left(3)


def test_an_interrupt_leaves_no_process(cell):
    output = Output("ready", lambda: os.kill(os.getpid(), signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with redirect_stdout(output), pytest.raises(KeyboardInterrupt):
            pn.launch(cell["forever"])
    finally:
        signal.signal(signal.SIGINT, earlier)
    output.assert_no_process_is_left(2)


def test_cells_travel_output_streams_and_only_loopback_is_used(cell, tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    reference, data, flag = cell["Net"](), random_data(), tmp_path / "seen"
    with redirect_stderr(Output("\rhalf é", flag.touch)):
        model, out, grad, addresses = pn.launch(cell["work"], reference, data, flag)
    expected = reference(data)
    expected.sum().backward()
    assert type(out) is torch.Tensor and isinstance(model, cell["Net"])
    assert_same([out, model(data), grad], [expected, expected, reference.conv.lin.weight.grad])
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_ranks_are_spawned_where_there_is_a_gpu(tmp_path, monkeypatch):
    """The supervisor finds a GPU, and a forked rank would inherit that belief."""
    module = sys.modules[pn.launch.__module__]
    pretends = "import torch; torch.cuda.device_count = lambda: 1; "
    monkeypatch.setattr(module, "_SUPERVISOR", pretends + module._SUPERVISOR)

    def work():
        mark = tmp_path / os.environ["RANK"]
        atexit.register(lambda: mark.write_text(str(torch.distributed.is_initialized())))
        return type(multiprocessing.current_process()).__name__

    assert pn.launch(work, nprocs=1) == "SpawnProcess"
    assert (tmp_path / "0").read_text() == "False"


def test_bad_arguments_are_refused_before_a_process_starts():
    with pytest.raises(ValueError, match="nprocs"):
        pn.launch(print, nprocs=0)
    with pytest.raises(TypeError, match="takes a function"):
        pn.launch(None)
    with pytest.raises(TypeError, match="inside the function"):
        pn.launch(print, threading.Lock())
