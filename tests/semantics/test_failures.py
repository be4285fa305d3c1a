"""After an operator fails, the arguments hold what they hold in eager: the writes before it, and none after."""

import os
import random

import pytest
import torch

from firesteel import _core
from firesteel.functorch import aot_function, nop

# A check that fails on a GPU ends the device's context.
pytestmark = pytest.mark.cpu

SEEDS = int(os.environ.get("FIRESTEEL_TEST_SEEDS", "16"))


@torch.library.custom_op("firesteel_failures::refuse", mutates_args=())
def refuse(x: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    if key.any():
        raise ValueError("refused")
    return x.clone()


@torch.library.custom_op("firesteel_failures::double_", mutates_args=["x"])
def double_(x: torch.Tensor, key: torch.Tensor) -> None:
    x.data.mul_(2)
    if key.any():
        raise KeyError("refused")
    x.data.add_(1)


refuse.register_fake(lambda x, key: torch.empty_like(x))

# `x` and `y` stand for matrices of 4 by 3, and `k` for a vector of two zeros, or of two 9s for the one that fails.
WRITES = [
    "{x}.add_(1)",
    "{x}.mul_({y}.detach().sin())",
    "{x}.copy_({y}.detach().flip(0))",
    "{x}[1:3].sub_({y}.detach()[:2] * 2)",
    "{x}[:, 0] = 7",
    "{x}.t()[1].neg_()",
    "{x}.zero_()",
    "{x}.data.add_(2)",
    "{x}.add_(torch.rand(4, 3))",
    "torch._foreach_add_([a, b], 0.5)",
    "old = a.clone(); a.copy_(b); b.copy_(old)",
    "count.add_(1)",
    "wave.mul_(1j)",
    "kept.append(F.batch_norm({y} * weight, mean, variance, training=True, eps=0.5))",
    "history.mul_(weight)",
    "history[2].add_(weight)",
]
READS = [
    "kept.append({x}.clone())",
    "kept.append({x} * 2 + {y})",
    "kept.append({x} @ {y}.t())",
    "kept.append(wave + 0)",
]
FAILURES = [
    "kept.append({x}[{k}])",
    "kept.append(F.cross_entropy({x}[:2] * weight, {k}))",
    "kept.append(count // ({k} - 9))",
    "kept.append(torch.linalg.cholesky(torch.diag(1.0 - {k})))",
    "kept.append(refuse({x}.detach(), {k}))",
    "{x}.index_fill_(0, {k}, 3.0)",
    "{x}.index_copy_(0, {k}[:1], {y}.detach()[:1] * 2)",
    "double_({x}, {k})",
    "double_({x}.t()[1:], {k})",
]
REFUSALS = (IndexError, KeyError, RuntimeError, ValueError, torch.linalg.LinAlgError)
MATRICES = ["a", "b", "gaps", "alias"]
NAMES = [*MATRICES, "count", "wave", "mean", "variance", "history", "weight"]


def generate(seed):
    """The source of a function, and how many of its operators may fail."""
    rng, lines, failures = random.Random(seed), [], 0
    for _ in range(rng.randint(5, 12)):
        kind = rng.choices([WRITES, READS, FAILURES], [5, 2, 3])[0]
        x, y = rng.choices(MATRICES, k=2)
        lines.append(rng.choice(kind).format(x=x, y=y, k=f"keys[{failures}]"))
        failures += kind is FAILURES
    late = "[value + 1 for value in kept]"
    return "\n    ".join([f"def f(keys, {', '.join(NAMES)}):", "kept = []", *lines, f"return {late}"]), failures


def observe(function, seed, failures, failing):
    torch.manual_seed(seed)
    a, b, gaps, weight = torch.randn(4, 3), torch.randn(3, 4).t(), torch.randn(8, 3)[::2], torch.randn(3)
    alias = a.view(3, 4).t() if seed % 4 == 3 else torch.randn(4, 3)
    history = weight.requires_grad_(seed % 2 == 0).expand(4, 3) * 2
    others = torch.tensor(5), torch.randn(3, dtype=torch.complex64), torch.zeros(3), torch.ones(3)
    arguments = dict(zip(NAMES, [a, b, gaps, alias, *others, history, weight], strict=True))
    try:
        outcome = function([torch.full((2,), 9 * (at == failing)) for at in range(failures)], *arguments.values())
    except REFUSALS as error:
        outcome = REFUSALS.index(type(error))
    versions = {name: tensor._version for name, tensor in arguments.items()}
    return outcome, arguments, versions, torch.rand(1)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_generated_writes_between_failures(seed):
    source, failures = generate(seed)
    scope = {"torch": torch, "F": torch.nn.functional, "refuse": refuse, "double_": double_}
    exec(source, scope)
    compiled = torch.compile(scope["f"], backend="firesteel", fullgraph=True, dynamic=seed % 3 == 2)
    for failing in [None, *range(failures)]:
        expected, got = (observe(function, seed, failures, failing) for function in (scope["f"], compiled))
        torch.testing.assert_close(got, expected, msg=lambda found: f"{source}\nfailing {failing}: {found}")  # noqa: B023


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_writes_land_before_a_failure_in_a_users_compiler(trains, dynamic):
    def step(x, count, mean, variance, first, second):
        count.add_(1)
        hidden = torch.batch_norm(torch.dropout(x, 0.5, True), None, None, mean, variance, True, 0.1, 1e-5, False)
        picked = hidden[first]
        count.mul_(3)
        x.t().mul_(2)
        picked = picked + hidden[second]
        count.neg_()
        return picked

    def observe(function, first, second):
        torch.manual_seed(0)
        state = torch.randn(4, 3, requires_grad=trains) * 1, torch.zeros(()), torch.zeros(3), torch.ones(3)
        with pytest.raises(IndexError):
            function(*state, torch.tensor([first]), torch.tensor([second]))
        return state, [tensor._version for tensor in state], torch.rand(1)

    compiled = aot_function(step, nop, dynamic=dynamic)
    for indices in (9, 0), (0, 9):
        torch.testing.assert_close(observe(compiled, *indices), observe(step, *indices))


def test_a_saved_tensor_that_a_failed_call_wrote_is_refused():
    def function(x, index):
        return x.add_(1)[index]

    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (x * weight).sum()
    with pytest.raises(IndexError):
        torch.compile(function, backend="firesteel")(x, torch.tensor([3]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("part", [slice(None), slice(1, None)], ids=["whole", "view"])
def test_no_gradient_passes_over_the_write_of_a_failed_call(part):
    def function(x, index):
        return x.mul_(2)[index]

    hidden = torch.ones(3, requires_grad=True) + 1
    with pytest.raises(IndexError):
        torch.compile(function, backend="firesteel")(hidden[part] if part.start else hidden, torch.tensor([3]))
    assert hidden[part].tolist() == [4, 4, 4][part]
    with pytest.raises(RuntimeError, match="then raised an exception"):
        hidden.sum().backward()


def launches(function, *arguments):
    _core._census()
    torch.compile(function, backend="firesteel")(*arguments)
    return _core._census()[1]


def test_writes_with_no_failure_between_them_are_one_kernel():
    def step(x, gradient, index):
        picked = gradient[index]
        x.mul_(0.9).add_(gradient).clamp_(-1, 1)
        return picked

    assert launches(step, torch.randn(5000), torch.randn(5000), torch.tensor([1])) == 2


def test_a_cache_is_updated_in_place_before_a_later_failure():
    def step(cache, row, position, index):
        return cache.index_copy_(0, position, row).sum(0)[index]

    arguments = torch.zeros(1 << 12, 256), torch.ones(1, 256), torch.tensor([5]), torch.tensor([0])
    compiled = torch.compile(step, backend="firesteel")
    compiled(*arguments)
    with torch.profiler.profile() as profile:
        assert compiled(*arguments).tolist() == [1]
    names = [event.name for event in profile.events()]
    assert any("index_copy" in name for name in names)
    assert not any(name.split(":")[-1].strip() == "copy" for name in names), names
