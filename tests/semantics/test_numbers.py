"""Python numbers that change between calls give Python's own answers."""

import math

import pytest
import torch
from scenarios import as_in_eager, compile_with_firesteel, outcome

from firesteel import _core

SMALL, LARGE = (10, 11, 13, 17, 23, 100), (10**9, 2 * 10**9 + 1, 4 * 10**9 + 3, 2**53 + 1, 2**62 + 5)
EXPRESSIONS = {
    "-((n // 2) // -3)": SMALL,
    "(n // 3) // -2 // 2": SMALL,
    "(n - 12) // 5 * 1000 + (n - 12) % -5": SMALL,
    "(n // 2 >> 1) + (n << 2)": SMALL,
    "int(n * 0.1 * 10)": (*SMALL, 3, 6, 7, 12, 29, 57),
    "int((n - 20) / 3)": (13, 10, 11, 17, 23, 24, 25, 26, 27, 28, 29, 30, 100),
    "round(n // 0.2)": (*SMALL, 19, 21, 22, 24, 26, 28, 29, 31, 32, 33),
    "n * n / 1e20": LARGE,
    "n * n * n % 1000": LARGE,
    "(n * 6364136223846793005 + 1) % 2**64 // 2**40": LARGE,
    "n * n // (n + 1)": LARGE,
    "(n * n + 1) / (n * 3)": LARGE,
    "n**3 / 7": LARGE,
    "math.sqrt(n * n * n)": LARGE,
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_is_pythons_and_is_compiled_for_all_values(expression):
    def f(x, n):
        return x.new_full((1,), eval_expression(n))

    eval_expression = eval(f"lambda n: {expression}", {"math": math})
    run, x = compile_with_firesteel(f, dynamic=True), torch.ones(2, dtype=torch.float64)
    _core._census()
    values = EXPRESSIONS[expression]
    assert [run(x, n).item() for n in values] == [float(eval_expression(n)) for n in values]
    assert _core._census()[0] < len(values) / 2


def test_a_divisor_whose_sign_changes_gives_pythons_length():
    def f(x, step):
        return x[: abs((len(x) // 2) // step)] * 2

    run = compile_with_firesteel(f, dynamic=True)
    calls = [(torch.arange(float(n)), step) for n in (20, 23, 27) for step in (3, -3, 4, -4)]
    torch.testing.assert_close([run(*args) for args in calls], [f(*args) for args in calls])


def test_a_bitwise_and_may_be_negative():
    run, x = compile_with_firesteel(lambda x, n: x[: n & -2] + 1, dynamic=True), torch.arange(9.0)
    assert [len(run(x, n)) for n in (5, -3, 7, -6)] == [4, 5, 6, 3]


def test_a_returned_integer_may_be_of_any_length():
    run = compile_with_firesteel(lambda x, n: (x + 1, n * n * n - 1), dynamic=True)
    assert [run(torch.ones(1), n)[1] for n in LARGE] == [n**3 - 1 for n in LARGE]


def test_an_operand_beyond_64_bits_is_taken_or_refused_as_in_eager():
    def f(x, n):
        return (x * (n * n)).tolist()

    run, x = compile_with_firesteel(f, dynamic=True), torch.ones(1)
    values = (10**9, 2 * 10**9, 4 * 10**9, 5 * 10**9)
    assert [outcome(run, x, n)[0] for n in values] == [outcome(f, x, n)[0] for n in values]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_a_changing_exponent_takes_eagers_special_cases(dtype):
    run = compile_with_firesteel(lambda x, p: x**p, dynamic=True)
    x = torch.tensor([-math.inf, -2.0, -0.0, 0.0, 0.7, math.inf], dtype=dtype)
    for exponent in (1.5, 2.5, 0.5, -0.5, 2.0, 3.0, -1.0, -2.0, 1.0, 0.0, *[1e-50] * (dtype is torch.float32)):
        got, want = run(x, exponent), x**exponent
        torch.testing.assert_close(got, want, equal_nan=True)
        assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])


@as_in_eager
def test_columns_are_apart_whatever_a_float_makes_of_the_rows(compile):
    def add_columns(x, j, r):
        rows = x.repeat((math.floor(2 * r) - j) % 3 + 1, 1)
        rows[:, 0].add_(rows[:, -1])
        return rows

    run = compile(add_columns, dynamic=True)
    return [run(torch.randn(3), j, 0.5) for j in (5, 6, 7)]


@as_in_eager
def test_a_write_to_a_changing_slice_of_one_element(compile):
    def fill(x, start):
        tail = x[start:]
        tail.masked_fill_(tail > 0, 2)
        return x

    run = compile(fill, dynamic=True)
    return [run(torch.ones(shape), start) for shape in ((1,), (1, 4)) for start in (-23, -5, 3)]


@as_in_eager
def test_a_padding_that_comes_to_zero_keeps_the_layout(compile):
    run = compile(lambda x, n: torch.nn.functional.pad(x, (0, n % 4)), dynamic=True)
    return [run(torch.randn(3, 4).t(), n).stride() for n in (5, 8, 6)]
