"""`python -m firesteel`: runs a script with firesteel as the backend of its `torch.compile` calls."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import math
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from firesteel import _doctor
from firesteel._backend import backend
from firesteel._explain.facts import gather
from firesteel._explain.report import Report, is_json_name
from firesteel._explain.session import Session
from firesteel._options import Options
from firesteel._verify import Verified

_COMPILING_FOR_THE_USER = ("torch.compiler", "torch.nn.modules.module")


def _say(text: str) -> None:
    print(f"firesteel: {text}", file=sys.stderr)


@contextlib.contextmanager
def _as_backend(ours: Callable[..., Any], **defaults: object) -> Iterator[None]:
    """Redirects `torch.compile`. `defaults` are options for the calls that do not give them."""
    original, known = torch.compile, {field.name for field in dataclasses.fields(Options)}
    calls, ignored = 0, set[str]()

    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        # PyTorch compiles some operators itself, such as `cond`, and relies on the backend that it names.
        caller = sys._getframe(1).f_globals.get("__name__") or ""
        is_internal = caller.partition(".")[0] == "torch" or caller.startswith("firesteel._verify")
        if is_internal and caller not in _COMPILING_FOR_THE_USER:
            return original(*args, **kwargs)
        calls += 1
        given: Mapping[str, object] = kwargs.pop("options", None) or {}
        for name in sorted(given.keys() - known - ignored):
            ignored.add(name)
            _say(f"ignoring the option {name!r}, which is another backend's")
        options = {**defaults, **{name: value for name, value in given.items() if name in known}}
        options["cuda_graphs"] = Options.parse(kwargs.pop("mode", None), options).cuda_graphs
        return original(*args, **{**kwargs, "backend": ours, "options": options})

    torch.compile = compile
    try:
        yield
    finally:
        torch.compile = original
    if calls == 0:
        _say("the script made no call of torch.compile in this process")


def _execute(path: str) -> None:
    """Unlike `runpy`, it leaves `sys.argv[0]` as the user typed it."""
    ours, module = sys.modules["__main__"], types.ModuleType("__main__")
    module.__file__, sys.modules["__main__"] = path, module
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.modules["__main__"] = ours


def _run_script(script: str, arguments: Sequence[str]) -> int:
    """As `python script arguments` would. Gives the exit status."""
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        _execute(os.path.abspath(script))
    except SystemExit as exit:
        if exit.code is not None and not isinstance(exit.code, int):
            print(exit.code, file=sys.stderr)
            return 1
        return exit.code or 0
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != os.path.abspath(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _run(given: argparse.Namespace) -> int:
    with _as_backend(backend):
        return _run_script(given.script, given.arguments)


def _verify(given: argparse.Namespace) -> int:
    before = Verified.checks
    with _as_backend(backend, verify=True if given.calls == math.inf else given.calls):
        status = _run_script(given.script, given.arguments)
    _say(f"calls that agreed with eager: {Verified.checks - before}")
    return status


def _explain(given: argparse.Namespace) -> int:
    session, output = Session(), given.output.absolute()
    with _as_backend(session.backend), session.listening():
        status = _run_script(given.script, given.arguments)
    if session.graphs:
        report = Report(gather(session, os.path.basename(given.script)))
        print(report, file=sys.stderr)
        _say(f"wrote {report.save(output)}")
    else:
        _say("no graph was compiled, so there is no report")
    return status


def _script(name: str) -> str:
    if not os.path.isfile(name):
        raise argparse.ArgumentTypeError(f"no such file: {name}")
    return name


def _output(name: str) -> Path:
    """Checked before the script runs, which may take hours."""
    try:
        is_json_name(Path(name))
    except ValueError:
        raise argparse.ArgumentTypeError(f"the name must end in .html or .json: {name}") from None
    if not os.access(Path(name).absolute().parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to the folder of {name}")
    return Path(name)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number from 1 up, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m firesteel", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(name: str, action: Callable[[argparse.Namespace], int], purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.add_argument("script", type=_script)
        command.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script").required = False
        command.set_defaults(action=action)
        return command

    add("run", _run, "run a script")
    explain = add("explain", _explain, "run a script, and report on what it compiled")
    explain.add_argument("-o", "--output", type=_output, default="firesteel-report.html", help="an .html or .json file")
    verify = add("verify", _verify, "run a script, and compare what it compiled with eager")
    verify.add_argument("--calls", type=_positive, default=math.inf, help="of each graph to check; all by default")
    doctor = commands.add_parser("doctor", help="print versions and devices, and check a small compile")
    doctor.set_defaults(action=lambda _: _doctor.main())
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    return int(given.action(given))


if __name__ == "__main__":
    sys.exit(main())
