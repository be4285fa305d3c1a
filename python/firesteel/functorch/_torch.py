"""The private names of torch that only `firesteel.functorch` uses. The rest are in `firesteel._torch`.

Importing this loads Dynamo, as importing `functorch.compile` does: fake tensors cannot run without it.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch._decomp import decomposition_table, get_decompositions
from torch._functorch import config
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_transforms
from torch._higher_order_ops.auto_functionalize import auto_functionalized, can_auto_functionalize
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo
from torch.utils import _device
from torch.utils import _pytree as pytree

__all__ = [
    "BackwardCFunction",
    "auto_functionalized",
    "can_auto_functionalize",
    "config",
    "decomposition_table",
    "get_decompositions",
    "outside_transforms",
]

DATA_DEPENDENT = (GuardOnDataDependentSymNode, DataDependentOutputException)
with_torch_function = torch._C._EnableTorchFunction
without_torch_function = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
without_proxies = proxy_tensor.disable_proxy_modes_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
count_function_modes = torch._C._len_torch_function_stack
RECURRENT = {getattr(torch, cell): cell for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOK_TABLES = ("_backward_hooks", "_backward_pre_hooks")
# The generator that `checkpoint` steps before and after its function.
CHECKPOINT_STEPS = next(
    name
    for name in ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")
    if hasattr(torch.utils.checkpoint, name)
)


def function_modes() -> tuple[Any, ...]:
    """The device of each `with torch.device(...)` in force, and `None` for any other torch function mode."""
    modes = torch.overrides._get_current_function_mode_stack()
    return tuple(mode.device if isinstance(mode, _device.DeviceContext) else None for mode in modes)


def function_mode(kind: type) -> Any:
    return next((mode for mode in torch.overrides._get_current_function_mode_stack() if type(mode) is kind), None)


def with_autograd() -> Any:
    """Undoes, for a while, that a compiled program runs its library calls below autograd."""
    key, keys = torch._C.DispatchKey, torch._C.DispatchKeySet
    autograd = keys(key.ADInplaceOrView) | keys(key.AutogradOther) | keys(key.AutogradFunctionality)
    excluded = torch._C._dispatch_tls_local_exclude_set()
    if not torch.is_inference_mode_enabled():
        excluded = excluded - autograd - keys(key.AutogradNestedTensor)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def is_boxed(function: object) -> bool:
    return bool(getattr(function, "_boxed_call", False))


def mark_boxed(function: Any) -> Any:
    function._boxed_call = True
    return function


def open_container(value: Any) -> tuple[list[Any], Any, Callable[[list[Any]], Any]] | None:
    """The children of a node that pytree knows, what else describes it, and how to make another like it."""
    definition = pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
    if definition is None:
        return None
    children, context = definition.flatten_fn(value)
    return list(children), context, lambda items: definition.unflatten_fn(items, context)


# Autograd


def function_of(ctx: Any) -> Any:
    return ctx._forward_cls


def sets_up_apart(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


def checkpoint_result() -> Any:
    """What the function gave, when the generator of a checkpoint asks in its second step."""
    return sys._getframe(2).f_locals.get("ret")


@contextlib.contextmanager
def without_fused_recurrence() -> Iterator[None]:
    """Recurrent layers run a step at a time. Their fused operators keep a workspace that fake tensors cannot size."""
    backends = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(backends[0])
        torch._C._set_cudnn_enabled(backends[1])


# FX


def trace_to_fx(function: Callable[[], Any], decompositions: Any) -> torch.fx.GraphModule:
    tracer = proxy_tensor.make_fx(function, decompositions, _error_on_data_dependent_ops=False)
    return tracer()


def _tracer() -> Any:
    mode = proxy_tensor.get_proxy_mode()
    assert mode is not None
    return mode.tracer


def graph_in_progress() -> Graph:
    graph: Graph = _tracer().graph
    return graph


def add_node(kind: str, target: Any, args: Sequence[Any], value: Any) -> Node:
    """Adds a node to the graph in progress without running it. `value` is its result from now on."""
    tracer = _tracer()
    proxy = tracer.create_proxy(kind, target, pytree.tree_map(tracer.unwrap_proxy, tuple(args)), {})
    proxy_tensor.track_tensor_tree(value, proxy, constant=None, tracer=tracer)
    proxy.node.meta.setdefault("val", value)
    node: Node = proxy.node
    return node


def call_with_lists(graph: Graph, names: list[str], inputs: Any, outputs: Any) -> None:
    """Makes a graph take and return nested lists, as a joint graph does."""
    graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(names, pytree.tree_structure(inputs), pytree.tree_structure(outputs))))


def is_proxy_tracing() -> bool:
    return proxy_tensor.get_proxy_mode() is not None


def swap_decompositions(table: Any) -> Any:
    return proxy_tensor.decompose(table)


def mode_of(values: Sequence[Any]) -> FakeTensorMode | None:
    return next((value.fake_mode for value in values if hasattr(value, "fake_mode")), None)


@contextlib.contextmanager
def lenient(mode: FakeTensorMode) -> Iterator[None]:
    """Lets fake tensors meet real ones and give numbers, as compilers and exported graphs expect."""
    before = mode.allow_non_fake_inputs, mode.allow_scalar_outputs
    mode.allow_non_fake_inputs = mode.allow_scalar_outputs = True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs, mode.allow_scalar_outputs = before


def compiling(mode: FakeTensorMode) -> Any:
    """The context in which compilers such as Inductor look for the fake mode and its symbols."""
    context = torch._guards.TracingContext.try_get()
    return torch._guards.tracing(
        context if context and context.fake_mode is mode else torch._guards.TracingContext(mode)
    )


def is_inductors(compiler: object) -> bool:
    function = getattr(compiler, "func", compiler)
    return str(getattr(function, "__module__", "")).startswith("torch._inductor")


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    """The operators that Inductor has no lowering for. Only a user who has passed its compiler gets here."""
    return dict(sys.modules["torch._inductor.decomposition"].select_decomp_table())


def is_from_dynamo(module: object) -> bool:
    graph = getattr(module, "graph", None)
    if not isinstance(graph, Graph) or torch._guards.TracingContext.try_get() is None:
        return False
    return all("grapharg" in node.meta for node in graph.find_nodes(op="placeholder")) and hasattr(
        module, "_param_name_to_source"
    )


def copy_calling_convention(source: Graph, target: Graph) -> None:
    target.set_codegen(source._codegen)
