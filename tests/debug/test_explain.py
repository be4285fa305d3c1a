"""`firesteel.explain` reports true facts and leaves no trace."""

import copy
import json
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.functorch import memory_efficient_fusion

pytestmark = pytest.mark.cpu


def block(x, w):
    hidden = x @ w
    gated = torch.sin(hidden.mT) * 2
    return torch.special.bessel_j0(gated.detach()) + gated


def block_arguments():
    return torch.randn(128, 32), torch.randn(32, 64, requires_grad=True)


def steps_of(report, role="forward"):
    programs = (program for graph in report.data["graphs"] for program in graph["programs"])
    return [step for program in programs if program["role"] == role for step in program["steps"]]


def line_in_block(offset):
    return __file__, block.__code__.co_firstlineno + offset


def test_product_has_its_work_and_its_line():
    report = firesteel.explain(block, *block_arguments())
    product = steps_of(report)[0]
    assert (product["name"], product["flops"]) == ("aten.mm.default", 2 * 128 * 32 * 64)
    assert product["bytes"] == 4 * (128 * 32 + 32 * 64 + 128 * 64)
    assert [operator["line"] for operator in product["operators"]] == [line_in_block(1)]
    assert product["seconds"] > 0 and 0 < product["share_of_limit"] <= 1
    (library,) = (step for step in steps_of(report) if "bessel" in step["name"])
    assert (library["kind"], library["why"]) == ("library", "firesteel has no kernel for this operator")
    assert any(
        operator["line"] == line_in_block(2) for it in steps_of(report, "backward") for operator in it["operators"]
    )
    assert (line_in_block(1)[1], "    hidden = x @ w") in report.data["sources"][__file__]


def test_kernel_has_its_operators_its_work_and_its_code(isa):
    report = firesteel.explain(lambda x, y: (x.exp() * y).sum(1), torch.randn(16, 64), torch.randn(64))
    (kernel,) = steps_of(report)
    assert [it["op"].split(".")[1] for it in kernel["operators"]] == ["exp", "mul", "sum"]
    assert (kernel["bytes"], kernel["flops"]) == (4 * (16 * 64 + 64 + 16), 3 * 16 * 64)
    (code,) = report.data["graphs"][0]["programs"][0]["kernels"].values()
    assert "reduce sum" in code["loops"] and code["target"] == isa
    assert code["code"] is None if isa == "portable" else "vmulps" in code["code"] and "(bad)" not in code["code"]


def test_saved_and_recomputed_values_and_memory():
    size = 4 * 4096
    report = firesteel.explain(lambda x: x.sin().sin().sin().sin().sum(), torch.randn(4096, requires_grad=True))
    values = report.data["graphs"][0]["saved"]
    assert [(it["is_borrowed"], it["bytes"]) for it in values if it["op"] is None] == [(True, size)]
    assert all(it["reason"] for it in values) and len(values) == 4
    saved = sum(it["bytes"] for it in values if it["is_saved"] and not it["is_borrowed"])
    memory = report.data["memory"]
    assert memory["firesteel"]["forward"][-1] == saved + 4
    assert memory["eager"]["forward"] == [size, 2 * size, 3 * size, 4 * size, 4 * size + 4]
    assert memory["firesteel"]["peak"] < memory["eager"]["peak"]


def test_eager_memory_honours_checkpoints():
    def chain(x):
        return checkpoint(lambda x: x.sin().sin().sin().sin(), x, use_reentrant=False).sum()

    report = firesteel.explain(chain, torch.randn(4096, requires_grad=True))
    assert max(report.data["memory"]["eager"]["forward"]) < 3 * 4 * 4096


def halves(x, count):
    torch._dynamo.graph_break()
    return x[:count].cos()


def test_breaks_and_recompiles_have_reasons():
    report = firesteel.explain(lambda x: halves(x + 1, 2).sum() + halves(x.double(), 2).sum(), torch.randn(4))
    (found,) = [
        it for it in report.data["graph_breaks"] if it["line"] == (__file__, halves.__code__.co_firstlineno + 1)
    ]
    assert "graph_break" in found["reason"]
    assert any("dtype mismatch" in reason for graph in report.data["graphs"] for reason in graph["recompile_reasons"])
    assert "recompiled" in str(report) and "break at test_explain.py" in str(report)
    assert all(report.data["compile_seconds"][stage] > 0 for stage in ("dynamo", "record", "schedule", "emit"))


def test_branch_on_a_tensor_is_told_in_plain_words():
    def branching(x):
        if x.sum() > 0:
            x = x.cos()
        return x

    data = firesteel.explain(branching, torch.ones(2)).data
    assert [found["reason"].partition(";")[0] for found in data["graph_breaks"]] == [
        "Python branches on a tensor's value"
    ]
    line = branching.__code__.co_firstlineno + 1
    assert [graph["function"] for graph in data["graphs"]] == ["branching", f"branching from line {line}"]


