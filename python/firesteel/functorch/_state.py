"""Proves that a function is plain: that a trace of it can be guarded in full, and that it has changed nothing.

A function gets at objects only through its arguments, globals, closure and defaults, and from those through items and
through the attributes that its code names. So before anything runs, all of that is walked, with every attribute name of
all the code that is found tried on every object. Each step of the walk becomes a guard. The walk fails at any code that
is neither Python, and so can be read, nor in `_pure`. Containers are also copied, to see if the trace changes them.
"""

from __future__ import annotations

import argparse
import builtins
import collections
import contextlib
import enum
import types
import typing
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from firesteel import _compat
from firesteel._compile.arguments import Description
from firesteel._core import Unsupported
from firesteel._objects import Snapshot, fixed_parts
from firesteel.functorch._bytecode import Inspection, reach_of
from firesteel.functorch._pure import has_layers, is_pure, is_trusted
from firesteel.functorch._trees import constant_pattern, is_atom

Guard = tuple[Description, Description]
"""A place, and the pattern of what must be there."""

# Dynamo guards only the items that are read.
_LARGEST = 512
_MODULE_BOOKKEEPING = {*vars(nn.Module()), *_compat.WEIGHT_REFERENCES} - {"training"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_INERT_BASES = (object, type, tuple, int, str, types.SimpleNamespace, typing.Generic, *argparse.Namespace.__mro__)
# Any object that is implemented in C acts through one of these.
_NATIVE = (
    *(types.BuiltinFunctionType, types.MethodWrapperType, types.WrapperDescriptorType, types.MethodDescriptorType),
    *(types.ClassMethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
)
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
# No plain code can make Python call these.
_UNCALLED = {"__del__", "__init_subclass__", "__class_getitem__", "__copy__", "__deepcopy__", "__replace__"}
_UNCALLED |= {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", *_CONSTRUCTORS}
_DATACLASS_METHODS = {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}
# Of tensors. No mode sees them, so the tracer could not refuse them.
_UNSEEN_METHODS = {"set_", "as_subclass"}
_FUNCTION_METHODS = {"forward", "setup_context", "backward", "vjp", "jvp", "vmap", "generate_vmap_rule"}


class NotPlain(Unsupported):
    """The function reads or changes what a direct trace cannot follow."""


class State:
    def __init__(self, roots: Iterable[Any], classes: Iterable[type] = ()) -> None:
        """`classes` are those of further objects, whose contents something else checks. Raises `NotPlain`."""
        self.known: dict[int, Any] = {}
        """Every object that was reached, by its id."""
        self.names = {"forward", "training", *_compat.CALL_ATTRIBUTES}
        """The attributes that some code may read."""
        self.stored: set[str] = set()
        """Those that it may assign."""
        self._inspections: set[Inspection] = set()
        self._pending = list(roots)
        self._guards: list[Guard] = []
        self._tensors: list[tuple[Description, Tensor]] = []
        self._owners: dict[int, tuple[Any, set[str]]] = {}
        """The objects that have attributes, each with the names that are not followed yet."""
        self._before = Snapshot()
        self._scopes: set[tuple[int, str]] = set()
        for kind in (Tensor, *classes):
            self._enter_class(kind)
        while self._pending:
            while self._pending:
                self._enter(self._pending.pop())
            for owner, _ in list(self._owners.values()):
                self._follow(owner, self.names)
        if unseen := self.names & _UNSEEN_METHODS:
            raise NotPlain(f"it may call {min(unseen)}")
        self._check_namespaces()
        self.check_tensors(self.known.values(), self.names)
        for tensor in (value for value in self.known.values() if self.stored and isinstance(value, Tensor)):
            self._before.add(vars(tensor))
        if any(isinstance(value, nn.Module) for value in self.known.values()):
            for table in _compat.global_hook_tables():
                self._expect_no_hooks(("constant", table), table)

    def reaches(self, *values: Any) -> bool:
        return any(id(value) in self.known for value in values)

    def told_apart(self) -> list[Tensor]:
        """The tensors of which the code may ask whether they are one of its arguments."""
        tensors = [value for value in self.known.values() if isinstance(value, Tensor)]
        return tensors if Inspection.IDENTITY in self._inspections else []

    # The walk

    def _enter(self, value: Any) -> None:
        if id(value) in self.known or is_atom(value):
            return
        self.known[id(value)] = value
        if isinstance(value, Tensor) or is_pure(value):
            return
        if isinstance(value, types.FunctionType):
            self._enter_function(value)
        elif (parts := fixed_parts(value)) is not None:
            self._fix(parts)
        elif function := _compat.function_applied_by(value):
            self._fix([function])
        elif type(value) in (list, dict, set, collections.deque, collections.OrderedDict):
            self._enter_container(("constant", value), value)
        elif isinstance(value, type) and value.__module__ != "builtins":
            self._enter_class(type(value))
            self._enter_class(value, is_called=True)
        elif isinstance(value, (type, types.ModuleType, *_NATIVE)):
            raise NotPlain(f"it may use {value!r}")
        elif hasattr(type(value), "firesteel_traces") and not isinstance(value, nn.Module):
            self._fix([value.firesteel_traces])
        else:
            self._enter_instance(value)

    def _enter_function(self, function: types.FunctionType) -> None:
        code, module = function.__code__, str(function.__globals__.get("__name__"))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if _compat.is_generated_by_fx(code):
            return
        if is_trusted(module):
            self._fix(it for it in map(_contents, cells.values()) if not isinstance(it, types.ModuleType))
            if has_layers(module):
                self._enter_layer(function)
            return
        reach = reach_of(code)
        if reach.obstacle:
            raise NotPlain(f"{function.__qualname__} has {reach.obstacle}")
        self.names |= reach.attributes
        self.stored |= reach.stored
        self._inspections |= reach.inspections
        self._own(function)
        self._guards.append((("attribute", function, "__code__"), ("same", code)))
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self._watch(("attribute", function, name), defaults)
        for name, *attributes in reach.paths:
            if name in cells:
                self._enter_path(cells[name], "cell_contents", attributes)
            elif name in function.__globals__:
                self._enter_path(function.__globals__, name, attributes)
            else:
                self._guards.append((("constant", function.__globals__), ("lacks", name)))
                self._enter_path(vars(builtins), name, attributes)

    def _enter_layer(self, method: types.FunctionType) -> None:
        """Only what a subclass or a patch puts in the place of torch's code has to be read."""
        reach = reach_of(method.__code__)
        self.names |= {name for name in reach.attributes if not name.startswith("__")}
        for name, *attributes in reach.paths:
            if attributes and method.__globals__.get(name) is nn.functional:
                self._enter_path(vars(nn.functional), attributes[0], attributes[1:])

    def _enter_path(self, scope: Any, name: str, attributes: list[str]) -> None:
        """Of a Python module, only the very attributes that are taken from it are followed."""
        place: Description = ("item" if isinstance(scope, dict) else "attribute"), scope, name
        # Code that needs a variable which does not exist gives no trace.
        value: Any = scope.get(name) if isinstance(scope, dict) else _contents(scope)
        is_followed = isinstance(value, types.ModuleType) and bool(attributes)
        if (id(scope), name) not in self._scopes and (value is not None or _exists(scope, name)):
            self._scopes.add((id(scope), name))
            self._watch(place, value, enters=False)
        if not is_followed:
            self._pending.append(value)
            self.names.update(attributes)
        elif _compat.holds_attribute(value, attributes[0]):
            self._enter_path(vars(value), attributes[0], attributes[1:])
        else:
            raise NotPlain(f"{name}.{attributes[0]} is computed")

    def _enter_container(self, place: Description, container: Any) -> None:
        if len(container) > _LARGEST:
            raise NotPlain("it may read a large container")
        self._before.add(container)
        if isinstance(container, (dict, set)):
            self._guards.append((place, ("keys", list(container))))
            self._fix(container)
            if any(isinstance(key, Tensor) for key in container):
                self._inspections.add(Inspection.IDENTITY)
        else:
            self._guards.append((place, ("length", len(container))))
        if not isinstance(container, set):
            for key, value in container.items() if isinstance(container, dict) else enumerate(container):
                self._watch(("item", container, key), value)

    def _enter_instance(self, value: Any) -> None:
        self._enter_class(type(value))
        self._guards.append((("constant", value), ("instance", type(value))))
        self._fix(value if isinstance(value, tuple) else ())
        if not type(value).__dictoffset__:
            return
        fields = vars(value)
        self._own(value)
        # A new attribute may hide one of the class's.
        self._guards.append((("attribute", value, "__dict__"), ("keys", list(fields))))
        if isinstance(value, nn.Module):
            self._enter_module(value)
        elif isinstance(value, enum.Enum):
            self._follow(value, {"_value_"})

    def _enter_module(self, module: nn.Module) -> None:
        fields = vars(module)
        self._owners[id(module)][1].difference_update(_compat.MODULE_TABLES)
        for name in _compat.MODULE_TABLES:
            self._enter_container(("item", fields, name), fields[name])
            if fields[name]:
                self._guards.append((("item", fields, name), ("same", fields[name])))
        for name in _compat.BACKWARD_HOOK_TABLES:
            self._expect_no_hooks(("item", fields, name), fields[name])
        if any(has_layers(kind.__module__) for kind in type(module).__mro__):
            self._follow(module, fields.keys() - _MODULE_BOOKKEEPING)
        self._owners[id(module)][1].difference_update(_compat.WEIGHT_REFERENCES)
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.target is getattr and isinstance(node.args[1], str):
                self.names.add(node.args[1])
            elif node.op == "call_function":
                self._fix([node.target])
            elif node.op in ("get_attr", "call_method", "call_module"):
                self.names.update(node.target.split("."))

    def _check_namespaces(self) -> None:
        """Their own methods, which are not read, print and compare all their attributes."""
        count = sum(isinstance(value, _NAMESPACES) for value in self.known.values())
        is_printed = count > 0 and Inspection.TEXT in self._inspections
        if is_printed or (count > 1 and Inspection.EQUALITY in self._inspections):
            raise NotPlain("it may print or compare a namespace")

    def _expect_no_hooks(self, place: Description, table: dict[int, Any]) -> None:
        if table:
            raise NotPlain("a module has a backward hook, or a hook is set for all modules")
        self._enter_container(place, table)

    def _enter_class(self, kind: type, is_called: bool = False) -> None:
        is_function = issubclass(kind, torch.autograd.Function)
        for base in (base for base in kind.__mro__ if base not in _INERT_BASES and not _compat.is_torch_base(base)):
            is_read = base is not Tensor and not is_trusted(base.__module__)
            if id(base) not in self._owners:
                self._own(base)
                self._guards += [(("constant", vars(base)), ("keys", list(vars(base))))] * is_read
            implicit = set(_FUNCTION_METHODS) if is_function else set()
            if is_read:
                methods = (name for name, value in vars(base).items() if callable(value) or _is_wrapped(value))
                special = {name for name in methods if name.startswith("__") and name.endswith("__")}
                if fields := vars(base).get("__dataclass_fields__"):
                    self.names.update(fields)
                    special -= {name for name in special & _DATACLASS_METHODS if _is_generated(vars(base)[name])}
                if issubclass(base, tuple) and "_fields" in vars(base):
                    special -= {"__new__", "__repr__"}
                # Printing a module is no part of a model.
                implicit |= special - _UNCALLED - ({"__repr__"} if issubclass(base, nn.Module) else set())
                if is_called and not is_function:
                    implicit |= special & _CONSTRUCTORS
            self._follow(base, implicit)

    def _own(self, owner: Any) -> None:
        self._owners[id(owner)] = owner, set(vars(owner))
        self._before.add(owner if isinstance(owner, type) else vars(owner))

    def _follow(self, owner: Any, names: set[str]) -> None:
        fields, unseen = vars(owner), self._owners[id(owner)][1]
        for name in sorted(unseen & names):
            unseen.remove(name)
            self._watch(("item", fields, name), fields[name])

    def _watch(self, place: Description, value: Any, enters: bool = True) -> None:
        if isinstance(value, Tensor):
            self._tensors.append((place, value))
        else:
            self._guards.append((place, constant_pattern(value)))
        self._pending += [value] * enters

    def _fix(self, values: Iterable[Any]) -> None:
        """Enters the parts of an object that cannot be given others."""
        for value in values:
            self._tensors += [(("constant", value), value)] if isinstance(value, Tensor) else []
            self._pending.append(value)

    # The trace

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """If the block changes anything, that is put back, and `NotPlain` is raised."""
        try:
            yield
        finally:
            if self._before.restore():
                raise NotPlain("it changes an object that outlives the call")

    @staticmethod
    def check_tensors(values: Iterable[Any], names: set[str]) -> None:
        """Fake tensors do not carry attributes into a trace, or out of it."""
        if any(isinstance(value, Tensor) and not names.isdisjoint(vars(value)) for value in values):
            raise NotPlain("it uses an attribute that is put on a tensor")

    def guards(self, read: Collection[int], leaves: list[Any], given: int) -> list[Guard]:
        """What each call checks. `read` has the ids of the real tensors that the trace has come upon.

        The first `given` leaves are arguments. Each other is taken from the first place where it was seen, and must
        still be in the others.
        """
        guards = list(self._guards)
        places: dict[int, list[Description]] = {}
        for place, tensor in self._tensors:
            places.setdefault(id(tensor), []).append(place)
        for place, tensor in self._tensors:
            if id(tensor) not in read:
                # The code can still ask whether two are one.
                is_shared = len(places[id(tensor)]) > 1
                guards.append((place, ("same", tensor) if is_shared else ("instance", type(tensor))))
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and id(leaf) in read:
                first, *others = places.get(id(leaf), [("constant", leaf)])
                guards.append((first, ("tensor",) if at >= given else ("leaf", at)))
                guards += [(place, ("leaf", at)) for place in others]
        return guards


def _contents(cell: types.CellType) -> Any:
    return cell.cell_contents if _exists(cell, "cell_contents") else None


def _exists(scope: Any, name: str) -> bool:
    return name in scope if isinstance(scope, dict) else scope != types.CellType()


def _is_wrapped(value: Any) -> bool:
    return isinstance(value, (staticmethod, classmethod))


def _is_generated(method: Any) -> bool:
    code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
    return code is not None and code.co_filename == "<string>"
