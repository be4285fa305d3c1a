"""`mode="reduce-overhead"`: captures and replays the CUDA graphs that `crates/cuda/src/graphs.rs` asks for."""

import contextlib
import functools
import gc
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from firesteel import _compat, _core

Run = Callable[[Sequence[Tensor]], list[Tensor]]

_log = logging.getLogger("firesteel")
_capturing = threading.Lock()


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
        self.graph = torch.cuda.CUDAGraph()
        with _capture(self.graph, device):
            self.outputs = run([self.staged.get(at, tensor) for at, tensor in enumerate(inputs)])
        self.addresses = [output.data_ptr() for output in self.outputs]
        self.storages = [_compat.storage_address(output) for output in self.outputs]
        self.idle = list(map(_compat.storage_holders, self.storages))

    def is_free(self) -> bool:
        """Nobody holds an output or its storage, and nobody has moved one by resizing it."""
        unheld = list(map(_compat.storage_holders, self.storages)) == self.idle
        with _compat.without_functions():
            return unheld and [output.data_ptr() for output in self.outputs] == self.addresses

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with _compat.without_functions():
            for at, own in self.staged.items():
                own.copy_(inputs[at].data)
            self.graph.replay()
            return [output.data for output in self.outputs]


def context(device: int) -> Hashable:
    """What a graph holds for, besides its inputs. `None` inside a capture of the user's."""
    if torch.cuda.is_current_stream_capturing():
        return None
    return _compat.cuda_stream(device), torch.is_inference_mode_enabled(), _compat.gpu_library_settings()


def capture(
    run: Run, inputs: Sequence[Tensor], moving: Sequence[int], drops: bool, device: int
) -> tuple[_Graph, list[int], int] | None:
    """A graph, the addresses of its outputs, and the bytes that it keeps.

    If the program `drops`, the alignment of an input decides its dropout's numbers, so a copy must keep it.
    """
    try:
        with _compat.without_functions():
            staged = {at: _empty_aligned_like(inputs[at]) if drops else torch.empty_like(inputs[at]) for at in moving}
            before = torch.cuda.memory_reserved(device)
            graph = _Graph(run, inputs, staged, device)
            pooled = max(0, torch.cuda.memory_reserved(device) - before)
            return graph, graph.addresses, pooled + sum(copy.nbytes for copy in staged.values())
    except (_RefusedError, torch.OutOfMemoryError) as error:
        # For one, a graph cannot use the allocator's cached memory, which an ordinary run can.
        _log.info("a program runs without a CUDA graph, because its capture failed: %s", error)
        return None
