"""`firesteel.explain`: what was compiled, whether that helped, and where the time and the memory of a step go.

A `session` tells the extension of compiles and runs, of the `memory` that eager takes, and of what the `stopwatch`
finds. That makes the `report`.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.fx import GraphModule

from firesteel import _backend, _compat, _core
from firesteel._compat import pytree
from firesteel._debug.copies import can_copy, copy_arguments
from firesteel._debug.explain.report import Report
from firesteel._debug.explain.session import Session
from firesteel._debug.explain.stopwatch import Lap, compare
from firesteel._debug.explain.undo import OWNERS, Undo, keeping_attributes
from firesteel._debug.trial import random_tangents
from firesteel._generators import keeping_random_state
from firesteel._options import check_torch_version
from firesteel._progress import follow_dynamo
from firesteel._values import edges_behind, tensors_in

__all__ = ["Report", "explain"]

_TIMED_STEPS = 3
_TIMING_SECONDS = 5.0
_EAGER_STANCES = ({"stance": "force_eager"}, {"force_backend": "eager"})
"""The second is for operators such as `cond`, which need Dynamo in eager too."""


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `function`, runs it forward and backward on these arguments, compiled and in eager, and reports.

    Arguments, modules, optimizers, gradients and the random state are left as they were. A function or module that
    `torch.compile` has returned is compiled afresh, with the same options. One from `firesteel.functorch` is compiled
    as by `firesteel.compile`.
    """
    if not callable(function):
        raise TypeError(f"firesteel.explain takes a function or a module, and then its arguments; got {type(function)}")
    check_torch_version()
    follow_dynamo()
    original, settings, captures_more = _unwrapped(function)
    undo = Undo()
    session = Session(undo.note, finds_iterations=False)
    flat, structure = pytree.tree_flatten((args, kwargs))
    reach = _core.within_reach(original, flat, OWNERS)
    dynamic = settings.pop("dynamic", None)

    def backend(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        return session(module, examples, **settings)

    needs_backward = True

    def step(called: Callable[..., Any], lap: Lap = contextlib.nullcontext) -> None:
        nonlocal needs_backward
        with keeping_random_state(reach):
            (args, kwargs), first_node = pytree.tree_unflatten(_stand_ins(flat), structure), _compat.next_node_number()
            with lap():
                result = called(*args, **kwargs)
            # The function may be a whole step of training, which has had its backward.
            if not session.is_paused:
                needs_backward = not session.profile.has_backward()
            if needs_backward:
                _backward(result, first_node, lap)

    def step_under(stance: Mapping[str, Any], called: Callable[..., Any], lap: Lap) -> None:
        undo.rewind()
        with torch.compiler.set_stance(**stance):
            step(called, lap)

    def compare_with_eager(compiled: Callable[..., Any]) -> dict[str, Any]:
        # A forced backend would cost time on each call. This runs what is compiled by now, and compiles no more.
        ours = functools.partial(step_under, {"stance": "eager_on_recompile"}, compiled)
        for stance in _EAGER_STANCES:
            times = compare(session.gpus, firesteel=ours, eager=functools.partial(step_under, stance, original))
            if times["eager"]["runs"]:
                break
        return times

    with (
        keeping_attributes(reach),
        _compat.passing_compile() as isolation,
        session.listening(),
        # This reaches the compiled functions that `function` calls.
        torch.compiler.set_stance(force_backend=backend),
    ):
        compiled = torch.compile(original, backend=backend, dynamic=dynamic, **isolation)
        compiled = _backend.capturing_more(compiled) if captures_more else compiled
        deadline = None
        for _ in range(1 + _TIMED_STEPS):
            session.profile.begin_iteration()
            with undo.afterwards(reach):
                step(compiled)
            if deadline and time.monotonic() > deadline:
                break
            deadline = deadline or time.monotonic() + _TIMING_SECONDS
        if session.profile.graph_count():
            with undo.afterwards(reach), session.paused():
                session.profile.compared(compare_with_eager(compiled))
        return session.report(str(getattr(original, "__name__", type(original).__name__)))


def _unwrapped(function: Any) -> tuple[Any, dict[str, Any], bool]:
    """What it was compiled from, the keywords of that compile, and whether Dynamo is to capture more than usual."""
    if (traced := getattr(function, "firesteel_traces", None)) is not None:
        return traced, {}, True
    inner = getattr(getattr(function, "forward", function), "firesteel_wraps", None)
    compiled = function if isinstance(function, torch.nn.Module) else inner or function
    return *_compat.uncompiled(compiled, _backend.backend), inner is not None


def _stand_ins(flat: list[Any]) -> list[Any]:
    """Copies, so that not even the shape or the history of an argument changes."""
    if not can_copy(flat):
        return flat
    copies = copy_arguments(flat)[0]
    for arg, copy in zip(tensors_in(flat), tensors_in(copies), strict=True):
        if arg.is_leaf and arg.grad is not None:
            copy.grad = arg.grad.clone()
    return copies


def _backward(result: Any, first_node: int, lap: Lap) -> None:
    if isinstance(result, Mapping) and isinstance(result.get("loss"), Tensor):
        result = result["loss"]
    leaves = [
        getattr(leaf, "__dict__", leaf) if not isinstance(leaf, Tensor) else leaf for leaf in pytree.tree_leaves(result)
    ]
    ends = [end for end in tensors_in(pytree.tree_leaves(leaves)) if end.grad_fn is not None]
    if roots := _roots(ends, first_node):
        tangents = random_tangents(ends)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False), lap():
            torch.autograd.grad(ends, roots, tangents, allow_unused=True)


def _roots(ends: list[Tensor], first_node: int) -> list[Any]:
    """The leaves behind `ends`, and the places where their history leads to what was computed before the call."""

    def is_root(node: Any, _input: int = 0) -> bool:
        return hasattr(node, "variable") or _compat.node_number(node) < first_node

    edges = dict.fromkeys([*((end.grad_fn, end.output_nr) for end in ends), *edges_behind(ends, is_root)])
    return [getattr(node, "variable", GradientEdge(node, at)) for node, at in edges if node and is_root(node)]
