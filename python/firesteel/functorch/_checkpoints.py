"""Catches checkpointed regions, which Dynamo would hand over as higher-order operators, and which no mode sees."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from firesteel import _compat
from firesteel._compat import pytree
from firesteel._record.recorder import Recorder
from firesteel.functorch._patches import patched

if TYPE_CHECKING:
    from firesteel.functorch._tracer import Tracer


@contextlib.contextmanager
def catching_checkpoints(tracer: Tracer) -> Iterator[None]:
    checkpoint = torch.utils.checkpoint
    steps, reentrant = getattr(checkpoint, _compat.checkpoint_steps()), checkpoint.CheckpointFunction

    def step_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
        recorder = Recorder.current() if tracer.is_here() else None
        return _checkpoint_steps(tracer, recorder, args, kwargs) if recorder else steps(*args, **kwargs)

    def apply_checkpoint(function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
        recorder = Recorder.current() if tracer.is_here() else None
        if recorder is None:
            return reentrant.apply(function, preserve, *args)
        # This kind passes no gradient, even to weights, unless an argument needs one.
        is_followed = torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        with _region(tracer, recorder) as outputs, torch.set_grad_enabled(is_followed):
            outputs.append(function(*args))
        return outputs[0]

    hooks = torch.autograd.graph.saved_tensors_hooks
    enter_hooks = hooks.__enter__

    def refuse_hooks(block: Any) -> None:
        if tracer.is_here() and Recorder.current():
            raise tracer.refuse("a block of saved-tensor hooks")
        enter_hooks(block)

    with (
        patched(checkpoint, _compat.checkpoint_steps(), step_checkpoint),
        patched(checkpoint, "CheckpointFunction", types.SimpleNamespace(apply=apply_checkpoint)),
        patched(hooks, "__enter__", refuse_hooks),
    ):
        yield


@contextlib.contextmanager
def _region(tracer: Tracer, recorder: Recorder, policy: Callable[..., Any] | None = None) -> Iterator[list[Any]]:
    """A checkpointed region. Its outputs go into the list."""
    enclosed, recorder.checkpointed = recorder.checkpointed, True
    outer_policy, recorder.policy = recorder.policy, None if enclosed else policy
    outputs: list[Any] = []
    start = len(recorder.recording.statements)
    try:
        yield outputs
    finally:
        recorder.checkpointed, recorder.policy = enclosed, outer_policy
    results = [leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, _compat.FakeTensor)]
    if any(result.requires_grad for result in results) and recorder.writes_older_memory(start):
        raise tracer.refuse("a checkpoint whose writes happen again in the backward")
    if not enclosed:
        recorder.keep(results)


def _checkpoint_steps(
    tracer: Tracer, recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[None]:
    make_contexts = kwargs.get("context_fn") or (args[2] if len(args) > 2 and callable(args[2]) else None)
    context = make_contexts()[0] if make_contexts else None
    policy = getattr(context, "policy_fn", None)
    around = contextlib.nullcontext() if policy or not context else context
    with _region(tracer, recorder, policy) as outputs, around:
        yield
        outputs.append(_compat.checkpoint_result())
