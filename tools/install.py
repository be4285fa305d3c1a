"""Installs firesteel as its users do, into fresh environments outside the checkout, and runs it there.

versions  The wheel and git+file://, beside each supported torch: the doctor, a training step and the test suite.
sources   The wheel, the sdist and git+file://, beside the newest torch: the doctor and a training step.

The git address takes what is committed. The doctor and that step run with no compiler on PATH.
Arguments after `--` go to pytest. It needs uv, cargo, a package index, and some gigabytes under TMPDIR.
"""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPILERS = ("cc", "gcc", "g++", "c++", "clang", "clang++", "nvcc", "rustc", "cargo")
MAIN_JOB = f"""
import shutil, sys, torch
assert not any(map(shutil.which, {COMPILERS})), "a compiler is on PATH"
model, x = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0), torch.randn(8, 4, 32)
compiled = torch.compile(model, backend="firesteel", fullgraph=True)
gradients = [torch.autograd.grad(f(x).sin().sum(), list(model.parameters())) for f in (compiled, model)]
torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
firesteel = sys.modules["firesteel"]
assert firesteel.__file__.startswith(sys.prefix), firesteel.__file__
assert firesteel._core._census()[1] > 0, "no kernel was compiled"
try:  # libtorch's exception has to pass through the extension's frames.
    torch.compile(lambda x: torch.linalg.cholesky(x - 2), backend="firesteel")(torch.eye(3))
    sys.exit("cholesky did not raise")
except torch.linalg.LinAlgError:
    pass
"""


def run(*command: object, folder: Path = ROOT, environment: dict[str, str] | None = None) -> None:
    print("+", *(str(word).strip().partition("\n")[0] for word in command), flush=True)
    subprocess.run([str(word) for word in command], cwd=folder, env=environment, check=True)


def tool(name: str) -> str:
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))
    return found or sys.exit(f"{name} is not installed")


def supported_torch() -> list[str]:
    """A requirement for each minor version that pyproject.toml allows."""
    bounds = re.search(r'"torch>=2\.(\d+),<2\.(\d+)"', (ROOT / "pyproject.toml").read_text())
    assert bounds, "pyproject.toml has no range for torch"
    return [f"torch==2.{minor}.*" for minor in range(*map(int, bounds.groups()))]


@functools.cache
def requirement(source: str, scratch: Path) -> object:
    """What to give the installer. It builds a git address itself, once for each commit."""
    if source == "git":
        return f"firesteel @ git+{ROOT.as_uri()}"
    if source == "sdist":
        run(tool("maturin"), "sdist", "--out", scratch / source)
    else:
        run("make", "wheel", f"DIST={scratch / source}")
    (built,) = (scratch / source).iterdir()
    return built


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "bin" / "python"
        run(tool("uv"), "venv", "--python", sys.executable, folder)

    def install(self, *requirements: object) -> None:
        run(tool("uv"), "pip", "install", "--python", self.python, *requirements)

    def check(self) -> None:
        """With nothing on PATH but the environment itself, and away from the checkout."""
        hidden = ("CC", "CXX", "PYTHONPATH", "CUDA_HOME", "VIRTUAL_ENV")
        bare = {name: value for name, value in os.environ.items() if name not in hidden}
        bare |= {"PATH": str(self.python.parent), "FIRESTEEL_FALLBACK": "error"}
        for job in (["-m", "firesteel", "doctor"], ["-c", MAIN_JOB]):
            run(self.python, *job, folder=self.folder, environment=bare)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["versions", "sources"])
    parser.add_argument("--wheel", type=Path, help="one that is built already")
    parser.add_argument("--only", default="", help="just the cases whose name has this pattern, such as 2.11 or sdist")
    parser.add_argument("--quick", action="store_true", help="leave out the test suite")
    parser.add_argument("pytest", nargs="*", help=argparse.SUPPRESS)
    given = parser.parse_intermixed_args(arguments)
    versions, sources = supported_torch(), ["git", "wheel"]
    if given.what == "sources":
        versions, sources = versions[-1:], ["sdist", *sources]
    cases = {f"{source} with {torch}": (source, torch) for torch in versions for source in sources}
    verdicts = {case: "ok" for case in cases if re.search(given.only, case)}
    if not verdicts:
        parser.error(f"--only matches none of {', '.join(cases)}")
    with tempfile.TemporaryDirectory(prefix="firesteel-install-") as name:
        scratch = Path(name)
        for case in verdicts:
            source, torch = cases[case]
            try:
                environment = Environment(scratch / "environment")
                is_built = source == "wheel" and given.wheel
                environment.install(given.wheel.resolve() if is_built else requirement(source, scratch), torch)
                environment.check()
                if (given.what, source) == ("versions", "wheel") and not given.quick:
                    environment.install(torch, "--group", "dev")
                    run(environment.python, "-m", "pytest", "-p", "no:cacheprovider", *given.pytest)
            except subprocess.CalledProcessError as error:
                verdicts[case] = f"FAILED with status {error.returncode}"
            shutil.rmtree(scratch / "environment", ignore_errors=True)
    print(*(f"{case}: {verdict}" for case, verdict in verdicts.items()), sep="\n")
    return int(any(verdict != "ok" for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
