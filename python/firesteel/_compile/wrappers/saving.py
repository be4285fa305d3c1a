"""Shows the extension the memory of a flat graph, and rewrites the graph for the cut that it chooses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from firesteel import _compat
from firesteel._budget import Budget
from firesteel._compile.wrappers.backward import Part, Values
from firesteel._core import FlatGraph
from firesteel._record.block import Block
from firesteel._record.nodes import example
from firesteel._values import NUMBERS, is_strided, storages


def read(graph: Graph) -> FlatGraph:
    def describe(node: Node) -> tuple[list[int], int | None, bool]:
        if not is_strided(value := example(node)):
            return list(storages(value)), 0 if isinstance(value, NUMBERS) else None, False
        may_copy = node.op == "placeholder" and str(value.storage_offset()) == "0" and value.is_contiguous()
        size = _bytes(node)
        return list(storages(value)), size if isinstance(size, int) else _compat.hint(size) or 0, may_copy

    return FlatGraph(graph, describe)


def save_less(flat: FlatGraph, block: Block, count: int, parts: Sequence[Part], budget: Budget) -> tuple[Block, Any]:
    """Has each part save its share of a minimum cut. Gives `block` with those results, and the bytes that count."""
    if not parts:
        return block, 0
    needs = [(part.saved.plain.start, part.saved.plain.stop, part.memory) for part in parts]
    recipes, copied, counted = flat.saving(count, needs, budget)
    results, copies = list(block.outputs[:count]), {}
    for node in copied:
        with node.graph.inserting_before(node.graph.output_node()):
            copies[node] = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    for part, (cut, body) in zip(parts, recipes, strict=True):
        forms, numbers, plain = part.saved
        part.recompute = Block(cut, body, block.outputs[plain])
        part.memory |= storages([example(node) for node in cut if node not in copies])
        start, tensors = len(results), sum(is_strided(example(node)) for node in cut)
        results += [*block.outputs[numbers], *(copies.get(node, node) for node in cut)]
        part.saved = Values(forms, slice(start, len(results) - tensors), slice(len(results) - tensors, len(results)))
    return Block(block.inputs, [*block.body, *copies.values()], results), sum(map(_bytes, counted))


def _bytes(node: Node) -> Any:
    return example(node).untyped_storage().nbytes()
