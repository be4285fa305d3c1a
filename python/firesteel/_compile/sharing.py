"""How the arguments of one call share memory, for a compile that depends on it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from firesteel import _compat
from firesteel._compile.compilation import Compilation
from firesteel._record.trace import Compute, NeedsEager, Recording, SharedStorage, Slot, View, Write, slots_in


def describe_sharing(flat: Sequence[Any]) -> Hashable:
    """Equal for two calls if their tensors lie alike in their storages and are views of like bases."""
    storages: dict[int, int] = {}
    objects = {id(arg): at for at, arg in enumerate(flat)}
    described = []
    for at, arg in enumerate(flat):
        if isinstance(arg, torch.Tensor):
            storage = storages.setdefault(_compat.storage_id(arg), at), arg.untyped_storage().nbytes()
            base = _compat.base_of(arg)
            view_of = None
            if base is not None:
                layout = base.dtype, base.shape, base.stride(), base.storage_offset()
                view_of = objects.setdefault(id(base), len(flat) + at), base.requires_grad, layout
            history = None if _compat.is_spoiled_view(arg) else arg.is_leaf, _compat.has_own_history(arg)
            described.append((storage, arg.storage_offset(), history, view_of))
    return tuple(described), _lent_twice(flat)


def _lent_twice(flat: Sequence[Any]) -> frozenset[int]:
    """The positions of the tensors whose memory another storage has too, as when two come from one NumPy array."""
    tensors = {at: arg for at, arg in enumerate(flat) if isinstance(arg, torch.Tensor)}
    storages = {_compat.storage_id(tensor): tensor.untyped_storage() for tensor in tensors.values()}
    spans = sorted((storage.data_ptr(), storage.nbytes(), key) for key, storage in storages.items() if storage.nbytes())
    shared: set[int] = set()
    end = furthest = 0
    for start, length, key in spans:
        if start < end:
            shared |= {key, furthest}
        end, furthest = max((end, furthest), (start + length, key))
    return frozenset(at for at, tensor in tensors.items() if _compat.storage_id(tensor) in shared)


def share_storages(compilation: Compilation, flat: Sequence[Any]) -> list[tuple[int, Callable[..., Any]]]:
    """Describes the storages whose layout matters. Returns how to make each extra argument from one of the others."""
    recording = compilation.recording
    writes = [statement for statement in recording.statements if isinstance(statement, Write)]
    written = {write.target.owner for write in writes}
    lent = {recording.arguments[at] for at in _lent_twice(flat)}
    if write := next((write for write in writes if write.target.owner in lent), None):
        raise NeedsEager("a write to memory that two storages share is not compiled", write.line)
    followed = {write.target.owner for write in writes if write.tracked}
    views = (statement for statement in recording.statements if isinstance(statement, View))
    restrided = {view.results[0].owner for view in views if view.op.startswith("aten.as_strided")}
    calls = (statement for statement in recording.statements if isinstance(statement, Compute))
    restrided |= {call.args[0].owner for call in calls if call.op.startswith("aten.as_strided")}
    groups: dict[int, dict[int, Slot]] = {}
    for at, slot in enumerate(recording.arguments):
        if isinstance(slot, Slot):
            groups.setdefault(_compat.storage_id(flat[at]), {})[at] = slot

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
        if targets and any(_compat.has_own_history(flat[at]) for at in group) and _differentiates(recording):
            line = next(write.line for write in writes if write.target.owner in members)
            raise NeedsEager("a write beside a view that has a history of its own is not compiled", line)
        shared = SharedStorage(add_argument((targets or list(group))[0], _whole_storage), members, [])
        if targets and any(slot.requires_grad or slot in followed for slot in members):
            slot_of = {id(flat[at]): slot for at, slot in group.items()}
            for at, slot in group.items():
                if (base := _compat.base_of(flat[at])) is not None:
                    if id(base) not in slot_of:
                        slot_of[id(base)] = add_argument(at, _compat.base_of)
                        members.append(slot_of[id(base)])
                    shared.bases.append((slot, slot_of[id(base)]))
        recording.shared.append(shared)
    compilation.prepend(slots)
    return extras


def _differentiates(recording: Recording) -> bool:
    def is_followed(statement: Any) -> bool:
        if isinstance(statement, Write):
            return statement.tracked
        results = slots_in(statement.results) if isinstance(statement, (Compute, View)) else ()
        is_stopped = isinstance(statement, View) and not statement.grad_enabled
        return not is_stopped and any(slot.requires_grad for slot in results)

    return any(map(is_followed, recording.statements))


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
