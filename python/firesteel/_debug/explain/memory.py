"""The memory that a graph takes in eager: the bytes of the tensors that it has made and not yet freed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel import _compat
from firesteel._core import parts_of
from firesteel._debug.trial import Probe, attempt
from firesteel._values import tensors_in


def measure_eager(graph: Callable[..., Any], args: Sequence[Any], held: Any) -> tuple[list[int], list[int], int] | None:
    """The bytes after each operator of the forward and of the backward, and those of the gradients, which outlast it.

    The graph runs once, on copies. `None` if that cannot be done.
    """
    counter = _Counter()
    if attempt(graph, args, counter, prefers_loss=True, held=held).errors:
        return None
    leaves = {
        id(it): it for arg in tensors_in(args) if arg.requires_grad and arg.is_leaf for it in parts_of(arg).values()
    }
    return counter.forward, counter.backward, sum(leaf.nbytes for leaf in leaves.values())


class _Counter(Probe):
    def __init__(self) -> None:
        super().__init__()
        self.forward: list[int] = []
        self.backward: list[int] = []
        self._live: dict[int, int] = {}
        self._total = 0

    def _free(self, key: int) -> None:
        self._total -= self._live.pop(key)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        operands = set(map(_compat.storage_id, _strided([args, list(kwargs.values())])))
        for tensor in _strided(result):
            storage, key = tensor.untyped_storage(), _compat.storage_id(tensor)
            if key not in operands and key not in self._live:
                self._live[key] = storage.nbytes()
                self._total += storage.nbytes()
                weakref.finalize(storage, self._free, key)
                (self.backward if self.is_in_backward else self.forward).append(self._total)
        return result


def _strided(values: Any) -> list[torch.Tensor]:
    tensors = tensors_in(values)
    return [it for it in tensors if it.layout is torch.strided and not (it.is_meta or _compat.is_zero_tensor(it))]
