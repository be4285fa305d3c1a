"""The trial that lets dropout be fused on a GPU: ours must give eager's bits and leave the generator as eager does."""

import functools
import logging
from collections.abc import Iterator

import torch

from firesteel import _core
from firesteel._generators import generators_of, keeping_random_state
from firesteel._run import host

_log = logging.getLogger("firesteel")
_PROBABILITY = 0.3
_VECTOR_BYTES = 16


def is_exact(device: torch.device, dtype: torch.dtype) -> bool:
    """False also if the trial cannot be held now. The next compile then tries again."""
    try:
        return _passes(device, dtype)
    except Exception as error:
        _log.info("dropout on %s stays a library call, because it could not be tried: %s", device, error)
        return False


@functools.cache
def _passes(device: torch.device, dtype: torch.dtype) -> bool:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph is being captured")
    _, threads = host.cuda_generator(device.index)
    # The trial waits for the GPU, which is no fault of the user's program.
    watching = torch.cuda.get_sync_debug_mode()
    try:
        if watching:
            torch.cuda.set_sync_debug_mode(0)
        passes = agrees_with_eager(device, dtype, threads)
    finally:
        if watching:
            torch.cuda.set_sync_debug_mode(watching)
    if not passes:
        _log.warning("this torch draws dropout of %s on %s in another way, so it is not fused", dtype, device)
    return passes


def agrees_with_eager(device: torch.device, dtype: torch.dtype, threads: int) -> bool:
    """`threads` is the most that eager's kernel launches."""
    with host.plain_torch(), keeping_random_state():
        return all(map(_agrees_on, _samples(device, dtype, threads)))


def _samples(device: torch.device, dtype: torch.dtype, threads: int) -> Iterator[torch.Tensor]:
    """Transposed ones whose sizes choose each way of drawing, over several turns, and a small misaligned one."""
    for width in sorted({1, 2, _VECTOR_BYTES // dtype.itemsize}):
        columns = 5 * width
        yield torch.randn(9 * threads // columns | 1, columns, dtype=dtype, device=device).t()
    skew = _VECTOR_BYTES // 2 // dtype.itemsize
    yield torch.randn(skew + 1000, dtype=dtype, device=device)[skew:]


def _agrees_on(x: torch.Tensor) -> bool:
    def states() -> list[torch.Tensor]:
        return [generator.get_state() for generator in generators_of(())]

    with keeping_random_state():
        expected = [*torch.native_dropout(x, _PROBABILITY, True), *states()]
    actual = [*_core.run_dropout(x, _PROBABILITY), *states()]
    return all(map(torch.equal, actual, expected))
