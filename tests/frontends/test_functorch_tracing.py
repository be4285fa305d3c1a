"""Tracing: what a call may change, what is caught on the way, and what is left to Dynamo."""

import collections
import copy
import dataclasses
import functools
import gc
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import grads
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import firesteel
from firesteel.functorch import aot_function, aot_module, aot_module_simplified, memory_efficient_fusion, nop

SCALE = 2.0


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.fixture(params=["nop", "fusion"])
def compile(request):
    def with_nop(f, **options):
        return (aot_module if isinstance(f, nn.Module) else aot_function)(f, nop, **options)

    return with_nop if request.param == "nop" else memory_efficient_fusion


def agree(compiled, f, *args, leaves=None, **kwargs):
    leaves = leaves or [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    seen = []
    for function in (compiled, f):
        torch.manual_seed(1)
        result = function(*args, **kwargs)
        seen.append((result, grads(result, *leaves) if leaves and torch.is_grad_enabled() else None))
    assert_close(*seen, rtol=1e-4, atol=1e-5)


def test_each_change_is_traced_once():
    def f(x, k=1, *, flag=False):
        return (x * k).flatten() if flag else x @ x.mT / k + torch.arange(1) / 2

    def under(context, *args):
        with context:
            return check(*args)

    def check(*args, **kwargs):
        got, want = compiled(*args, **kwargs), f(*args, **kwargs)
        assert_close(got, want, equal_nan=True)
        assert (got.requires_grad, got.is_inference()) == (want.requires_grad, want.is_inference())

    def in_double():
        torch.set_default_dtype(torch.float64)
        try:
            check(x)
        finally:
            torch.set_default_dtype(torch.float32)

    compiled, x, w = memory_efficient_fusion(f), torch.randn(3, 3), leaf(3, 3)
    calls = [functools.partial(check, *args) for args in ([x], [x[:2]], [x.t()], [x.double()], [w], [x[None]])]
    calls += [functools.partial(check, x, k) for k in (2, 2.0, 3, 0.0, -0.0, float("nan"), True)]
    calls += [lambda: check(x, flag=True), lambda: check(x, k=2), in_double]
    calls += [lambda: under(torch.no_grad(), w), lambda: under(torch.inference_mode(), w)]
    for dtype in (torch.bfloat16, torch.float16):
        calls.append(lambda dtype=dtype: under(torch.autocast(x.device.type, dtype), x.round()))
    for _ in range(2):
        for call in calls:
            call()
        assert len(compiled._entries) == len(calls)


def test_dynamic_sizes_share_a_trace_within_its_guards(compile):
    def f(x, k):
        return x.sum(0) * (0.1 * x.shape[0] * 3 + k) if x.shape[0] < 8 else x.mean(0)

    compiled = compile(f, dynamic=True)
    for rows, k, count in ((3, 2, 1), (5, 4, 1), (7, 9, 1), (9, 2, 2), (12, 3, 2), (4, 5, 2)):
        x = torch.ones(rows, 2, dtype=torch.float64)
        got = compiled(x, k)
        assert len(compiled._entries) == count
        assert torch.equal(got, f(x, k))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str


def test_pytrees_and_keywords_go_in_and_out(compile):
    def f(tree, *rest, ordered, name=None):
        total = tree["a"][0] * tree["pair"].left + ordered["x"] + rest[1]
        return {"sum": [total, (None, 3, name)], "pair": Pair(rest[0], total.shape), "box": Box(total.sin(), name)}

    compiled = compile(f)
    for name in ("first", "second", "second"):
        x, y = leaf(2), leaf(2)
        args, kwargs = (
            ({"a": [x], "pair": Pair(y, "text")}, x, 2),
            {"ordered": collections.OrderedDict(x=y), "name": name},
        )
        got, want = compiled(*args, **kwargs), f(*args, **kwargs)
        assert got["pair"].left is x and type(got["pair"].right) is torch.Size and got["sum"][1] == (None, 3, name)
        assert got["box"].label == name
        assert_close(grads(got["box"].value, x, y), grads(want["box"].value, x, y))


def test_one_tensor_given_twice_is_one_object(compile):
    compiled, x, y = compile(lambda a, b: a + b if a is b else a - b), torch.ones(2), torch.ones(2)
    assert [compiled(*pair).tolist() for pair in ((x, y), (x, x), (y, x))] == [[0, 0], [2, 2], [0, 0]]


def test_closures_globals_and_attributes_are_read_on_each_call(compile, monkeypatch):
    weight, table, settings = leaf(3), {"bias": leaf(3)}, Box(torch.ones(3), "sin")

    def helper(x):
        return x * SCALE

    def f(x):
        return getattr(helper(x) * weight + table["bias"] + settings.value, settings.label)()

    compiled, x = compile(f), leaf(3)
    for step in range(6):
        agree(compiled, f, x, leaves=[x, weight, table["bias"]])
        if step == 0:
            weight = leaf(3)
        elif step == 1:
            table["bias"] = weight
        elif step == 2:
            monkeypatch.setitem(globals(), "SCALE", 3.0)
        elif step == 3:
            settings.value, settings.label = torch.randn(3), "cos"
        else:
            weight.data.add_(1)
    agree(compiled, f, weight, leaves=[weight])


def test_modules_follow_their_flags_weights_and_children(compile):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    twin, x = copy.deepcopy(model), torch.randn(6, 4)
    compiled, closure = compile(model), compile(lambda x: model(x))
    changes = [
        lambda m: m.eval(),
        lambda m: m[2].train(),
        lambda m: setattr(m[2], "p", 0.25),
        lambda m: m.train(),
        lambda m: setattr(m[3], "weight", nn.Parameter(torch.eye(4))),
        lambda m: m[0].requires_grad_(False),
        lambda m: m[1].register_forward_hook(lambda _module, _inputs, output: output * 2),
        lambda m: m.append(nn.Tanh()),
        lambda m: setattr(m[4], "forward", torch.sin),
    ]
    for at, change in enumerate([lambda m: m, *changes]):
        seen = []
        for module, function in ((model, (compiled, closure)[at % 3 == 2]), (twin, twin)):
            change(module)
            torch.manual_seed(at)
            result = function(x)
            seen.append((result, grads(result, *(p for p in module.parameters() if p.requires_grad))))
        assert_close((seen[0], model.state_dict()), (seen[1], twin.state_dict()), rtol=1e-4, atol=1e-4)
    compiled.eval()
    assert not model.training


def test_a_compiled_module_can_be_copied_pickled_and_given_other_weights():
    compiled, x = memory_efficient_fusion(nn.Linear(3, 2)), torch.randn(4, 3)
    before = compiled(x)
    for clone in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_close(clone(x), before)
        nn.init.zeros_(clone.orig_module.weight)
        assert_close((clone(x), compiled(x)), (clone.orig_module(x), before))
    weights = {"orig_module.weight": torch.ones(2, 3), "orig_module.bias": torch.zeros(2)}
    assert_close(torch.func.functional_call(compiled, weights, x), x.sum(1, keepdim=True).expand(4, 2))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("average", torch.zeros(3))
        self.first, self.ready, self.history = None, False, []
        self.this, self.that, self.queue = torch.zeros(3), torch.ones(3), []

    def forward(self, x):
        if self.first is None:
            self.first = x.clone()
        if not self.ready:
            self.total.fill_(10)
            self.ready = True
        self.total += x
        self.average = 0.5 * self.average + x
        self.history.append(x * 2)
        self.this, self.that = self.that, self.this
        return self.first + self.total + self.average + self.this * self.queue.pop()


def test_assignments_of_tensors_and_flags_happen_on_each_call(compile):
    model, twin = Stateful(), Stateful()
    compiled, total = compile(model), model.total
    for step in range(5):
        x = torch.randn(3)
        model.ready = twin.ready = step not in (0, 3)
        model.queue.append(x + 1)
        twin.queue.append(x + 1)
        assert_close((compiled(x), model.queue), (twin(x), []))
    assert model.total is total and model.ready
    assert_close((model.state_dict(), model.first, model.history), (twin.state_dict(), twin.first, twin.history))


def test_tracing_draws_nothing_and_changes_nothing():
    model, x = nn.Sequential(nn.Dropout(inplace=True), nn.BatchNorm1d(3)), torch.randn(4, 3)
    before = copy.deepcopy((torch.get_rng_state(), x, model.state_dict()))
    aot_module_simplified(model, [x], nop)
    assert_close((torch.get_rng_state(), x, model.state_dict()), before, rtol=0, atol=0)
    assert x._version == 0


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_give_every_gradient(compile, kind):
    layer, x = kind(3, 4, num_layers=2, batch_first=True), leaf(2, 2, 3)
    agree(compile(layer), layer, x, leaves=[x, *layer.parameters()])


def test_symbolic_traces_and_transforms(compile):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 1)), leaf(4, 3)
    agree(compile(torch.fx.symbolic_trace(model)), model, x, leaves=[x, *model.parameters()])
    forces = torch.func.vmap(torch.func.grad(lambda row: model(row).tanh().sum()))
    agree(compile(forces), forces, x, leaves=[x, model[0].weight])
    of_closure = compile(lambda: forces(x))
    for _ in range(2):
        x = leaf(4, 3)
        agree(of_closure, lambda: forces(x), leaves=[x])  # noqa: B023


