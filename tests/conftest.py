"""Every test starts with no compiled code and a fixed seed, and fails where a graph would run eager."""

import os

import pytest
import torch
import torch._dynamo

from firesteel import _core

os.environ["FIRESTEEL_FALLBACK"] = "error"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="for the tests that can run on either")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_cuda.py" and config.getoption("--device") != "cuda") or None


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(params=_core.available_isas())
def isa(request, monkeypatch):
    """Runs a test on each CPU path that this processor has."""
    monkeypatch.setenv("FIRESTEEL_ISA", request.param)
    return request.param
