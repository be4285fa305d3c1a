"""A traced layer as a pattern for others: its nodes, and all that another call must have in common with its call."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import Source
from torch._dynamo.variables import (
    CellVariable,
    NewGlobalVariable,
    PythonModuleVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import VariableTracker
from torch.fx import GraphModule, Node

from firesteel._compat.layers.observation import Observation, nodes_after
from firesteel._compat.layers.variables import (
    MISSING,
    SCALARS,
    Declined,
    TensorType,
    fake_of,
    flatten,
    is_constant,
    is_lazy,
    last_name,
    links,
    node_of,
)
from firesteel._compat.tensors import storage_id
from firesteel._core import Likeness

Failures = set[int]

_MEMBERS = ("_parameters", "_buffers", "_modules")
# Dynamo reads these of any module without the layer's code asking.
_ALWAYS_READ = {"training", *_MEMBERS, *(name for name in vars(torch.nn.Module()) if "ward_" in name)}


class Template:
    """Raises `Declined` for a layer that cannot be one."""

    def __init__(self, seen: Observation, result: Any) -> None:
        containers: list[Any] = []
        self.seen, self.layer, self.result = seen, seen.call.layer, flatten(result, containers)
        self.nodes = nodes_after(seen.start)
        self.in_holes = {node for hole in seen.holes for node in hole.nodes}
        self.copies: list[Source] = []
        given = {*seen.held, *map(id, seen.containers)}
        _require(all(id(it) not in given or type(it) is TupleVariable for it in containers))
        _require(seen.has_left_all_as_it_was() and all(map(self._can_copy, set(self.nodes) - self.in_holes)))
        self._find_reads()
        _require("grad" not in self._names and self._touched.keys().isdisjoint(map(id, seen.written_in_holes)))
        self._find_parts()
        self._find_inputs()
        self.types = {node: it for hole in seen.holes for node, it in hole.types.items()}
        self.types |= {node_of(it): TensorType.of(fake_of(node_of(it))) for it in self.result[0] if _is_tensor(it)}
        for leaf in [*self.result[0], *(leaf for hole in seen.holes for leaf in hole.arguments[0])]:
            self._check_escape(leaf)

    def is_own(self, source: Source | None) -> bool:
        return self.layer.source in links(source)

    def _can_copy(self, node: Node) -> bool:
        """An attribute of the graph may be something that the layer owns, unless it is a body."""
        attributes = self.seen.frame.output.nn_modules
        return (
            isinstance(attributes.get(node.target), GraphModule) if node.op == "get_attr" else node.op != "call_module"
        )

    def _find_reads(self) -> None:
        """Which attributes the trace depends on. An index that is only handed to a hole is none of them."""
        seen, nested = self.seen, set()
        self._touched = seen.touched()
        contents = [vars(it).get("items") for it in self._touched.values()]
        VariableTracker.visit(lambda it: nested.add(it.source), contents)
        uses = collections.Counter(it.source for it in seen.pushed)
        passed = [it.source for hole in seen.holes for it in hole.arguments[0] if _is_scalar(it)]
        self.indices = {it for it in passed if self.is_own(it) and uses[it] == passed.count(it) and it not in nested}
        guarded = (guard.originating_source for guard in set(seen.frame.output.guards) - seen.guards_before)
        sources = {link for source in {*uses, *guarded} - self.indices for link in links(source)}
        self._names = {name for source in sources if (name := last_name(source))} | _ALWAYS_READ

    def _find_parts(self) -> None:
        """An object that the trace may have reached other than through the layer must be the same in every layer."""
        seen, frame, module = self.seen, self.seen.frame, self.layer.value
        own = set(map(id, Likeness(module, self._names, set(), _kind_of).parts(module) or ()))
        reals = ((variable, frame.value_of(variable)) for variable in self._touched.values())
        foreign = [(it, real) for it, real in reals if not (id(real) in own and self.is_own(it.source))]
        arguments = set(map(id, seen.containers))
        self.held = {id(frame.value_of(variable.unwrap())) for variable in seen.nonlocals}
        for real in {id(real): real for it, real in foreign if id(it) not in arguments}.values():
            self.held.update(map(id, _referents(real)))
        by_identity = (it.originating_source for it in frame.output.guards if it.create_fn_name() == "ID_MATCH")
        self.shared = self.held | {id(real) for _, real in foreign} | frame.written.keys()
        self.shared.update(id(frame.value_at(source)) for source in by_identity if self.is_own(source))
        self.likeness = Likeness(module, self._names, self.shared, _kind_of)
        self.parts: list[Any] = self.likeness.parts(module) or []
        self._places = {id(part): at for at, part in enumerate(self.parts)}
        _require(bool(self.parts) and self._places.keys().isdisjoint(frame.written) and is_tree(self.parts))
        # A part that is also given to the call has one variable for both, which a copy could not tell apart.
        _require(all(id(frame.value_of(it)) not in self._places for it in [*seen.leaves, *seen.held.values()]))

    def _find_inputs(self) -> None:
        made, seen = set(self.nodes), self.seen
        self.tensors: dict[Node, int] = {}
        """The layer's own tensors, each with its place among the parts."""
        copied = (own for own in self.nodes if own not in self.in_holes)
        for node in dict.fromkeys(it for own in copied for it in own.all_input_nodes):
            _require(node not in self.in_holes or any(node in hole.types for hole in seen.holes) or _is_size(node))
            argument = node.meta.get("grapharg")
            if node in made or node in seen.types or not (argument and self.is_own(argument.source)):
                continue
            if id(argument.example) in self._places:
                _require(all(isinstance(it, int) for it in (*fake_of(node).shape, *fake_of(node).stride())))
                self.tensors[node] = self._places[id(argument.example)]
            else:
                _require(id(argument.example) in self.held or argument.pass_arg_as_tensor or not argument.is_tensor)
        self.pinned = {node_of(it) for it in seen.leaves if _is_tensor(it) and self._is_pinned(it)}
        """The tensor arguments that must be the very same, as one that the layer may also reach by another way."""

    def _is_pinned(self, argument: Any) -> bool:
        # The copies share their bodies, which are rewritten for what is known of an attention mask.
        if not argument.requires_grad and any(node.op == "get_attr" for node in self.nodes):
            return True
        if argument in self.seen.frame.output.side_effects.store_attr_mutations:
            return True
        real = self.seen.frame.value_of(argument)
        return id(argument) in self.seen.held or (real is not MISSING and (id(real) in self.held or has_notes(real)))

    def _check_escape(self, leaf: Any) -> None:
        """What leaves the layer, as a result or into a hole, needs a variable for each copy."""
        if not _is_tensor(leaf):
            is_given = any(leaf.unwrap() is it.unwrap() for it in self.seen.leaves)
            _require(is_given or _is_scalar(leaf) or type(leaf) is SymNodeVariable)
            return
        node, made = node_of(leaf), set(self.nodes) - self.in_holes
        _require(node not in self.tensors and (node not in self.in_holes or node in self.types))
        if node not in made or any(fake_of(node) is fake_of(it) for it in self.seen.types):
            return
        # A new fake would hide that it is a view of an input, or of what an `autograd.Function` has taken.
        inputs = (it for own in made for it in own.all_input_nodes if it not in made or _is_function(own))
        _require(
            storage_id(fake_of(node)) not in {storage_id(it) for it in map(fake_of, inputs) if torch.is_tensor(it)}
        )

    def may_have_read(self, variable: Any, real: Any, is_in_hole: bool) -> bool:
        """Whether a write to `variable`, which stands for `real`, may change what the layer would do."""
        is_global = type(variable) in (NewGlobalVariable, PythonModuleVariable)
        if is_global or id(variable) in self._touched or (type(variable) is CellVariable and variable.source):
            return True
        return real is not MISSING and (id(real) in self._places or (id(real) in self.held and not is_in_hole))

    def guard(self, source: Source, failed: Failures) -> None:
        """Has each call check the layer at `source`."""
        if not self.copies:
            self.copies.append(self.layer.source)
            install_guard(self.layer.source.make_guard(_guard_builder(self.likeness, self.copies, failed)))
        self.copies.append(source)


