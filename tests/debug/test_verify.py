"""Verify mode blames planted faults on the right stage, raises no false alarm, and changes no result.

A fault is planted by rewriting the text of one stage's output, wherever that output has a certain operator.
"""

import contextlib
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel._debug.observer import Observer, watching
from firesteel._debug.verify import Verified, blame

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verified(function, calls=True, **keywords):
    return torch.compile(function, backend="firesteel", options={"verify": calls}, **keywords)


@contextlib.contextmanager
def planted(name, rewrite, unseen=False):
    """With `unseen`, observers get the stage as it was, as if the next step had misread it."""
    original = Observer.made

    def made(self, own, stage):
        is_target = own == name and (text := rewrite(stage.text())) != stage.text()
        faulty = stage.with_text(text) if is_target else stage
        original(self, own, stage if unseen else faulty)
        return faulty

    with pytest.MonkeyPatch.context() as patch, watching(Observer()):
        patch.setattr(Observer, "made", made)
        yield


def wrong_derivative(text):
    """The derivative of erf is taken to be 1."""
    rule = r"\g<0>\nderivative (tangent 0) for (0) {\nv0: \1 = input\nreturn v0\n}"
    return re.sub(r"v\d+: (\S+(?: \d+\])?) grad = aten.erf.default.*", rule, text)


def bad_merge(text):
    """Two rolls of one tensor are merged, although their shifts differ."""
    first = {}
    for result, operand in re.findall(r"(v\d+): .* = aten.roll.default (v\d+)", text):
        if first.setdefault(operand, result) != result:
            text = re.sub(rf"\b{result}\b", first[operand], re.sub(rf"(?m)^{result}:.*\n", "", text))
    return text


def unsafe_reuse(text):
    """A cosine is computed in the memory of its operand, which a product has yet to read."""
    whole, text = text, re.sub(r"(?m)^arena .*\n| !arena\(.*\)$", "", text)
    launch = re.search(r'(b\d+): .* = allocate\nlaunch (k\d+) "cos" cpu \((b\d+), \1\)', text)
    if not launch or not re.search(rf"call .*\b{launch[3]}\b", text[launch.end() :]):
        return whole
    result, kernel, operand = launch.groups()
    text = text.replace(launch[0], f'launch {kernel} "cos" cpu ({operand})')
    text = re.sub(rf"\b{result}\b", operand, re.sub(rf"release ({result}|{operand})\n", "", text))
    body = re.search(rf"kernel {kernel} {{[^}}]*", text)[0]
    return text.replace(body, body.replace("[f32, f32]", "[f32]").replace("m1[", "m0["))


def wrong_kernel(text):
    return re.sub(r"= sin (r\d+)", r"= cos \1", text)


def wrong_operator(text):
    return text.replace("aten.sin.default", "aten.cos.default")


def padding(x, w, rounds):
    for _ in range(rounds):
        x = F.layer_norm(x + torch.tanh(x @ w * 0.3), (8,))
    return x


def long_program(x, w):
    x = padding(x, w, 10)
    x = x + torch.erf(x)
    x = padding(x, w, 10)
    x = x.roll(1, 1) + 0.5 * x.roll(2, 1)
    x = padding(x, w, 10)
    left = x @ w
    right = torch.cos(left.detach())
    x = left @ right * 0.1
    x = padding(x, w, 5)
    x = x + torch.sin(x).detach()
    return padding(x, w, 5)


def arguments():
    return torch.randn(8, 8, requires_grad=True), (torch.randn(8, 8) * 0.3).requires_grad_()


def failure(function, *args, **keywords):
    with pytest.raises(firesteel.VerificationError) as raised:
        verified(function, **keywords)(*args)
    return raised.value


def check_script(error, fault):
    """The script fails for as long as the fault is there."""
    assert str(error.script) in str(error)
    assert "firesteel." not in re.sub("#.*", "", error.script.read_text())
    torch.compiler.reset()
    with planted(*fault), pytest.raises(AssertionError):
        runpy.run_path(str(error.script))
    torch.compiler.reset()
    runpy.run_path(str(error.script))