def test_modes_around_a_call_see_its_operators():
    compiled, x = memory_efficient_fusion(lambda x: x @ x), torch.ones(4, 4)
    compiled(x)
    with FlopCounterMode(display=False) as counter:
        compiled(x)
    assert counter.get_total_flops() == 128 and "aten.mm" in make_fx(lambda x: compiled(x))(x).code


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class Masked(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return (x * weight).round(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(output[1])
        ctx.mask = output[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient, _):
        x, weight = ctx.saved_tensors
        return gradient * ctx.mask * weight, gradient * x * 5 if ctx.needs_input_grad[1] else None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


reverse = Reverse.apply


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_autograd_function_keeps_its_backward(compile, dynamic):
    weight, forward = leaf(4), vars(Reverse)["forward"]

    def f(x):
        return reverse(x, 3).sin() + x.cos() + Masked.apply(x, weight)[0] + Doubled.apply(x + 1)

    x = leaf(2, 4)
    agree(compile(f, dynamic=dynamic), f, x, leaves=[x, weight])
    assert vars(Reverse)["forward"] is forward and "__init__" not in vars(torch.autograd.function.BackwardCFunction)


def test_hooks_see_each_real_gradient(compile):
    seen, layer = [], nn.Linear(3, 3)

    def f(x):
        hidden = layer(x)
        early = hidden.sin()
        hidden.register_hook(seen.append)
        hidden.register_hook(lambda gradient: gradient * 2)
        hidden.register_hook(lambda gradient: gradient * 100).remove()
        return early + hidden.square()

    compiled = compile(f)
    for _ in range(2):
        agree(compiled, f, leaf(2, 2, 3))
    assert len(seen) == 4
    assert_close(seen[::2], seen[1::2])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * 2 if x.max().item() > 0 else x,
        lambda x: x * len(range(int(x.sum()))),
        lambda x: x if torch.equal(x, -x) else x * 2,
        lambda x: x if len(x[x > 0]) else -x,
    ],
)
def test_branching_on_a_value_names_the_line(f, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_FALLBACK", "warn")
    with pytest.raises(firesteel.Unsupported, match=rf"(?s){__file__}:{f.__code__.co_firstlineno}, .*torch\.compile"):
        memory_efficient_fusion(f)(torch.ones(3))


def seeding(x):
    torch.manual_seed(3)
    return x + torch.rand_like(x)


GENERATOR = torch.Generator().manual_seed(5)


def reseeding(x):
    return x + torch.rand(1, generator=GENERATOR.manual_seed(5), device="cpu").item()


def making_a_generator(x):
    return x + torch.rand(1, generator=torch.Generator().manual_seed(5), device="cpu").item()


def swallowing(x):
    try:
        return x * x.detach().cpu().numpy().size
    except RuntimeError:
        return x


def training(x):
    x.sin().sum().backward()
    return x * 1


def inferring(x):
    with torch.inference_mode():
        return x + 1


@pytest.mark.parametrize("f", [seeding, reseeding, making_a_generator, swallowing, training, inferring])
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_what_a_direct_trace_would_lose_happens_on_each_call(f):
    def observe(function):
        x = torch.ones(3, requires_grad=True)
        return [function(x), function(x), x.grad]

    assert_close(observe(memory_efficient_fusion(f)), observe(f))


@pytest.mark.cpu
def test_a_generator_gives_eagers_stream(compile):
    def f(x, generator):
        return x + torch.rand(3, generator=generator)

    ours, eagers, compiled, x = torch.Generator(), torch.Generator(), compile(f), torch.zeros(3)
    assert_close([compiled(x, ours) for _ in range(2)], [f(x, eagers) for _ in range(2)])


def test_a_copy_of_dynamos_graph_keeps_a_custom_backward():
    def backend(module, examples):
        return aot_module_simplified(torch.fx.GraphModule(module, copy.deepcopy(module.graph)), examples, nop)

    def f(x):
        return Reverse.apply(x * 2, 3).sin()

    agree(torch.compile(f, backend=backend, fullgraph=True), f, leaf(3))


@pytest.mark.parametrize("f", [lambda x, y: x @ y, lambda x, y: x @ getattr(y, "value", y)])
def test_a_fault_of_the_program_is_eagers_error(compile, f):
    compiled = compile(f)
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|same reduction dim"):
        compiled(torch.ones(2, 3), torch.ones(2, 3))
    assert compiled(torch.ones(2, 3), torch.ones(3, 1)).tolist() == [[3], [3]]


def test_compiled_functions_nest_and_serve_as_methods(compile):
    inner, dynamo = compile(torch.sin), torch.compile(torch.cos, backend="firesteel")

    class Owner:
        scale = 2

        @compile
        def method(self, x):
            """Its documentation."""
            return dynamo(inner(x)) * self.scale

    owner, x = Owner(), leaf(3)
    agree(owner.method, lambda x: x.sin().cos() * 2, x)
    agree(torch.compile(lambda x: inner(x + 1) * 2, backend="firesteel"), lambda x: (x + 1).sin() * 2, x)
    owner.scale = 3
    agree(owner.method, lambda x: x.sin().cos() * 3, x)
    assert (Owner.method.__name__, Owner.method.__doc__) == ("method", "Its documentation.")


def test_threads_share_a_function_while_it_is_traced():
    compiled, results = memory_efficient_fusion(lambda x: reverse(x, 2) * 3), {}

    def work(size):
        x = torch.ones(size, requires_grad=True)
        results[size] = [
            torch.autograd.grad(f(x).sum(), x)[0].mean().item() for f in (compiled, lambda x: reverse(x, 6)) * 3
        ]

    threads = [threading.Thread(target=work, args=(size,)) for size in (2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {size: [-6] * 6 for size in (2, 3, 4)}


@pytest.mark.parametrize("is_plain", [True, False])
def test_nothing_outlives_its_owner(compile, is_plain):
    model, x = nn.Linear(3, 3), leaf(2, 3)
    if not is_plain:
        model.register_forward_hook(lambda module, _args, output: output * getattr(module, "scale", 2))
    compiled = compile(model)
    F.gelu(compiled(x)).sum().backward()
    argument, weight = weakref.ref(x), weakref.ref(model.weight)
    del x
    gc.collect()
    assert argument() is None
    del model, compiled
    gc.collect()
    assert weight() is None
