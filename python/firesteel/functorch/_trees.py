"""Takes a call's arguments and results apart, and describes them for `crates/bindings/src/functorch/pattern.rs`."""

from __future__ import annotations

import collections
import enum
import functools
import numbers
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat
from firesteel._compile.compilation import NUMBERS
from firesteel._core import Unsupported
from firesteel._objects import are_same
from firesteel._record.scalars import SYMBOLIC
from firesteel.functorch._pure import is_pure

Description = tuple[Any, ...]
Rebuild = Callable[[list[Any]], Any]

_ATOMS = {bool, int, float, complex, str, bytes, type(None), slice, range, torch.device, torch.Size}


def is_atom(value: Any) -> bool:
    """Whether it never changes, and leads to no other object and to no code of the user's."""
    is_scalar = isinstance(value, numbers.Number) or type(value).__name__ in ("bool", "bool_")
    return type(value) in _ATOMS or (is_scalar and type(value).__module__ == "numpy")


def is_value(value: Any) -> bool:
    """Whether any equal object of its type can stand for it."""
    return is_atom(value) or isinstance(value, enum.Enum)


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
        self.classes: set[type] = set()
        """Of the containers, other than Python's own."""
        self._copies: list[tuple[Any, list[Any], Any]] = []
        self.positions: dict[int, int] = {}
        """Of each tensor among the leaves, by its id."""
        self.positional, self._args = self._describe(args)
        (_, self.keywords), self._kwargs = self._describe(kwargs)

    def rebuild(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same arguments around other leaves."""
        self._copies.clear()
        return self._args(leaves), self._kwargs(leaves)

    def check_copies(self, returned: Collection[int]) -> None:
        """The function was given copies of containers. Raises if it has changed one, or if its id is `returned`."""
        for made, children, context in self._copies:
            now = _compat.open_container(made)
            is_changed = now is None or not are_same(now[0], children) or now[1] != context
            if is_changed or (id(made) in returned and not isinstance(made, tuple)):
                raise Unsupported("the function changes or returns a container among its arguments")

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
        if type(value) not in (tuple, list, dict, collections.OrderedDict, collections.deque):
            self.classes.add(type(value))
        self.objects += value if isinstance(value, dict) else ()
        if type(value) is dict:
            pattern = "dict", list(zip(value, patterns, strict=True))
        elif type(value) in (tuple, list) or (isinstance(value, tuple) and len(value) == len(children)):
            pattern = "sequence", type(value), patterns
        else:
            pattern = "opened", functools.partial(_children, type(value), context), ("sequence", list, patterns)

        def copy(leaves: list[Any]) -> Any:
            items = [rebuild(leaves) for _, rebuild in described]
            self._copies.append((make(items), items, context))
            return self._copies[-1][0]

        return pattern, copy


def _children(kind: type, context: Any, value: Any) -> list[Any] | None:
    opened = _compat.open_container(value) if type(value) is kind else None
    return opened[0] if opened and opened[1] == context else None


class Results:
    """What a trace gives. Its leaves are the traced tensors and numbers, and the rest is made again around them."""

    def __init__(self, lasting: Collection[int], lift: Callable[[Tensor], Tensor]) -> None:
        """The objects whose ids are `lasting` were there before the call. `lift` gives a real tensor's fake."""
        self.leaves: list[Any] = []
        self._lasting, self._lift = lasting, lift
        self.made: set[int] = set()
        """The ids of the containers and other objects that each call makes anew."""

    def describe(self, value: Any) -> Description:
        if isinstance(value, (Tensor, *SYMBOLIC)):
            self.leaves.append(self._lift(value) if isinstance(value, Tensor) else value)
            return "output", len(self.leaves) - 1
        if isinstance(value, NUMBERS) or is_value(value) or is_pure(value) or id(value) in self._lasting:
            if type(value) is not torch.Size:
                return "constant", value
            return "made", torch.Size, list(map(self.describe, value))
        if id(value) in self.made and not isinstance(value, tuple):
            raise Unsupported("one mutable object is twice among the results")
        self.made.add(id(value))
        if type(value) in (tuple, list):
            return type(value).__name__, list(map(self.describe, value))
        if opened := _compat.open_container(value):
            return "made", opened[2], list(map(self.describe, opened[0]))
        allocate: Any = type(value).__new__
        if allocate is not object.__new__ or not hasattr(value, "__dict__"):
            raise Unsupported(f"a result is a {type(value).__name__}, which a trace cannot make again")
        fields = vars(value)
        return (
            "made",
            functools.partial(_instance, type(value), list(fields)),
            list(map(self.describe, fields.values())),
        )


def _instance(kind: type, names: list[str], values: list[Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(zip(names, values, strict=True))
    return made
