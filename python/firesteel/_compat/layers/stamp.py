"""Adds a copy of a template's nodes to Dynamo's graph, for a call of another layer."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.source import Source
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import GraphArg, SourcelessBuilder, wrap_fx_proxy
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel._compat.capture import LAYER
from firesteel._compat.layers.observation import Hole, last_node, nodes_after
from firesteel._compat.layers.template import Failures, Template, has_notes, is_tree
from firesteel._compat.layers.variables import (
    MISSING,
    Call,
    Declined,
    Frame,
    TensorType,
    are_interchangeable,
    fake_of,
    flatten,
    node_of,
    rebased,
)


class Diverged(Exception):
    """A hole has done otherwise than in the template, and half of a copy is in the graph."""


class Stamp:
    def __init__(self, template: Template, call: Call, frame: Frame, parts: list[Any]) -> None:
        self._template, self._call, self._frame, self._parts = template, call, frame, parts
        self._sources: dict[Source, Source] = {template.layer.source: call.layer.source}
        self._nodes: dict[Node, Node] = {}
        self._variables: dict[Node, Any] = {}
        """By the template's nodes."""
        self._variables_by_fake: dict[int, Any] = {}
        self._paths = [it.get_nn_module_stack_source().name for it in (template.layer, call.layer)]

    @staticmethod
    def prepare(template: Template, call: Call, frame: Frame) -> Stamp | None:
        """None unless tracing the call would give the template's nodes. It adds no calls to the graph."""
        parts = template.likeness.parts(call.layer.value)
        if parts is None or not is_tree(parts):
            return None
        others = {id(part) for part, first in zip(parts, template.parts, strict=True) if part is not first}
        if not (others.isdisjoint(template.shared) and frame.written.keys().isdisjoint(map(id, parts))):
            return None
        stamp, seen = Stamp(template, call, frame, parts), template.seen
        arguments = flatten((tuple(call.args), call.kwargs))
        if not stamp._bind((seen.leaves, seen.nesting), arguments, seen.types):
            return None
        new = [it for node, it in stamp._variables.items() if stamp._nodes[node] is not node]
        if any(it in frame.output.side_effects.store_attr_mutations for it in new):
            return None
        reals = map(frame.value_of, new)
        is_plain = not any(real is not MISSING and has_notes(real) for real in reals)
        is_pinned = all(stamp._nodes[node] is node for node in template.pinned)
        return stamp if is_plain and is_pinned and stamp._bind_known_tensors() else None

    def _bind(self, first: Any, given: Any, types: dict[Node, TensorType]) -> bool:
        """Pairs the template's tensors with those given, one to one. All else must be equal."""
        if first[1] != given[1]:
            return False
        for old, new in zip(first[0], given[0], strict=True):
            if TensorVariable not in (type(old), type(new)):
                if not are_interchangeable(old, new):
                    return False
            elif type(old) is not type(new) or not self._bind_tensor(node_of(old), new, types[node_of(old)]):
                return False
        return True

    def _bind_tensor(self, first: Node, variable: Any, expected: TensorType) -> bool:
        node = node_of(variable)
        if first in self._nodes or any(node is node_of(it) for it in self._variables.values()):
            return self._nodes.get(first) is node
        try:
            is_like = expected.is_like(TensorType.of(fake_of(node)))
        except Declined:
            return False
        self._nodes[first], self._variables[first] = node, variable
        self._variables_by_fake[id(fake_of(first))] = variable
        return is_like

    def _bind_known_tensors(self) -> bool:
        """Those of the layer's tensors that Dynamo has met before are arguments of the graph already."""
        tx = self._call.tx
        for first, place in self._template.tensors.items():
            if (real := self._parts[place]) in tx.output.side_effects:
                variable = VariableTracker.build(tx, real, self._source_for(first)).realize()
                if type(variable) is not TensorVariable:
                    return False
                if not self._bind_tensor(first, variable, TensorType.of(fake_of(first))):
                    return False
        return True

    def _source_for(self, first: Node) -> Source:
        return rebased(first.meta["grapharg"].source, self._sources)

    def apply(self, failed: Failures) -> Any:
        """The variable for the call's result."""
        template, frame = self._template, self._frame
        template.guard(self._call.layer.source, failed)
        for first, place in template.tensors.items():
            if first not in self._nodes:
                self._nodes[first] = self._placeholder(first, self._parts[place])
        start, holes = last_node(frame), list(template.seen.holes)
        for first in [template.seen.start, *template.nodes]:
            if first is not template.seen.start and first not in template.in_holes:
                self._copy(first)
            while holes and (holes[0].after is first or holes[0].after.op == "placeholder"):
                self._fill(holes.pop(0))
        frame.stamps += 1
        for node in template.nodes:
            node.meta.setdefault(LAYER, -frame.stamps)
        for node in nodes_after(start):
            node.meta[LAYER] = frame.stamps
        return self._built(template.result)

    def _placeholder(self, first: Node, real: torch.Tensor) -> Node:
        """It shares the template's fake, and the guard on the layer covers it. Dynamo takes ten times as long."""
        source, known = self._source_for(first), self._frame.placeholders
        if source not in known:
            name, fake = re.sub("[^a-zA-Z0-9]+", "_", source.name), fake_of(first)
            known[source] = self._frame.output.root_tracer.create_graph_input(
                name, type(real), fake, source=source
            ).node
            known[source].meta["grapharg"] = GraphArg(source, real, False, fake)
        return known[source]

    def _copy(self, first: Node) -> None:
        if isinstance(fake_of(first), torch.SymFloat) and self._nodes.keys().isdisjoint(first.all_input_nodes):
            return  # A float from outside is read once, which gives it its symbol.
        args, kwargs = map_arg((first.args, first.kwargs), lambda node: self._nodes.get(node, node))
        node = self._frame.output.graph.create_node(first.op, first.target, args, kwargs, first.name, first.type)
        node.meta = first.meta.copy()
        if modules := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {key: (it.replace(*self._paths), cls) for key, (it, cls) in modules.items()}
        self._nodes[first] = node

    def _fill(self, hole: Hole) -> None:
        leaves, nesting = hole.arguments
        args, kwargs = nesting.unflatten([self._variable(leaf) for leaf in leaves])
        tx = self._call.tx
        args = [SourcelessBuilder.create(tx, it) for it in args]
        kwargs = {name: SourcelessBuilder.create(tx, it) for name, it in kwargs.items()}
        try:
            results = flatten(tx.inline_user_function_return(hole.function, args, kwargs))
        except (exc.Unsupported, exc.ObservedException) as error:
            raise Diverged from error
        if not self._bind(hole.results, results, hole.types):
            raise Diverged

    def _built(self, flat: tuple[list[Any], Any]) -> Any:
        return SourcelessBuilder.create(self._call.tx, flat[1].unflatten([self._variable(leaf) for leaf in flat[0]]))

    def _variable(self, leaf: Any) -> Any:
        tx = self._call.tx
        if leaf.source in self._template.indices:
            source = rebased(leaf.source, self._sources)
            return VariableTracker.build(tx, self._frame.value_at(source), source)
        if type(leaf) is not TensorVariable or (first := node_of(leaf)) not in self._nodes:
            return leaf
        if first not in self._variables:
            # An operator that writes in place, or does nothing, gives its operand's own fake.
            same = self._variables_by_fake.get(id(fake_of(first)))
            fake = fake_of(node_of(same)) if same is not None else self._template.types[first].new_fake(tx.fake_mode)
            proxy = torch.fx.Proxy(self._nodes[first], tx.output.root_tracer)
            del proxy.node.meta["example_value"]
            self._variables[first] = wrap_fx_proxy(tx, proxy, example_value=fake)
            self._variables_by_fake.setdefault(id(fake_of(first)), self._variables[first])
        return self._variables[first]
