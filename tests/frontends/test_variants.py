"""A function that is compiled without Dynamo finds its variant in Rust, and only where that variant holds."""

import pytest
import torch

import firesteel
from firesteel._compile.variants import Specialized, specialize
from firesteel._options import Options


def test_a_repeated_call_runs_no_python_per_argument(monkeypatch):
    compiled, x, y = specialize(lambda x, y: [x * y, x + 1]), torch.randn(3), torch.randn(3)
    compiled(x, y)
    monkeypatch.delattr(Specialized, "_miss")
    torch.testing.assert_close(compiled(y, x), [y * x, y + 1])


def test_a_call_that_differs_gets_its_own_variant():
    def f(x, y):
        return (x @ y if x is not y else x,)

    compiled, x, y = specialize(f), torch.randn(3, 3), torch.randn(3, 3)
    for args in [(x, y), (x, x), (x.t(), y), (x, y)]:
        for half in (False, True):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
                torch.testing.assert_close(compiled(*args), f(*args))


def test_a_subclass_is_not_served_by_code_for_plain_tensors():
    class Tagged(torch.Tensor):
        pass

    compiled, x = specialize(lambda x: (x.sin(),), Options("warn")), torch.ones(3)
    assert [type(compiled(x)[0]) for _ in range(2)] == [torch.Tensor] * 2
    with pytest.warns(firesteel.FallbackWarning, match="Tagged"):
        assert type(compiled(x.as_subclass(Tagged))[0]) is Tagged
