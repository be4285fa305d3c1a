"""`python -m firesteel doctor`: says what is installed, and checks that a small training step compiles."""

import importlib.metadata
import os
import platform
import time
from collections.abc import Callable

import torch

from firesteel import _core
from firesteel._options import check_torch_version


def main() -> int:
    """Gives the exit status: 1 if any check fails. A missing GPU is no failure."""
    checks: dict[str, Callable[[], str]] = {
        "firesteel": lambda: f"{_core.__version__}, in {os.path.dirname(_core.__file__)}",
        "python": lambda: f"{platform.python_version()}, on {platform.system()} {platform.machine()}",
        "torch": _torch_version,
        "backend": _registration,
        "CPU path": _cpu_path,
        "threads": lambda: f"{torch.get_num_threads()}, which torch.set_num_threads and OMP_NUM_THREADS change",
        "CUDA": _cuda_status,
        "settings": _settings,
        "compile on cpu": lambda: _trial("cpu"),
    }
    if torch.cuda.is_available():
        checks["compile on cuda"] = lambda: _trial("cuda")
    failures = 0
    for name, check in checks.items():
        try:
            finding = check()
        except Exception as error:
            # Dynamo wraps what a backend raises.
            cause = getattr(error, "inner_exception", error)
            finding = f"FAILED: {type(cause).__name__}: {cause}"
            failures += 1
        print(f"{name + ':':<17}{finding}", flush=True)
    return min(failures, 1)


def _torch_version() -> str:
    check_torch_version()
    return str(torch.__version__)


def _registration() -> str:
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="firesteel"):
        raise RuntimeError("torch.compile cannot find the backend by name: install the package with pip")
    return 'registered as "firesteel"'


def _cpu_path() -> str:
    return f"{_core.chosen_isa()} (this processor can run {', '.join(_core.available_isas())})"


def _cuda_status() -> str:
    if torch.version.cuda is None:
        return "not available: this build of torch has no CUDA"
    if not torch.cuda.is_available():
        return f"not available: torch was built for CUDA {torch.version.cuda}, and finds no GPU or no driver"
    names = (torch.cuda.get_device_name(device) for device in range(torch.cuda.device_count()))
    return f"{torch.version.cuda}, with {', '.join(names)}"


def _settings() -> str:
    given = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("FIRESTEEL_"))
    return " ".join(given) or "no FIRESTEEL_ variable is set"


def _step(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    hidden = x @ weight
    hidden[:, :8].relu_()
    return hidden.log_softmax(-1).square().mean()


def _trial(device: str) -> str:
    """A product, a write through a view and a reduction, forward and backward."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(32, 32, generator=generator).div(4).to(device).requires_grad_() for _ in range(2))

    def run(step: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        loss = step(x, weight)
        return [loss, *torch.autograd.grad(loss, (x, weight))]

    compiled = torch.compile(_step, backend="firesteel", fullgraph=True, options={"fallback": "error"})
    _core._census()
    start = time.perf_counter()
    got = run(compiled)
    seconds, (_, kernels, _) = time.perf_counter() - start, _core._census()
    for ours, eager in zip(got, run(_step), strict=True):
        if not (gap := _core.Gap(ours, eager, relative=1e-3, absolute=1e-4)).is_explained():
            raise RuntimeError(f"a result {gap}")
    if not kernels:
        raise RuntimeError("nothing was compiled: is TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?")
    return f"ok: the loss and gradients are eager's ({kernels} kernels, {seconds:.1f} s)"
