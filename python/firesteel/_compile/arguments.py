"""Takes a call's arguments apart, describes them for `crates/bindings/src/specialize`, and makes their fakes."""

from __future__ import annotations

import collections
import enum
import functools
import numbers
import operator
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat
from firesteel._core import Unsupported
from firesteel._objects import are_same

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


def by_value(constant: Any) -> Description:
    """For the constants of a graph, which reads nothing else of them."""
    return ("equal", constant) if isinstance(constant, Hashable) else ("opened", repr, ("equal", repr(constant)))


class Arguments:
    """The arguments of one call. Their leaves are the distinct tensors, and the numbers that are symbols."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        symbols: Mapping[int, set[int]] | None = None,
        describe_constant: Callable[[Any], Description] = constant_pattern,
    ) -> None:
        """`symbols` are those of a `_core.How`."""
        self._symbols, self._describe_constant = symbols or {}, describe_constant
        self.values: list[Any] = []
        """The distinct tensors, and all integers and floats."""
        self.leaves: list[Any] = []
        self.symbolic_dims: list[set[int]] = []
        """For each leaf."""
        self.objects: list[Any] = []
        """What pytree does not know, and is passed on as it is."""
        self.classes: set[type] = set()
        """Of the containers, other than Python's own."""
        self._copies: list[tuple[Any, list[Any], Any]] = []
        self._positions: dict[int, int] = {}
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
        at = self._positions.get(id(value), len(self.leaves))
        if at < len(self.leaves):
            return ("leaf", at), operator.itemgetter(at)
        if (is_tensor := isinstance(value, Tensor)) or type(value) in (int, float):
            dims = self._symbols.get(len(self.values), set())
            self.values.append(value)
            if is_tensor:
                self._positions[id(value)] = at
            if is_tensor or dims:
                self.leaves.append(value)
                self.symbolic_dims.append(dims)
                return ("tensor" if is_tensor else type(value).__name__,), operator.itemgetter(at)
        opened = _compat.open_container(value)
        if opened is None or type(value) is torch.Size:
            self.objects.append(value)
            return self._describe_constant(value), lambda _: value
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
        # A closure over `self` would keep the tensors alive until the next collection.
        copies = self._copies

        def copy(leaves: list[Any]) -> Any:
            items = [rebuild(leaves) for _, rebuild in described]
            copies.append((make(items), items, context))
            return copies[-1][0]

        return pattern, copy


def _children(kind: type, context: Any, value: Any) -> list[Any] | None:
    opened = _compat.open_container(value) if type(value) is kind else None
    return opened[0] if opened and opened[1] == context else None


def flip_signs(value: Any, like: Any) -> Any:
    """Toggles the lazy conjugate and negative bits that `like` has: off for the call, and on again in the recording."""
    if not isinstance(like, Tensor):
        return value
    value = value.conj() if like.is_conj() else value
    return _compat.negated_view(value) if like.is_neg() else value


def add_fake(made: _compat.FakeArguments, leaf: Any, symbolic_dims: set[int], is_exact: bool) -> None:
    if not isinstance(leaf, Tensor):
        made.add_symbol(leaf)
    elif is_exact:
        made.add_with_base(flip_signs(leaf, leaf))
    else:
        made.add_tensor(leaf, symbolic_dims)


def histories(leaves: Sequence[Any]) -> list[tuple[Any, Tensor | None, bool | None, bool]]:
    """Each without its signs, its base, whether it is a leaf unless spoiled, and whether its history is its own."""
    return [
        (it, _compat.base_of(it), None if _compat.is_spoiled_view(it) else it.is_leaf, _compat.has_own_history(it))
        if isinstance(it, Tensor)
        else (it, None, None, False)
        for it in map(flip_signs, leaves, leaves)
    ]
