"""`firesteel.compile` traces one of a model's repeated layers, and stays right for those that differ."""

import copy
import functools
import gc
import pickle
import random
import threading
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel._record import regions

DEPTH, WIDTH = 5, 8


class Shared:
    def __init__(self):
        self.first, self.last, self.scale = None, None, 0


SHARED = Shared()


class Layer(nn.Module):
    def __init__(self, index, hidden=16):
        super().__init__()
        self.index, self.is_gated, self.scale, self.act = index, False, 0.5, functools.partial(torch.mul, other=0.7)
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def inner(self, x):
        y = self.down(self.act(self.up(self.norm(x))))
        return x + self.scale * (y.sigmoid() if self.is_gated else y)

    def forward(self, x):
        return self.inner(x)


class Stack(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(map(layer, range(DEPTH)))

    def forward(self, x, *others):
        x = x * self.layers[0].norm.weight
        for layer in self.layers:
            x = layer(x, *others)
        return x


def layer_with(forward):
    return type("Changed", (Layer,), {"forward": forward})


@pytest.fixture(autouse=True)
def in_double_precision():
    """The gradients of deep stacks are large, and sums are reordered."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def traced(monkeypatch):
    """A list that grows whenever Dynamo traces a layer's arithmetic."""
    calls, inline = [], InliningInstructionTranslator.inline_call_

    def counting(tracer):
        calls.extend([1] if tracer.f_code is Layer.inner.__code__ else [])
        return inline(tracer)

    monkeypatch.setattr(InliningInstructionTranslator, "inline_call_", counting)
    return calls


def outcome(function, model, *args):
    model.zero_grad()
    torch.manual_seed(1)
    random.seed(1)
    result = function(*args)
    result.square().sum().backward()
    return result, [parameter.grad for parameter in model.parameters()], torch.rand(2)


def check(model, compiled=None, *args, function=None):
    args = args or (torch.randn(3, WIDTH),)
    compiled = firesteel.compile(function or model, fullgraph=True) if compiled is None else compiled
    torch.testing.assert_close(outcome(compiled, model, *args), outcome(function or model, model, *args))
    return compiled


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_layer_is_traced_for_each_compile(traced, dynamic):
    model = Stack()
    compiled = firesteel.compile(model, fullgraph=True, dynamic=dynamic)
    for rows in 3, 4, 5:
        check(model, compiled, torch.randn(rows, WIDTH))
    assert len(traced) == (1 if dynamic else 2)


def test_a_function_may_call_the_layers(traced):
    model = Stack()
    layers = list(model.layers)

    def run(x):
        x = x * layers[0].norm.weight
        for layer in layers:
            x = layer(x)
        return x + sum(parameter.square().sum() for parameter in layers[3].parameters())

    check(model, function=run)
    assert len(traced) == 1


CHANGES = {
    "flag": lambda layers: setattr(layers[3], "is_gated", True),
    "number": lambda layers: setattr(layers[3], "scale", 2.0),
    "function": lambda layers: setattr(layers[3], "act", torch.relu),
    "keyword": lambda layers: layers[3].act.keywords.update(other=2.0),
    "method": lambda layers: setattr(layers[3], "forward", lambda x: x * 3),
    "hook": lambda layers: layers[3].up.register_forward_hook(lambda _module, _args, y: y * 2),
    "hook on the first": lambda layers: layers[0].register_forward_pre_hook(lambda _module, args: args[0] + 1),
    "shape": lambda layers: layers.__setitem__(3, Layer(3, hidden=4)),
    "child": lambda layers: setattr(layers[3], "norm", nn.Identity()),
    "child's setting": lambda layers: setattr(layers[3].norm, "eps", 1.0),
    "frozen": lambda layers: layers[3].up.requires_grad_(False),
    "no bias": lambda layers: setattr(layers[3].up, "bias", None),
    "new weight": lambda layers: setattr(layers[3].up, "weight", nn.Parameter(torch.randn(16, WIDTH))),
    "tied": lambda layers: setattr(layers[3].up, "weight", layers[1].up.weight),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_differs_or_is_changed_after_compiling(change):
    model = Stack()
    compiled = check(model)
    CHANGES[change](model.layers)
    check(model, compiled)


@pytest.mark.parametrize("at", [0, 3])
def test_a_weight_that_is_tied_within_one_layer(at):
    layer = layer_with(lambda self, x: self.inner(x) + sum(p.square().mean() for p in self.parameters()))
    model = Stack(functools.partial(layer, hidden=WIDTH))
    model.layers[at].down.weight = model.layers[at].up.weight
    check(model)


def test_a_part_of_the_first_layer_that_all_get_as_an_argument():
    model = Stack(layer_with(lambda self, x, norm: norm(self.inner(x))))
    for layer in model.layers:
        nn.init.normal_(layer.norm.weight)
    check(model, function=lambda x: model(x, model.layers[0].norm))


def test_a_method_of_an_argument_writes_what_the_layer_then_reads():
    class Schedule:
        def __init__(self):
            self.scale = 1.0

        def step(self, index):
            if index == 3:
                self.scale = 5.0

    def forward(self, x, schedule):
        schedule.step(self.index)
        return self.inner(x) * schedule.scale

    model = Stack(layer_with(forward))
    check(model, function=lambda x: model(x, Schedule()))


@pytest.mark.parametrize("at", [0, 3])
def test_an_attribute_that_is_set_on_the_input_of_one_layer(at):
    model = Stack(layer_with(lambda self, x: self.inner(x) * getattr(x, "scale", 1.0)))

    def run(x):
        for index, layer in enumerate(model.layers):
            x = x * 1
            if index == at:
                x.scale = 5.0
            x = layer(x)
        return x

    check(model, function=run)


def test_layers_of_two_kinds_are_traced_once_each(traced):
    model = Stack()
    for layer in model.layers[1::2]:
        layer.is_gated = True
    check(model)
    assert len(traced) == 2


def counted(self, x):
    SHARED.scale = SHARED.scale + 1
    return self.inner(x) * SHARED.scale


BODIES = {
    "index": lambda self, x: self.inner(x) * (self.index + 1),
    "identity": lambda self, x: self.inner(x) * (2 if self is SHARED.last else 1),
    "another's weight": lambda self, x: self.inner(x) * SHARED.first.up.bias[:WIDTH] * self.up.bias[:WIDTH],
    "Python's random numbers": lambda self, x: self.inner(x) * random.random(),
    "data": lambda self, x: self.inner(x) / x.abs().max().item(),
    "a write": counted,
}


@pytest.mark.parametrize("body", BODIES)
def test_a_layer_that_reads_more_than_its_own_state(body, monkeypatch):
    model = Stack(layer_with(BODIES[body]))
    monkeypatch.setattr(SHARED, "first", model.layers[0])
    monkeypatch.setattr(SHARED, "last", model.layers[-1])
    x, results = torch.randn(3, WIDTH), []
    for function in firesteel.compile(model), model:
        SHARED.scale = 0
        results.append(outcome(function, model, x))
    torch.testing.assert_close(*results)


def test_state_that_changes_between_the_layers():
    model = Stack(layer_with(lambda self, x, first, scales: self.inner(x) * scales[-1] + first))

    def run(x):
        first = x = x * model.layers[0].norm.weight
        scales = [1.0]
        for at, layer in enumerate(model.layers):
            scales.append(0.5 if at == 2 else 1.0)
            del scales[0]
            with torch.set_grad_enabled(at != 3):
                y = layer(x, first, scales)
            x = x + y
        return x

    check(model, function=run)


@pytest.mark.parametrize("make", [lambda: (step / 4 for step in range(DEPTH)), lambda: iter(range(DEPTH))])
def test_layers_that_advance_an_iterator(make):
    model = Stack(layer_with(lambda self, x, scales: x + self.inner(x) * next(scales)))
    check(model, function=lambda x: model(x, make()))


class Cache:
    def __init__(self):
        self.keys = [None] * DEPTH

    def update(self, key, index):
        self.keys[index] = key if self.keys[index] is None else torch.cat([self.keys[index], key])
        return self.keys[index]


def attending(self, x, cache):
    return self.inner(x) + cache.update(x * self.norm.weight, self.index).mean(0)


@pytest.mark.parametrize("is_uneven", [False, True])
def test_each_layer_updates_its_own_part_of_a_cache(traced, is_uneven):
    model, caches = Stack(layer_with(attending)), (Cache(), Cache())
    compiled = firesteel.compile(model, fullgraph=True)
    for cache in caches if is_uneven else ():
        cache.keys[3] = torch.ones(2, WIDTH)
    with torch.no_grad():
        for x in torch.randn(1 if is_uneven else 4, 2, WIDTH):
            torch.testing.assert_close(compiled(x, caches[0]), model(x, caches[1]))
            torch.testing.assert_close(caches[0].keys, caches[1].keys)
    assert is_uneven or len(traced) == 3


def test_each_layer_is_given_its_own_past(traced):
    model = Stack(layer_with(lambda self, x, past: (self.inner(x) + past.mean(0), torch.cat([past, x]))))

    def run(x, pasts):
        x, presents = x * 2, []
        for layer, past in zip(model.layers, pasts, strict=False):
            x, present = layer(x, past)
            presents.append(present)
        return x, presents

    compiled, pasts = firesteel.compile(run, fullgraph=True), [torch.randn(2, WIDTH) for _ in range(DEPTH)]
    with torch.no_grad():
        for _ in range(3):
            x = torch.randn(1, WIDTH)
            torch.testing.assert_close(result := compiled(x, pasts), run(x, pasts))
            pasts = result[1]
        assert len(traced) == 2
        pasts[3] = pasts[3][:3].clone()
        torch.testing.assert_close(compiled(x, pasts), run(x, pasts))


def test_dropout_and_running_statistics(traced):
    class Noisy(Layer):
        def __init__(self, index):
            super().__init__(index)
            self.norm, self.act = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)

    model, x = Stack(Noisy), torch.randn(6, WIDTH)
    twin = copy.deepcopy(model)
    torch.testing.assert_close(outcome(firesteel.compile(model), model, x), outcome(twin, twin, x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(traced) == 1


@pytest.mark.parametrize("method", [None, "inner"])
def test_checkpoints(traced, method):
    model = Stack()

    def run(x):
        x = x * model.layers[0].norm.weight
        for layer in model.layers:
            x = checkpoint(getattr(layer, method) if method else layer, x, use_reentrant=False)
        return x

    check(model, function=run)
    assert len(traced) == 1


def test_a_call_of_autograd_reaches_every_layer():
    model, x = Stack(), torch.randn(3, WIDTH)

    def differentiate(loss):
        loss.backward()

    firesteel.compile(lambda x: differentiate(model(x).square().sum()), fullgraph=True)(x)
    torch.testing.assert_close([it.grad for it in model.parameters()], outcome(model, model, x)[1])


@pytest.mark.cpu
def test_a_large_layer_is_compiled_once(monkeypatch):
    calls, emit = [], regions._emit
    monkeypatch.setattr(regions, "_emit", lambda *args: calls.append(args[2][0]) or emit(*args))
    layers = (nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True) for _ in range(4))
    check(nn.Sequential(nn.Linear(32, 32), *layers), None, torch.randn(2, 8, 32))
    assert len(calls) == 4 and len(set(map(id, calls))) == 1


def test_the_model_stays_as_it_was():
    model, x = Stack(), torch.randn(3, WIDTH)
    before = [(type(module), list(vars(module))) for module in model.layers.modules()]
    compiled, results = check(model), []
    assert [(type(module), list(vars(module))) for module in model.layers.modules()] == before
    thread = threading.Thread(target=lambda call, into: into.append(call(x)), args=(compiled, results))
    thread.start()
    thread.join()
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(twin(x), results[0])
    weight = weakref.ref(model.layers[2].up.weight)
    del model, compiled, results, twin
    gc.collect()
    assert weight() is None


def test_state_that_changes_on_every_call_stops_compiling(traced):
    model = Stack(layer_with(lambda self, x: self.inner(x) * self.history[0]))
    compiled, counts = firesteel.compile(model, fullgraph=True), []
    for step in range(6):
        for layer in model.layers:
            layer.history = [2, step]
        check(model, compiled)
        counts.append(len(traced))
    assert counts[-1] == counts[-3]


@pytest.mark.cpu
@pytest.mark.parametrize(("dynamic", "compiles"), [(None, 1), (False, 3)])
def test_a_padded_batch_is_compiled_for_any_length_at_once(traced, dynamic, compiles):
    model, table = Stack(), torch.randn(9, WIDTH)

    def run(input_ids, attention_mask):
        return model(table[input_ids]) * attention_mask[..., None]

    compiled = firesteel.compile(run, dynamic=dynamic, fullgraph=True)
    for length in 3, 5, 4:
        check(model, compiled, torch.randint(9, (2, length)), torch.randint(2, (2, length)), function=run)
    assert len(traced) == compiles


def test_a_configuration_that_changes_between_its_lookups():
    class Configuration:
        def __getattribute__(self, name):
            return super().__getattribute__({"alias": "scale"}.get(name, name))

    def run(x, configuration):
        for step in range(8):
            x = x * getattr(configuration, "alias", 3.0) + step
            if step in (3, 6):
                configuration.scale = step / 4
        return x

    x = torch.randn(3)
    torch.testing.assert_close(firesteel.compile(run, fullgraph=True)(x, Configuration()), run(x, Configuration()))


def test_a_transformers_decoder_generates_as_in_eager():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes)).eval()
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.randint(3, 50, (1, 5))
    expected = model.generate(prompt, **settings).logits
    model.forward = firesteel.compile(model.forward, fullgraph=True)
    torch.testing.assert_close(model.generate(prompt, **settings).logits, expected)
