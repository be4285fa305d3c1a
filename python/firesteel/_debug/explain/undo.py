"""Puts back what an explained function has changed: tensors and gradients, and the objects that hold them."""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from firesteel import _compat
from firesteel._core import Snapshot, parts_of
from firesteel._debug.copies import can_copy

OWNERS = (Module, Optimizer, LRScheduler, GradScaler, torch.Generator)


@contextlib.contextmanager
def keeping_attributes(reach: Sequence[Any]) -> Iterator[None]:
    """Undoes assignments, such as that of a buffer or of an optimizer's first state, and draws of Python and NumPy."""
    owners = [owner for value in reach for owner in (value.modules() if isinstance(value, Module) else [value])]
    # A lazy module that has become an ordinary one cannot go back.
    tables = [vars(owner) for owner in owners if not isinstance(owner, (Tensor, torch.Generator, LazyModuleMixin))]
    tables += [inner for table in tables for inner in table.values() if isinstance(inner, dict)]
    tables += [
        it for owner in owners if isinstance(owner, Optimizer) for it in (*owner.state.values(), *owner.param_groups)
    ]
    before = Snapshot([table for table in tables if isinstance(table, dict)])
    numpy = sys.modules.get("numpy.random")
    states = [(random.setstate, random.getstate()), *([(numpy.set_state, numpy.get_state())] if numpy else [])]
    try:
        yield
    finally:
        for restore, state in states:
            restore(state)
        before.restore()


class _Before(NamedTuple):
    tensor: Tensor
    version: int
    grad: Tensor | None


class Undo:
    """Undoes writes to tensors and to their gradients."""

    def __init__(self) -> None:
        self._tensors: dict[int, _Before] = {}
        self._contents: dict[int, tuple[Tensor, Tensor]] = {}
        self._met: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._written: set[int] = set()

    @contextlib.contextmanager
    def afterwards(self, values: Iterable[Any]) -> Iterator[None]:
        """Covers `values`, what is noted meanwhile, and what was noted in earlier calls, which eager would not show."""
        try:
            self.note([*values, *self._met.values()])
            yield
        finally:
            self.rewind(thoroughly=True)
            self._tensors.clear()
            self._contents.clear()

    def note(self, values: Iterable[Any]) -> None:
        """Remembers the tensors among `values`, and those of modules and optimizers, unless it has already."""
        for value in values:
            if isinstance(value, Module):
                self.note([*value.parameters(), *value.buffers()])
            elif isinstance(value, Optimizer):
                self.note(_compat.pytree.tree_leaves([value.param_groups, list(value.state.values())]))
            elif isinstance(value, GradScaler):
                self.note(vars(value).values())
            elif isinstance(value, Tensor) and id(value) not in self._tensors:
                with _compat.without_overrides():
                    self._note_tensor(value)

    def _note_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            return
        grad = tensor.grad if tensor.is_leaf else None
        self._tensors[id(tensor)], self._met[id(tensor)] = _Before(tensor, _compat.version_of(tensor), grad), tensor
        self.note([grad])
        for part in parts_of(tensor).values():
            if can_copy([part]) and _compat.storage_id(part) not in self._contents:
                whole = torch.empty(0, dtype=torch.uint8, device=part.device).set_(part.untyped_storage())
                self._contents[_compat.storage_id(part)] = whole, whole.clone()

    def rewind(self, thoroughly: bool = False) -> None:
        """Unless `thoroughly`, it reads only memory that was written before, and so leaves the caches warm."""
        for key, (whole, contents) in self._contents.items():
            # Memory that was not written may be impossible to write.
            if (thoroughly or key in self._written) and not torch.equal(whole, contents):
                whole.copy_(contents)
                self._written.add(key)
        with _compat.without_overrides():
            for tensor, version, grad in self._tensors.values():
                # So a backward that was waiting can still run.
                _compat.set_version(tensor, version)
                if tensor.is_leaf and tensor.grad is not grad:
                    tensor.grad = grad
