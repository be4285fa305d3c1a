"""Installs firesteel as its users do, into fresh environments outside the checkout, and runs it there.

versions  One wheel, beside the oldest and the newest torch that it supports: the doctor, and then the test suite.
sources   The wheel, the sdist and git+file://, which takes what is committed: the doctor and a training step.

The doctor and that step run with no compiler on PATH. Arguments after `--` go to pytest.
It needs uv, cargo, a package index, and some gigabytes under TMPDIR.
"""

import argparse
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
"""


def run(*command: object, folder: Path = ROOT, environment: dict[str, str] | None = None) -> None:
    print("+", *(str(word).strip().partition("\n")[0] for word in command), flush=True)
    subprocess.run([str(word) for word in command], cwd=folder, env=environment, check=True)


def tool(name: str) -> str:
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))
    return found or sys.exit(f"{name} is not installed")


def supported_torch() -> list[str]:
    """Requirements for the oldest and the newest minor version that pyproject.toml allows."""
    bounds = re.search(r'"torch>=(\d+\.\d+),<(\d+)\.(\d+)"', (ROOT / "pyproject.toml").read_text())
    assert bounds, "pyproject.toml has no range for torch"
    return [f"torch=={bounds[1]}.*", f"torch=={bounds[2]}.{int(bounds[3]) - 1}.*"]


def build(kind: str, scratch: Path) -> Path:
    how = ["sdist"] if kind == "sdist" else ["build", "--release", "--interpreter", sys.executable]
    run(tool("maturin"), *how, "--out", scratch / kind)
    (built,) = (scratch / kind).iterdir()
    return built


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "bin" / "python"
        run(tool("uv"), "venv", "--python", sys.executable, folder)

    def install(self, *requirements: object) -> None:
        # A wheel that uv built earlier from the same address would prove nothing.
        fresh = ("--refresh-package", "firesteel")
        run(tool("uv"), "pip", "install", "--python", self.python, *fresh, *requirements)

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
    parser.add_argument("--only", help="just the case whose name has this in it, such as 2.11 or sdist")
    parser.add_argument("--quick", action="store_true", help="leave out the test suite")
    parser.add_argument("pytest", nargs="*", help=argparse.SUPPRESS)
    given = parser.parse_intermixed_args(arguments)
    cases = supported_torch() if given.what == "versions" else ["wheel", "sdist", "git"]
    verdicts = {case: "ok" for case in cases if (given.only or "") in case}
    if not verdicts:
        parser.error(f"--only matches none of {', '.join(cases)}")
    with tempfile.TemporaryDirectory(prefix="firesteel-install-") as name:
        scratch, wheel = Path(name), given.wheel and given.wheel.resolve()
        for case in verdicts:
            try:
                environment = Environment(scratch / "environment")
                if case == "git":
                    environment.install(f"firesteel @ git+{ROOT.as_uri()}")
                elif case == "sdist":
                    environment.install(build("sdist", scratch))
                else:
                    wheel = wheel or build("wheel", scratch)
                    environment.install(wheel, *([case] if given.what == "versions" else []))
                environment.check()
                if given.what == "versions" and not given.quick:
                    environment.install(case, "--group", "dev")
                    run(environment.python, "-m", "pytest", "-p", "no:cacheprovider", *given.pytest)
            except subprocess.CalledProcessError as error:
                verdicts[case] = f"FAILED with status {error.returncode}"
            shutil.rmtree(scratch / "environment", ignore_errors=True)
    print(*(f"{case}: {verdict}" for case, verdict in verdicts.items()), sep="\n")
    return int(any(verdict != "ok" for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
