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
from unittest.mock import patch

import torch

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

    skip_code(call.__code__)  # type: ignore[attr-defined]
    return call


@functools.cache
def _enclose_compiles() -> None:
    from torch._dynamo import config, convert_frame

    compile_frame = convert_frame._compile
    compiler: Any = torch.compiler.config

    @functools.wraps(compile_frame)
    def enclosed(code: Any, globals: Any, locals: Any, *args: Any, **kwargs: Any) -> Any:
        from firesteel._compat.layers import sharing_layers

        if (request := _request.get()) is None:
            return compile_frame(code, globals, locals, *args, **kwargs)
        settings, prepare = request
        prepare()
        limit = _RECOMPILE_LIMIT if config.recompile_limit == _DYNAMOS_LIMIT else config.recompile_limit
        padded = _padded_batch(locals) if config.automatic_dynamic_shapes else []
        with (
            config.patch({**settings, "recompile_limit": limit}),
            compiler.patch(dynamic_sources=",".join([*padded, compiler.dynamic_sources])),
            _without_waste(),
            sharing_layers(code),
        ):
            return compile_frame(code, globals, locals, *args, **kwargs)

    convert_frame._compile = enclosed


def _padded_batch(locals: Mapping[str, Any]) -> list[str]:
    """The sources of the token ids, labels and such that come with a padding mask. Their sizes are about to change.

    On a GPU a first compile stays at fixed sizes, for which the choice of kernels is wider.
    """
    keywords = ((f"L[{name!r}]", value) for name, value in locals.items() if type(value) is dict)
    for scope, values in [("L", locals), *keywords]:
        if _is_tokens(values.get("attention_mask")):
            return [f"{scope}[{name!r}]" for name, it in values.items() if _is_tokens(it) and str(name).isidentifier()]
    return []


def _is_tokens(value: Any) -> bool:
    return type(value) is torch.Tensor and value.dim() == 2 and value.is_cpu and not value.is_floating_point()


@contextlib.contextmanager
def _without_waste() -> Iterator[None]:
    from torch._dynamo import symbolic_convert

    # Nearly all that a compile allocates lives until its end, and would set off passes over the whole heap.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        # It tokenizes each source file, for a function's name in the headers of a log.
        with patch.object(symbolic_convert, "get_funcname", lambda *_: None):
            yield
    finally:
        if was_enabled:
            gc.enable()
