"""Drops the attention masks that Hugging Face's models make only while they are being traced.

They pass no mask when they run eagerly, and an expanded `arange(n) >= 0` under Dynamo. No fused attention kernel takes
a mask with those strides, so the graph would run another kernel than eager does, with other dropout numbers. For the
same reason a mask that anyone else makes must stay, even if it hides nothing: eager gets that one too.
"""

import operator
import os

import torch
from torch.fx import GraphModule, Node

from firesteel._record.block import source_line

_MASK_MAKER = os.path.join("", "transformers", "masking_utils.py")
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_VIEWS = (operator.getitem, "expand", "unsqueeze")
# Under a default device, Dynamo writes operators as methods.
_ADD, _GE = (operator.add, "add"), (operator.ge, "ge")
_READERS = (*_VIEWS, *_ADD, *_GE, _ATTENTION)


def drop_vacuous_masks(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=_ATTENTION):
        if _is_all_true(node.kwargs.get("attn_mask")):
            node.update_kwarg("attn_mask", None)


def _is_all_true(mask: object) -> bool:
    comparison = _source(mask)
    if comparison is None or comparison.target not in _GE or not _takes_zero(comparison):
        return False
    if not _is_made_while_tracing_only(comparison):
        return False
    positions = _source(comparison.args[0])
    while positions is not None and positions.target in _ADD and _takes_zero(positions):
        positions = _source(positions.args[0])
    if positions is None or positions.target is not torch.arange:
        return False
    return len(positions.args) == 1 and set(positions.kwargs) <= {"device"}


def _takes_zero(node: Node) -> bool:
    return len(node.args) == 2 and isinstance(node.args[1], int) and node.args[1] == 0


def _source(value: object) -> Node | None:
    """What `value` is a view of, provided that nothing can have written to it."""
    while isinstance(value, Node) and _is_only_read(value):
        if value.target not in _VIEWS:
            return value
        value = value.args[0]
    return None


def _is_only_read(node: Node) -> bool:
    return all(user.target in _READERS and (user.target not in _VIEWS or _is_only_read(user)) for user in node.users)


def _is_made_while_tracing_only(comparison: Node) -> bool:
    line = source_line(comparison)
    return line is not None and line.file.endswith(_MASK_MAKER)
