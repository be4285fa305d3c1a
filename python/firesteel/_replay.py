"""`mode="reduce-overhead"`: runs a program by replaying a CUDA graph of it.

A graph writes its outputs to the same memory every time, so it is replayed only while nobody holds any of them.
Otherwise another graph is captured, up to a limit, past which the program simply runs.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from firesteel import _torch

Run = Callable[[Sequence[Tensor]], list[Tensor]]

MOST_GRAPHS = 4
"""For one set of sizes. Each keeps all the memory that the program uses."""
MOST_CAPTURES = 12
"""For one set of sizes, replaced graphs included: inputs that never settle are not worth more."""
MOST_VARIANTS = 32

_capturing = threading.Lock()
_owners: "weakref.WeakValueDictionary[int, _Graph]" = weakref.WeakValueDictionary()
"""By address, the graph that each output belongs to. Such an address comes back, so it is never worth a copy."""


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _holders(storage: int) -> int:
    return _torch.storage_holders(storage)


class _Graph:
    """Reads most inputs where they lay when it was captured, and copies those at `staged` to memory of its own."""

    def __init__(self, run: Run, inputs: Sequence[Tensor], staged: Sequence[int], device: int) -> None:
        self.staged = {at: torch.empty_like(inputs[at]) for at in staged}
        self.fixed = [(at, tensor.data_ptr()) for at, tensor in enumerate(inputs) if at not in self.staged]
        self.graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.outputs = run([self.staged.get(at, tensor) for at, tensor in enumerate(inputs)])
            finally:
                self.graph.capture_end()
        self.addresses = [output.data_ptr() for output in self.outputs]
        self.storages = [_torch.storage_address(output) for output in self.outputs]
        self.idle = list(map(_holders, self.storages))
        _owners.update(dict.fromkeys(self.addresses, self))

    def is_free(self) -> bool:
        """Nobody holds an output or its storage, and nobody has moved one by resizing it."""
        unheld = list(map(_holders, self.storages)) == self.idle
        return unheld and [output.data_ptr() for output in self.outputs] == self.addresses

    def reads(self, addresses: Sequence[int]) -> bool:
        return all(addresses[at] == address for at, address in self.fixed)

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for at, own in self.staged.items():
            own.copy_(inputs[at].data)
        self.graph.replay()
        return [output.data for output in self.outputs]


class _Variant:
    def __init__(self, addresses: list[int]) -> None:
        self.first_addresses = addresses
        self.moving: set[int] = set()
        self.graphs: list[_Graph] = []
        self.captures = 0


class Replayer:
    """The graphs of one program on `device`, which overwrites the inputs at `written`."""

    def __init__(self, device: int, written: Sequence[int]) -> None:
        self.device, self.written = device, frozenset(written)
        self.variants: dict[Hashable, _Variant] = {}
        self.lock = threading.Lock()

    def __call__(self, run: Run, inputs: Sequence[Tensor], sizes: Hashable) -> list[Tensor]:
        """`sizes` tells apart the calls whose sizes, strides or scalars differ."""
        if torch.cuda.is_current_stream_capturing():
            return run(inputs)
        stream = _torch.cuda_stream(self.device)
        key = (sizes, stream, torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled())
        with self.lock, _torch.without_functions():
            graph = self._graph_for(key, run, inputs)
            if graph is not None:
                return graph.replay(inputs)
        return run(inputs)

    def _graph_for(self, key: Hashable, run: Run, inputs: Sequence[Tensor]) -> _Graph | None:
        addresses = [tensor.data_ptr() for tensor in inputs]
        variant = self.variants.get(key)
        if variant is None:
            # The first call is an ordinary one, in which libraries choose their kernels and set themselves up.
            if len(self.variants) < MOST_VARIANTS:
                self.variants[key] = _Variant(addresses)
            return None
        for graph in variant.graphs:
            if graph.reads(addresses) and graph.is_free():
                return graph
        moved = {
            at for at, pair in enumerate(zip(addresses, variant.first_addresses, strict=True)) if pair[0] != pair[1]
        }
        stageable = {at for at in moved - self.written if _is_dense(inputs[at]) and addresses[at] not in _owners}
        if not stageable <= variant.moving:
            variant.moving |= stageable
            variant.graphs.clear()
        if len(variant.graphs) == MOST_GRAPHS or variant.captures == MOST_CAPTURES:
            return None
        variant.captures += 1
        staged = [at for at in sorted(variant.moving) if addresses[at] not in _owners]
        variant.graphs.append(_Graph(run, inputs, staged, self.device))
        return variant.graphs[-1]


def _is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()
