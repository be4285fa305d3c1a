"""Compares a function, or a custom operator, between eager and its traced graphs."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from firesteel._compat import pytree
from firesteel._compile.fallback import FallbackWarning
from firesteel._generators import keeping_random_state
from firesteel.functorch._api import aot_function
from firesteel.functorch._compilers import nop
from firesteel.functorch._function import TracedFunction
from firesteel.functorch._partition import min_cut_rematerialization_partition

_OUTPUTS = "Outputs of the operator are different in eager-mode PyTorch and in its traced graph: is it traceable?"
_GRADIENTS = (
    "Gradients of the operator are different in eager-mode PyTorch and in its traced graph: is its backward "
    "registered, and traceable?"
)


@contextlib.contextmanager
def assert_raises_regex(exception_cls: type[BaseException], regex: str) -> Iterator[None]:
    try:
        yield
    except exception_cls as error:
        if not re.search(regex, str(error)):
            raise AssertionError(f"expected an error that matches {regex!r}, and got: {error}") from error
    else:
        raise AssertionError(f"expected {exception_cls.__name__}, and nothing was raised")


def aot_autograd_check(
    func: Callable[..., Any],
    args: Any,
    kwargs: Any,
    dynamic: bool,
    assert_raises_regex_fn: Callable[..., Any] = assert_raises_regex,
    assert_equals_fn: Callable[..., Any] = torch.testing.assert_close,
    check_gradients: bool | str = True,
    try_check_data_specialization: bool = False,
    skip_correctness_check: bool = False,
    disable_functionalization: bool = False,
    copy_inputs: bool = False,
) -> None:
    """Raises unless `func(*args, **kwargs)` can be traced, and then gives eager's outputs and gradients.

    With `check_gradients="auto"`, gradients are compared if there are any. `try_check_data_specialization` repeats the
    comparison on random values. `copy_inputs` gives each run its own tensors, for a function that writes to them.
    """
    flat, structure = pytree.tree_flatten((args, kwargs))
    positions = [at for at, leaf in enumerate(flat) if isinstance(leaf, Tensor)]
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in flat]

    def function(*tensors: Tensor) -> Any:
        given = dict(zip(positions, tensors, strict=True))
        call_args, call_kwargs = pytree.tree_unflatten(
            [given.get(at, leaf) for at, leaf in enumerate(others)], structure
        )
        return func(*call_args, **call_kwargs)

    compiled = aot_function(function, nop, partition_fn=min_cut_rematerialization_partition, dynamic=dynamic)
    assert isinstance(compiled, TracedFunction)
    compiled.fullgraph = True

    def run(callee: Callable[..., Any], tensors: list[Tensor]) -> tuple[Any, list[Tensor]]:
        tensors = [tensor.clone() for tensor in tensors] if copy_inputs else tensors
        with keeping_random_state(reseed=True), _without_fallback():
            return callee(*tensors), [tensor for tensor in tensors if tensor.requires_grad]

    def compare(got: Any, wanted: Any, message: str) -> None:
        try:
            if not skip_correctness_check:
                assert_equals_fn(got, wanted)
        except AssertionError as error:
            raise AssertionError(f"{message}\n{error}") from error

    def check(tensors: list[Tensor], may_be_invalid: bool) -> None:
        try:
            wanted, inputs = run(function, tensors)
            has_any = bool(inputs) and pytree.tree_any_only(Tensor, lambda output: output.requires_grad, wanted)
            differentiates = has_any if check_gradients == "auto" else check_gradients
            wanted_gradients = _gradients(wanted, inputs) if differentiates else ()
        except Exception:
            if may_be_invalid:
                return
            raise
        got, inputs = run(compiled, tensors)
        compare(got, wanted, _OUTPUTS)
        if differentiates:
            compare(_gradients(got, inputs), wanted_gradients, _GRADIENTS)

    tensors = [flat[at] for at in positions]
    check(tensors, may_be_invalid=False)
    if try_check_data_specialization:
        check(list(map(_random_like, tensors)), may_be_invalid=True)


def _gradients(outputs: Any, inputs: list[Tensor]) -> Any:
    sums = [output.sum().abs() for output in pytree.tree_leaves(outputs) if isinstance(output, Tensor)]
    if not sums:
        raise AssertionError("there is no tensor among the outputs to take the gradient of")
    return torch.autograd.grad(sum(sums[1:], sums[0]), inputs, allow_unused=True)


def _random_like(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().clone().uniform_(0, 1).requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def _without_fallback() -> Iterator[None]:
    """Running eager would pass any comparison with eager."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield
