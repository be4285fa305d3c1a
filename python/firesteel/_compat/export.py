"""The symbols of an `ExportedProgram`, and the state of an optimizer."""

from __future__ import annotations

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from firesteel._compat.symbols import FakeArguments, expression, shape_env, symbol_hint

ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default


def fake_mode_of(examples: Sequence[Any]) -> FakeTensorMode:
    """That of an exported graph, which knows its symbols and what was assumed of them."""
    modes = (example.fake_mode for example in examples if isinstance(example, FakeTensor))
    return next((mode for mode in modes if mode.shape_env), None) or FakeArguments().mode


@contextlib.contextmanager
def taking_guards(mode: FakeTensorMode) -> Iterator[None]:
    """An exported program's environment is frozen, and would drop further assumptions without a word.

    The libraries of convolutions are turned off, as in `torch.export`, since choosing among them assumes sizes.
    """
    from torch.export._trace import _ignore_backend_decomps

    environment = shape_env(mode)
    frozen, environment.frozen = environment.frozen, False
    try:
        with _ignore_backend_decomps():
            yield
    finally:
        environment.frozen = frozen


@contextlib.contextmanager
def decomposing(functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """While `torch.export` learns the types of these composite operators, it runs those functions for them."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        for op, function in functions.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(patch.dict(op.py_kernels, {key: function for key in keys if key in op.py_kernels}))
            op._dispatch_cache.clear()
        yield


def guards_of(mode: FakeTensorMode) -> list[torch.SymBool]:
    """Every size is traced as at least 2, which is no assumption of the model's."""
    environment = shape_env(mode)
    guards = [environment.replace(guard.expr) for guard in environment.guards]
    trivial = {form for it in guards for symbol in it.free_symbols for form in (symbol >= 2, (symbol >= 2).reversed)}
    return [environment.create_symboolnode(it) for it in guards if it not in trivial]


def symbols_in(sizes: Sequence[Any]) -> list[torch.SymInt]:
    found = {symbol: size.node.shape_env for size in sizes for symbol in expression(size).free_symbols}
    return [it.create_symintnode(symbol, hint=int(symbol_hint(it, symbol))) for symbol, it in found.items()]


def range_of(exported: Any, size: Any) -> tuple[int, int | None] | None:
    bounds = exported.range_constraints.get(expression(size)) if isinstance(size, torch.SymInt) else None
    if bounds is None or bounds.lower == bounds.upper:
        return None
    return int(max(bounds.lower, 0)), int(bounds.upper) if bounds.upper < 2**62 else None


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def first_state(optimizer: Any, group: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """What the first step would begin with, as far as the optimizer can say without taking it."""
    blank, stand_in = object.__new__(type(optimizer)), parameter.detach()
    vars(blank).update(vars(optimizer), state=defaultdict(dict))
    stand_in.grad = parameter.detach()
    if begin := getattr(blank, "_init_group", None):
        begin(group | {"params": [stand_in]}, *([] for _ in list(inspect.signature(begin).parameters)[1:]))
    # SGD's first step copies the gradient, which is what any later one does with a buffer of zeros.
    if isinstance(optimizer, torch.optim.SGD) and group["momentum"] and not group["dampening"]:
        return {"momentum_buffer": torch.zeros_like(parameter)}
    return dict(blank.state[stand_in])
