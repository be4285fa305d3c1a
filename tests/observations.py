"""What a caller can observe of tensors besides their values."""

import harness
import torch
from torch.utils import _pytree as pytree


def observe(*trees):
    """Each tensor with its layout and version, and the first one that is it, shares its storage, or is its base."""
    tensors = [leaf for leaf in pytree.tree_leaves(trees) if isinstance(leaf, torch.Tensor)]
    objects = [id(tensor) for tensor in tensors] + [id(tensor._base) for tensor in tensors]
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    facts = [
        f"strides {tensor.stride()} offset {tensor.storage_offset()} version {tensor._version} leaf {tensor.is_leaf} "
        f"object {objects.index(id(tensor))} storage {storages.index(storage)} "
        f"base {objects.index(id(tensor._base)) if tensor._is_view() else None}"
        for tensor, storage in zip(tensors, storages, strict=True)
    ]
    return facts, [tensor.detach().clone() for tensor in tensors], [tensor.requires_grad for tensor in tensors]


def gradients(outputs, *inputs):
    """Leaves the graph for another pass."""
    return harness.grads(outputs, *inputs, retain_graph=True)


def refuses(words, function, *args):
    """What the call raises, which must have `words` in its message, or False."""
    refusal = harness.refuses(function, *args)
    assert not refusal or words in refusal.message, refusal
    return refusal
