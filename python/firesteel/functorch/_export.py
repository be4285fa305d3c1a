"""Turns our pure graphs into FX graphs, by running them on fake tensors while `make_fx` watches.

`crates/export` has made them legal for ATen, provided that each tensor is kept in the layout that its type has.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from firesteel import _compat, _core
from firesteel._compat import FakeTensorMode, pytree
from firesteel._core import Graph, Node, Operator, Type, Unsupported, describe_named
from firesteel._options import torch_version
from firesteel._record.obstacles import SourceLine
from firesteel._run.operators import callee
from firesteel._values import SYMBOLIC, leaves, tensors_in
from firesteel.functorch import _fx
from firesteel.functorch._custom import seal

_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"


def export(mode: FakeTensorMode, decompositions: Any, body: Callable[[Exporter], Sequence[Any]]) -> fx.Graph:
    """The graph of what `body` does. It makes its own placeholders."""
    exporter = Exporter()
    with _compat.lenient(mode), mode, _compat.python_dispatcher(), _compat.without_autocast(), torch.no_grad():
        graph = _compat.trace_to_fx(lambda: list(body(exporter)), decompositions).graph
    _fx.lead_with(graph, _fx.placeholders(graph))
    return graph


class Exporter(_core.Exporter):
    _last: fx.Node | None = None

    def placeholder(self, name: str, value: Any) -> Any:
        _compat.add_node("placeholder", name, (), value)
        return value

    def dense(self, ty: Type) -> Tensor:
        """A fake tensor that no node has made."""
        if ty.order is None:
            raise Unsupported("a sparse gradient is not passed to a user's compiler")
        sizes = self.sizes(ty)
        with _compat.without_proxies():
            return torch.empty_permuted(sizes, ty.order, dtype=ty.dtype, device=ty.device)

    def add(self, graph: Graph, inputs: list[Tensor], meta: dict[str, Any], tables: Mapping[Any, Any]) -> list[Any]:
        """The results of the graph. Each FX node gets `meta`. `tables` has the decompositions of some lines."""

        def add_node(node: Node, args: list[Any]) -> list[Any]:
            with _compat.swap_decompositions(tables[node.line]) if node.line in tables else contextlib.nullcontext():
                results = self._call(node, args)
            results = [_admit(node, ty, it) if ty else it for ty, it in zip(node.types, results, strict=False)]
            self._annotate({**meta, **_meta_of(node)})
            return results

        self._annotate(meta)
        return self.run(graph, inputs, add_node)

    def _annotate(self, meta: dict[str, Any]) -> None:
        """Adds `meta` to the nodes that were made since the last call."""
        nodes = reversed(_compat.proxy_mode().tracer.graph.nodes)
        newest = node = next(iter(nodes), None)
        while node is not None and node is not self._last and node.op != "root":
            if node.op != "placeholder":
                node.meta.update(meta)
                if isinstance(node.meta.get("val"), SYMBOLIC) and node.target is not _compat.READ_ITEM:
                    node.meta.pop(_fx.KEPT, None)
            node = node.prev
        self._last = newest

    def _call(self, node: Node, args: list[Any]) -> list[Any]:
        if node.op == "firesteel.lay_out":
            return args
        if node.op == "firesteel.call" and node.writes:
            return self._opaque(node, functools.partial(_on_copies, args[0], node.writes), args[1:])
        if node.op == "firesteel.call":
            # A user's graphs are never differentiated, so they can do without the Python call of a seal.
            return [seal(*args[1:])] if args[0] is seal else self._opaque(node, args[0], args[1:])
        operator, types = describe_named(node.op), list(filter(None, node.types))
        if node.op == "aten.clone.default":
            return [copy_in_order(args[0], types[0].order)]
        if torch_version() < (2, 16) and (held := [at for at, arg in enumerate(args) if type(arg) is torch.Generator]):
            # Older graphs cannot hold a generator.
            generator, call = args.pop(at := held[0]), functools.partial(_on_copies, operator, node.writes)
            return self._opaque(node, lambda *rest: call(*rest[:at], generator, *rest[at:]), args)
        if node.writes:
            return self._functional(node, operator, args)
        if "upsample_" in node.op and operator.op not in _compat.decompositions_in_force():
            # `make_fx` would decompose it unasked, and might pick other pixels than eager does.
            _compat.add_node("call_function", operator.op, args, result := self.dense(types[0]))
            return [result]
        if node.op == _ATTENTION:
            # PyTorch's decomposition gives the weights in the place of the statistics, which a backward needs.
            with _compat.swap_decompositions({}) if node.is_output[1] else contextlib.nullcontext():
                output, second = _invoke(operator, args)
            return [output, second] if second.dim() < output.dim() else [output]
        if operator.op is _compat.ASSERT_SCALAR and args[0] is False:
            # A missing derivative, which is an error only in a pass that reaches it.
            _compat.add_node("call_function", _compat.ASSERT_SCALAR, args, None)
            return []
        result = _invoke(operator, args)
        if operator.op is _compat.ASSERT_SCALAR and isinstance(args[0], torch.SymBool):
            _compat.assume(args[0])
        return leaves(result)

    def _opaque(self, node: Node, function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
        def call_python(*args: Any) -> list[Any]:
            return leaves(function(*args))

        results = [self.dense(ty) for ty in node.types if ty]
        _compat.add_node("call_function", call_python, args, results)
        return results

    def _functional(self, node: Node, operator: Operator, args: list[Any]) -> list[Any]:
        """A call that works on private copies of the operands that it writes to."""
        if twin := operator.functional_form():
            return leaves(_invoke(twin, args))
        if functional := _compat.functional_form(operator.op):
            results = functional(**dict(zip(operator.names, args, strict=False)))
            returned = len(operator.fresh_results)
            return leaves(results[:returned]) + tensors_in(results[returned:])
        return self._opaque(node, functools.partial(_on_copies, operator, node.writes), args)


def _admit(node: Node, ty: Type, result: Any) -> Any:
    if result is None:
        raise Unsupported(f"{node.op} gives no tensor on fake tensors where the real one does")
    if result.dim() != ty.rank:
        raise Unsupported(f"a decomposition of {node.op} gives {result.dim()} dimensions, and not {ty.rank}")
    result = result if result.dtype is ty.dtype else result.to(ty.dtype)
    with _compat.without_proxies():
        is_right = (not node.op.startswith("firesteel.") and describe_named(node.op).is_view) or ty.is_layout_of(result)
    return result if is_right else copy_in_order(result, ty.order)


def _meta_of(node: Node) -> dict[str, Any]:
    meta: dict[str, Any] = {}
    if node.line:
        meta["stack_trace"] = SourceLine(*node.line).as_stack_trace()
    if node.is_kept:
        meta[_fx.KEPT] = True
    if node.is_checkpointed:
        meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}
    return meta


def _invoke(operator: Operator, args: Sequence[Any]) -> Any:
    return operator.run(args, callee(operator, [isinstance(arg, (int, float, complex, *SYMBOLIC)) for arg in args]))


def _on_copies(target: Operator | Callable[..., Any], writes: list[int], *args: Any) -> list[Any]:
    flat, structure = pytree.tree_flatten(args)
    operands = [at for at, leaf in enumerate(flat) if isinstance(leaf, Tensor)]
    copies = [flat[operands[at]].clone() for at in writes]
    for at, copy in zip(writes, copies, strict=True):
        flat[operands[at]] = copy
    args = pytree.tree_unflatten(flat, structure)
    results = tensors_in(_invoke(target, args) if isinstance(target, Operator) else target(*args))
    return [result for result in results if not any(result is copy for copy in copies)] + copies


def copy_in_order(tensor: Tensor, order: list[int] | None) -> Tensor:
    if order is None or tensor.layout is not torch.strided:
        return tensor.clone()
    if order == sorted(order):
        return tensor.clone(memory_format=torch.contiguous_format)
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse)
