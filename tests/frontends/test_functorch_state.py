"""A trace is reused only when all that it has read is guarded, and all that it has changed is repeated.

Each probe is source text that defines `f(x)`. It may define `change()`, which runs between calls, and `seen()`, which
gives what the calls have left behind. Probes in `PLAIN` must also stay on the direct route.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import os
import random
import textwrap
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scenarios import IS_OLD_TORCH
from torch import nn
from torch.testing import assert_close

from firesteel.functorch import _dynamo as dynamo_route
from firesteel.functorch import aot_function, aot_module, make_boxed_func, memory_efficient_fusion, nop

pytestmark = pytest.mark.cpu

NAMES = {
    **{module.__name__: module for module in (argparse, collections, dataclasses, enum, functools, itertools)},
    **{module.__name__: module for module in (math, os, random, types, torch)},
    **{"np": np, "nn": nn, "F": F, "Object": types.SimpleNamespace},
}

PLAIN = {
    "shadowed_builtin": "f = lambda x: x * max(1, 2); change = lambda: globals().update(max=min)",
    "exchanged_attribute": """
        class M(nn.Module):
            k = 2
        m = M(); m.spare = 0; f = lambda x: x * m.k
        change = lambda: (vars(m).pop('spare', None), setattr(m, 'k', 3))""",
    "exchanged_class_attribute": """
        class Base: k = 2
        class C(Base): spare = 0
        c = C(); f = lambda x: x * c.k
        change = lambda: (hasattr(C, 'spare') and delattr(C, 'spare'), setattr(C, 'k', 3))""",
    "global": "k = 2; f = lambda x: x * k; change = lambda: globals().update(k=k + 1)",
    "attribute": "o = Object(k=2); f = lambda x: x * math.pi / np.sqrt(o.k); change = lambda: setattr(o, 'k', 3)",
    "list": "ks = [1]; f = lambda x: x * sum(ks); change = lambda: ks.append(2)",
    "set": "ks = {1}; f = lambda x: x * sum(ks); change = lambda: ks.add(ks.pop() + 1)",
    "dict_order": """
        ks = collections.OrderedDict(a=1, b=2, c=3)
        f = lambda x: x * next(iter(ks.values()))
        change = lambda: ks.move_to_end(next(iter(ks)))""",
    "dict_get": "d = {}; f = lambda x: x * d.get('k', 1); change = lambda: d.update(k=5)",
    "defaults": "f = lambda x, k=1: x * k; change = lambda: setattr(f, '__defaults__', (4,))",
    "code": "f = lambda x: x + 1; change = lambda: setattr(f, '__code__', (lambda x: x * 5).__code__)",
    "function_attribute": "f = lambda x: x * f.k; f.k = 1; change = lambda: setattr(f, 'k', f.k + 1)",
    "partial": "f = functools.partial(torch.add, other=1); change = lambda: f.keywords.update(other=3)",
    "property": """
        class C:
            hidden = 1
            k = property(lambda self: self.hidden * 2)
        o = C(); f = lambda x: x * o.k; change = lambda: setattr(o, 'hidden', o.hidden + 1)""",
    "class_attribute": """
        class A: k = 1
        class B(A): pass
        o = B(); f = lambda x: x * o.k; change = lambda: setattr(B, 'k', o.k + 1)""",
    "class_swap": """
        class A: __getitem__ = lambda self, at: 1
        class B: __getitem__ = lambda self, at: 2
        o = A(); f = lambda x: x * o[0]; change = lambda: setattr(o, '__class__', B)""",
    "dataclass": """
        @dataclasses.dataclass
        class C: k: float
        o = C(1.0); f = lambda x: x * o.k; change = lambda: setattr(o, 'k', o.k + 1)""",
    "enum": """
        Kind = enum.Enum('Kind', 'A B'); o = Object(kind=Kind.A)
        f = lambda x: x.sin() if o.kind is Kind.A else x * o.kind.value
        change = lambda: setattr(o, 'kind', Kind.B)""",
    "enum_value": """
        Kind = enum.Enum('Kind', {'A': [1]}); f = lambda x: x * Kind.A.value[0]
        change = lambda: Kind.A.value.insert(0, 3)""",
    "module_global": """
        m = types.ModuleType('m'); m.k = 1
        f = lambda x: x * m.k; change = lambda: setattr(m, 'k', m.k + 1)""",
    "tensor_in_a_tuple_too": """
        o = Object(w=torch.ones(())); kept = (o.w,)
        f = lambda x: x * o.w + kept[0]; change = lambda: setattr(o, 'w', o.w + 1)""",
    "set_of_parameters": """
        m = nn.Linear(1, 1); f = lambda x: x * sum(p.detach().sum() for p in m.parameters())
        change = lambda: m.register_parameter(f'p{len(m._parameters)}', nn.Parameter(torch.ones(1)))""",
    "overridden_helper": """
        class C(nn.Conv1d): _conv_forward = lambda self, x, *_: x * ks[0]
        ks = [1]; f = C(1, 1, 1); change = lambda: ks.insert(0, ks[0] + 1)""",
    "patched_functional": """
        f = nn.SiLU(); change = lambda: patch.setattr(F, 'silu', lambda x, inplace: x * 7)""",
    "deleted_child": "f = nn.Sequential(nn.Tanh(), nn.SiLU(), nn.Tanh(), nn.GELU()); change = lambda: f.pop(0)",
    "attention_backend": """
        f = lambda x: F.scaled_dot_product_attention(*[x.view(1, 1, 3, 1)] * 3)
        after = lambda y: len(compiled._entries) if hasattr(compiled, '_entries') else 1 + bool(blocks)
        blocks = []; math_only = lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
        change = lambda: blocks.append(undo.enter_context(math_only()))""",
    "local_list": "f = lambda x: (rows := [], rows.append(x), rows.append(x * 2), torch.cat(rows))[-1]",
    "same_value_stored": """
        o = Object(flag=True); seen = lambda: o.flag
        def f(x):
            o.flag = True
            return x + 1""",
}

OTHERS = {
    "getattr": "o = Object(); f = lambda x: x * getattr(o, 'k', 1); change = lambda: setattr(o, 'k', 3)",
    "hasattr": "m = nn.ReLU(); f = lambda x: x * hasattr(m, 'k'); change = lambda: setattr(m, 'k', 3)",
    "computed_name": "o = Object(k1=1); f = lambda x: x * getattr(o, f'k{1}'); change = lambda: setattr(o, 'k1', 3)",
    "vars": "o = Object(k=1); f = lambda x: x * o.__dict__['k']; change = lambda: setattr(o, 'k', 3)",
    "except": """
        m = nn.ReLU(); change = lambda: setattr(m, 'k', 3)
        def f(x):
            try: return x * m.k
            except AttributeError: return x + 1""",
    "getattr_method": """
        class C: __getattr__ = lambda self, name: ks[0] if name == 'k' else object.__getattribute__(self, name)
        ks = [1]; o = C(); f = lambda x: x * o.k; change = lambda: ks.insert(0, 5)""",
    "slots": """
        class C: __slots__ = ('k',)
        o = C(); o.k = 1; f = lambda x: x * o.k; change = lambda: setattr(o, 'k', o.k + 1)""",
    "template": "o = Object(k=1); f = lambda x: x * len('{0.k}'.format(o)); change = lambda: setattr(o, 'k', 100)",
    "printed_namespace": "o = Object(k=1); f = lambda x: x * len(f'{o}'); change = lambda: setattr(o, 'k', 100)",
    "equal_namespaces": """
        o, p = Object(k=1), Object(k=1); f = lambda x: x * (o == p); change = lambda: setattr(o, 'k', 3)""",
    "argument_is_held": "held = x; f = lambda y: y * 2 if y is held else y * 3",
    "argument_becomes_held": """
        held = x + 1; f = lambda y: y * 2 if y is held else y * 3; change = lambda: globals().update(x=held)""",
    "argument_is_a_key": "rates = {x: 2}; f = lambda y: y * rates.get(y, 5)",
    "argument_in_a_set": "held = x; f = lambda y: y * len({y, held})",
    "list_of_tensors": "k = torch.ones(()); f = lambda x: x * torch.tensor([k, x[0], 1]); change = lambda: k.add_(1)",
    "large_list": "ks = [1] * 999; f = lambda x: x * ks[-1]; change = lambda: ks.__setitem__(-1, 3)",
    "environment": "f = lambda x: x * int(os.environ.get('PROBE', 1)); change = lambda: patch.setenv('PROBE', '3')",
    "numpy_contents": "a = np.ones(3, 'f'); f = lambda x: x * torch.from_numpy(a); change = lambda: a.fill(a[0] + 1)",
    "numpy_item": "a = np.ones(3); f = lambda x: x * float(a[0]); change = lambda: a.fill(a[0] + 1)",
    "numpy_generator": "g = np.random.default_rng(0); f = lambda x: x * float(g.random())",
    "numpy_stream": "np.random.seed(0); f = lambda x: x + torch.from_numpy(np.random.randn(3))",
    "getenv": "f = lambda x: x * int(os.getenv('PROBE', 1)); change = lambda: patch.setenv('PROBE', '3')",
    "python_generator": "g = random.Random(0); f = lambda x: x * g.random()",
    "iterator": "counter = itertools.count(); f = lambda x: x * next(counter)",
    "local_import": """
        def f(x):
            import os
            return x * len(os.environ.get('PROBE', ''))
        change = lambda: patch.setenv('PROBE', 'abc')""",
    "backends_flag": """
        f = lambda x: x * torch.backends.mkldnn.deterministic
        change = lambda: patch.setattr(torch.backends.mkldnn, 'deterministic', True)""",
    "setter": """
        def f(x):
            torch.set_float32_matmul_precision('high')
            return x + 1
        change = lambda: torch.set_float32_matmul_precision('highest')
        seen = lambda: torch.get_float32_matmul_precision() == 'high'; undo.callback(change)""",
    "seed": "f = lambda x: (torch.default_generator.manual_seed(1), x + torch.rand(3))[1]",
    "global_hook": """
        f = nn.Tanh(); hook = lambda module, args, result: result * 2 if module is f else None
        change = lambda: undo.enter_context(nn.modules.module.register_module_forward_hook(hook))""",
    "later_hook": """
        o, m = Object(), nn.Tanh(); f = lambda x: m(x) * getattr(o, 'k', 1)
        change = lambda: m.register_forward_hook(lambda module, args, result: result * 2)""",
    "tensor_attribute": "w = torch.ones(3); w.k = 1; f = lambda x: x * w.k; change = lambda: setattr(w, 'k', w.k + 1)",
    "argument_attribute": "x.k = 1; f = lambda x: x * x.k; change = lambda: setattr(x, 'k', x.k + 1)",
    "tagged_argument": """
        def f(x):
            x.tag = 5
            return x + 1
        seen = lambda: vars(x).pop('tag')""",
    "tagged_result": """
        def g(x):
            y = x + 1
            y.tag = 5
            return y
        f = g; after = lambda y: y.tag""",
    "type": "f = lambda x: x + (type(x) is torch.Tensor)",
    "parameter": "x = nn.Parameter(x); f = lambda x: x + isinstance(x, nn.Parameter)",
    "print": "f = lambda x: print('called') or x + 1; seen = lambda: len(capsys.readouterr().out)",
    "count": """
        o = Object(steps=0); seen = lambda: o.steps
        def f(x):
            o.steps += 1
            return x * o.steps""",
    "class_count": """
        class C: steps = 0
        def f(x):
            C.steps += 1
            return x * C.steps""",
    "global_count": """
        steps = 0
        def f(x):
            global steps
            steps += 1
            return x * steps""",
    "closure_count": """
        def make(steps=0):
            def f(x):
                nonlocal steps
                steps += 1
                return x * steps
            return f
        f = make()""",
    "stored_later": """
        o = Object(flag=True); seen = lambda: o.flag; change = lambda: setattr(o, 'flag', False)
        def f(x):
            o.flag = True
            return x + 1""",
    "log": "log = []; f = lambda x: log.append(len(log)) or x + 1; seen = lambda: list(log)",
    "queue": "q = collections.deque([1, 2, 3]); f = lambda x: q.rotate() or x * q[0]",
    "defaultdict": "d = collections.defaultdict(int); f = lambda x: d.update(k=d['k'] + 1) or x * d['k']",
    "dict_argument": """
        rest = [{'k': 0}]; seen = lambda: dict(rest[0])
        def f(x, d):
            d['k'] += 1
            return x * d['k']""",
    "returned_argument": "rest = [[1]]; f = lambda x, ks: (x + 1, ks); after = lambda result: result[1] is rest[0]",
    "mode_switch": "m = nn.Dropout(1.0); f = lambda x: m.train(not m.training)(x) + 1",
    "text": "f = lambda x: x * len(str(x))",
    "version": "f = lambda x: x * x._version; change = lambda: x.add_(1)",
    "leaf": """
        o = Object(w=torch.ones((), requires_grad=True)); f = lambda x: x * o.w.is_leaf
        change = lambda: setattr(o, 'w', o.w * 1)""",
    "cached": """
        g = functools.cache(lambda: torch.rand(3)); f = lambda x: x * torch.compiler.disable(lambda: g())()
        change = g.cache_clear""",
    "held_key": "w = x; f = lambda x: x * {w: 2}.get(x, 3)",
    "stream": "s = torch.Stream('cpu'); f = lambda x: (s.synchronize(), x + 1)[1]",
}
MISSED_BY_AN_OLD_DYNAMO = {"except", "environment", "getenv", "python_generator", "local_import", "class_count"}


@pytest.fixture
def observe(monkeypatch, capsys):
    def observe(source, compile):
        with contextlib.ExitStack() as undo:
            torch.manual_seed(0)
            names = {**NAMES, "__name__": __name__, "x": torch.arange(1.0, 4), "rest": [], "capsys": capsys}
            names |= {"undo": undo, "patch": undo.enter_context(monkeypatch.context())}
            names |= {"change": tuple, "seen": tuple, "after": lambda result: result}
            exec(textwrap.dedent(source), names)
            compiled, observed = names.setdefault("compiled", compile(names["f"])), []
            for changes in (False, True, True, False):
                observed.append((names["after"](compiled(names["x"], *names["rest"])), names["seen"]()))
                if changes:
                    names["change"]()
            return observed, compiled

    return observe


@pytest.mark.parametrize("name", [*PLAIN, *OTHERS])
def test_python_state(name, observe):
    if IS_OLD_TORCH and name in MISSED_BY_AN_OLD_DYNAMO:
        pytest.skip("torch.compile gets this wrong with any backend")
    source = PLAIN.get(name) or OTHERS[name]
    want, _ = observe(source, lambda f: f)
    got, compiled = observe(source, lambda f: aot_function(f, nop) if len(name) % 2 else memory_efficient_fusion(f))
    assert_close(got, want)
    assert name in OTHERS or not getattr(compiled, "_traced", compiled).uses_dynamo


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.steps = nn.Linear(2, 3), 0

    def forward(self, x, y):
        self.steps += 1
        return y * self.linear(x) * self.steps


def test_a_users_compiler_gets_each_graph_in_the_usual_order_and_without_a_limit(monkeypatch):
    def compiler(module, examples):
        shapes.append([tuple(example.shape) for example in examples])
        return make_boxed_func(module)

    monkeypatch.setattr(dynamo_route, "MOST_TRACES", 4)
    model, shapes, x, y = Counting(), [], torch.ones(4, 2), torch.ones(1)
    compiled = aot_module(model, compiler)
    for step in range(1, 11):
        assert_close(compiled(x, y), model.linear(x) * step)
    assert shapes == [[(3, 2), (3,), (4, 2), (1,)]] * 10


def test_a_users_compiler_gets_recurrent_layers_in_aten_through_dynamo():
    def compiler(module, _):
        spaces.update(getattr(node.target, "namespace", "aten") for node in module.graph.nodes)
        return make_boxed_func(module)

    layer, spaces = nn.LSTM(2, 3), set()
    compiled = aot_function(lambda x: layer(x)[0] * getattr(layer, "scale", 1), compiler, dynamic=True)
    for x in (torch.randn(2, 2, 2), torch.randn(3, 2, 2)):
        assert_close(*(torch.autograd.grad(y.sum(), layer.weight_hh_l0) for y in (compiled(x), layer(x)[0])))
    assert spaces == {"aten"}


def test_a_count_becomes_a_symbol_for_our_own_compiler():
    compiled = memory_efficient_fusion(Counting())
    for _ in range(5):
        compiled(torch.ones(4, 2), torch.ones(1))
    assert compiled._traced._captured._backend.traces.total() == 2


def test_an_integer_that_is_a_symbol_is_still_an_int():
    compiled = memory_efficient_fusion(lambda x, n: x * n if isinstance(n, int) else x, dynamic=True)
    assert [compiled(torch.ones(()), n).item() for n in (2, 3)] == [2, 3]


def test_an_integer_is_checked_in_a_trace_that_cannot_keep_it_a_symbol():
    compiled = memory_efficient_fusion(lambda x, n: x * {2: 5, 3: 7}[n], dynamic=True)
    assert [compiled(torch.ones(()), n).item() for n in (2, 3)] == [5, 7]


def test_a_compilers_exception_reaches_the_caller_through_dynamo():
    def failing(module, _):
        raise KeyError("no such kernel")

    with pytest.raises(KeyError, match="no such kernel"):
        aot_module(Counting(), failing)(torch.ones(4, 2), torch.ones(1))


def test_torch_compile_stays_on_in_other_threads_during_a_trace(monkeypatch):
    def attempt(recorder, step):
        thread = threading.Thread(target=compiled, args=(x,))
        thread.start()
        thread.join()
        return step()

    calls, x = [], torch.ones(2)
    compiled = torch.compile(torch.cos, backend=lambda module, _: lambda *args: calls.append(1) or module(*args))
    compiled(x)
    monkeypatch.setattr("firesteel._record.recorder.Recorder.attempt", attempt)
    memory_efficient_fusion(lambda x: x.sin())(x)
    assert len(calls) == 2
