"""How Dynamo captures during a call of what `firesteel.compile` has returned.

A call only sets a context variable. All else happens if Dynamo compiles a frame, so that other calls pay nothing.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

LAYER = "firesteel_layer"
"""Among the notes of a node: a number for the call of a repeated layer that it belongs to."""

_DYNAMOS_LIMIT = 8
# Prompts and cached steps, one sequence and a batch, fixed and symbolic sizes: `generate()` alone needs up to eight.
_RECOMPILE_LIMIT = 32

_request: contextvars.ContextVar[Any] = contextvars.ContextVar("request", default=None)


def capturing(function: Callable[..., Any], settings: Mapping[str, object], prepare: Callable[[], None]) -> Any:
    """`function`, with these settings of Dynamo's for each frame that a call compiles, after `prepare`."""
    from torch._dynamo.eval_frame import skip_code

    _enclose_compiles()
    request = settings, prepare

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        token = _request.set(request)
        try:
            return function(*args, **kwargs)
        finally:
            _request.reset(token)

    skip_code(call.__code__)
    return call


@functools.cache
def _enclose_compiles() -> None:
    from torch._dynamo import config, convert_frame

    compile_frame = convert_frame._compile

    @functools.wraps(compile_frame)
    def enclosed(code: Any, *args: Any, **kwargs: Any) -> Any:
        from firesteel._compat.layers import sharing_layers

        if (request := _request.get()) is None:
            return compile_frame(code, *args, **kwargs)
        settings, prepare = request
        prepare()
        limit = _RECOMPILE_LIMIT if config.recompile_limit == _DYNAMOS_LIMIT else config.recompile_limit
        with config.patch({**settings, "recompile_limit": limit}), _without_collections(), sharing_layers(code):
            return compile_frame(code, *args, **kwargs)

    convert_frame._compile = enclosed


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Nearly all that a compile allocates lives until its end, and would set off passes over the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
