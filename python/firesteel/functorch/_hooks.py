"""Hooks on intermediate tensors. They are not traced: each backward pass calls them on the real gradient."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from firesteel import _compat
from firesteel._core import Unsupported
from firesteel._record.recorder import Recorder
from firesteel._record.trace import Compute, Derivative, Recording, Slot, View, Write
from firesteel.functorch._trees import holds_fakes


class Hooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hooks: dict[Slot, tuple[int, collections.OrderedDict[int, Callable[..., Any]]]] = {}

    def register(self, tensor: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
        recorder = self._recorder
        if not tensor.requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        if Recorder.current() is not recorder or _compat.is_transformed(tensor) or holds_fakes(hook):
            raise Unsupported(
                "a hook that uses traced tensors, or that is set under vmap, is not traced without Dynamo"
            )
        slot = recorder.use(tensor)
        if any(slot is argument for argument in recorder.recording.arguments):
            raise Unsupported("a hook on an argument is not traced without Dynamo")
        _, hooks = self._hooks.setdefault(slot, (len(recorder.recording.statements), collections.OrderedDict()))
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def check_unused(self) -> None:
        if self._hooks:
            raise Unsupported("autograd.grad after register_hook is not traced without Dynamo")

    def insert(self) -> None:
        """Passes each hooked tensor through a call that has its hooks as derivative, before its first use."""
        recording = self._recorder.recording
        for slot, (registered, hooks) in sorted(self._hooks.items(), key=lambda item: -item[1][0]):
            if hooks:
                _insert_hooks(recording, slot, registered, list(hooks.values()))


def _insert_hooks(recording: Recording, slot: Slot, registered: int, hooks: list[Callable[..., Any]]) -> None:
    statements = recording.statements

    def defines(statement: Compute | View | Write) -> bool:
        if isinstance(statement, Write):
            return statement.target.owner is slot.owner
        return any(result is slot for result in statement.results)

    last = max(at for at, statement in enumerate(statements) if defines(statement))
    is_viewed = any(isinstance(earlier, View) and earlier.args[0] is slot for earlier in statements[:last])
    is_overwritten = isinstance(statements[last], Write) and (last >= registered or is_viewed)
    if is_overwritten or not isinstance(slot.offset, int) or slot.offset or 0 in slot.strides:
        raise Unsupported("a hook on a slice, or on a tensor that is overwritten, is not traced without Dynamo")

    def call_hooks(gradient: Tensor) -> list[Tensor]:
        if isinstance(gradient, _compat.FakeTensor):
            raise Unsupported("a hook is not compiled under create_graph")
        # A hook may keep it, and the program may use its memory again.
        gradient = gradient.clone()
        with torch.set_grad_enabled(gradient.requires_grad):
            for hook in hooks:
                changed = hook(gradient)
                gradient = gradient if changed is None else changed
        return [gradient.clone()]

    line = statements[last].line
    result, tangent, gradient = (copy.copy(slot) for _ in range(3))
    for made in (result, tangent, gradient):
        made.base, made.data_view, made.requires_grad = None, None, made is result
    body = Recording(
        [tangent], [], [Compute("firesteel.call", [call_hooks, tangent], [gradient], line, True)], [gradient]
    )
    derivative = Derivative(body, [("tangent", 0)], [1])

    def rename(values: list[Any]) -> None:
        for at, value in enumerate(values):
            if isinstance(value, list):
                rename(value)
            elif value is slot:
                values[at] = result

    rename(recording.outputs)
    for later in statements[last + 1 :]:
        if isinstance(later, Write):
            later.source = result if later.source is slot else later.source
            later.reads = tuple(result if read is slot else read for read in later.reads)
        else:
            rename(later.args)
    statements.insert(last + 1, Compute("firesteel.custom", [[slot], [slot]], [result], line, derivative=derivative))
