"""What Dynamo hands to a backend, and what it expects back."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

from firesteel._compat.progress import backend_being_served, is_serving_us, listen_to_dynamo

if TYPE_CHECKING:
    from torch.fx import GraphModule, Node

# Unlike `torch.compiler.disable`, it imports Dynamo only at the first call.
hidden_from_dynamo = torch._disable_dynamo


def dynamo_settings(**settings: object) -> Any:
    """A decorator that changes Dynamo's settings during each call."""
    import torch._dynamo

    return torch._dynamo.config.patch(settings)


@contextlib.contextmanager
def answering_for_dynamo(ops: Sequence[OpOverload], answer: Callable[..., Any]) -> Iterator[None]:
    """When Dynamo runs a node on fakes to learn its types, and that calls one of the composite `ops`,
    `answer(node, *args)` is asked before PyTorch's decomposition. It may return NotImplemented."""
    from torch._dynamo.utils import get_current_node

    def kernel(decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        node = get_current_node()
        result = NotImplemented if node is None or kwargs else answer(node, *args)
        return decomposition(*args, **kwargs) if result is NotImplemented else result

    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        for op in ops:
            ours = {key: functools.partial(kernel, op.py_kernels[key]) for key in keys if key in op.py_kernels}
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(patch.dict(op.py_kernels, ours))
            op._dispatch_cache.clear()
        yield


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def while_serving_us(context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Until its next reset, Dynamo is within `context()` whenever it compiles for a backend of ours."""
    listen_to_dynamo(*_listeners(context))


@functools.cache
def _listeners(context: Callable[[], Any]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    stack = contextlib.ExitStack()
    return lambda _: is_serving_us() and stack.enter_context(context()), lambda _: stack.close()


def activation_memory_budget() -> object:
    from torch._functorch import config

    return config.activation_memory_budget


def region_memory_budgets(module: GraphModule) -> list[float]:
    """The fractions that `torch.autograd.graph.region_activation_memory_budget` has left on the nodes."""
    notes = (node.meta.get("custom") or {} for node in module.graph.nodes)
    return [fraction for note in notes if (fraction := note.get("_region_activation_memory_budget")) is not None]


def checkpoint_policy(body: Sequence[Node]) -> Callable[..., Any] | None:
    """The function that tells the checkpoint with these nodes what to save, if it is selective."""
    module = body[0].graph.owning_module if body else None
    contexts = module.meta.get("_checkpoint_context_fn") if module is not None else None
    return getattr(contexts()[0], "policy_fn", None) if contexts else None


def dynamo_fake_mode() -> FakeTensorMode | None:
    """The mode that Dynamo keeps for its backend. Guards made under it become Dynamo's own."""
    context = torch._guards.TracingContext.try_get()
    mode = context and context.fake_mode
    return mode if isinstance(mode, FakeTensorMode) else None


def dynamo_fakes(mode: FakeTensorMode, module: GraphModule, examples: Sequence[Any]) -> list[Any]:
    """Fakes for the arguments of Dynamo's graph, with Dynamo's symbols."""
    contexts = torch._guards.TracingContext.get().tensor_to_context
    fakes = []
    for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        if isinstance(example, (list, tuple)):
            # Compiled autograd passes its tensors so, and they would be taken for constants.
            raise NotImplementedError("an argument is a list")
        if not isinstance(example, torch.Tensor):
            fakes.append(node.meta.get("example_value", example))
        elif (context := contexts.get(example)) is not None:
            fakes.append(mode.from_tensor(example, symbolic_context=context, source=context.tensor_source, trace=False))
        elif type(example) is torch.nn.Parameter and example.is_contiguous() and not example.storage_offset():
            fakes.append(_fake_parameter(mode, example))
        else:
            fakes.append(mode.from_tensor(example, static_shapes=True))
    return fakes


def _fake_parameter(mode: FakeTensorMode, real: torch.Tensor) -> torch.Tensor:
    """Repeated layers have hundreds, and `from_tensor` takes ten times as long to learn that they are plain."""
    blank = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")
    fake: Any = mode.fake_tensor_converter.from_meta_and_device(mode, blank, real.device)
    fake._is_param = True
    return fake.requires_grad_(real.requires_grad)  # type: ignore[no-any-return]


def _output_for(module: GraphModule, backend: object) -> Any:
    """What writes the bytecode around the call of `module`, if Dynamo itself has given `backend` its own graph."""
    from torch._dynamo.symbolic_convert import tls

    output = getattr(getattr(tls, "current_tx", None), "output", None)
    return output if output and output.graph is module.graph and backend_being_served() is backend else None


def called_directly(module: GraphModule, backend: object, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, which hides from Dynamo by itself. Its first call takes Dynamo's `disable` from around it."""
    if not (output := _output_for(module, backend)):
        return compiled
    scope, name = output.global_scope, module.meta["backend_id"]

    def first(*args: Any) -> Any:
        if getattr(getattr(scope.get(name), "_torchdynamo_orig_callable", None), "__wrapped__", None) is compiled:
            scope[name] = compiled
        return compiled(*args)

    first.__wrapped__ = compiled  # type: ignore[attr-defined]
    return first


def sizes_passed_apart(module: GraphModule, backend: object) -> dict[Node, tuple[Node, int]]:
    """The arguments that are a size of a tensor argument, each with that tensor and the dimension, if they may go."""
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    if not _output_for(module, backend):
        return {}
    arguments = {node: node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")}
    plain = (torch.Tensor, torch.nn.Parameter)
    tensors = {
        argument.source: node
        for node, argument in arguments.items()
        if type(argument.example) in plain or getattr(argument.example, "is_nested", False)
    }
    return {
        node: (tensors[source.base], source.idx)
        for node, argument in arguments.items()
        if isinstance(source := argument.source, TensorPropertySource) and source.prop is TensorProperty.SIZE
        if source.base in tensors and source.idx is not None
    }


def unspecialized_float(node: Node) -> torch.SymFloat | None:
    """Dynamo's symbol, if `node` reads a Python float that Dynamo passes as a tensor."""
    if node.op != "call_method" or node.target != "item":
        return None
    argument = node.all_input_nodes[0].meta.get("grapharg")
    value = node.meta.get("example_value")
    return value if argument and argument.pass_arg_as_tensor and isinstance(value, torch.SymFloat) else None


def stream_index(node: Node) -> int | None:
    """Where `external_object` finds the stream of the `with` block around `node`. Dynamo leaves no node for that."""
    return (node.meta.get("custom") or {}).get("stream")


def external_object(index: int) -> Any:
    """Dynamo passes streams and events beside a graph's arguments, in one table for the whole process."""
    from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

    return get_external_object_by_index(index)


def keeping_external_objects(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for a backward to call when the table of `external_object` has long been another graph's."""
    from torch._dynamo import graph_bytecode_inputs

    table: Any = graph_bytecode_inputs.index_to_external_object_weakref
    if not table:
        return function
    own = table.copy()
    alive = [own[index]() for index in range(len(own))]

    def install(entries: Any) -> None:
        table.clear()
        (table.update if isinstance(table, dict) else table.extend)(entries)

    def call(*args: Any, _alive: object = alive) -> Any:
        others = table.copy()
        install(own)
        try:
            return function(*args)
        finally:
            install(others)

    return call


def is_from_dynamo(module: Any) -> bool:
    return hasattr(module, "_param_name_to_source") and dynamo_fake_mode() is not None


def apply_default_device(module: GraphModule) -> None:
    """In torch 2.11, Dynamo leaves `arange`, `rand` and `tensor` to a mode that is off while we record."""
    from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr as set_aside
    from torch.utils._device import DeviceContext, _device_constructors

    modes = [*set_aside.stack, *torch.overrides._get_current_function_mode_stack()]
    devices = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
    if not devices:
        return
    factories = _device_constructors()
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function" and node.target in factories and node.kwargs.get("device") is None:
                    node.update_kwarg("device", devices[-1])
            part.recompile()
