"""Fake tensors and symbolic numbers."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

assume = torch._check


def with_unknown_history(fake: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    with torch.enable_grad(), mode:
        return torch._C._functions.DelayedError("an argument has no history", 1)(fake.requires_grad_())


class FakeArguments:
    """Makes fakes for real arguments without Dynamo, in a mode of their own."""

    def __init__(self) -> None:
        from torch.fx.experimental import symbolic_shapes

        self._shapes = symbolic_shapes
        self._environment = symbolic_shapes.ShapeEnv(allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True)
        self.mode = FakeTensorMode(shape_env=self._environment)
        self.fakes: list[Any] = []

    def _source(self) -> Any:
        from torch._dynamo.source import LocalSource

        return LocalSource(f"argument{len(self.fakes)}")

    def add_with_base(self, tensor: torch.Tensor) -> None:
        """Keeps its storage and its base, as it shares them with the other arguments."""
        self.fakes.append(self.mode.from_tensor(tensor, static_shapes=True))

    def add_tensor(self, tensor: torch.Tensor, symbolic_dims: set[int]) -> None:
        """Makes neither a view nor a leaf, so that the recording holds for any tensor."""
        kinds = self._shapes.DimDynamic
        sizes = [kinds.DYNAMIC if dim in symbolic_dims else kinds.STATIC for dim in range(tensor.dim())]
        context: Any = self._shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
        fake = self.mode.from_tensor(tensor.detach(), source=self._source(), symbolic_context=context)
        self.fakes.append(with_unknown_history(fake, self.mode) if tensor.requires_grad else fake)

    def add_symbol(self, number: float) -> None:
        """An integer may be guarded. A float may not: the recording fails if it needs the value."""
        if isinstance(number, int):
            kind = self._shapes.DimDynamic.DYNAMIC
            self.fakes.append(self._environment.create_unspecified_symint_and_symbol(number, self._source(), kind))
        else:
            self.fakes.append(self._environment.create_unbacked_symfloat())

    def guard(self) -> Callable[[Sequence[Any]], bool]:
        """Tells whether other arguments meet all that was assumed of these."""
        guarded = [at for at, fake in enumerate(self.fakes) if isinstance(fake, (torch.Tensor, torch.SymInt))]
        code = self._environment.produce_guards_expression([self.fakes[at] for at in guarded], ignore_static=False)
        evaluate = self._environment.evaluate_guards_expression
        return lambda args: evaluate(code or "True", [args[at] for at in guarded])


def is_about_symbols(error: RuntimeError) -> bool:
    """Whether C++ code failed for want of a size or a value that a fake tensor does not have."""
    return (
        re.search("symbolic|SymInt|IntList|data is not allocated|DataDependent|data-dependent", repr(error)) is not None
    )


@contextlib.contextmanager
def refusing_to_specialize(mode: FakeTensorMode, applies: Callable[[], bool]) -> Iterator[None]:
    """While `applies()`, code that would fix the value of a symbolic integer raises instead."""
    environment = shape_env(mode)
    evaluate = environment.evaluate_sym_node

    def checked(node: Any, *args: Any, **kwargs: Any) -> Any:
        if node.is_int() and not node.expr.is_number and applies():
            raise RuntimeError(f"an operator needs the value of the symbolic integer {node.expr}")
        return evaluate(node, *args, **kwargs)

    environment.evaluate_sym_node = checked
    try:
        yield
    finally:
        environment.evaluate_sym_node = evaluate


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Enters the mode, and leaves Dynamo unaware of the symbols that it makes for data."""
    with mode, shape_env(mode).ignore_fresh_unbacked_symbols():
        yield


def shape_env(mode: FakeTensorMode) -> Any:
    return mode.shape_env


def new_integer(mode: FakeTensorMode) -> Any:
    """A symbolic integer that depends on data."""
    return shape_env(mode).create_unbacked_symint()


def expression(number: Any) -> Any:
    """The sympy form of a symbolic number, with all that is known by now."""
    return number.node.expr


def identity(number: Any) -> int:
    """Equal for two symbolic numbers if one operation gave both, also after they have passed through C++."""
    return id(number.node)


def belongs_to(number: Any, mode: FakeTensorMode) -> bool:
    return number.node.shape_env is mode.shape_env


def first_expression(number: Any) -> Any:
    """The sympy expression that a symbolic number had before any symbol in it was replaced."""
    return number.node._expr


def hint(number: Any, otherwise: Any = None) -> Any:
    """The value at recording, or `otherwise` if it depends on data. A plain number is its own."""
    value = number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)) else number
    return otherwise if value is None else value


def gives_its_hint(number: torch.SymInt) -> bool:
    """Whether sympy's form has the value that Python has computed at recording, as far as that is known."""
    values = {symbol: symbol_hint(number.node.shape_env, symbol) for symbol in expression(number).free_symbols}
    return hint(number) is None or None in values.values() or bool(expression(number).xreplace(values) == hint(number))


def symbol_hint(environment: Any, symbol: Any) -> Any:
    values = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    return values.get(symbol)


def lower_bound_and_hint(mode: FakeTensorMode, symbol: Any) -> tuple[int | None, Any]:
    lower = shape_env(mode).var_to_range[symbol].lower
    return int(lower) if lower.is_Integer and abs(lower) < 2**62 else None, symbol_hint(shape_env(mode), symbol)


def symbolic_math(names: Sequence[str]) -> dict[object, str]:
    """What Dynamo puts in a graph for the functions of `math` with these names."""
    return {getattr(torch, f"_sym_{name}"): name for name in names if hasattr(torch, f"_sym_{name}")}
