"""The memory of one step, compiled and eager: the bytes of the tensors that its graphs have made and not yet freed.

Parameters, inputs, and whatever code outside the graphs allocates are left out on both sides.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from firesteel import _compat, _core
from firesteel._debug.copies import can_copy
from firesteel._debug.trial import Probe, attempt, held_by, why_not_repeatable
from firesteel._record.block import Block
from firesteel._record.trace import tensors_in


class Curve(NamedTuple):
    """Bytes after each operator or kernel."""

    forward: list[int]
    backward: list[int]


class EagerMemory(NamedTuple):
    curve: Curve
    gradients: int
    """The bytes that outlast its backward."""


class _Counter(Probe):
    def __init__(self) -> None:
        super().__init__()
        self.curve = Curve([], [])
        self._live: dict[int, int] = {}
        self._total = 0

    def _free(self, key: int) -> None:
        self._total -= self._live.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = set(map(_compat.storage_id, _strided([args, list((kwargs or {}).values())])))
        for tensor in _strided(result):
            storage, key = tensor.untyped_storage(), _compat.storage_id(tensor)
            if key not in operands and key not in self._live:
                self._live[key] = storage.nbytes()
                self._total += storage.nbytes()
                weakref.finalize(storage, self._free, key)
                (self.curve.backward if self.is_in_backward else self.curve.forward).append(self._total)
        return result


def _strided(values: Any) -> list[torch.Tensor]:
    tensors = tensors_in(values)
    return [it for it in tensors if it.layout is torch.strided and not (it.is_meta or _compat.is_zero_tensor(it))]


def measure_eager(module: GraphModule, args: Sequence[Any]) -> EagerMemory | None:
    """Runs the graph once in eager, on copies. `None` if that cannot be done."""
    held = list(held_by(module).values())
    if not can_copy([*args, *held]) or why_not_repeatable(module):
        return None
    counter = _Counter()
    if attempt(Block.of(module), args, counter, prefers_loss=True, held=held).errors:
        return None
    leaves = {id(arg): arg for arg in tensors_in(args) if arg.requires_grad and arg.is_leaf}
    return EagerMemory(counter.curve, sum(leaf.nbytes for leaf in leaves.values()))


def eager_curve(calls: Sequence[EagerMemory], has_backward: bool) -> Curve:
    """The forwards of a step's graphs one after another, and then their backwards in reverse."""
    whole, bases, base = Curve([], []), [], 0
    for (forward, backward), _ in calls:
        bases.append(base)
        whole.forward.extend(base + held for held in forward)
        base += forward[-1] if forward and backward else 0
    gradients: dict[int, int] = {}
    for call, base in zip(reversed(calls), reversed(bases), strict=True) if has_backward else ():
        below = base + sum(gradients.values())
        whole.backward.extend(below + held for held in call.curve.backward)
        gradients[id(call)] = call.gradients
    return whole


def compiled_curve(runs: Iterable[tuple[str, _core.Run, dict[str, Any]]]) -> Curve:
    """From each run's role and the plan of its program. A result lasts until the last run that reads it lets it go."""
    listed = list(runs)
    latest: dict[int, tuple[int, int]] = {}
    reads, last_reader = [], {}
    for number, (_, run, _) in enumerate(listed):
        reads.append([latest.get(storage) for storage in run.inputs])
        last_reader.update(dict.fromkeys(reads[-1], number))
        latest.update((storage, (number, at)) for at, storage in enumerate(run.outputs))

    curve, total = Curve([], []), 0
    results: dict[Any, int] = {}
    for number, (role, _, facts) in enumerate(listed):
        dying = [result if last_reader[result] == number else None for result in reads[number]]
        for step in facts["steps"]:
            (curve.backward if curve.backward or role != "forward" else curve.forward).append(total + step["held"])
            total -= sum(results.pop(dying[at], 0) for at in step["drops"])
        total -= sum(results.pop(result, 0) for result in dying)
        results.update(((number, at), size) for at, size in enumerate(facts["outputs"]))
        total += sum(facts["outputs"])
    return curve
