"""Records the calls of a repeated layer as calls of one region, so that the layer is compiled once.

Nobody has asked for these regions, so there is none where a step would be slower for it.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel import _compat
from firesteel._record.block import Block
from firesteel._record.nodes import higher_order_name
from firesteel._record.recorder import Recorder
from firesteel._record.regions import invoke


def sharing_layers(block: Block) -> Callable[..., Any]:
    """`block`, to be called under a recorder."""
    runs = [(layer, list(nodes)) for layer, nodes in itertools.groupby(block.body, _layer_of)]
    if len(runs) < 2:
        return block
    pieces = [_piece(nodes) for _, nodes in runs]
    forms = [layer and _form(piece) for (layer, _), piece in zip(runs, pieces, strict=True)]
    counts = collections.Counter(forms)

    def record(*args: Any) -> Any:
        values, recorder = dict(zip(block.inputs, args, strict=True)), Recorder.current()
        assert recorder is not None
        for piece, form in zip(pieces, forms, strict=True):
            operands = [values[node] for node in piece.inputs]
            # Inference does so little in a layer that what is fused across its edges shows.
            is_shared = form and counts[form] > 1 and recorder.is_followed(operands)
            results = invoke(piece, form, *operands, accepts=_draws_nothing) if is_shared else piece(*operands)
            values.update(zip(piece.outputs, results, strict=True))
        return map_arg(block.outputs, values.__getitem__)

    return record


def _draws_nothing(body: Recorder) -> bool:
    """A dropout in a region is not fused."""
    return not body.has_effects(0)


def _layer_of(node: Node) -> int | None:
    return node.meta.get(_compat.LAYER)


def _piece(nodes: Sequence[Node]) -> Block:
    own = set(nodes)
    inputs = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes if operand not in own)
    return Block(list(inputs), nodes, [node for node in nodes if not own.issuperset(node.users)])


def _form(piece: Block) -> Hashable:
    """Equal for pieces that compute the same from their inputs. None for one that is to be inlined."""
    if any(map(higher_order_name, piece.body)) or any(map(_is_masked_attention, piece.body)):
        return None
    places: dict[Node, Any] = {node: (Node, at) for at, node in enumerate([*piece.inputs, *piece.body])}
    calls = ((node.op, node.target, repr(map_arg((node.args, node.kwargs), places.__getitem__))) for node in piece.body)
    return (*calls, *map(places.__getitem__, piece.outputs))


def _is_masked_attention(node: Node) -> bool:
    """What is known of a mask, and what is made of it once for all layers, does not pass into a region."""
    is_attention = node.target is torch.nn.functional.scaled_dot_product_attention
    return is_attention and node.kwargs.get("attn_mask", node.args[3] if len(node.args) > 3 else None) is not None
