"""Dynamo's variables and sources, seen as the Python objects and the nodes that they stand for."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import ChainedSource, Source
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    LazyVariableTracker,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
    UserDefinedObjectVariable,
)
from torch.fx import Node
from torch.utils import _pytree as pytree

from firesteel._compat.symbols import expression, hint, with_unknown_history
from firesteel._compat.tensors import empty_fake

SCALARS = (bool, int, float, str, type(None))
MISSING = object()


class Declined(Exception):
    """A layer has done what a copy of its nodes would not repeat."""


class Call(NamedTuple):
    tx: Any
    layer: Any
    way: Hashable
    """What calls the layer, if it is not called directly."""
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Frame:
    """What all layers of one graph share."""

    def __init__(self, output: Any) -> None:
        self.output, self.stamps = output, 0
        self.written: dict[int, Any] = {}
        """By the id of each object that was there before the frame and that the frame has changed, its variable."""
        self.placeholders: dict[Source, Node] = {}
        """Those of the copied layers' tensors, which Dynamo has no variables for."""
        self._values: dict[Source, Any] = {}
        self._scope = {"G": output.global_scope, "L": output.local_scope, **_get_closure_vars()}

    def value_at(self, source: Source) -> Any:
        if source not in self._values:
            try:
                self._values[source] = eval(source.name, self._scope)
            except Exception:
                self._values[source] = MISSING
        return self._values[source]

    def value_of(self, variable: Any) -> Any:
        """The object from outside the frame that it stands for."""
        if is_lazy(variable):
            return variable.peek_value() if variable.source else MISSING
        if type(variable) is TensorVariable:
            argument = node_of(variable).meta.get("grapharg")
            return argument.example if argument else MISSING
        if not variable.source or is_constant(variable):
            return MISSING
        return variable.value if "value" in vars(variable) else self.value_at(variable.source)

    def note_write(self, variable: Any) -> None:
        if (real := self.value_of(variable)) is not MISSING:
            self.written[id(real)] = variable


def is_lazy(variable: Any) -> bool:
    """Unlike `isinstance`, this does not make Dynamo read and guard its value."""
    return issubclass(type(variable), LazyVariableTracker)


def is_constant(variable: Any) -> bool:
    return issubclass(type(variable), ConstantVariable) and not issubclass(type(variable), UserDefinedObjectVariable)


def node_of(variable: Any) -> Node:
    node: Node = variable.as_proxy().node
    return node


def fake_of(node: Node) -> Any:
    return node.meta.get("example_value")


def flatten(values: Any, containers: list[Any] | None = None) -> tuple[list[Any], Any]:
    """The leaves and the nesting of variables. A scalar from outside stays unread. `containers` gets those opened."""

    def opened(variable: Any) -> Any:
        variable = variable.unwrap()
        if is_lazy(variable) and variable.source and variable.peek_type() in SCALARS:
            return variable
        variable = variable.realize()
        kind = type(variable)
        # Dynamo guards the keys of a dict from outside only as they are read.
        is_dict = kind is ConstDictVariable and not variable.source and variable.python_type() is dict
        if is_dict and all(is_constant(key.vt.realize()) for key in variable.items):
            contents: Any = {key.vt.as_python_constant(): opened(item) for key, item in variable.items.items()}
        elif kind in (TupleVariable, ListVariable):
            contents = variable.python_type()(map(opened, variable.items))
        else:
            return variable
        if containers is not None:
            containers.append(variable)
        return contents

    return pytree.tree_flatten(pytree.tree_map(opened, values))


def are_interchangeable(a: Any, b: Any) -> bool:
    """For variables that are no tensors."""
    if a.unwrap() is b.unwrap() or (is_lazy(a) and is_lazy(b) and a.source and a.source == b.source):
        return True
    a, b = a.realize(), b.realize()
    if type(a) is type(b) is SymNodeVariable:
        return type(a.sym_num) is type(b.sym_num) and str(a.sym_num) == str(b.sym_num)
    if is_constant(a) and is_constant(b):
        return type(a.value) is type(b.value) and repr(a.value) == repr(b.value)
    return a is b


class TensorType(NamedTuple):
    """All that a trace can learn of a tensor."""

    kind: tuple[Any, ...]
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    @staticmethod
    def of(fake: Any) -> TensorType:
        if type(fake) is not torch._subclasses.FakeTensor or fake.layout is not torch.strided or fake.is_nested:
            raise Declined
        if fake.is_conj() or fake.is_neg():
            raise Declined
        is_parameter = isinstance(fake, torch.nn.Parameter)
        kind = fake.dtype, fake.device, fake.requires_grad, fake.is_leaf, is_parameter
        return TensorType(kind, tuple(fake.shape), fake.stride(), fake.storage_offset())

    def is_like(self, other: TensorType) -> bool:
        """Symbols that are equal in this call are then guarded to be equal in all."""
        if self.kind != other.kind or len(self.sizes) != len(other.sizes):
            return False
        pairs = zip(
            (*self.sizes, *self.strides, self.offset), (*other.sizes, *other.strides, other.offset), strict=True
        )
        return all(_are_equal(*pair) for pair in pairs)

    def new_fake(self, mode: Any) -> torch.Tensor:
        dtype, device, requires_grad, *_ = self.kind
        fake = empty_fake(mode, dtype, device, self.sizes, self.strides, self.offset)
        return with_unknown_history(fake, mode) if requires_grad else fake


def _are_equal(a: Any, b: Any) -> bool:
    first, second = (it if isinstance(it, int) else expression(it) for it in (a, b))
    if first == second:
        return True
    are_symbolic = all(getattr(it, "free_symbols", None) for it in (first, second))
    return are_symbolic and hint(a) is not None and hint(a) == hint(b) and bool(a == b)


def ambient(tx: Any) -> Hashable:
    """The settings that a layer may ask for, or that decide the types of its results."""
    devices, backends = ("cpu", "cuda"), torch.backends.cuda
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        tuple((torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices),
        (backends.flash_sdp_enabled(), backends.mem_efficient_sdp_enabled(), backends.math_sdp_enabled()),
        (backends.cudnn_sdp_enabled(), torch.are_deterministic_algorithms_enabled()),
        (torch.autograd.forward_ad._current_level, repr(torch.fx.traceback.get_current_meta().get("custom"))),
        tuple(map(id, [*tx.symbolic_torch_function_state.mode_stack, *tx.symbolic_stream_state.cur_stream_stack])),
        tx.symbolic_torch_function_state.torch_function_mode_enabled,
    )


def links(source: Source | None) -> Iterator[Source]:
    """`source`, and each that it is reached from."""
    while source is not None:
        yield source
        source = source.base if isinstance(source, ChainedSource) else None


def last_name(source: Source) -> str | None:
    name = getattr(source, "member", None) or getattr(source, "index", None)
    return name if isinstance(name, str) else None


def rebased(source: Source, moved: dict[Source, Source]) -> Source:
    """`source`, with each link in `moved` replaced. `moved` learns the links that were made."""
    if source not in moved:
        parts = {
            name: rebased(it, moved) for name in ("base", "index") if isinstance(it := vars(source).get(name), Source)
        }
        moved[source] = dataclasses.replace(source, **parts) if parts else source
    return moved[source]
