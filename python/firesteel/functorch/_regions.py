"""Catches what Dynamo would hand over as higher-order operators: `autograd.Function`s, checkpoints and hooks.

No mode sees the first two, so a few of torch's classes are patched while a function is traced. Other threads go on as
they would without the patches.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from firesteel import _torch
from firesteel._core import Unsupported
from firesteel._record.derivatives import record_function
from firesteel._record.recorder import Recorder
from firesteel._record.trace import Compute, Derivative, Recording, Slot, View, Write, slots_in, tensors_in
from firesteel._torch import pytree
from firesteel.functorch._trees import holds_fakes

if TYPE_CHECKING:
    from firesteel.functorch._tracer import Tracer

_ABSENT: Any = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def catching_regions(tracer: Tracer) -> Iterator[None]:
    checkpoint = torch.utils.checkpoint
    steps, reentrant = getattr(checkpoint, _torch.checkpoint_steps()), checkpoint.CheckpointFunction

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

    with contextlib.ExitStack() as stack:

        def begin_function(ctx: Any) -> None:
            if tracer.is_here() and Recorder.current():
                _intercept(tracer, ctx, stack.enter_context(contextlib.ExitStack()))

        # Each `apply` makes a context first, also one that was looked up long ago, as in `relu = MyRelu.apply`.
        stack.enter_context(patched(torch.autograd.function.BackwardCFunction, "__init__", begin_function))
        stack.enter_context(patched(checkpoint, _torch.checkpoint_steps(), step_checkpoint))
        stack.enter_context(patched(checkpoint, "CheckpointFunction", types.SimpleNamespace(apply=apply_checkpoint)))
        stack.enter_context(patched(hooks, "__enter__", refuse_hooks))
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
    results = [leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, _torch.FakeTensor)]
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
        outputs.append(_torch.checkpoint_result())


def _intercept(tracer: Tracer, ctx: Any, patches: contextlib.ExitStack) -> None:
    """Wraps the `forward` that is about to be called for `ctx`."""
    function = _torch.function_of(ctx)
    if function.__name__ == "BackwardHookFunction":
        raise tracer.refuse("a module's backward hook")
    # Custom operators keep their registered derivatives, and `torch.func` wraps a function once for each level.
    if function.__name__.startswith("GeneratedBackward") or not issubclass(function, torch.autograd.Function):
        return
    if function.__module__.startswith("firesteel."):
        return
    forward, grad_enabled = function.forward, torch.is_grad_enabled() or _torch.transform_depth() > 0

    @functools.wraps(forward)
    def traced(*args: Any, **kwargs: Any) -> Any:
        if not tracer.is_here():
            return forward(*args, **kwargs)
        patches.close()
        args, start = tracer.lift(args), len(tracer.recorder.recording.statements)
        outputs = forward(*args, **kwargs)
        if not grad_enabled or any(map(_torch.is_transformed, tensors_in(args))):
            return outputs
        if _torch.sets_up_apart(function):
            function.setup_context(ctx, args, outputs)
            return _record(tracer, ctx, (*args, *kwargs.values()), outputs, start)
        return _record(tracer, ctx, (*args[1:], *kwargs.values()), outputs, start)

    patches.enter_context(patched(function, "forward", staticmethod(traced)))


def _record(tracer: Tracer, ctx: Any, inputs: tuple[Any, ...], returned: Any, start: int) -> Any:
    """Gives the outputs of a `forward`, which began at the statement `start`, its `backward` as their derivative."""
    recorder = Recorder.current()
    inputs = tuple(value if isinstance(value, Tensor) else None for value in inputs)
    if recorder is None or not any(tensor.requires_grad for tensor in tensors_in(inputs)):
        return returned
    dirty, constant = ({id(t) for t in marked or ()} for marked in (ctx.dirty_tensors, ctx.non_differentiable))
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    marks = [[at for at, output in enumerate(outputs) if id(output) in ids] for ids in (dirty, constant)]
    taken = set(map(id, inputs))
    for at, output in enumerate(outputs):
        if isinstance(output, Tensor) and not any(at in marked for marked in marks):
            # Autograd would make this view itself, after the history had been given to the input.
            output = tracer.lift(output)
            outputs[at] = output.view_as(output) if id(output) in taken or output.requires_grad else output
            taken.add(id(outputs[at]))
    fields = {name: value for name, value in vars(ctx).items() if name not in ("to_save", "saved_for_forward")}
    saved, structure = pytree.tree_flatten((list(ctx.to_save or ()), fields))
    needs_input_grad, function = ctx.needs_input_grad, _torch.function_of(ctx)
    user_backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    count = len(outputs)

    def backward(*values: Any) -> list[Any]:
        tensors, attributes = pytree.tree_unflatten(list(values[count:]), structure)
        stand_in = types.SimpleNamespace(**attributes, saved_tensors=tuple(tensors), needs_input_grad=needs_input_grad)
        tangents = [list(values[:count])] if getattr(function, "boxed_grads_call", False) else values[:count]
        with tracer.active():
            gradients = user_backward(stand_in, *tangents)
        gradients = list(gradients) if isinstance(gradients, tuple) else [gradients]
        if len(gradients) < len(inputs) or any(extra is not None for extra in gradients[len(inputs) :]):
            raise tracer.refuse(f"{function.__name__}.backward gives the wrong number of gradients, and")
        return list(tracer.lift(gradients))

    with _torch.without_functions():
        flat = [output if isinstance(output, Tensor) else None for output in outputs]
        aliases = _aliases_among(recorder, flat, marks, start) if recorder is tracer.recorder else []
        record_function(recorder, inputs, flat, tracer.lift(saved), backward, *marks)
        for slot, view in aliases:
            tracer.aliases.add(slot, view)
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _aliases_among(
    recorder: Recorder, outputs: list[Tensor | None], marks: list[list[int]], start: int
) -> list[tuple[Slot, Tensor]]:
    """Each differentiable output whose memory is another output's or older than `start`, with a view of it."""
    computed = (done.results for done in recorder.recording.statements[start:] if isinstance(done, Compute))
    made = set(slots_in(list(computed)))
    owners = {at: recorder.use(output).owner for at, output in enumerate(outputs) if output is not None}
    counts = collections.Counter(owners.values())
    shared = (at for at, owner in owners.items() if owner.is_inexact and (counts[owner] > 1 or owner not in made))
    tensors = tensors_in([outputs[at] for at in shared if not any(at in marked for marked in marks)])
    return [(recorder.use(tensor), tensor.view_as(tensor)) for tensor in tensors]


class Hooks:
    """Hooks on intermediate tensors. They are not traced: each backward pass calls them on the real gradient."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hooks: dict[Slot, tuple[int, collections.OrderedDict[int, Callable[..., Any]]]] = {}

    def register(self, tensor: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
        recorder = self._recorder
        if not tensor.requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        if Recorder.current() is not recorder or _torch.is_transformed(tensor) or holds_fakes(hook):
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
        if isinstance(gradient, _torch.FakeTensor):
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
