"""`mode="reduce-overhead"`: runs a program by replaying a CUDA graph of it.

A graph writes its outputs to the same memory every time, so it is replayed only while nobody holds any of them.
Otherwise another graph is captured, up to a limit, past which the program simply runs.

Each graph keeps all the memory that its program uses. That much is granted to a program for one set of sizes, and all
further sizes in the process share a fixed amount.
"""

import contextlib
import functools
import gc
import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from firesteel import _compat, _core

Run = Callable[[Sequence[Tensor]], list[Tensor]]

MOST_GRAPHS = 4
"""For one set of sizes."""
MOST_CAPTURES = 12
"""For one set of sizes, replaced graphs included: inputs that never settle are not worth more."""
MOST_VARIANTS = 256
MOST_FURTHER_BYTES = 256 << 20
"""For each GPU. Programs that need much memory do enough work to gain little from a graph."""

_log = logging.getLogger("firesteel")
_capturing = threading.Lock()
_owners: "weakref.WeakValueDictionary[int, _Graph]" = weakref.WeakValueDictionary()
"""By address, the graph that each output belongs to. Such an address comes back, so it is never worth a copy."""


class _RefusedError(Exception):
    """The program failed under a capture that then ended well, so it can still run without one."""


@functools.cache
def _capture_stream(device: int, replaying: int) -> torch.cuda.Stream:
    """Graphs that replay on different streams may run at once, so they must not share a stream's cuBLAS workspace."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _capture(graph: torch.cuda.CUDAGraph, device: int) -> Iterator[None]:
    replaying = torch.cuda.current_stream(device)
    stream = _capture_stream(device, replaying.cuda_stream)
    with _capturing, contextlib.ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device))
        # As a capture begins, torch 2.11 resets on its stream the words from which every graph reads its random offset.
        # That must come after the replays that are still queued, and before the next.
        stream.wait_stream(replaying)
        stack.callback(replaying.wait_stream, stream)
        stack.enter_context(torch.cuda.stream(stream))
        # The collector could destroy another graph, which is not allowed during a capture.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        # A workspace that an earlier graph left here would be freed with that graph.
        _core.release_cublas_workspaces(stream.cuda_stream)
        stack.callback(_core.release_cublas_workspaces, stream.cuda_stream)
        graph.capture_begin(capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        try:
            yield
        except RuntimeError as error:
            raise _RefusedError(error) from error


def _empty_aligned_like(tensor: Tensor) -> Tensor:
    skew = tensor.data_ptr() % 16 // tensor.element_size()
    return tensor.new_empty(skew + tensor.numel()).as_strided(tensor.shape, tensor.stride(), skew)


class _Graph:
    """Reads most inputs where they lay when it was captured, and copies the others to the tensors in `staged`."""

    def __init__(self, run: Run, inputs: Sequence[Tensor], staged: dict[int, Tensor], device: int) -> None:
        self.staged = staged
        self.fixed = [(at, tensor.data_ptr()) for at, tensor in enumerate(inputs) if at not in self.staged]
        self.graph = torch.cuda.CUDAGraph()
        with _capture(self.graph, device):
            self.outputs = run([self.staged.get(at, tensor) for at, tensor in enumerate(inputs)])
        self.addresses = [output.data_ptr() for output in self.outputs]
        self.storages = [_compat.storage_address(output) for output in self.outputs]
        self.idle = list(map(_compat.storage_holders, self.storages))
        _owners.update(dict.fromkeys(self.addresses, self))

    def is_free(self) -> bool:
        """Nobody holds an output or its storage, and nobody has moved one by resizing it."""
        unheld = list(map(_compat.storage_holders, self.storages)) == self.idle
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
        self.reserved = 0
        """Bytes, those of replaced graphs included: the allocator keeps them until it runs out."""
        self.moving: set[int] = set()
        self.graphs: list[_Graph] = []
        self.captures = 0
        self.threads: set[int] = set()


class _Budget:
    """Decides which variants on one GPU may capture. It forgets those of a program that is gone."""

    def __init__(self) -> None:
        self.admitted: weakref.WeakKeyDictionary[_Variant, tuple[int, Hashable, bool]] = weakref.WeakKeyDictionary()
        """The family and key of each, and whether its family had a graph for another key before."""
        self.lock = threading.Lock()

    def admits(self, variant: _Variant, family: int, key: Hashable) -> bool:
        with self.lock:
            entries = list(self.admitted.items())
            first_keys = {its_key for _, (its, its_key, further) in entries if its == family and not further}
            is_further = bool(first_keys) and key not in first_keys
            if is_further and sum(other.reserved for other, (*_, further) in entries if further) >= MOST_FURTHER_BYTES:
                return False
            self.admitted[variant] = family, key, is_further
            return True


_budgets: defaultdict[int, _Budget] = defaultdict(_Budget)


class Replayer:
    """The graphs of one program on `device`, which overwrites the inputs at `written`.

    If the program `drops`, the alignment of an input decides its dropout's numbers, so a copy must keep it.
    Programs of one `family` have the same steps, as those do that one function is compiled to for different sizes.
    """

    def __init__(self, device: int, written: Sequence[int], drops: bool, family: int) -> None:
        self.device, self.written, self.family = device, frozenset(written), family
        self.empty_like: Callable[[Tensor], Tensor] = _empty_aligned_like if drops else torch.empty_like
        self.variants: dict[Hashable, _Variant] = {}
        self.lock = threading.Lock()

    def __call__(self, run: Run, inputs: Sequence[Tensor], sizes: Hashable) -> list[Tensor]:
        """`sizes` tells apart the calls whose sizes, strides or scalars differ, or an alignment that matters."""
        if torch.cuda.is_current_stream_capturing():
            return run(inputs)
        stream = _compat.cuda_stream(self.device)
        key = (sizes, stream, torch.is_inference_mode_enabled(), _compat.gpu_library_settings())
        with self.lock, _compat.without_functions():
            graph = self._graph_for(key, run, inputs)
            if graph is not None:
                return graph.replay(inputs)
        return run(inputs)

    def _graph_for(self, key: Hashable, run: Run, inputs: Sequence[Tensor]) -> _Graph | None:
        addresses = [tensor.data_ptr() for tensor in inputs]
        variant = self.variants.get(key)
        if variant is None:
            if len(self.variants) == MOST_VARIANTS:
                return None
            variant = self.variants[key] = _Variant(addresses)
        for graph in variant.graphs:
            if graph.reads(addresses) and graph.is_free():
                return graph
        if variant.captures == MOST_CAPTURES:
            return None
        # A thread's first call is an ordinary one, in which libraries choose their kernels and make its handles.
        if (thread := threading.get_native_id()) not in variant.threads:
            variant.threads.add(thread)
            return None
        moved = {
            at for at, pair in enumerate(zip(addresses, variant.first_addresses, strict=True)) if pair[0] != pair[1]
        }
        stageable = {at for at in moved - self.written if _is_dense(inputs[at]) and addresses[at] not in _owners}
        settled = stageable <= variant.moving
        if settled and len(variant.graphs) == MOST_GRAPHS:
            return None
        if not _budgets[self.device].admits(variant, self.family, key):
            _log.info("a program runs without a CUDA graph, because those for its other sizes hold enough memory")
            variant.captures = MOST_CAPTURES
            return None
        if not settled:
            variant.moving |= stageable
            variant.graphs.clear()
        return self._add_graph(variant, run, inputs)

    def _add_graph(self, variant: _Variant, run: Run, inputs: Sequence[Tensor]) -> _Graph | None:
        variant.captures += 1
        moving = [at for at in sorted(variant.moving) if inputs[at].data_ptr() not in _owners]
        try:
            staged = {at: self.empty_like(inputs[at]) for at in moving}
            before = torch.cuda.memory_reserved(self.device)
            graph = _Graph(run, inputs, staged, self.device)
        except (_RefusedError, torch.OutOfMemoryError) as error:
            # For one, a graph cannot use the allocator's cached memory, which an ordinary run can.
            _log.info("a program runs without a CUDA graph, because its capture failed: %s", error)
            variant.captures = MOST_CAPTURES
            return None
        pooled = max(0, torch.cuda.memory_reserved(self.device) - before)
        variant.reserved += pooled + sum(copy.nbytes for copy in staged.values())
        variant.graphs.append(graph)
        return graph


def _is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()
