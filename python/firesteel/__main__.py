"""`python -m firesteel`: runs a script or a module with firesteel as the backend of its `torch.compile` calls."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from firesteel import __version__
from firesteel._backend import backend
from firesteel._command import doctor
from firesteel._command.launch import launch, say, standard_error
from firesteel._debug.explain.report import is_json_name
from firesteel._debug.explain.session import Session
from firesteel._debug.verify import Verified


def _run(given: argparse.Namespace) -> int:
    return launch(given, backend)


def _verify(given: argparse.Namespace) -> int:
    Verified.checks = Verified.failures = Verified.excuses = 0
    status = launch(given, backend, verify=given.calls or True)
    say(f"calls that agreed with eager: {Verified.checks}")
    if Verified.excuses:
        say(f"calls that could not be checked: {Verified.excuses}")
    # The script may have caught the error, or met it in a thread.
    if Verified.failures:
        say(f"calls that differed from eager: {Verified.failures}")
    elif not Verified.checks:
        say("verification fails, because nothing was checked")
    return status or int(Verified.failures > 0 or Verified.checks == 0)


def _explain(given: argparse.Namespace) -> int:
    session, output = Session(), given.output.absolute()
    with session.listening():
        status = launch(given, session)
    if not session.profile.graph_count():
        say("no graph was compiled, so there is no report")
    # Under `torchrun`, every process has the same file to write.
    elif os.environ.get("RANK", "0") == "0":
        report = session.report(os.path.basename(given.script))
        print(report, file=standard_error())
        say(f"wrote {report.save(output)}")
    return status


def _why_absent(given: argparse.Namespace) -> str | None:
    """Looking for a submodule would run its package, so only that is looked for."""
    if not given.is_module:
        return None if os.path.isfile(given.script) else f"no such file: {given.script}"
    package = given.script.partition(".")[0]
    is_found = package not in ("", "__main__") and importlib.util.find_spec(package)
    return None if is_found else f"no such module: {given.script}"


def _output(name: str) -> Path:
    """Checked before the script runs, which may take hours."""
    try:
        is_json_name(Path(name))
    except ValueError:
        raise argparse.ArgumentTypeError(f"the name must end in .html or .json: {name}") from None
    path = Path(name)
    folder = path.absolute().parent
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {name}")
    return path


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number from 1 up, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m firesteel", description=__doc__)
    parser.add_argument("--version", action="version", version=f"firesteel {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(name: str, action: Callable[[argparse.Namespace], int], purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
        command.add_argument("script", help="a file, or with -m the name of a module")
        command.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script").required = False
        command.set_defaults(action=action)
        return command

    add("run", _run, "run a script")
    explain = add("explain", _explain, "run a script, and report on what it compiled")
    explain.add_argument("-o", "--output", type=_output, default="firesteel-report.html", help="an .html or .json file")
    verify = add("verify", _verify, "run a script, and compare what it compiled with eager")
    verify.add_argument("--calls", type=_positive, help="of each graph to check; all by default")
    check = commands.add_parser("doctor", help="print versions and devices, and check a small compile")
    check.set_defaults(action=lambda _: doctor.main())
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = _parser()
    given = parser.parse_args(words)
    if "script" in given and (problem := _why_absent(given)):
        parser.error(problem)
    # The parser takes a `--` that follows the script's name for its own.
    if "script" in given and words[-len(given.arguments) - 1] == "--":
        given.arguments.insert(0, "--")
    return int(given.action(given))


if __name__ == "__main__":
    sys.exit(main())
