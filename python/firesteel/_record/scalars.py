"""Symbolic numbers, from PyTorch's form to ours.

PyTorch keeps them as sympy expressions. But sympy reorders arithmetic on floats and decides comparisons from what it
has been told to assume, so those are kept as the program's own operations. Integers keep sympy's form, because sizes
and guards are stated in it. Where that is more than a polynomial, and not plainly what the program wrote, each call
checks that the two agree.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel import _compat
from firesteel._core import Scalar, Unsupported
from firesteel._record.trace import NeedsEager, Slot, SourceLine, leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_KINDS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
# What we plan for when a size depends on data.
_GUESS = 64

_SAME_NAME = "add sub mul truediv floordiv mod pow neg abs eq ne lt le gt ge xor"
_MATH = ["sqrt", "exp", "log", "log2", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"]
_OPERATIONS: dict[object, str] = {
    **{getattr(operator, name): name for name in _SAME_NAME.split()},
    **{getattr(operator, f"i{name}"): name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{getattr(math, name): name for name in (*_MATH, "trunc", "floor", "ceil")},
    **_compat.symbolic_math(_MATH),
    **{getattr(operator, f"{prefix}{name}"): name for name in ("lshift", "rshift") for prefix in ("", "i")},
    **{getattr(operator, f"i{name}"): name for name in ("and", "or", "xor")},
    operator.and_: "and",
    operator.or_: "or",
    operator.not_: "not",
    torch.sym_not: "not",
    torch.sym_float: "float",
    torch.sym_int: "trunc",
    torch.sym_max: "max",
    torch.sym_min: "min",
    torch.sym_ite: "select",
    abs: "abs",
    round: "round",
    **{f"__{name}__": name for name in ("round", "trunc", "floor", "ceil", "abs", "float")},
}

_SHIFTS = {"lshift": "mul", "rshift": "floordiv"}
_POLYNOMIAL = ("add", "sub", "mul", "neg")

# By the name of the sympy class. These take two operands or more.
_FOLDS = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or"}
_FUNCTIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("FloorToInt", "floor"), "floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "ceil"),
    **{f"OpaqueUnaryFn_{name}": name for name in _MATH},
    **{f"BitwiseFn_bitwise_{name}": name for name in ("and", "or", "xor")},
    "Abs": "abs",
    "ToFloat": "float",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "Not": "not",
    "Where": "select",
}


class MisjudgedNumber(NeedsEager):
    """Python itself has to compute a number. Taking it as a constant would serve too, at a compile for each value."""

    def __init__(self, line: SourceLine | None) -> None:
        super().__init__("this arithmetic on a number that changes between calls is not compiled", line)


@dataclass(eq=False)
class Formula:
    """The operation of the program that gave `number`."""

    number: Any
    op: str
    operands: Sequence[Any]
    weight: int


@dataclass(eq=False)
class Binding:
    """`number` as the result of a call, which binds it at run time."""

    number: Any


class Origins:
    """Where the symbolic numbers of one recording come from."""

    def __init__(self) -> None:
        self.guarded: list[torch.SymInt] = []
        """Sizes that a guard holds at their hints. PyTorch simplifies only a symbol so, and not `n // 2`."""
        self.by_identity: dict[int, Formula | Binding] = {}
        self.integers: list[tuple[Formula, SourceLine | None]] = []
        """The integers that sympy may have simplified wrongly."""
        self.sizes: set[Any] = set()
        """The symbols that calls bind through the sizes of their results."""
        self.definitions: dict[Any, Formula] = {}
        """Symbols that PyTorch invented for what is really a formula."""

    def of(self, number: Any) -> Formula | Binding | None:
        return self.by_identity.get(_compat.identity(number)) if isinstance(number, SYMBOLIC) else None

    def bind(self, number: Any) -> Binding:
        binding = self.by_identity[_compat.identity(number)] = Binding(number)
        return binding

    def bind_sizes(self, results: Sequence[Slot]) -> bool:
        """Notes the sizes of a call's results that depend on data, and tells whether there are any."""
        symbols = [_unknown_symbol(number) for slot in results for number in (*slot.sizes, *slot.strides)]
        self.sizes.update(symbols)
        return any(symbol is not None for symbol in symbols)

    def define_window(self, args: Sequence[Any], result: Slot) -> None:
        """PyTorch makes up symbols for the size and offset of a `slice` or `select` whose bounds depend on data."""
        operand, dim, start, *rest = args
        extent, stride = operand.sizes[dim], operand.strides[dim]

        def position(index: Any) -> Any:
            wrapped = _of("select", _of("lt", index, 0), _of("add", index, extent), index)
            return _of("min", _of("max", wrapped, 0), extent)

        first = position(0 if start is None else start)
        formulas = [(result.offset, _of("add", operand.offset, _of("mul", first, stride)))]
        if rest:
            end, step = rest
            length = _of("max", _of("sub", extent if end is None else position(end), first), 0)
            formulas.append((result.sizes[dim], _of("floordiv", _of("add", length, step - 1), step)))
        given = leaves([operand.sizes, operand.strides, operand.offset, args[2:]])
        old = {
            symbol
            for number in given
            if isinstance(number, SYMBOLIC)
            for symbol in _compat.expression(number).free_symbols
        }
        for number, formula in formulas:
            if (symbol := _unknown_symbol(number)) is not None and symbol not in old:
                self.definitions.setdefault(symbol, formula)

    def note(self, function: object, operands: Sequence[Any], result: Any, line: SourceLine | None) -> Formula | None:
        """Remembers that `function(*operands)` gave the symbolic `result`. Returns the formula that stands for it."""
        if (
            self.of(result)
            or not operands
            or not all(isinstance(operand, (int, float, *SYMBOLIC)) for operand in operands)
        ):
            return None
        if any(isinstance(it, SYMBOLIC) and _compat.identity(it) == _compat.identity(result) for it in operands):
            return None
        op = _OPERATIONS.get(function)
        if op is None or _is_misjudged(op, operands, result):
            raise MisjudgedNumber(line)
        origins = [self.of(operand) or operand for operand in operands]
        if op in _SHIFTS:
            op, origins = _SHIFTS[op], [origins[0], _of("pow", 2, origins[1])]
        weight = 1 + sum(origin.weight if isinstance(origin, Formula) else 1 for origin in origins)
        formula = Formula(result, op, origins, weight)
        if isinstance(result, torch.SymInt):
            is_on_integers = all(isinstance(operand, (int, torch.SymInt)) for operand in operands)
            if not (is_on_integers and op in _POLYNOMIAL):
                self.integers.append((formula, line))
            if is_on_integers:
                return None
        self.by_identity[_compat.identity(result)] = formula
        return formula


