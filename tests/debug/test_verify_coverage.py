"""Verify mode finds faults that are planted in graphs on subclasses, inside regions and around Triton kernels."""

import re
import types

import pytest
import torch
import torch.nn.functional as F
import torch.utils._triton
from test_verify import check_script, checks_in, failure, planted, verified, working_folder, wrong_kernel  # noqa: F401
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.testing._internal.two_tensor import TwoTensor

from firesteel import _compat

pytestmark = pytest.mark.cpu

WRONG_SINE = "program", wrong_kernel, True
WRONG_COSINE = "program", lambda text: re.sub(r"= cos (r\d+)", r"= sin \1", text), True


class Tagged(torch.Tensor):
    pass


def two(*sizes):
    return TwoTensor(torch.randn(sizes), torch.randn(sizes))


def jagged():
    values, offsets = torch.randn(7, 8), torch.tensor([0, 3, 7])
    return torch.nested.nested_tensor_from_jagged(values, offsets).detach()


SUBCLASSES = {
    "tag": lambda: torch.randn(5, 8).as_subclass(Tagged).requires_grad_(),
    "wrapper": lambda: two(5, 8).requires_grad_(),
    "wrapper in a wrapper, with a history": lambda: TwoTensor(two(5, 8), two(5, 8)).requires_grad_() * 2,
    "jagged": lambda: jagged().requires_grad_(),
}


def layer(x, w):
    return F.linear(x, w).sin().softmax(-1)


@pytest.mark.parametrize("name", SUBCLASSES)
def test_subclass_is_checked_forward_and_backward(name):
    x, w = SUBCLASSES[name](), torch.randn(8, 8, requires_grad=True)
    assert checks_in(verified(layer), x, w) == 1 and w.grad is None
    for fault, value in [(WRONG_SINE, "output"), (WRONG_COSINE, "gradient")]:
        torch.compiler.reset()
        with planted(*fault):
            error = failure(layer, x, w)
        assert value in str(error).partition("\n")[0] and error.operator == "sin", error
    if name in ("wrapper", "jagged"):
        check_script(error, WRONG_COSINE)


def test_write_to_a_wrapper_is_checked_and_happens_once():
    state, x = two(4), torch.randn(4)
    expected = state.b + x.sin()
    assert checks_in(verified(lambda state, x: state.add_(x.sin())), state, x) == 1
    torch.testing.assert_close(state.b, expected)


def test_quantized_weights_are_checked():
    quantization = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(32, 32)).eval().requires_grad_(False), torch.randn(4, 32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert checks_in(verified(lambda x: model(x).cos()), x) == 1
    with planted(*WRONG_SINE):
        assert failure(lambda x: model(x).sin(), x).operator == "sin"


@torch.compiler.nested_compile_region
def block(x, w):
    for _ in range(6):
        x = F.layer_norm(x + (x @ w).sin(), (8,))
    return x


REGIONS = {
    "cond": lambda x, w: torch.cond(x.abs().sum() > 0, lambda x: (x @ w).sin(), lambda x: x @ w, (x,)),
    "while_loop": lambda x, w: while_loop(
        lambda turn, x: turn < 3, lambda turn, x: (turn + 1, (x @ w).sin()), (torch.tensor(0), x)
    )[1],
    "scan": lambda x, w: scan(lambda state, row: ((state @ w + row).sin(), state * 2), x[0].clone(), x),
    "repeated layer": lambda x, w: block(block(block(x, w), w), w),
}


@pytest.mark.parametrize("name", REGIONS)
def test_fault_inside_a_region_is_found(name):
    args = torch.randn(4, 8, requires_grad=True), (torch.randn(8, 8) / 4).requires_grad_()
    assert checks_in(verified(REGIONS[name], fullgraph=True), *args) == 1
    for fault, value in [(WRONG_SINE, "output"), (WRONG_COSINE, "gradient")]:
        torch.compiler.reset()
        with planted(*fault):
            error = failure(REGIONS[name], *args, fullgraph=True)
        assert value in str(error).partition("\n")[0] and "emit" in error.stage, error
    check_script(error, WRONG_COSINE)


@pytest.fixture
def doubled(request, monkeypatch):
    """Launches a Triton kernel, which Triton's interpreter runs."""
    if request.config.getoption("--device") == "cuda":
        pytest.skip("the interpreter patches Triton, which the real kernels share")
    triton = pytest.importorskip("triton")
    globals()["tl"] = tl = triton.language
    from triton.backends.compiler import GPUTarget
    from triton.runtime.interpreter import InterpretedFunction

    driver = types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", lambda it, *args, **kw: InterpretedFunction(it.fn).run(*args, **kw))
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda **_: True)

    @triton.jit
    def double(x, out):
        at = tl.arange(0, 16)
        tl.store(out + at, 2 * tl.load(x + at))

    def doubled(x):
        out = torch.zeros_like(x)
        double[(1,)](x, out)
        return out

    return doubled


def test_fault_before_after_or_in_the_launch_of_a_triton_kernel_is_found(doubled, monkeypatch):
    def program(x):
        return torch.cos(doubled(torch.sin(x))).softmax(0)

    x = torch.randn(16)
    assert checks_in(verified(program, fullgraph=True), x) == 1
    # A program with a Triton kernel has no text that parses back, so these faults are planted in its recording.
    for wrong in (torch.sin, torch.cos):
        torch.compiler.reset()
        with monkeypatch.context() as patch:
            patch.setattr("firesteel._record.block.replacement_for", {wrong: torch.tanh}.get)
            assert failure(program, x).operator == wrong.__name__
    torch.compiler.reset()
    monkeypatch.setattr(_compat.TritonLaunch, "__call__", lambda *_: None)
    assert "triton" in failure(program, x).operator
