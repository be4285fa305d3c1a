"""Notes what Dynamo reads and writes while it traces a layer."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.iter import IteratorVariable
from torch.fx import Node

from firesteel._compat.layers.variables import (
    MISSING,
    Call,
    Declined,
    Frame,
    TensorType,
    ambient,
    are_interchangeable,
    fake_of,
    flatten,
    is_constant,
    last_name,
    node_of,
)


class Hole(NamedTuple):
    """A call of a method of one of the layer's arguments, such as a KV cache. Dynamo traces it for each layer."""

    function: Any
    arguments: tuple[list[Any], Any]
    results: tuple[list[Any], Any]
    types: dict[Node, TensorType]
    """Those of the tensors among both, at the time."""
    after: Node
    nodes: list[Node]


class Observation:
    def __init__(self, call: Call, frame: Frame, with_holes: bool) -> None:
        self.call, self.frame, self.is_spoiled, self.is_in_hole = call, frame, False, False
        self.containers: list[Any] = []
        self.leaves, self.nesting = flatten((tuple(call.args), call.kwargs), self.containers)
        self.types = self._types(self.leaves)
        self.pushed: list[Any] = []
        """All that the layer's code has had on its stack, outside its holes."""
        self.nonlocals: list[Any] = []
        """Those that it has loaded from globals and from closures."""
        self.holes: list[Hole] = []
        self.written_in_holes: list[Any] = []
        self._pushed_in_holes: set[int] = set()
        self._overwritten: dict[tuple[int, str | None], tuple[Any, Any]] = {}
        """For each write to something older than the call: its variable, and the attribute's earlier one."""
        others = [leaf for leaf in self.leaves if type(leaf) is not TensorVariable]
        self.held = self._reachable([others, list(frame.written.values())])
        """What the layer can reach other than as a tensor argument or from outside the frame."""
        self._receivers = {id(leaf) for leaf in others if with_holes and type(leaf) is UserDefinedObjectVariable}
        self.guards_before, self._state_before = set(frame.output.guards), self._state()
        self.start = last_node(self.frame)

    def _types(self, leaves: list[Any]) -> dict[Node, TensorType]:
        try:
            nodes = [node_of(leaf) for leaf in leaves if type(leaf) is TensorVariable]
            return {node: TensorType.of(fake_of(node)) for node in nodes}
        except Declined:
            self.is_spoiled = True
            return {}

    def _reachable(self, roots: list[Any]) -> dict[int, Any]:
        found: dict[int, Any] = {}
        attributes, seen = self.frame.output.side_effects.store_attr_mutations, {}  # type: ignore[var-annotated]

        def note(variable: Any) -> None:
            found[id(variable)] = variable
            roots.append(attributes.get(variable))

        while roots:
            VariableTracker.visit(note, roots.pop(), seen)
        return found

    def _state(self) -> Any:
        """What a layer may change without a node or a write to show it."""
        output, environment = self.frame.output, self.frame.output.shape_env
        logs = output.random_calls, output.side_effects.tensor_hooks, output.backward_state, output.root_tx.debug_locals
        counters = environment.unbacked_symint_counter, environment.unbacked_symfloat_counter
        return ambient(self.call.tx), list(map(len, (*logs, output.side_effects.save_for_backward))), repr(counters)

    def has_left_all_as_it_was(self) -> bool:
        types = self._types(self.leaves)
        is_same = types.keys() == self.types.keys() and all(it.is_like(types[node]) for node, it in self.types.items())
        is_hidden = self._pushed_in_holes.isdisjoint(written for written, _ in self._overwritten)
        # These advance without a write.
        older = (it.unwrap() for it in self.pushed if it.source or id(it.unwrap()) in self.held)
        if any(issubclass(type(it), (IteratorVariable, LocalGeneratorObjectVariable)) for it in older):
            return False
        return is_same and is_hidden and not (self.is_spoiled or self.changed()) and self._state() == self._state_before

    def touched(self) -> dict[int, Any]:
        """By id, each variable that it may have read."""
        found: dict[int, Any] = {}
        VariableTracker.visit(lambda it: found.setdefault(id(it), it), [self.pushed, self.leaves])
        return found

    def changed(self) -> list[Any]:
        """The older variables that it has written to, unless it has put the old value back."""
        return [
            it for (_, name), (it, old) in self._overwritten.items() if not (name and self._has_again(it, name, old))
        ]

    def _has_again(self, owner: Any, name: str, old: Any) -> bool:
        now = self.frame.output.side_effects.store_attr_mutations.get(owner, {}).get(name)
        if now is None or old is not None:
            return now is not None and are_interchangeable(now, old)
        real = inspect.getattr_static(self.frame.value_of(owner), name, MISSING)
        if now.source is None:
            return is_constant(now.realize()) and now.value is real
        return real is not MISSING and last_name(now.source) == name and self.frame.value_at(now.source) is real

    def note_write(self, variable: Any, name: str | None) -> None:
        if self.is_in_hole:
            self.written_in_holes.append(variable)
        elif type(variable) is TensorVariable:
            self.is_spoiled = True
        elif variable.source or id(variable) in self.held or id(variable) in map(id, self.containers):
            old = self.frame.output.side_effects.store_attr_mutations.get(variable, {}).get(name)
            self._overwritten.setdefault((id(variable), name), (variable, old))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        push, inline = InstructionTranslatorBase.push, InstructionTranslatorBase.inline_user_function_return

        def watched_push(tx: Any, variable: Any) -> None:
            push(tx, variable)
            if variable is None:
                return
            if self.is_in_hole:
                self._pushed_in_holes.add(id(variable.unwrap()))
                return
            self.pushed.append(variable)
            opname, name = tx.current_instruction.opname, tx.current_instruction.argval
            if opname == "LOAD_GLOBAL" or (opname == "LOAD_DEREF" and tx.symbolic_locals[name].source):
                self.nonlocals.append(variable)

        def watched_inline(tx: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
            if self.is_in_hole or not (
                args and id(args[0].unwrap()) in self._receivers and self._may_be_hole(function)
            ):
                return inline(tx, function, args, kwargs, *rest, **options)
            arguments, after = flatten((tuple(args), kwargs)), last_node(self.frame)
            types, self.is_in_hole = self._types(arguments[0]), True
            was_spoiled, self.is_spoiled = self.is_spoiled, True  # It stays so if the method raises.
            try:
                result = inline(tx, function, args, kwargs, *rest, **options)
            finally:
                self.is_in_hole = False
            self.is_spoiled, results = was_spoiled, flatten(result)
            self.holes.append(
                Hole(function, arguments, results, self._types(results[0]) | types, after, nodes_after(after))
            )
            return result

        with patch.multiple(InstructionTranslatorBase, push=watched_push, inline_user_function_return=watched_inline):
            yield

    def _may_be_hole(self, function: Any) -> bool:
        output = self.frame.output
        is_as_at_entry = output.current_tracer is output.root_tracer and ambient(self.call.tx) == self._state_before[0]
        return is_as_at_entry and not function.get_name().startswith("__getattr")


def last_node(frame: Frame) -> Node:
    node: Node = frame.output.graph._root.prev
    return node


def nodes_after(start: Node) -> list[Node]:
    nodes = []
    while (start := start.next).op != "root":
        nodes.append(start)
    return [node for node in nodes if node.op != "placeholder"]
