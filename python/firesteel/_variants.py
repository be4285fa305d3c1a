"""Compiles a function for the very tensors that it is called with, without Dynamo.

This serves the calls that break what a graph's first compile assumed, the pieces of a split graph, and a backward that
is differentiated again. A call is first given to a variant that takes its arguments to be separate. If that declines,
it goes to one made for exactly how they share memory.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from firesteel import _torch
from firesteel._ambient import autocast_state
from firesteel._compiler import NUMBERS, Compilation, check_plain, recording_state
from firesteel._fallback import Fallback
from firesteel._options import Options
from firesteel._torch import pytree
from firesteel._trace import SharedStorage, Slot, View, Write

_MOST_VARIANTS = 64
Variant = Callable[[Sequence[Any]], Any]
"""Takes flat arguments. Returns NotImplemented, having done nothing, if they are not what it was compiled for."""


def specialize(function: Callable[..., Any], options: Options | None = None) -> Specialized:
    """`function` compiled on demand. Its arguments and results are any nesting of tensors and other values."""
    return Specialized(function, options or Options.parse())


class Specialized:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._function, self._options = function, options
        self._variants: OrderedDict[Hashable, Variant] = OrderedDict()
        self._fallback: Fallback | None = None
        self._floats_are_constants = False

    def __call__(self, *args: Any) -> Any:
        flat, structure = pytree.tree_flatten(args)
        tensors = [arg for arg in flat if isinstance(arg, torch.Tensor)]
        if _torch.under_transform() or any(map(_torch.is_transformed, tensors)):
            return self._function(*args)
        try:
            check_plain(tensors)
        except Exception as error:
            return self._give_up(error)(*args)
        signs = tuple((tensor.is_conj(), tensor.is_neg()) for tensor in tensors)
        if any(map(any, signs)):
            flat = _flip_signs(flat, signs)
        for exact in (False, True):
            result = self._variant(flat, structure, signs, exact)(flat)
            if result is not NotImplemented:
                return result
        # What is left is eager's to refuse, such as a write to an inference tensor.
        return self._give_up(RuntimeError("no compiled variant accepts these arguments"))(*args)

    def _variant(self, flat: Sequence[Any], structure: Any, signs: Sequence[tuple[bool, bool]], exact: bool) -> Variant:
        key = (structure, signs, self._describe(flat), _sharing(flat) if exact else None)
        variant = self._variants.get(key)
        if variant is not None:
            return variant

        def function(*fakes: Any) -> Any:
            return self._function(*pytree.tree_unflatten(_flip_signs(fakes, signs), structure))

        try:
            variant = _compile(function, flat, exact, self._floats_are_constants)
        except Exception as error:
            if not self._floats_are_constants and any(isinstance(arg, float) for arg in flat):
                self._floats_are_constants = True
                return self._variant(flat, structure, signs, exact)
            eager = self._give_up(error) if exact else _decline

            def variant(flat: Sequence[Any]) -> Any:
                return eager(*pytree.tree_unflatten(_flip_signs(flat, signs), structure))

        self._variants[key] = variant
        if len(self._variants) > _MOST_VARIANTS:
            self._variants.popitem(last=False)
        return variant

    def _give_up(self, cause: Exception) -> Fallback:
        self._fallback = Fallback(self._function, cause, self._options, self._fallback)
        return self._fallback

    def _describe(self, flat: Sequence[Any]) -> Hashable:
        """All that a recording depends on, other than how the tensors share memory."""
        first: dict[int, int] = {}
        described: list[Any] = [torch.is_grad_enabled(), autocast_state(), torch.get_default_dtype()]
        for at, arg in enumerate(flat):
            if isinstance(arg, torch.Tensor):
                same = first.setdefault(id(arg), at)
                described.append((same, arg.dtype, arg.device, arg.shape, arg.stride(), arg.requires_grad))
            elif isinstance(arg, float):
                described.append(arg.hex() if self._floats_are_constants else float)
            else:
                described.append((type(arg), arg if isinstance(arg, Hashable) else repr(arg)))
        return tuple(described)


def _decline(*_: Any) -> Any:
    return NotImplemented


def _flip_signs(flat: Sequence[Any], signs: Sequence[tuple[bool, bool]]) -> list[Any]:
    """Toggles the lazy conjugate and negative bits: off for the call, and on again inside the recording."""
    flipped, bits = [], iter(signs)
    for arg in flat:
        if isinstance(arg, torch.Tensor):
            conjugate, negative = next(bits)
            arg = arg.conj() if conjugate else arg
            arg = _torch.negated_view(arg) if negative else arg
        flipped.append(arg)
    return flipped


def _sharing(flat: Sequence[Any]) -> Hashable:
    storages: dict[int, int] = {}
    objects = {id(arg): at for at, arg in enumerate(flat)}
    described = []
    for at, arg in enumerate(flat):
        if isinstance(arg, torch.Tensor):
            storage = storages.setdefault(_torch.storage_id(arg), at), arg.untyped_storage().nbytes()
            base = _torch.base_of(arg)
            view_of = None
            if base is not None:
                layout = base.dtype, base.shape, base.stride(), base.storage_offset()
                view_of = objects.setdefault(id(base), len(flat) + at), base.requires_grad, layout
            described.append((storage, arg.storage_offset(), arg.is_leaf, view_of))
    return tuple(described)


def _compile(function: Callable[..., Any], flat: Sequence[Any], exact: bool, floats_are_constants: bool) -> Variant:
    with recording_state():
        mode = _torch.fresh_fake_mode()

        def fake(arg: Any) -> Any:
            if isinstance(arg, float) and not floats_are_constants:
                return _torch.shape_env(mode).create_unbacked_symfloat()
            return mode.from_tensor(arg, static_shapes=True) if isinstance(arg, torch.Tensor) else arg

        compilation = Compilation(function, [fake(arg) for arg in flat], mode)
        extras = _share_storages(compilation, flat) if exact else []
        compiled = compilation.compile(check_overlap=not exact)
    structure = compilation.structure
    constants = [None if isinstance(leaf, (torch.Tensor, *NUMBERS)) else leaf for leaf in compilation.results]

    def variant(flat: Sequence[Any]) -> Any:
        outputs = compiled(*(make(flat[at]) for at, make in extras), *flat)
        if outputs is NotImplemented:
            return outputs
        filled = [output if constant is None else constant for output, constant in zip(outputs, constants, strict=True)]
        return pytree.tree_unflatten(filled, structure)

    return variant


def _share_storages(compilation: Compilation, flat: Sequence[Any]) -> list[tuple[int, Callable[..., Any]]]:
    """Describes the storages whose layout matters. Returns how to make each extra argument from one of the others."""
    recording = compilation.recording
    writes = [statement for statement in recording.statements if isinstance(statement, Write)]
    written = {write.target.owner for write in writes}
    followed = {write.target.owner for write in writes if write.tracked}
    views = (statement for statement in recording.statements if isinstance(statement, View))
    restrided = {view.results[0].owner for view in views if view.op.startswith("aten.as_strided")}
    groups: dict[int, dict[int, Slot]] = {}
    for at, slot in enumerate(recording.arguments):
        if isinstance(slot, Slot):
            groups.setdefault(_torch.storage_id(flat[at]), {})[at] = slot

    extras: list[tuple[int, Callable[..., Any]]] = []
    slots: list[Slot] = []

    def add_argument(at: int, make: Callable[..., Any]) -> Slot:
        tensor = make(flat[at])
        extras.append((at, make))
        slots.append(Slot(tensor))
        slots[-1].requires_grad = tensor.requires_grad
        return slots[-1]

    for group in groups.values():
        members = list(group.values())
        targets = [at for at, slot in group.items() if slot in written]
        if not (targets and len(members) > 1) and restrided.isdisjoint(members):
            continue
        shared = SharedStorage(add_argument((targets or list(group))[0], _whole_storage), members, [])
        if targets and any(slot.requires_grad or slot in followed for slot in members):
            slot_of = {id(flat[at]): slot for at, slot in group.items()}
            for at, slot in group.items():
                if (base := _torch.base_of(flat[at])) is not None:
                    if id(base) not in slot_of:
                        slot_of[id(base)] = add_argument(at, _torch.base_of)
                        members.append(slot_of[id(base)])
                    shared.bases.append((slot, slot_of[id(base)]))
        recording.shared.append(shared)
    compilation.prepend(slots)
    return extras


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
