"""What a case is, and how its observations are compared.

A case is a function of `compile`. It runs twice from the same seed, once with `compile` doing
nothing and once with a backend, and returns what it observed: any nesting of tensors, numbers,
strings and None. The two runs must agree.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import exc
from torch.utils import _pytree as pytree

import firesteel

HERE = Path(__file__).resolve().parent
# All are RuntimeErrors, and the last two wrap what a backend raised. PyO3's exception for a panic is no `Exception`.
COMPILER_FAILURES = (
    firesteel.InternalError,
    firesteel.Unsupported,
    firesteel.VerificationError,
    exc.BackendCompilerFailed,
    exc.InternalTorchDynamoError,
)


@dataclass(frozen=True)
class Case:
    name: str
    source: str
    body: Callable[..., Any]
    exact: bool
    tolerance: float | None


CASES: list[Case] = []


def case(source: str, exact: bool = False, tolerance: float | None = None) -> Callable:
    """Register a case. `exact` demands equal values and signs of zero; `tolerance` is rtol and atol."""

    def register(body: Callable) -> Callable:
        CASES.append(Case(f"{body.__module__}.{body.__name__}", source, body, exact, tolerance))
        return body

    return register


def load_cases(folder: Path = HERE) -> list[Case]:
    """Import every case file in the folder, and give all cases."""
    sys.path.insert(0, str(folder))
    for path in sorted(folder.glob("*.py")):
        if path.stem not in ("harness", "run"):
            importlib.import_module(path.stem)
    return CASES


def aliases(*tensors: torch.Tensor) -> list[list[bool]]:
    """Which of the tensors share a storage."""
    ids = [t.untyped_storage().data_ptr() for t in tensors]
    return [[a == b for a in ids] for b in ids]


def grads(outputs: Any, *inputs: torch.Tensor, **keywords: Any) -> tuple[torch.Tensor | None, ...]:
    """Gradients under uneven tangents, so that a permuted or dropped element shows."""
    live = [t for t in pytree.tree_leaves(outputs) if isinstance(t, torch.Tensor) and t.requires_grad]
    tangents = [torch.linspace(0.5, 1.5, t.numel()).view(t.shape).to(t) for t in live]
    return torch.autograd.grad(live, inputs, tangents, allow_unused=True, **keywords)


class Refusal:
    """What a call raised. Two are equal if their types are, or if Dynamo raised one first, with a type of its own.

    One also equals `True`, for a case that accepts either a refusal or a right result.
    """

    def __init__(self, error: Exception) -> None:
        """Raises `error` again if it is, or was caused by, a failure of the compiler."""
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, COMPILER_FAILURES):
                raise error
            cause = cause.__cause__
        self.type, self.message = type(error), str(error)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Refusal):
            return other is True
        return self.type is other.type or any(issubclass(it.type, exc.TorchDynamoException) for it in (self, other))

    def __repr__(self) -> str:
        return f"{self.type.__name__}({self.message[:80]!r})"


def refuses(function: Callable, *args: Any, **keywords: Any) -> Refusal | bool:
    """What the call raises, or False."""
    try:
        function(*args, **keywords)
    except Exception as error:
        return Refusal(error)
    return False


def compare(got: Any, want: Any, how: Case) -> None:
    """Raise AssertionError unless values, dtypes, shapes and requires_grad agree."""
    got_leaves, got_tree = pytree.tree_flatten(got)
    want_leaves, want_tree = pytree.tree_flatten(want)
    assert got_tree == want_tree, "the observations differ in structure"
    assert want_leaves and want is not None, "the case observes nothing"
    for i, (g, w) in enumerate(zip(got_leaves, want_leaves, strict=True)):
        try:
            _compare_leaf(g, w, how)
        except AssertionError as error:
            raise AssertionError(f"observation {i}: {error}") from None


def _compare_leaf(got: Any, want: Any, how: Case) -> None:
    if not isinstance(want, torch.Tensor | float):
        comparable = type(got) is type(want) or Refusal in (type(got), type(want))
        assert comparable and got == want, f"{got!r} is not {want!r}"
        return
    assert isinstance(got, torch.Tensor if isinstance(want, torch.Tensor) else float), f"got {got!r}"
    tolerance = 0.0 if how.exact else how.tolerance
    torch.testing.assert_close(got, want, equal_nan=True, rtol=tolerance, atol=tolerance)
    if isinstance(want, torch.Tensor):
        assert got.requires_grad == want.requires_grad, "requires_grad differs"
        if how.exact and want.is_floating_point():
            assert (got.signbit() == want.signbit())[want == 0].all(), "a zero has the wrong sign"
