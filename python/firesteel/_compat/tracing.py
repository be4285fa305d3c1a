"""Tracing without Dynamo. `firesteel.functorch` loads Dynamo when it is imported, so all of torch is there by now."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree

MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOK_TABLES = ("_backward_hooks", "_backward_pre_hooks")


def load_functorch() -> tuple[Any, dict[Any, Callable[..., Any]]]:
    """PyTorch's settings for `functorch.compile`, and its table of all decompositions. Fake tensors need Dynamo."""
    from torch._decomp import decomposition_table
    from torch._functorch import config

    return config, decomposition_table


def decompositions_of(operators: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return get_decompositions(operators)


def data_dependence() -> tuple[type[Exception], ...]:
    """What is raised for want of a fake tensor's value."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode, torch._subclasses.fake_tensor.DataDependentOutputException


def checkpoint_steps() -> str:
    """The name of the generator that `checkpoint` steps before and after its function."""
    name = "_checkpoint_without_reentrant_generator"
    return f"{name}_impl" if hasattr(torch.utils.checkpoint, f"{name}_impl") else name


def checkpoint_result() -> Any:
    """What the function gave, when that generator asks in its second step."""
    return sys._getframe(2).f_locals.get("ret")


def is_plain_fake(value: Any, mode: FakeTensorMode) -> bool:
    """Whether it is a fake of `mode` that its dtype, device, fixed sizes, strides and offset describe in full."""
    if type(value) is not FakeTensor or value.fake_mode is not mode or value.constant is not None:
        return False
    is_lazy = value.is_conj() or value.is_neg() or value._is_zerotensor()
    is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return is_dense and not is_lazy and not value._has_symbolic_sizes_strides


def function_of(ctx: Any) -> Any:
    return ctx._forward_cls


def sets_up_apart(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


def is_dynamos(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch._dynamo")


@contextlib.contextmanager
def without_fused_recurrence() -> Iterator[None]:
    """Recurrent layers run a step at a time. Their fused operators keep a workspace that fake tensors cannot size."""
    before = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before[0])
        torch._C._set_cudnn_enabled(before[1])


def open_container(value: Any) -> tuple[list[Any], Any, Callable[[list[Any]], Any]] | None:
    """The children of a node that pytree knows, what else describes it, and how to make another like it."""
    definition = pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
    if definition is None:
        return None
    children, context = definition.flatten_fn(value)
    return list(children), context, lambda items: definition.unflatten_fn(items, context)