def _is_misjudged(op: str, operands: Sequence[Any], result: Any) -> bool:
    """Whether PyTorch's own idea of the result may be wrong, on which it would base sizes and guards."""
    if isinstance(result, torch.SymFloat):
        # It takes `a // b` for `floor(a / b)`, and `round(x, digits)` for one rounding of a product.
        return op == "floordiv" or (op == "round" and len(operands) > 1)
    if not isinstance(result, torch.SymInt) or op in _POLYNOMIAL:
        return False
    # Its bounds on these three hold only for operands that are not negative.
    return op in ("and", "or", "xor") or not _compat.gives_its_hint(result)


def _of(op: str, *operands: Any) -> Formula:
    return Formula(None, op, operands, 1)


def _unknown_symbol(number: Any) -> Any:
    """The symbol, if `number` is one that depends on data."""
    is_unknown = (
        isinstance(number, torch.SymInt) and _compat.hint(number) is None and _compat.expression(number).is_Symbol
    )
    return _compat.expression(number) if is_unknown else None


class Resolver:
    """Gives the `Scalar` of a symbolic number. Made when recording has ended and all replacements are known."""

    def __init__(self, environment: Any, origins: Origins, given: Sequence[Any]) -> None:
        """`given` are the numbers that the arguments supply on each call."""
        self._environment, self._origins = environment, origins
        self._given = {_compat.expression(number) for number in given if isinstance(number, SYMBOLIC)}
        self._symbols = 0
        self._scalars: dict[Any, Scalar] = {
            _compat.expression(size): Scalar.constant(int(_compat.hint(size))) for size in origins.guarded
        }
        self._origin_of: dict[Any, Formula | Binding] = dict(origins.definitions)
        for origin in origins.by_identity.values():
            if isinstance(origin, Binding):
                self._origin_of.setdefault(_compat.first_expression(origin.number), origin)
            elif isinstance(origin.number, torch.SymInt) and not self._is_given(origin):
                # No condition can check one that depends on data, so it takes the place of sympy's form.
                expression = _compat.expression(origin.number)
                if not expression.is_Atom:
                    self._origin_of.setdefault(expression, origin)
        self._visiting: set[Any] = set()

    def __call__(self, number: Any) -> Scalar:
        if isinstance(number, (Formula, Binding)):
            return self._origin(number)
        if not isinstance(number, SYMBOLIC):
            return Scalar.constant(number)
        if isinstance(number, torch.SymInt):
            return self._expression(_compat.expression(number))
        if origin := self._origins.of(number):
            return self._origin(origin)
        scalar = self._expression(_compat.expression(number))
        return Scalar.apply("float", [scalar]) if isinstance(number, torch.SymFloat) else scalar

    def conditions(self) -> list[Formula]:
        """What must be true of a call's arguments for sympy's integers to be Python's."""
        conditions = []
        for formula, line in self._origins.integers:
            if self(formula) != self(formula.number):
                if not self._is_given(formula):
                    raise MisjudgedNumber(line)
                conditions.append(_of("eq", formula, formula.number))
        return conditions

    def _is_given(self, number: Any) -> bool:
        if isinstance(number, Formula):
            return all(map(self._is_given, number.operands))
        if isinstance(number, SYMBOLIC):
            return bool(_compat.expression(number).free_symbols <= self._given)
        return not isinstance(number, Binding)

    def _origin(self, origin: Formula | Binding) -> Scalar:
        if origin not in self._scalars:
            if isinstance(origin, Formula):
                operands = [self(operand) for operand in origin.operands]
                if isinstance(origin.number, torch.SymFloat) and origin.op in ("pow", "min", "max"):
                    # An integer to a negative power is a float.
                    operands = [Scalar.apply("float", [operand]) for operand in operands]
                self._scalars[origin] = Scalar.apply(origin.op, operands)
            else:
                self._scalars[origin] = self._new_symbol(_KINDS[type(origin.number)], None, _GUESS)
        return self._scalars[origin]

    def _new_symbol(self, kind: str, least: int | None, hint: int) -> Scalar:
        self._symbols += 1
        return Scalar.symbol(self._symbols - 1, kind, least, hint)

    def _expression(self, expression: Any) -> Scalar:
        if expression not in self._scalars:
            origin = self._origin_of.get(expression)
            if origin is not None and expression not in self._visiting:
                self._visiting.add(expression)
                self._scalars[expression] = self._origin(origin)
            else:
                self._scalars[expression] = self._convert(expression)
        return self._scalars[expression]

    def _symbol(self, symbol: Any) -> Scalar:
        hint = _compat.symbol_hint(self._environment, symbol)
        for expression, origin in self._origin_of.items():
            # PyTorch writes a bool that depends on data as `u0 == 1`.
            if isinstance(origin.number, torch.SymBool) and expression.free_symbols == {symbol}:
                return Scalar.apply("add", [self._origin(origin), Scalar.constant(0)])
        if not symbol.is_integer or not (symbol in self._given or symbol in self._origins.sizes):
            raise Unsupported(f"the number {symbol} is given by no argument and no operator")
        least = _compat.lower_bound(self._environment, symbol)
        return self._new_symbol("int", least, max(least or 0, _GUESS) if hint is None else int(hint))

    def _convert(self, expression: Any) -> Scalar:
        name = type(expression).__name__
        if expression.is_Symbol:
            return self._symbol(expression)
        if name in ("BooleanTrue", "BooleanFalse"):
            return Scalar.constant(bool(expression))
        if expression.is_Number:
            return Scalar.constant(int(expression) if expression.is_Integer else float(expression))
        if name in ("Add", "Mul") and all(symbol.is_integer for symbol in expression.free_symbols):
            numerator, denominator = expression.as_numer_denom()
            if denominator != 1:
                return Scalar.apply("floordiv", [self._expression(numerator), self._expression(denominator)])
        if name == "Piecewise":
            *cases, (otherwise, _) = expression.args
            scalar = self._expression(otherwise)
            for value, condition in reversed(cases):
                scalar = Scalar.apply("select", [self._expression(condition), self._expression(value), scalar])
            return scalar
        operands = [self._expression(operand) for operand in expression.args]
        if name == "Pow":
            return Scalar.apply("pow", operands)
        if name in _FOLDS:
            return functools.reduce(lambda left, right: Scalar.apply(_FOLDS[name], [left, right]), operands)
        if name in _FUNCTIONS:
            return Scalar.apply(_FUNCTIONS[name], operands)
        if name == "Identity":
            return operands[0]
        raise Unsupported(f"the number {expression} cannot be computed at run time")
