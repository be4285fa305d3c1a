"""Makes this process that of a script, as `python` or `python -m` would, with its `torch.compile` calls redirected.

Nothing is put back afterwards, because the script's threads and exit handlers outlive its last line.
"""

from __future__ import annotations

import argparse
import builtins
import dataclasses
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TextIO

import torch

from firesteel._options import Options

_OUR_OPTIONS = {field.name for field in dataclasses.fields(Options)}
_DYNAMO_OPTIONS = {"guard_filter_fn"}
_COMPILING_FOR_THE_USER = ("torch.compiler", "torch.nn.modules.module")


def say(text: str) -> None:
    print(f"firesteel: {text}", file=standard_error())


def standard_error() -> TextIO | None:
    """A script may have sent `sys.stderr` to a file of its own, and closed that."""
    return sys.__stderr__ if getattr(sys.stderr, "closed", False) else sys.stderr


def launch(command: argparse.Namespace, backend: Callable[..., Any], **defaults: object) -> int:
    """Gives the script's exit status. `defaults` are options for the calls that do not give them."""
    original, calls, ignored = torch.compile, 0, set[str]()

    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        # Inside a compiled function, the original does nothing either.
        if args and torch.compiler.is_dynamo_compiling():
            return args[0]
        if _needs_its_own_backend(sys._getframe(1).f_globals.get("__name__") or ""):
            return original(*args, **kwargs)
        calls += 1
        given: Mapping[str, object] = {**defaults, **(kwargs.pop("options", None) or {})}
        for name in sorted(given.keys() - _OUR_OPTIONS - _DYNAMO_OPTIONS - ignored):
            ignored.add(name)
            say(f"ignoring the option {name!r}, which is another backend's")
        options = {name: given[name] for name in given.keys() & _OUR_OPTIONS}
        options["cuda_graphs"] = Options.parse(kwargs.pop("mode", None), options).cuda_graphs
        options |= {name: given[name] for name in given.keys() & _DYNAMO_OPTIONS}
        return original(*args, **{**kwargs, "backend": backend, "options": options})

    torch.compile = compile
    process, status = os.getpid(), _run_as_main(command)
    if os.getpid() != process:
        # A child that the script has forked has nothing to report.
        sys.exit(status)
    if calls == 0:
        say("the script made no call of torch.compile in this process")
    return status


def _needs_its_own_backend(caller: str) -> bool:
    """PyTorch compiles some operators itself, such as `cond`, and verify mode compiles the cases that it shrinks."""
    is_internal = caller.partition(".")[0] == "torch" or caller.startswith("firesteel._debug.verify")
    return is_internal and caller not in _COMPILING_FOR_THE_USER


def _load_script(script: str, main: types.ModuleType) -> types.CodeType:
    main.__file__ = os.path.abspath(script)
    # Unless -P or -I forbids it, Python has put the working folder first, where a script gets its own.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    return compile(Path(script).read_bytes(), main.__file__, "exec", dont_inherit=True)


def _load_module(name: str, main: types.ModuleType) -> types.CodeType:
    spec: Any = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__", main)
    code: types.CodeType | None = spec and spec.loader.get_code(spec.name)
    if code is None:
        sys.exit(f"firesteel: no such module: {name}")
    vars(main).update(__file__=spec.origin, __spec__=spec, __loader__=spec.loader, __package__=spec.parent)
    sys.argv[0] = spec.origin
    return code


def _run_as_main(command: argparse.Namespace) -> int:
    """Unlike `runpy`, it leaves a script's name in `sys.argv` as the user typed it, and `__main__` in place."""
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    sys.modules["__main__"], sys.argv = main, [command.script, *command.arguments]
    try:
        exec((_load_module if command.is_module else _load_script)(command.script, main), vars(main))
    except SystemExit as exit:
        if exit.code is not None and not isinstance(exit.code, int):
            print(exit.code, file=sys.stderr)
            return 1
        return exit.code or 0
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
