"""Copies a call's arguments, with their layouts, their sharing of memory and their need for gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat, _core
from firesteel._values import tensors_in, why_not_plain


def _all_parts(args: Sequence[Any]) -> list[Tensor]:
    return list({id(part): part for tensor in tensors_in(args) for part in _core.parts_of(tensor).values()}.values())


def can_copy(args: Sequence[Any]) -> bool:
    """Whether its tensors are plain arrays on a CPU or a GPU, or wrappers around such."""
    is_plain = (not why_not_plain(part) and not _compat.is_transformed(part) for part in _all_parts(args))
    return not _compat.under_transform() and all(is_plain)


class _History(torch.autograd.Function):
    """Makes `root` the history of a tensor, which stays in its own memory."""

    @staticmethod
    def forward(ctx: Any, root: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def copy_arguments(args: Sequence[Any]) -> tuple[list[Any], dict[int, Tensor]]:
    """Copies that are laid out, share memory and require grad as `args` do, as far as one `can_copy`.

    Also, by position, the leaf that each copy's gradient arrives at.
    """
    storages: dict[int, torch.UntypedStorage] = {}
    made: dict[int, tuple[Tensor, Tensor | None]] = {}
    sharers = Counter(map(_compat.storage_id, _all_parts(args)))

    def copy(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
        if id(tensor) in made:
            return made[id(tensor)]
        if _core.is_wrapper(tensor):
            forms, numbers, plain = _core.flatten([tensor], [])
            wrapper = forms.build(numbers, [copy(part)[0] for part in plain], [], True)[0]
            leaf = wrapper if tensor.requires_grad else None
            return made.setdefault(id(tensor), (wrapper if tensor.is_leaf else wrapper.clone(), leaf))
        key, base = _compat.storage_id(tensor), _compat.base_of(tensor)
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        is_plain_view = base is not None and base.dtype is tensor.dtype and not (tensor.is_conj() or tensor.is_neg())
        if base is not None and is_plain_view and sharers[key] > 1 and tensor.is_leaf != base.requires_grad:
            whole, root = copy(base)
            return made.setdefault(id(tensor), (whole.as_strided(*place), root))
        if key not in storages:
            storages[key] = tensor.untyped_storage().clone()
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storages[key], place[2], *place[:2])
        twin = twin.conj().detach() if tensor.is_conj() else twin
        twin = _compat.negated_view(twin).detach() if tensor.is_neg() else twin
        if isinstance(tensor, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, tensor.requires_grad)
        root = None
        if tensor.requires_grad and tensor.is_leaf:
            root = twin.requires_grad_()
        elif tensor.requires_grad:
            root = twin.new_empty(()).expand(twin.shape).requires_grad_()
            twin = _History.apply(root, [twin])
        return made.setdefault(id(tensor), (twin, root))

    copies, roots = list(args), {}
    for at, arg in enumerate(args):
        if isinstance(arg, Tensor) and not can_copy([arg]):
            copies[at] = arg.detach().clone().requires_grad_(arg.requires_grad)
        elif isinstance(arg, Tensor):
            with torch.inference_mode(arg.is_inference()), torch.enable_grad():
                copies[at], root = copy(arg)
            if root is not None:
                roots[at] = root
    return copies, roots
