"""Every test starts with no compiled code and a fixed seed, and fails where a graph would run eager.

With `--device cuda`, tensors are made on the GPU, except in the tests that are marked `cpu` or use the `isa` fixture.
"""

import contextlib
import inspect
import os

import pytest
import torch
import torch._dynamo
from torch._dynamo.variables.torch import get_overridable_functions
from torch.utils._device import _device_constructors

from firesteel import _core
from firesteel._compile import split

os.environ["FIRESTEEL_FALLBACK"] = "error"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="where tests make their tensors")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_cuda.py" and config.getoption("--device") != "cuda") or None


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: is about the CPU, and stays there under --device cuda")
    # In torch 2.11, Dynamo does not let the default device reach `arange`, `rand` or `tensor`.
    if config.getoption("--device") == "cuda":
        get_overridable_functions().update(_device_constructors())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "isa" in item.fixturenames:
            item.add_marker("cpu")


@pytest.fixture
def device(request):
    return "cpu" if request.node.get_closest_marker("cpu") else request.config.getoption("--device")


@pytest.fixture(autouse=True)
def default_device(request, device):
    # A test that asks for the device places its own tensors.
    placed = device == "cpu" or "device" in inspect.signature(request.function, follow_wrapped=False).parameters
    with contextlib.nullcontext() if placed else torch.device(device):
        yield


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(params=_core.available_isas())
def isa(request, monkeypatch):
    """Runs a test on each CPU path that this processor has."""
    monkeypatch.setenv("FIRESTEEL_ISA", request.param)
    return request.param


@pytest.fixture
def cuts(monkeypatch):
    """The nodes at which graphs have been cut after a failed compile."""
    nodes, original = [], split.Split.__init__

    def spy(self, block, options, cuts=()):
        nodes.extend(cuts)
        original(self, block, options, cuts)

    monkeypatch.setattr(split.Split, "__init__", spy)
    return nodes
