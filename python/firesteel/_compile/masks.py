"""Calls attention as Hugging Face's models do in eager, where they pass no mask.

They make a causal or a vacuous one only while they are being traced. PyTorch chooses its kernel by the mask's presence,
and kernels draw different dropout numbers, so this has to be undone before the call is recorded. For the same reason a
mask that anyone else makes must reach that choice: eager has it too. What a mask is, `firesteel_rewrite` proves.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from firesteel import _compat
from firesteel._compile.compilation import Compilation, recording_state
from firesteel._record.block import Block, source_line
from firesteel._record.nodes import bodies, example, higher_order_name
from firesteel._values import tensors_in


def restore_eager_attention(module: GraphModule) -> None:
    pattern_of = functools.cache(_pattern_of)
    for call, mask in _masked_calls(module, {}):
        if call.kwargs.get("is_causal") or not _is_from(mask, "masking_utils.py") or not pattern_of(mask):
            continue
        call.kwargs = {**call.kwargs, "attn_mask": None, "is_causal": pattern_of(mask) == "causal"}
        # Without a mask eager does not repeat its keys and values either, which only shows in what it draws.
        rate = call.kwargs.get("dropout_p")
        repeats: list[Any] = [node for node in call.args[1:] if _is_repeat(node)]
        if len(repeats) == 2 and _compat.hint(example(rate) if isinstance(rate, Node) else rate):
            call.args = call.args[0], *(node.args[0].args[0].args[0] for node in repeats)
            call.update_kwarg("enable_gqa", True)


def _masked_calls(module: GraphModule, outer: dict[Node, Any]) -> Iterator[tuple[Node, Node]]:
    """Each call with its mask. In a checkpoint that is the node which `outer` gives for the body's argument."""
    for node in module.graph.nodes:
        mask = node.kwargs.get("attn_mask")
        if node.target is torch.nn.functional.scaled_dot_product_attention and isinstance(mask, Node):
            yield node, outer.get(mask, mask)
        for body in bodies(node) if higher_order_name(node).endswith("_checkpoint") else ():
            passed = (outer.get(operand, operand) for operand in node.args[1:])
            yield from _masked_calls(body, dict(zip(body.graph.find_nodes(op="placeholder"), passed, strict=False)))


def _pattern_of(mask: Node) -> str | None:
    """Records just what leads to the mask. Activations, of which it can only need the sizes, become arguments."""
    needed, nodes = {mask}, list(mask.graph.nodes)
    given = {node for node in nodes if node.op == "placeholder" or _is_activation(example(node))}
    for node in reversed(nodes):
        needed.update(node.all_input_nodes if node in needed and node not in given else ())
    body = [node for node in nodes if node in needed and node not in given]
    inputs = [node for node in nodes if node.op == "placeholder" or (node in needed and node in given)]
    # Dynamo has run the whole graph on its examples, so their versions tell of any write, except one through `.data`.
    is_written = any(map(_compat.version_of, tensors_in(list(map(example, body)))))
    if is_written or any(_compat.role(node.target) == "data" for node in nodes):
        return None
    with contextlib.suppress(Exception), recording_state():  # The whole graph's recording reports what is wrong.
        mode, block = example(mask).fake_mode, Block(inputs, body, mask)
        compilation = Compilation([_like(example(node), mode) for node in inputs], mode)
        return None if compilation.record(lambda *args: block(*args).clone()) else compilation.mask_pattern()
    return None


def _like(it: Any, mode: _compat.FakeTensorMode) -> Any:
    return _compat.empty_fake(mode, it.dtype, it.device, it.shape, it.stride()) if torch.is_tensor(it) else it


def _is_activation(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def _is_repeat(node: Any) -> bool:
    """Whether it ends `repeat_kv`, which indexes, expands and reshapes."""
    is_theirs = _is_from(node, "integrations", "sdpa_attention.py")
    return is_theirs and node.target == "reshape" and node.args[0].target == "expand"


def _is_from(node: Node, *path: str) -> bool:
    line = source_line(node)
    return line is not None and line.file.endswith(os.path.join(os.sep, "transformers", *path))
