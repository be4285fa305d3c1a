"""Takes a tensor subclass apart into the plain tensors inside it, and puts it together again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from firesteel import _compat


class Plain(NamedTuple):
    sizes: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Wrapper(NamedTuple):
    kind: Any
    context: Hashable
    sizes: torch.Size
    strides: tuple[int, ...]
    fields: tuple[tuple[str, Form], ...]


class Constant(NamedTuple):
    kind: type
    value: Any


Form = Plain | Wrapper | Constant
"""All that there is to a value but the contents of its plain tensors."""


def take_apart(values: Iterable[Any]) -> tuple[tuple[Form, ...], list[torch.Tensor]]:
    plain: list[torch.Tensor] = []

    def form_of(value: Any) -> Form:
        if not isinstance(value, torch.Tensor):
            return Constant(type(value), value)
        if not _compat.is_distributed(value):
            plain.append(value)
            return Plain(value.shape, value.stride(), value.dtype, value.device)
        names, context = value.__tensor_flatten__()  # type: ignore[attr-defined]
        fields = tuple((name, form_of(getattr(value, name))) for name in names)
        return Wrapper(type(value), context, value.shape, value.stride(), fields)

    return tuple(map(form_of, values)), plain


def put_together(forms: Iterable[Form], plain: Iterable[torch.Tensor]) -> list[Any]:
    def build(form: Form, rest: Iterator[torch.Tensor]) -> Any:
        if isinstance(form, Wrapper):
            fields = {name: build(field, rest) for name, field in form.fields}
            # Its history is for the caller to give.
            return form.kind.__tensor_unflatten__(fields, form.context, form.sizes, form.strides).requires_grad_(False)
        return next(rest) if isinstance(form, Plain) else form.value

    rest = iter(plain)
    return [build(form, rest) for form in forms]
