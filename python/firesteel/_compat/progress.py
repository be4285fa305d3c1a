"""What Dynamo and PyTorch's own meters are doing, for reports and progress."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from torch.fx import GraphModule

is_profiling = torch._C._autograd._profiler_enabled


class GraphBreak(NamedTuple):
    reason: str
    line: tuple[str, int] | None
    skipped: str | None = None
    """The function, if Dynamo has left all of it to eager."""


def _graph_break(reason: Any) -> GraphBreak:
    outside_torch = [frame for frame in reason.user_stack if not frame.filename.startswith(torch.__path__[0] + os.sep)]
    stack = outside_torch or reason.user_stack
    return GraphBreak(str(reason.reason), (stack[-1].filename, stack[-1].lineno) if stack else None)


def graph_break_of(module: GraphModule) -> GraphBreak | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return _graph_break(reason) if reason and reason.graph_break else None


def graph_break_mark() -> tuple[int, float]:
    from torch._dynamo import utils

    return len(utils.graph_break_reasons), time.time()


def graph_breaks_since(mark: tuple[int, float]) -> list[GraphBreak]:
    """One that Dynamo cannot resume after, as in a loop, is known only from its records of the last compiles."""
    from torch._dynamo import utils

    failed = (it for it in utils.get_compilation_metrics() if it.fail_reason and (it.start_time or 0) >= mark[1])
    places = ((it, (it.fail_user_frame_filename, it.fail_user_frame_lineno)) for it in failed)
    skips = [GraphBreak(str(it.fail_reason), line if all(line) else None, it.co_name) for it, line in places]  # type: ignore[arg-type]
    return [*map(_graph_break, utils.graph_break_reasons[mark[0] :]), *skips]


def guard_failures(code: CodeType | None) -> list[str]:
    """Why Dynamo has compiled `code` again so far, other than for another backend."""
    from torch._dynamo import utils

    return [str(reason) for reason in utils.guard_failures.get(code, ()) if "BACKEND_MATCH" not in str(reason)]


def counts_flops() -> bool:
    """Whether a `FlopCounterMode` is in force, which has to see each operator."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(hasattr(getattr(mode, "counter", mode), "flop_registry") for mode in modes)


def code_being_compiled() -> CodeType | None:
    return _local_of("convert_frame", "_compile", "code")  # type: ignore[no-any-return]


def backend_being_served() -> Callable[..., Any] | None:
    """The one that a stance forces has no wrapper of `torch.compile` around it."""
    given = _local_of("convert_frame", "_compile", "compiler_fn")
    wrapper = _compile_wrapper(given or _local_of("aot_compile", "aot_compile_fullgraph", "backend"))
    return getattr(wrapper, "compiler_fn", wrapper)  # type: ignore[no-any-return]


def is_serving_us() -> bool:
    return (getattr(backend_being_served(), "__module__", None) or "").startswith("firesteel.")


def _local_of(module: str, function: str, name: str) -> Any:
    """A variable of the innermost call of one of Dynamo's functions."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (f"torch._dynamo.{module}", function):
        frame = frame.f_back
    return frame.f_locals.get(name) if frame else None


def _compile_wrapper(backend: Any) -> Any:
    """What `torch.compile` made of its arguments, under Dynamo's own wrappers."""
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def line_being_traced(frame: FrameType) -> tuple[str, int] | None:
    """The user's line, if `frame` is Dynamo's loop over the user's bytecode. It may be another thread's."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) != ("torch._dynamo.symbolic_convert", "run"):
        return None
    tracer = frame.f_locals.get("self")
    return (tracer.f_code.co_filename, tracer.lineno) if tracer else None


def listen_to_dynamo(starts: Callable[[Any], None], ends: Callable[[Any], None]) -> None:
    from torch._dynamo import callback_handler

    if starts not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(starts)
        callback_handler.register_end_callback(ends)


def on_choosing(backend: Any, callback: Callable[[], None]) -> None:
    """Newer versions call `callback` whenever `torch.compile` is given `backend`."""
    backend._dynamo_backend_init = callback


def stop_listening_to_dynamo(starts: Callable[[Any], None], ends: Callable[[Any], None]) -> None:
    from torch._dynamo import callback_handler

    if starts in callback_handler.start_callbacks:
        callback_handler.remove_start_callback(starts)
        callback_handler.remove_end_callback(ends)


def uncompiled(function: Any, backend: Callable[..., Any]) -> tuple[Any, dict[str, Any]]:
    """What `torch.compile` made `function` from, and the keywords that hold for `backend` too. Or `function` itself."""
    from torch._dynamo import eval_frame

    if isinstance(function, eval_frame.OptimizedModule):
        original, held = function._orig_mod, [function.dynamo_ctx]
    elif isinstance(function, torch.nn.Module) and function._compiled_call_impl:
        return function, uncompiled(function._compiled_call_impl, backend)[1]
    elif inspect.isfunction(function) and hasattr(function, "_torchdynamo_orig_callable"):
        original, held = function._torchdynamo_orig_callable, list(inspect.getclosurevars(function).nonlocals.values())
    else:
        return function, {}
    for context in held:
        if isinstance(context, eval_frame.OptimizeContext):
            wrapper = _compile_wrapper(context.callback)
            keywords = wrapper.kwargs if getattr(wrapper, "compiler_fn", None) is backend else {}
            return original, {**keywords, "dynamic": getattr(wrapper, "dynamic", None)}
    return function, {}


@contextlib.contextmanager
def passing_compile() -> Iterator[dict[str, Any]]:
    """For a compile that Dynamo is to forget. Gives keywords for its `torch.compile`.

    It then neither makes later compiles dynamic nor uses up their limit. Code that Dynamo knew before keeps what was
    compiled for it, and so it keeps ours as well.
    """
    from torch._dynamo import convert_frame, pgo, reset_code

    known, sizes_seen = set(convert_frame.input_codes.seen_ids), pgo._CODE_STATE
    pgo._CODE_STATE = copy.deepcopy(sizes_seen)
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    try:
        yield {"isolate_recompiles": True} if can_isolate else {}
    finally:
        pgo._CODE_STATE = sizes_seen
        for code in filter(None, [reference() for reference in convert_frame.input_codes.seen]):
            if id(code) not in known:
                reset_code(code)
                convert_frame.input_codes.seen_ids.discard(id(code))
        convert_frame.input_codes.seen[:] = [it for it in convert_frame.input_codes.seen if id(it()) in known]
