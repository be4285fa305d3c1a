"""Wrapper subclasses, and the tracing that flattens them."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch


def _tracing() -> Any:
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor


def traced_nodes() -> Any:
    """Those that `make_fx` has written so far, if it is at work."""
    return mode.tracer.graph.nodes if (mode := _tracing().get_proxy_mode()) else ()


def untraced() -> contextlib.AbstractContextManager[Any]:
    """Hides operators from `make_fx`."""
    return _tracing().disable_proxy_modes_tracing()  # type: ignore[no-any-return]


def outer_layout(wrapper: torch.Tensor) -> tuple[Any, ...] | None:
    """Its sizes and then its strides, unless it is jagged."""
    with torch._C.DisableTorchFunction():
        return None if wrapper.is_nested else (*wrapper.shape, *wrapper.stride())


def is_ragged(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and bool(number.node.is_nested_int())


def ragged_place(size: torch.SymInt, tensors: list[Any]) -> tuple[int, int] | None:
    """The position of a jagged tensor that has this size, and the dimension. Comparing symbols would add a guard."""
    places = ((at, tensor._ragged_idx) for at, tensor in enumerate(tensors) if hasattr(tensor, "_ragged_idx"))
    return next(((at, dim) for at, dim in places if str(tensors[at].shape[dim]) == str(size)), None)


def unflatten(kind: Any, fields: dict[str, Any], context: Any, sizes: Any, strides: Any) -> torch.Tensor:
    """A wrapper with no history. A jagged one reads only its ragged size, and only from a fake."""
    ragged: Any = fields.get("_lengths", fields.get("_offsets"))
    if sizes is None and hasattr(ragged, "get_nested_int"):
        with untraced():
            ragged.get_nested_int()
        if mode := _tracing().get_proxy_mode():
            # It is no integer. What the wrapper computes with it is dead code, and any other use fails.
            undefined = mode.tracer.create_proxy("call_function", operator.floordiv, (0, 0), {})
            undefined.node.meta["val"] = ragged.nested_int_memo
            _tracing().set_proxy_slot(ragged.nested_int_memo, mode.tracer, _tracing().Thunk(lambda: undefined))
        sizes = [ragged.nested_int_memo] * (context["ragged_idx"] + 1)
    wrapper: torch.Tensor = kind.__tensor_unflatten__(fields, context, sizes, strides)
    with torch._C.DisableTorchFunction():
        return wrapper.requires_grad_(False)