def test_fallback_is_reported(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_FALLBACK", "warn")
    with pytest.warns(firesteel.FallbackWarning):
        report = firesteel.explain(lambda x: x + 1, torch.ones(2, device="meta"))
    assert "no kernels for the device meta" in str(report)


def test_function_without_a_graph(tmp_path):
    report = firesteel.explain(lambda number: number + 1, 2)
    assert "nothing was compiled" in str(report) and report.save(tmp_path / "empty.html").exists()


@pytest.mark.parametrize("make", [lambda: lambda x: x.sin() * 2, lambda: nn.Linear(3, 2)])
def test_what_functorch_has_compiled_is_explained(make):
    assert steps_of(firesteel.explain(memory_efficient_fusion(make()), torch.ones(3)), "forward")


def test_a_generator_and_a_gradient_scaler_are_left_as_they_were():
    weight, generator = nn.Parameter(torch.ones(2)), torch.Generator()
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight], 0.1)

    def step():
        scaler.scale((weight * torch.randn(2, generator=generator)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    before = scaler.state_dict(), generator.get_state()
    firesteel.explain(step)
    torch.testing.assert_close((scaler.state_dict(), generator.get_state()), before)


@pytest.mark.parametrize("whole_step", [False, True])
def test_nothing_is_left_changed(whole_step):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(3, 4)).sum().backward()
    source = torch.randn(3, 4, requires_grad=True)
    x, outer = source * 2, source.exp()
    waiting = (model[0](x) * outer).sum()

    def step(x):
        optimizer.zero_grad()
        loss = (model(x.mul_(2)) * (1 if whole_step else outer)).sum()
        if whole_step:
            loss.backward()
            optimizer.step()
        return loss

    def state():
        gradients = [tensor.grad for tensor in (source, *model.parameters())]
        return copy.deepcopy([model.state_dict(), gradients, x.detach(), torch.get_rng_state()])

    before = state()
    assert steps_of(firesteel.explain(step, x), "backward")
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    waiting.backward()


class Trainer:
    def __init__(self):
        self.model = nn.Linear(4, 4)
        self.model.register_buffer("average", torch.zeros(4))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def step(self, x):
        self.optimizer.zero_grad()
        self.model.average = self.model.average + x.mean(0)
        self.model(x).square().sum().backward()
        self.update()

    @torch.compiler.disable
    def update(self):
        self.optimizer.step()
        self.schedule.step()
        random.random(), numpy.random.rand()


def test_training_goes_on_as_if_a_trainers_step_had_not_been_explained():
    def train(explains):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        trainer, x, seen = Trainer(), torch.randn(3, 4), []
        for _ in range(2):
            if explains:
                firesteel.explain(trainer.step, x)
            seen.append(copy.deepcopy(trainer.model.weight.grad))
            trainer.step(x)
        return seen, trainer.model.state_dict(), trainer.schedule.last_epoch, random.random(), numpy.random.rand()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_lazy_module_stays_usable():
    model = nn.LazyLinear(3)
    firesteel.explain(model, torch.ones(2, 5))
    assert model(torch.ones(2, 5)).shape == (2, 3) and model.in_features == 5


@torch._dynamo.config.patch(recompile_limit=2)
def test_later_compiles_are_as_if_it_had_not_run():
    graphs = []
    compiled = torch.compile(lambda x: x.cos(), backend=lambda module, _: graphs.append(module) or module)
    for size in range(2, 5):
        report = firesteel.explain(compiled, torch.ones(size))
        assert steps_of(report)[0]["bytes"] == 8 * size and not report.data["graphs"][0]["recompile_reasons"]
    compiled(torch.ones(20))
    firesteel.explain(compiled, torch.ones(21))
    compiled(torch.ones(20))
    assert [len(graph.graph.find_nodes(op="placeholder")) for graph in graphs] == [1]


def test_compiled_function_keeps_its_settings():
    def scaled(x):
        return x * x.sum().item()

    assert len(firesteel.explain(firesteel.compile(scaled), torch.ones(3)).data["graphs"]) == 1
    report = firesteel.explain(torch.compile(nn.Tanh(), backend="firesteel", dynamic=True), input=torch.ones(5))
    assert "~5" in report.data["graphs"][0]["programs"][0]["kernels"]["0"]["loops"]
    assert (report.data["title"], steps_of(report)[0]["writes"]) == ("Tanh", ["f32[5]"])


def test_module_compiled_in_place_keeps_its_options():
    class Dropping(nn.Module):
        def forward(self, x):
            return F.dropout(x)

    model = Dropping()
    model.compile(backend="firesteel", options={"memory_budget": 1})
    with pytest.raises(RuntimeError, match="cannot meet this memory_budget"):
        firesteel.explain(model, torch.ones(64, requires_grad=True))


def test_compiled_function_that_it_calls_is_included():
    inner = torch.compile(halves, backend="firesteel")
    inner(torch.ones(3), 2)
    report = firesteel.explain(lambda x: inner(x + 1, 2), torch.ones(3))
    assert [step["name"] for step in steps_of(report)] == ["add", "cos"]


def test_layers_of_torch_itself_have_lines():
    report = firesteel.explain(nn.Sequential(nn.Linear(2, 2), nn.Softmax(1)), torch.ones(2, 2))
    assert "linear.py" in str(report) and "activation.py" in str(report)


def test_errors_reach_the_caller_and_undo_writes():
    counter = torch.zeros(1)

    def failing(x):
        counter.add_(1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        firesteel.explain(failing, torch.ones(1))
    assert counter.item() == 0
    with pytest.raises(TypeError, match="takes a function or a module"):
        firesteel.explain(torch.ones(1))


def test_saving(tmp_path):
    report = firesteel.explain(F.softmax, torch.randn(3, 4), dim=1)
    saved = json.loads(report.save(tmp_path / "report.json").read_text())
    assert saved["title"] == "softmax" and str(firesteel.Report(saved)) == str(report)
    with pytest.raises(ValueError, match=r"must end in \.html or \.json"):
        report.save(tmp_path / "report.pdf")
    assert len(str(report).splitlines()) < 15