@pytest.mark.parametrize(
    ("fault", "stage", "operator"),
    [
        (("pure graph", wrong_derivative), "differentiate", "erf"),
        (("forward", bad_merge), "simplify", "roll"),
        (("program", unsafe_reuse), "plan", "matmul"),
        (("program", wrong_kernel, True), "emit", "sin"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[1].__name__,
)
def test_fault_in_a_long_program_is_blamed_and_shrunk(fault, stage, operator):
    with planted(*fault):
        error = failure(long_program, *arguments())
    total = int(re.search(r"of the graph's (\d+) operators", str(error))[1])
    assert (error.stage, error.operator) == (stage, operator), error
    assert error.operators <= 10 and total >= 200
    assert error.line.startswith(f"{__file__}:")
    assert all(part in str(error) for part in (stage, operator, error.line))
    assert operator == "matmul" or operator in error.line
    check_script(error, fault)


def wave(x):
    return torch.sin(x.exp() + 1) * 2


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        (("pure graph", wrong_operator), "functionalize"),
        (("backward", lambda text: text.replace("aten.cos.", "aten.sin.")), "simplify"),
        (("primitives", lambda text: text.replace("= sin ", "= cos ")), "lower"),
    ],
)
def test_other_stages_are_told_apart(fault, stage):
    with planted(*fault):
        error = failure(wave, torch.randn(5, requires_grad=True))
    assert (error.stage, error.operator, error.operators) == (stage, "sin", 1)


def test_wrong_recording_is_blamed(monkeypatch):
    from firesteel._record import block

    monkeypatch.setattr(block, "replacement_for", {torch.sin: torch.cos}.get)
    assert failure(wave, torch.randn(5)).stage == "record"


def test_large_tensors_narrow_the_blame_to_a_range(monkeypatch):
    monkeypatch.setattr(blame, "MOST_ELEMENTS", 1)
    with planted("program", wrong_kernel, True):
        assert failure(wave, torch.randn(5)).stage == "lower or fuse or plan or emit"


def test_fault_of_symbolic_sizes_alone_is_shrunk():
    fault = "program", lambda text: wrong_kernel(text) if "symbol" in text else text, True
    with planted(*fault):
        error = failure(wave, torch.randn(5, 3), dynamic=True)
    assert (error.stage, error.operator, error.operators) == ("emit", "sin", 1)
    check_script(error, fault)


def test_fault_that_does_not_come_again_still_gets_a_script():
    faults = [wrong_kernel]
    with planted("program", lambda text: (faults.pop() if faults else str)(text), True):
        error = failure(wave, torch.randn(5))
    assert (error.stage, error.operators) == (None, 4) and "A fresh compile of the graph agrees" in str(error)
    runpy.run_path(str(error.script))


def test_written_argument_is_compared_and_left_alone():
    def step(state, x):
        state.add_(torch.sin(x))

    state = torch.zeros(4)
    with planted("program", wrong_kernel, True):
        error = failure(step, state, torch.randn(4))
    assert "(state) differs" in str(error)
    assert not state.any()


def test_wrong_aliasing_is_found(monkeypatch):
    from firesteel._record import block

    monkeypatch.setattr(block, "replacement_for", {torch.t: lambda x: x.t().clone()}.get)
    error = failure(lambda x: (torch.t(x), x + 1), torch.randn(2, 3))
    assert "output 0 has memory of its own, and eager's shares the memory of argument 0" in str(error)
    assert (error.stage, error.operator) == ("record", "t")


