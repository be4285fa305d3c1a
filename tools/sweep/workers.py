"""A pool of processes that outlives a case which crashes or hangs."""

from __future__ import annotations

import math
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
PATIENCE_SECONDS = 180


class _Worker(Generic[Item, Result]):
    def __init__(self, work: Callable[[Item], Result], items: Sequence[Item]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        # Forking saves each worker the import of torch. The parent must not have used autograd or CUDA.
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, self.pipe, work, items), daemon=True
        )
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


def _serve(pipe: Connection, parents_end: Connection, work: Callable[[Item], Result], items: Sequence[Item]) -> None:
    # With this copy closed, a worker ends when its parent does.
    parents_end.close()
    torch.set_num_threads(1)
    while True:
        pipe.send(work(items[pipe.recv()]))


def run_all(
    work: Callable[[Item], Result], items: Sequence[Item], jobs: int, seconds: float = math.inf
) -> Iterator[tuple[Item, Result | None]]:
    """Each item with its result as it finishes, or with `None` if its process died or did not answer."""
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
