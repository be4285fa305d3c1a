"""What `aot_compile` asks of a backend, and the parts of Dynamo's graphs that have no pickle of their own."""

from __future__ import annotations

import functools
import importlib
import io
import operator
import types
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule


def is_compiling_to_save(serializable: type) -> bool:
    """Whether `aot_compile` has called the backend. It then takes an instance of `serializable` as the result."""
    from torch._dynamo.aot_compile_types import SerializableCallable
    from torch._functorch import config

    SerializableCallable.register(serializable)
    return bool(config.force_autograd_cache and config.bundled_autograd_cache)


def mark_float_arguments(module: GraphModule) -> None:
    """Puts back what `unspecialized_float` reads. Dynamo has removed it before `aot_compile` calls the backend."""
    for node in module.graph.find_nodes(op="call_method", target="item"):
        argument, number = node.all_input_nodes[0], node.meta.get("example_value")
        symbol: Any = number.node if type(number) is torch.SymFloat else None
        sources = () if symbol is None else symbol.shape_env.var_to_sources.get(symbol._expr)
        if getattr(argument, "_dynamo_source", None) in (sources or ()):
            argument.meta["grapharg"] = types.SimpleNamespace(pass_arg_as_tensor=True)


def reduce_by_value(value: Any) -> Any:
    """As PyTorch pickles local functions, with their cells and code, in the rest of the file."""
    from torch._dynamo.aot_compile import AOTCompilePickler

    return AOTCompilePickler({}, io.BytesIO()).reducer_override(value)


def home_of_operator(op: Any) -> tuple[str, str] | None:
    """The module to import for an operator, and its path in `torch.ops`."""
    if isinstance(op, HigherOrderOperator):
        return type(op).__module__, f"{op.namespace}.{op.name()}"
    return ("torch", str(op)) if isinstance(op, (OpOverload, OpOverloadPacket)) else None


def operator_at(module: str, path: str) -> Any:
    importlib.import_module(module)
    return operator.attrgetter(path)(torch.ops)


def module_without_code(attributes: dict[str, Any], graph: Graph) -> GraphModule:
    """Its Python code is generated only if it is called."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(attributes, graph)


def notes_for_checkpoint(module: GraphModule) -> dict[str, Any]:
    """Those that `checkpoint_policy` reads."""
    return {key: note for key, note in module.meta.items() if key == "_checkpoint_context_fn"}


@functools.cache
def some_symbolic_number(kind: str, constant: str | None) -> Any:
    """A symbolic `int`, `float` or `bool` of no recording. One that has turned out to be constant is given as text."""
    import sympy
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    if kind == "float" and constant:
        return torch.SymFloat(SymNode(sympy.Float(float(constant)), ShapeEnv(), float, float(constant)))
    return getattr(ShapeEnv(), f"create_unbacked_sym{kind}")()


class SomeWrapper(torch.Tensor):
    """Stands for a tensor of any wrapper subclass."""

    __tensor_unflatten__ = None

    def __new__(cls) -> SomeWrapper:
        return torch.Tensor._make_wrapper_subclass(cls, (1,), device=torch.device("meta"))

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def triton_launch_by_name(call: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a launch, without their positions in tables that only this process has."""
    from torch._dynamo.aot_compile_types import _serialize_triton_kernel
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    kernel, constants = table.get_kernel(call["kernel_idx"]), table.get_constant_args(call["constant_args_idx"])
    return {**call, "kernel_idx": _serialize_triton_kernel(kernel), "constant_args_idx": constants}


def triton_launch_by_position(call: dict[str, Any]) -> dict[str, Any]:
    from torch._dynamo.aot_compile_types import _deserialize_triton_kernel
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    kernel = table.add_kernel(_deserialize_triton_kernel(call["kernel_idx"]))
    return {**call, "kernel_idx": kernel, "constant_args_idx": table.add_constant_args(call["constant_args_idx"])}
