"""A pool of processes that outlives a case which crashes or hangs.

No worker is forked from the caller, which may have begun CUDA or autograd: neither survives a fork.
"""

from __future__ import annotations

import gc
import logging
import math
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

import torch

from .verdict import hurry_dynamo

Item = TypeVar("Item")
Result = TypeVar("Result")
PATIENCE_SECONDS = 180
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo"])


class _Worker(Generic[Item, Result]):
    def __init__(self, work: Callable[[Item], Result], items: Sequence[Item]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(theirs, work, items), daemon=True)
        self.process.start()
        theirs.close()
        self.index = 0
        self.deadline = 0.0

    def start(self, index: int) -> None:
        self.index, self.deadline = index, time.monotonic() + PATIENCE_SECONDS
        self.pipe.send(index)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, work: Callable[[Item], Result], items: Sequence[Item]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    hurry_dynamo()
    # Each case makes many short-lived objects, and a collection would walk all of torch's long-lived ones.
    gc.freeze()
    gc.set_threshold(50_000)
    while True:
        result = work(items[pipe.recv()])
        if torch.cuda.is_initialized():
            # After a device-side assertion this ends the worker, so the item that caused it is the one that crashed.
            torch.cuda.synchronize()
        pipe.send(result)


def run_all(
    work: Callable[[Item], Result], items: Sequence[Item], jobs: int, seconds: float = math.inf
) -> Iterator[tuple[Item, Result | None]]:
    """Each item with its result as it finishes, or with `None` if its process died or did not answer.

    `work` is pickled, so it is a function that a module defines, or a partial of one.
    """
    waiting = list(reversed(range(len(items))))
    busy: list[_Worker[Item, Result]] = []
    idle: list[_Worker[Item, Result]] = []
    end = time.monotonic() + seconds
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(work, items))
                busy[-1].start(waiting.pop())
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in [w for w in busy if w.pipe in ready or w.deadline < time.monotonic()]:
                busy.remove(worker)
                try:
                    result = worker.pipe.recv() if worker.pipe in ready else None
                except (EOFError, ConnectionError):
                    result = None
                if result is None:
                    worker.stop()
                else:
                    idle.append(worker)
                yield items[worker.index], result
            if time.monotonic() > end:
                waiting.clear()
    finally:
        for worker in busy + idle:
            worker.stop()