class _Check:
    """Runs after all of Dynamo's guards have held, and joins `failed` if it does not."""

    def __init__(self, likeness: Likeness, failed: Failures) -> None:
        self._likeness, self._failed = likeness, failed

    def __call__(self, *layers: Any) -> bool:
        if not (holds := self._likeness.holds_for(*layers)):
            self._failed.add(id(self._likeness))
        return holds


def _guard_builder(likeness: Likeness, sources: list[Source], failed: Failures) -> Callable[..., None]:
    def LAYERS_MATCH(builder: Any, _guard: Any) -> None:
        code = f"___are_alike({', '.join(dict.fromkeys(source.name for source in sources))})"
        reason = f"{sources[0].name}, or a layer that was like it, has changed"
        scope = {**_get_closure_vars(), "___are_alike": _Check(likeness, failed)}
        builder.add_python_lambda_leaf_guard_to_root([code], [reason], scope)

    return LAYERS_MATCH


def is_tree(parts: list[Any]) -> bool:
    """Whether one way leads to each module and tensor of a layer. Dynamo has one variable for all the ways."""
    ways = collections.Counter([id(parts[0])])
    for part in parts:
        inner = vars(part).values() if isinstance(part, torch.nn.Module) else _referents(part)
        ways.update(id(it.__self__ if inspect.ismethod(it) else it) for it in inner)
    return all(ways[id(it)] == 1 for it in parts if isinstance(it, (torch.nn.Module, torch.Tensor)))


