"""Containers of the user's classes, and what stands for them once the model's code is gone."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from firesteel._compat import pytree


class Record(dict[str, Any]):
    """A dataclass or a `ModelOutput`. Its fields are attributes, and those that are not None are items too."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        super().__init__((key, value) for key, value in fields.items() if value is not None)
        vars(self).update(fields, __name__=name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), (record.__name__, list(record))),
    lambda values, context: Record(context[0], dict(zip(context[1], values, strict=True))),
)
_named_tuple_class = functools.lru_cache(functools.partial(collections.namedtuple, rename=True))


def named_tuple(name: str, fields: dict[str, Any]) -> Any:
    return _named_tuple_class(name, tuple(fields))(*fields.values())


def fields_of(value: Any) -> list[tuple[str, Any]] | None:
    """None for what has no fields, but keys or positions."""
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        return list(zip(names, value, strict=True)) if names else None
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, (list, Mapping)) or pytree.tree_is_leaf(value):
        return None
    leaves, _ = pytree.tree_flatten_with_path(value)
    return [(".".join(str(*vars(key).values()) for key in path), leaf) for path, leaf in leaves]
