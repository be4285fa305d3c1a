"""What keeps a direct trace quick, apart from the recorder's own cache."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from firesteel import _compat
from firesteel._compat import FakeTensor, FakeTensorMode
from firesteel._compile.arguments import Fakes


class QuickFakes(Fakes):
    def add_tensor(self, tensor: Tensor, symbolic_dims: set[int]) -> None:
        """Takes a short cut for a trace that makes no guards."""
        is_whole = not tensor.storage_offset() and tensor.untyped_storage().nbytes() == tensor.nbytes
        if self.arguments.is_symbolic or not is_whole or tensor.is_conj() or tensor.is_neg():
            return super().add_tensor(tensor, symbolic_dims)
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        fake = FakeTensor(self.mode, meta, tensor.device)
        # Autocast converts a leaf once, however often it is used.
        is_leaf = tensor.is_leaf and _compat.base_of(tensor) is None
        fake.requires_grad_(tensor.requires_grad)
        self.fakes.append(
            _compat.with_unknown_history(fake, self.mode) if tensor.requires_grad and not is_leaf else fake
        )
        return None


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Holds off the collector, whose full passes can double a trace's time, and the log of errors in fake kernels.

    After such an error the call runs eager, which reports it properly.
    """
    log, collects = logging.getLogger(FakeTensorMode.__module__), gc.isenabled()
    disabled, log.disabled = log.disabled, True
    gc.disable()
    try:
        yield
    finally:
        log.disabled = disabled
        if collects:
            gc.enable()