def has_notes(tensor: torch.Tensor) -> bool:
    return any(not name.startswith("_dynamo_") for name in vars(tensor))


def _require(condition: bool) -> None:
    if not condition:
        raise Declined


def _is_tensor(variable: Any) -> bool:
    return type(variable) is TensorVariable


def _is_scalar(variable: Any) -> bool:
    return is_lazy(variable) or (is_constant(variable) and type(variable.value) in SCALARS)


def _is_size(node: Node) -> bool:
    return isinstance(fake_of(node), torch.SymInt)


def _is_function(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "autograd_function_apply"


def _referents(real: Any) -> Iterator[Any]:
    """What one subscript or attribute leads to."""
    if isinstance(real, dict):
        yield from (*dict.keys(real), *dict.values(real))
    elif isinstance(real, (list, tuple, set, frozenset)):
        yield from real
    try:
        attributes: Iterable[Any] = object.__getattribute__(real, "__dict__").values()
    except AttributeError:
        return
    yield from attributes
    for name in _MEMBERS if isinstance(real, torch.nn.Module) else ():
        yield from vars(real).get(name, {}).values()


def _kind_of(cls: type) -> str:
    """How a `Likeness` is to compare the instances of `cls`."""
    if cls in _KINDS:
        return _KINDS[cls]
    # A class that is larger has slots, or state in C.
    has_only_a_dict = (cls.__basicsize__, cls.__itemsize__) == (torch.nn.Module.__basicsize__, 0) and cls.__dictoffset__
    return "instance" if has_only_a_dict and not issubclass(cls, (enum.Enum, GraphModule)) else ""


_KINDS: dict[type, str] = {
    **dict.fromkeys([torch.Tensor, torch.nn.Parameter], "tensor"),
    **dict.fromkeys([dict, collections.OrderedDict], "dict"),
    **dict.fromkeys([tuple, list, torch.Size], "sequence"),
    **dict.fromkeys([torch.device, range, complex], "value"),
    functools.partial: "partial",
}
