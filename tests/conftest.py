import inspect
import os
import random

import pytest
import torch

from workers import Workers

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Runs the Triton kernels on CPU tensors.

WORKERS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --long")


@pytest.fixture(autouse=True)
def ranks(request):
    """The number of ranks that the test runs on."""
    torch.manual_seed(0)
    random.seed()  # As in `workers.serve`.
    return getattr(request, "param", None)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("ranks", mark.args, indirect=True, ids=lambda size: f"{size}ranks")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("long"):
            item.add_marker(pytest.mark.skip(reason="needs --long"))
    items.sort(
        key=lambda item: item.callspec.params.get("ranks", 0) if hasattr(item, "callspec") else 0
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    stash = pyfuncitem.config.stash
    if WORKERS not in stash:
        stash[WORKERS] = Workers()
        pyfuncitem.config.add_cleanup(stash[WORKERS].stop)
    values = pyfuncitem.funcargs
    kwargs = {name: values[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    path, name = str(pyfuncitem.path), pyfuncitem.originalname
    if failures := stash[WORKERS].run(values["ranks"], path, name, kwargs):
        pytest.fail("\n".join(failures), pytrace=False)
    return True