def test_shrinking_enters_checkpoints_and_leaves_autocast():
    def program(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            x = checkpoint(lambda x: wave(padding(x, w, 2)), x, use_reentrant=False)
        return x.float()

    fault = "program", wrong_kernel, True
    with planted(*fault):
        error = failure(program, *arguments())
    assert (error.operator, error.operators) == ("sin", 1)
    check_script(error, fault)


def test_script_has_a_whole_autograd_function_and_its_parameter():
    class Wave(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.sin(x)

        @staticmethod
        def backward(ctx, tangent):
            return tangent * 2

    fault = "program", wrong_kernel, True
    with planted(*fault):
        error = failure(lambda x: Wave.apply(x).exp(), nn.Parameter(torch.randn(5, dtype=torch.float64)))
    assert error.operators == 1 and "torch.nn.Parameter(torch.randn([5]" in error.script.read_text()
    check_script(error, fault)


def test_script_keeps_data_that_matters_and_text_that_is_hostile():
    def lookup(table, rows):
        return table[rows]

    lookup.__code__ = lookup.__code__.replace(co_filename='a"""\rraise SystemExit("$x")#.py')
    fault = "pure graph", lambda text: text.replace("aten.index.Tensor v0, [v1]", "aten.index.Tensor v1, [v0]")
    with planted(*fault):
        error = failure(lookup, torch.tensor([2, 0, 0]), torch.tensor([1, 2, 0]))
    assert "STORED" in error.script.read_text()
    check_script(error, fault)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_wrong_element_among_many_is_found(dtype):
    def program(x, w, bump):
        return x @ w + torch.sin(bump)

    x, w, bump = (
        torch.randn(256, 64, dtype=dtype),
        torch.randn(64, 256, dtype=dtype) / 8,
        torch.zeros(256, 256, dtype=dtype),
    )
    bump[3, 5] = 4.0
    with planted("program", lambda text: re.sub(r"= sin (r\d+)", r"= abs \1", text), True):
        assert "by up to 4.7" in str(failure(program, x, w, bump))


def test_wrong_gradient_of_a_loss_is_not_drowned_by_a_larger_output():
    def program(x, w):
        logits = x @ w
        return torch.erf(logits).mean(), logits

    x, w = (torch.randn(64, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    fault = "pure graph", wrong_derivative
    with planted(*fault):
        error = failure(program, x, w)
    assert "loss gradient of argument" in str(error)
    assert (error.stage, error.operator) == ("differentiate", "erf")
    check_script(error, fault)


def train(calls, autocast=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(24, 3)
    )
    optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), verified(model, calls)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            checkpoint(compiled, torch.randn(5, 2, 8), use_reentrant=False).float().square().sum().backward()
        optimizer.step()
    return model.state_dict(), [parameter.grad for parameter in model.parameters()], torch.get_rng_state()


@pytest.mark.parametrize("autocast", [False, True])
def test_training_is_the_same_bit_for_bit(autocast):
    before = Verified.checks
    torch.testing.assert_close(train(True, autocast), train(False, autocast), rtol=0, atol=0)
    assert Verified.checks - before >= 3


def test_state_that_the_graph_holds_is_checked_and_stepped_once():
    def stepped(calls):
        parameter = nn.Parameter(torch.linspace(1, 2, 5))
        optimizer, parameter.grad = torch.optim.RMSprop([parameter], foreach=False), torch.full((5,), 3.0)
        step = verified(optimizer.step, calls)
        step()
        step()
        return parameter, optimizer.state[parameter]

    torch.testing.assert_close(stepped(True), stepped(False), rtol=0, atol=0)
    fault = "program", lambda text: text.replace("= sqrt ", "= abs "), True
    with planted(*fault), pytest.raises(firesteel.VerificationError, match="operator: sqrt"):
        stepped(True)


def checks_in(function, *args, calls=1):
    before = Verified.checks
    for _ in range(calls):
        function(*args)
    return Verified.checks - before


@pytest.mark.parametrize(("option", "variable", "count"), [(2, "", 2), (None, "1", 4), (None, "3", 3), (False, "1", 0)])
def test_number_of_calls(option, variable, count, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_VERIFY", variable)
    assert checks_in(verified(wave, option), torch.randn(3), calls=4) == count


@pytest.mark.parametrize("calls", [-1, "yes", 1.5])
def test_bad_number_of_calls_is_refused(calls):
    with pytest.raises(ValueError, match="'verify' must be true, false or a number of calls"):
        firesteel.compile(wave, options={"verify": calls})


def overlapping_writes(a, b):
    a.mul_(2)
    return a.sum() + b.sin(), b


def overlapping_views():
    base = torch.randn(6, requires_grad=True) * 1
    return base[:4], base[2:]


HARMLESS = {
    "cancellation": (lambda x: (x - x.mean()).sum(), lambda: [torch.randn(4099) + 100]),
    "float64": (lambda x: (x @ x).softmax(0).sum(0) - 1, lambda: [torch.randn(65, 65).double().requires_grad_()]),
    "thresholds": (lambda x: (x.softmax(1).sum(1) > 1, x.softmax(1).sum(1).argmax()), lambda: [torch.randn(99, 77)]),
    "uninitialized": (lambda x: (torch.empty_like(x), x.new_empty(99, dtype=torch.int32)), lambda: [torch.randn(999)]),
    "not finite": (lambda x: x.log().softmax(1) / 0, lambda: [torch.randn(9, 3, requires_grad=True)]),
    "random": (lambda x: (x * torch.randn_like(x)).softmax(0), lambda: [torch.randn(99, requires_grad=True)]),
    "overlap": (overlapping_writes, overlapping_views),
    "complex": (lambda z: (z * z.exp()).abs().sum(), lambda: [torch.randn(9, dtype=torch.cfloat).conj()]),
    "transform": (
        torch.func.vmap(torch.func.grad(lambda x: x.softmax(0).square().sum())),
        lambda: [torch.randn(5, 33)],
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm(name):
    function, make = HARMLESS[name]
    assert checks_in(verified(function), *make()) == 1
    assert not list(Path().iterdir())


def test_lost_history_is_found(monkeypatch):
    from firesteel._record import block

    monkeypatch.setattr(block, "replacement_for", {torch.sin: lambda x: x.sin().detach()}.get)
    assert "requires_grad of output 0 is False, and eager's is True" in str(
        failure(wave, torch.ones(2).requires_grad_())
    )


def test_refusals_pass_through():
    x = torch.randn(64, 64, requires_grad=True)
    with pytest.raises(RuntimeError, match="budget") as raised:
        torch.compile(F.dropout, backend="firesteel", options={"verify": True, "memory_budget": 1})(x)
    assert not isinstance(raised.value, firesteel.VerificationError)


def test_eager_errors_pass_through():
    with pytest.raises(IndexError):
        verified(lambda x, i: x[i])(torch.randn(3), torch.tensor([7]))


def test_operator_with_a_state_gets_a_warning_and_no_error():
    calls = []

    @torch.library.custom_op("firesteel_test::counting", mutates_args=())
    def counting(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + len(calls)

    counting.register_fake(torch.empty_like)
    with pytest.warns(
        UserWarning, match="cannot verify this graph, because it gives another result.*\n.*test_verify.py:"
    ):
        verified(lambda x: counting(x) * 2)(torch.randn(3))


def small_model(name):
    import transformers as hf

    ids = torch.randint(97, (2, 16))
    if name == "gpt2":
        config = hf.GPT2Config(
            n_layer=1, n_embd=64, n_head=2, vocab_size=97, bos_token_id=0, eos_token_id=0, use_cache=False
        )
        return hf.GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}
    config = hf.ResNetConfig(layer_type="basic", embedding_size=8, depths=[1, 1], hidden_sizes=[8, 16], num_labels=5)
    return hf.ResNetForImageClassification(config), {
        "pixel_values": torch.randn(4, 3, 32, 32),
        "labels": ids[0, :4] % 5,
    }


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_models_raise_no_false_alarm_in_bfloat16(name):
    model, inputs = small_model(name)
    with torch.autocast("cpu", torch.bfloat16):
        assert checks_in(lambda: verified(model.train())(**inputs)) >= 1
