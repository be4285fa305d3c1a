"""Compiles one of Dynamo's graphs: whole and for all its calls if it can, or else in pieces or for each call."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from firesteel import _compat
from firesteel._budget import UNLIMITED
from firesteel._compile.compilation import Compilation, Recording, check_plain, recording_state
from firesteel._compile.fallback import Fallback
from firesteel._compile.masks import restore_eager_attention
from firesteel._compile.split import Split, choose_regions, has_wrappers, needs_split, specialize_block
from firesteel._compile.variants import Specialized
from firesteel._compile.wrappers import Flattened
from firesteel._core import InternalError, Unsupported
from firesteel._options import Options
from firesteel._record.block import Block
from firesteel._record.layers import sharing_layers
from firesteel._record.obstacles import Obstacle
from firesteel._values import is_tagged

_log = logging.getLogger("firesteel")


def compile_symbolic(
    module: GraphModule,
    examples: Sequence[Any],
    variants: Callable[..., Any],
    settings: Options,
    keep: Callable[[Recording], None] | None = None,
) -> Callable[..., Any] | Obstacle:
    """The compile that serves every call within Dynamo's guards, provided that its tensors are plain and separate."""
    fake_mode = _compat.dynamo_fake_mode()
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    check_plain(tensors)
    if fake_mode is None or _compat.under_transform() or any(tensor.is_conj() or tensor.is_neg() for tensor in tensors):
        raise Unsupported("the arguments are not plain")
    with recording_state():
        fakes = _compat.dynamo_fakes(fake_mode, module, examples)
        compilation = Compilation(fakes, fake_mode)
        # A budget could save all that a region does, or nothing.
        may_share = settings.memory_budget == UNLIMITED and not settings.delegate
        function = sharing_layers(Block.of(module)) if may_share else Block.of(module)
        return compilation.record(function) or compilation.compile(settings, keep=keep, respecialize=variants)


def compile_graph(
    module: GraphModule, examples: Sequence[Any], settings: Options, first: Callable[..., Any] = compile_symbolic
) -> Callable[..., Any]:
    """`first` makes the compile that is tried first, if the graph is one piece."""
    if not any(map(is_tagged, examples)) or has_wrappers(Block.of(module)):
        return _compile_graph(module, examples, settings, first)
    # Dynamo has traced through each `__torch_function__`, so the graph is about plain tensors.
    with _compat.without_overrides():
        compiled = _compile_graph(module, examples, settings, first)

    def muted(*args: Any) -> Any:
        with _compat.without_overrides():
            return compiled(*args)

    return muted


def _compile_graph(
    module: GraphModule, examples: Sequence[Any], settings: Options, first: Callable[..., Any]
) -> Callable[..., Any]:
    _compat.apply_default_device(module)
    restore_eager_attention(module)
    choose_regions(module, settings)
    block = Block.of(module)
    if needs_split(block):
        return Split(block, settings)
    variants = specialize_block(block, settings)
    if isinstance(variants, Flattened) or not isinstance(variants, Specialized):
        return variants
    try:
        compiled: Callable[..., Any] | Obstacle = first(module, examples, variants, settings)
    except Exception as error:
        compiled = Obstacle(error)
    if not isinstance(compiled, Obstacle):
        return compiled
    if isinstance(compiled.cause, InternalError) and settings.fallback == "error":
        return Fallback(block, compiled, settings)
    # The variants try again with the real arguments, and report what still fails.
    _log.info("compiling a graph for each shape and layout of its arguments: %s", compiled.cause)
    return variants
