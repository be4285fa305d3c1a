"""What Python objects hold, for the walks that find a function's state and put it back."""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections.abc import Sequence
from typing import Any


def fixed_parts(value: Any) -> Sequence[Any] | None:
    """What a method, a partial call or a tuple is made of. `None` for an object whose parts can be changed."""
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if type(value) in (staticmethod, classmethod):
        return (value.__func__,)
    if type(value) is property or isinstance(value, types.DynamicClassAttribute):
        return value.fget, value.fset, value.fdel
    if type(value) is functools.partial:
        return value.func, value.args, value.keywords
    return tuple(value) if type(value) in (tuple, frozenset) else None


def are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class Snapshot:
    """The items of some containers. A class stands for its attributes."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, list[Any]]] = {}

    def add(self, container: Any) -> None:
        self._copies.setdefault(id(container), (container, _items(container)))

    def restore(self) -> bool:
        """Puts the items back, and says whether any had changed."""
        changed = [(it, before) for it, before in self._copies.values() if not are_same(_items(it), before)]
        for container, before in changed:
            _restore(container, before)
        return bool(changed)


def _items(container: Any) -> list[Any]:
    """Keys and values take turns."""
    if isinstance(container, (dict, type)):
        pairs = (vars(container) if isinstance(container, type) else container).items()
        return list(itertools.chain.from_iterable(pairs))
    return list(container)


def _restore(container: Any, items: list[Any]) -> None:
    before = dict(zip(items[::2], items[1::2], strict=True)) if isinstance(container, (dict, type)) else {}
    if isinstance(container, type):
        now = dict(vars(container))
        for name in now.keys() - before.keys():
            delattr(container, name)
        for name in (name for name in before if name not in now or now[name] is not before[name]):
            setattr(container, name, before[name])
        return
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(before if isinstance(container, dict) else items)
    else:
        container.extend(items)
