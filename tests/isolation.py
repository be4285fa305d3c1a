"""Runs a function in a process of its own, because after a device-side assertion a process cannot use its GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

# The server has imported torch and has not started CUDA, so its children start soon and can.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo"])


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
    """`function` is one that a module defines."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_attempt, function, *args).result()
