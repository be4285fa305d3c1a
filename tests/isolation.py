"""After a device-side assertion a process cannot use its GPU. So what may cause one runs in a process of its own."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

# The server has imported torch and has not started CUDA, so its children start soon and can.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo"])


def run_alone(function, *args):
    """Returns or raises what the call does in a new process. `function` is one that a module defines."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(function, *args).result()


def _attempt(function, *args):
    try:
        function(*args)
        torch.cuda.synchronize()
    except Exception as error:
        if "device-side assert" not in str(error):
            raise
        return True
    return False


def ends_in_a_device_assertion(function, *args):
    return run_alone(_attempt, function, *args)


def end_if_the_gpu_is_lost(item):
    """Fails the test that lost it, and runs no other in this process, where each would seem to fail of itself."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        message = f"{item.nodeid} left the GPU unusable: {error}"
        if hasattr(item.config, "workerinput"):
            # pytest-xdist reports the test as crashed, and gives the rest to a new worker.
            with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
                print(message, file=sys.stderr, flush=True)
            os._exit(1)
        item.session.shouldfail = message.partition("\n")[0]
        pytest.fail(message, pytrace=False)
