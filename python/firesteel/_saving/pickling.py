"""Pickles Dynamo's graph, with as much of its fake tensors as decides where it is cut.

Saved files name the functions here that begin with `_load`, so those keep their names and arguments.
"""

import functools
import io
import operator
import pickle
import pkgutil
import sys
import types
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from firesteel import _compat, _core
from firesteel._record.block import source_line
from firesteel._record.nodes import example, higher_order_name
from firesteel._values import SYMBOLIC, storages

_KEPT_NOTES = ("custom", "grapharg", "firesteel_")


def dumps(value: Any) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        line = pickler.node and source_line(pickler.node)
        raise _core.Unsupported(
            f"firesteel cannot save this graph: {error}" + (f"\n  {line}" if line else "")
        ) from error
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.node: Node | None = None
        self._outlines: dict[int, _Call] = {}
        self._storages: dict[frozenset[int], _Call] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Call):
            return value.func, value.args
        if isinstance(value, Graph):
            return Graph, ()
        if isinstance(value, Node):
            return self._reduce_node(value)
        if isinstance(value, GraphModule):
            paths = {node.target for node in value.graph.nodes if node.op in ("get_attr", "call_module")}
            held = {path: operator.attrgetter(path)(value) for path in paths}
            # In order, each node finds its operands pickled already, so that a long graph takes no recursion.
            return _load_module, (held, list(value.graph.nodes), _compat.notes_for_checkpoint(value))
        if isinstance(value, torch.nn.Module) or (isinstance(value, torch.Tensor) and value.requires_grad):
            raise TypeError(f"it holds a {type(value).__name__} that would be loaded as a copy; pass it as an argument")
        if home := _compat.home_of_operator(value):
            return _load_operator, home
        if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)) and value is not _load_function:
            module, name = value.__module__, value.__name__
            if value.__qualname__ != name and getattr(sys.modules.get(module), name, None) is value:
                return _load_function, (module, name)
        return _compat.reduce_by_value(value)

    def _reduce_node(self, node: Node) -> tuple[Any, ...]:
        self.node = node
        notes = {key: note for key, note in node.meta.items() if key.startswith(_KEPT_NOTES)}
        notes[_compat.RECORDS_GRAD] = notes.get(_compat.RECORDS_GRAD) == id(node.graph)
        notes["example_value"] = self._outline(example(node))
        if line := source_line(node):
            notes["stack_trace"] = line.as_stack_trace()
        is_launch = higher_order_name(node) == _compat.TRITON_LAUNCH
        kwargs = _compat.triton_launch_by_name(node.kwargs) if is_launch else node.kwargs
        return _load_node, (node.graph, node.op, node.target, node.args, kwargs, node.name, notes, is_launch)

    def _outline(self, value: Any) -> Any:
        """What stands for a node's example value: the same kinds, identities, shared memory and histories."""
        if isinstance(value, (list, tuple)):
            return list(map(self._outline, value))
        if isinstance(value, SYMBOLIC):
            kind = ("int", "float", "bool")[SYMBOLIC.index(type(value))]
            return _Call(_load_number, kind, repr(_compat.hint(value)) if _compat.expression(value).is_number else None)
        if isinstance(value, torch.Tensor):
            memory = self._storages.setdefault(frozenset(storages(value) or [id(value)]), _Call(_load_storage))
            history = _compat.version_of(value), value.requires_grad, value.is_leaf, _compat.is_view(value)
            is_parameter = isinstance(value, torch.nn.Parameter)
            outline = _Call(_load_tensor, None if _core.is_wrapper(value) else memory, *history, is_parameter)
            return self._outlines.setdefault(id(value), outline)
        if not _compat.pytree.tree_is_leaf(value):
            return dict(enumerate(map(self._outline, _compat.pytree.tree_leaves(value))))
        return value if value is None or isinstance(value, (int, float)) else ...


class _Call(functools.partial[Any]):
    """Is unpickled as its result."""


def _load_module(held: dict[str, Any], nodes: list[Node], notes: dict[str, Any]) -> GraphModule:
    module = _compat.module_without_code(held, nodes[0].graph)
    module.meta.update(notes)
    return module


def _load_node(
    graph: Graph, op: str, target: Any, args: Any, kwargs: Any, name: str, notes: dict[str, Any], is_launch: bool
) -> Node:
    node = graph.create_node(op, target, args, _compat.triton_launch_by_position(kwargs) if is_launch else kwargs, name)
    node.meta = notes | {_compat.RECORDS_GRAD: id(graph) if notes[_compat.RECORDS_GRAD] else None}
    return node


def _load_operator(module: str, path: str) -> Any:
    try:
        return _compat.operator_at(module, path)
    except AttributeError:
        raise ImportError(f"the operator {path} is not defined") from None


def _load_function(module: str, name: str) -> Any:
    return pkgutil.resolve_name(f"{module}:{name}")


def _load_number(kind: str, constant: str | None) -> Any:
    return _compat.some_symbolic_number(kind, constant)


def _load_storage() -> torch.Tensor:
    return torch.empty(1, dtype=torch.float32, device="meta")


def _load_tensor(
    memory: Any, version: int, requires_grad: bool, is_leaf: bool, is_view: bool, is_parameter: bool
) -> torch.Tensor:
    if memory is None:
        tensor: torch.Tensor = _compat.SomeWrapper()
    elif is_parameter:
        tensor = torch.nn.Parameter(memory.data, requires_grad=False)
    else:
        tensor = memory.data.requires_grad_(not is_leaf)
        tensor = tensor.view(1) if is_view else tensor if is_leaf else _compat.UNSAFE_VIEW(tensor, [1])
    _compat.set_version(tensor, version)
    return tensor.requires_grad_() if requires_grad else tensor
