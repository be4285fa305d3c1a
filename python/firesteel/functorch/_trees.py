"""Takes a call's arguments and results apart, and describes them for `crates/python/src/functorch/pattern.rs`."""

from __future__ import annotations

import collections
import copy
import enum
import functools
import numbers
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat
from firesteel._compat import FakeTensor
from firesteel._compile.compilation import NUMBERS
from firesteel._record.scalars import SYMBOLIC

Description = tuple[Any, ...]
Rebuild = Callable[[list[Any]], Any]

_BY_VALUE = (numbers.Number, str, bytes, type(None), slice, range, frozenset, torch.device, enum.Enum)
_OPAQUE = (type, types.ModuleType, types.FunctionType, torch.nn.Module, *SYMBOLIC)


def is_value(value: Any) -> bool:
    """Whether any equal object of its type can stand for it."""
    return isinstance(value, _BY_VALUE) or type(value).__name__ in ("bool", "bool_")


def constant_pattern(value: Any) -> Description:
    if type(value) in (tuple, torch.Size) and all(map(is_value, value)):
        return "sequence", type(value), [("equal", item) for item in value]
    return "equal" if is_value(value) or isinstance(value, types.MethodType) else "same", value


class Arguments:
    """The arguments of one call. Their leaves are the distinct tensors, and with `dynamic` the integers."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: bool) -> None:
        self._dynamic = dynamic
        self.leaves: list[Any] = []
        self.objects: list[Any] = []
        """What pytree does not know, and is passed on as it is."""
        self.positions: dict[int, int] = {}
        """Of each tensor among the leaves, by its id."""
        self.positional, self._args = self._describe(args)
        (_, self.keywords), self._kwargs = self._describe(kwargs)

    def rebuild(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same arguments around other leaves."""
        return self._args(leaves), self._kwargs(leaves)

    def _describe(self, value: Any) -> tuple[Description, Rebuild]:
        if isinstance(value, Tensor) or (self._dynamic and type(value) is int):
            at = self.positions.get(id(value), len(self.leaves))
            pattern: Description = "leaf", at
            if at == len(self.leaves):
                self.leaves.append(value)
                pattern = ("integer",)
                if isinstance(value, Tensor):
                    self.positions[id(value)], pattern = at, ("tensor",)
            return pattern, lambda leaves: leaves[at]
        opened = _compat.open_container(value)
        if opened is None or type(value) is torch.Size:
            self.objects.append(value)
            return constant_pattern(value), lambda _: value
        children, context, make = opened
        described = [self._describe(child) for child in children]
        patterns = [pattern for pattern, _ in described]
        if type(value) is dict:
            pattern = "dict", list(zip(value, patterns, strict=True))
        elif type(value) in (tuple, list) or (isinstance(value, tuple) and len(value) == len(children)):
            pattern = "sequence", type(value), patterns
        else:
            pattern = "opened", functools.partial(_children, type(value), context), ("sequence", list, patterns)
        return pattern, lambda leaves: make([rebuild(leaves) for _, rebuild in described])


def _children(kind: type, context: Any, value: Any) -> list[Any] | None:
    opened = _compat.open_container(value) if type(value) is kind else None
    return opened[0] if opened and opened[1] == context else None


class Results:
    """What a trace gives. Its leaves are the traced tensors and numbers, and the rest is made again around them."""

    def __init__(self, lasting: Collection[int], lift: Callable[[Tensor], Tensor]) -> None:
        """The objects whose ids are `lasting` were there before the call. `lift` gives a real tensor's fake."""
        self.leaves: list[Any] = []
        self._lasting, self._lift = lasting, lift
        self._open: set[int] = set()

    def describe(self, value: Any) -> Description:
        if isinstance(value, (Tensor, *SYMBOLIC)):
            self.leaves.append(self._lift(value) if isinstance(value, Tensor) else value)
            return "output", len(self.leaves) - 1
        if isinstance(value, NUMBERS) or id(value) in self._lasting:
            return "constant", value
        if id(value) in self._open:
            raise TypeError(f"a result of the type {type(value).__name__} contains itself")
        self._open.add(id(value))
        try:
            return self._describe_parts(value)
        finally:
            self._open.remove(id(value))

    def _describe_parts(self, value: Any) -> Description:
        if type(value) in (tuple, list):
            return type(value).__name__, list(map(self.describe, value))
        if type(value) is torch.Size:
            return "made", torch.Size, list(map(self.describe, value))
        if opened := _compat.open_container(value):
            return "made", opened[2], list(map(self.describe, opened[0]))
        if isinstance(value, Iterator):
            raise TypeError("a result is an iterator, which a trace cannot make again")
        if type(value) is set:
            return "made", set, list(map(self.describe, value))
        if not holds_fakes(value, self._lasting):
            return "constant", value
        if isinstance(value, types.FunctionType):
            raise TypeError("a result is a function that holds a traced tensor")
        fields = _fields(value)
        blank = copy.copy(value)
        for name in fields:
            _set_field(blank, name, None)
        return "made", functools.partial(_copy_with, blank, list(fields)), list(map(self.describe, fields.values()))


def _fields(value: Any) -> dict[Any, Any]:
    """The attributes of an object by name, and the items of a dict or a list by their keys in tuples."""
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    fields = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (list, tuple)) else ()
    return {**getattr(value, "__dict__", {}), **fields, **{(key,): item for key, item in items}}


def _set_field(target: Any, name: Any, value: Any) -> None:
    if isinstance(name, tuple):
        target[name[0]] = value
    else:
        object.__setattr__(target, name, value)


def _copy_with(blank: Any, names: list[Any], values: list[Any]) -> Any:
    made = copy.copy(blank)
    for name, value in zip(names, values, strict=True):
        _set_field(made, name, value)
    return made


def holds_fakes(value: Any, lasting: Collection[int] = ()) -> bool:
    """Whether a traced tensor can be reached from `value`, other than through the objects whose ids are `lasting`."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, FakeTensor):
            return True
        if id(value) in seen or id(value) in lasting or is_value(value) or isinstance(value, Tensor):
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            pending += [*map(contents, value.__closure__ or ()), value.__defaults__]
        elif isinstance(value, functools.partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, (set, collections.deque)):
            pending += value
        elif not isinstance(value, _OPAQUE):
            pending += _fields(value).values()
    return False


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
