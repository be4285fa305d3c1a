"""Puts back the tensors and gradients that an explained function has changed."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel import _torch


class _Before(NamedTuple):
    tensor: Tensor
    version: int | None
    grad: Tensor | None


class Undo:
    def __init__(self) -> None:
        self._tensors: dict[int, _Before] = {}
        self._contents: dict[int, tuple[Tensor, Tensor]] = {}

    def note(self, values: Iterable[Any]) -> None:
        """Remembers the tensors among `values`, and those of modules and optimizers, unless it has already."""
        for value in values:
            if isinstance(value, torch.nn.Module):
                self.note([*value.parameters(), *value.buffers()])
            elif isinstance(value, torch.optim.Optimizer):
                self.note(_torch.pytree.tree_leaves([value.param_groups, list(value.state.values())]))
            elif type(value) in (Tensor, torch.nn.Parameter) and id(value) not in self._tensors:
                self._note_tensor(value)

    def note_reach_of(self, function: Any) -> None:
        """What it is, is bound to, or names. Its graphs' arguments are too late for what it does before them."""
        self.note([function, getattr(function, "__self__", None)])
        with contextlib.suppress(TypeError, ValueError):
            named = inspect.getclosurevars(function)
            self.note([*named.nonlocals.values(), *named.globals.values()])

    def _note_tensor(self, tensor: Tensor) -> None:
        grad = tensor.grad if tensor.is_leaf else None
        self._tensors[id(tensor)] = _Before(tensor, None if tensor.is_inference() else _torch.version(tensor), grad)
        self.note([grad])
        if tensor.layout is torch.strided and not tensor.is_meta and _torch.storage_id(tensor) not in self._contents:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            self._contents[_torch.storage_id(tensor)] = whole, whole.clone()

    def apply(self) -> None:
        """Version counters go back too, so that a backward which was waiting can still run."""
        for whole, contents in self._contents.values():
            # Memory that was not written may be impossible to write.
            if not torch.equal(whole, contents):
                whole.copy_(contents)
        for tensor, version, grad in self._tensors.values():
            if version is not None:
                _torch.set_version(tensor, version)
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
        self._tensors.clear()
        self._contents.clear()
