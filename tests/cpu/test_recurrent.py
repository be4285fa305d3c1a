"""LSTMs, GRUs and plain recurrent layers, which stay in the graph as one operator for each layer and direction."""

import pytest
import torch
from harness import refuses
from observations import gradients, observe
from scenarios import IS_OLD_TORCH
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel import _core
from firesteel._record import recurrent_operators

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:LSTM with projections")]
FORWARD, BACKWARD = "firesteel_dense.recurrent.default", "firesteel_dense.recurrent_backward.default"
CLOSE = {"atol": 3e-5, "rtol": 1e-4}


def outcome(function, inputs, module):
    """What a caller sees of a seeded step, and the next draw."""
    torch.manual_seed(1)
    outputs = function(*inputs)
    facts, *values = observe(outputs)
    wanted = [tensor for tensor in (*inputs, *module.parameters()) if tensor.requires_grad]
    slopes = gradients(outputs, *wanted) if torch.is_grad_enabled() else ()
    layouts = [fact.partition(" version")[0] for fact in facts]
    layouts += [slope.squeeze().stride() for slope in slopes if slope is not None]
    return layouts, (values, slopes, torch.rand(3))


def check(function, inputs, module, compiled=None):
    compiled = compiled or firesteel.compile(function, fullgraph=True)
    (layouts, values), (eager_layouts, eager_values) = (outcome(f, inputs, module) for f in (compiled, function))
    assert layouts == eager_layouts
    torch.testing.assert_close(values, eager_values, **CLOSE)


@pytest.fixture
def only_our_kernels(monkeypatch):
    monkeypatch.setattr(recurrent_operators, "_layer", None)


@pytest.mark.parametrize(
    ("kind", "options", "steps", "batch"),
    [
        (nn.LSTM, {}, 7, 5),
        (nn.LSTM, {"num_layers": 3, "bidirectional": True, "batch_first": True, "dropout": 0.3}, 5, 13),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 9, "dropout": 0.3}, 6, 4),
        (nn.LSTM, {"bias": False, "proj_size": 3, "dtype": torch.float64}, 1, 1),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.3}, 9, 7),
        (nn.GRU, {"bias": False, "dtype": torch.float64}, 4, 1),
        (nn.RNN, {"num_layers": 2, "batch_first": True}, 1, 3),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}, 5, 2),
    ],
)
def test_layers_match_eager(only_our_kernels, kind, options, steps, batch):
    layer = kind(11, 83, **options)
    dtype, count = layer.weight_ih_l0.dtype, layer.num_layers * (1 + layer.bidirectional)
    x = torch.randn(*((batch, steps) if layer.batch_first else (steps, batch)), 11, dtype=dtype, requires_grad=True)
    widths = [layer.proj_size or 83, 83] if kind is nn.LSTM else [83]
    states = [torch.randn(count, batch, width, dtype=dtype, requires_grad=True) for width in widths]
    _core._census()
    check(lambda x, *states: layer(x, states if kind is nn.LSTM else states[0]), [x, *states], layer)
    calls = _core._census()[2]
    assert calls[FORWARD] == count <= calls[BACKWARD]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_one_graph_serves_every_length(isa, kind):
    embed, layer = nn.Embedding(9, 4), kind(4, 6, num_layers=2, batch_first=True, dropout=0.2)

    def function(tokens):
        return layer(embed(tokens))[0][:, -1]

    compiled, counts = firesteel.compile(function, fullgraph=True, dynamic=True), []
    for batch, steps in [(3, 5), (2, 11), (7, 60)] if isa != "portable" else [(3, 2), (5, 2)]:
        _core._census()
        check(function, [torch.randint(9, (batch, steps))], nn.ModuleList([embed, layer]), compiled)
        counts.append(_core._census()[0])
    assert isa == "portable" or counts[1:] == [0, 0]


@pytest.mark.parametrize(("units", "batch"), [(64, 24), (300, 9)])
def test_threads_share_sequences_or_steps(only_our_kernels, units, batch):
    layer, threads = nn.LSTM(5, units), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check(lambda x: layer(x)[0] * 0.1, [torch.randn(6, batch, 5)], layer)
    finally:
        torch.set_num_threads(threads)


def test_tangents_of_any_layout_and_frozen_weights(only_our_kernels):
    layer, x = nn.GRU(3, 20), torch.randn(5, 4, 3)
    layer.weight_ih_l0.requires_grad_(False)
    layer.bias_ih_l0.requires_grad_(False)
    weights = layer.weight_hh_l0, layer.bias_hh_l0
    for pick, tangent in [(0, torch.ones(()).expand(5, 4, 20)), (0, torch.randn(20, 4, 5).permute(2, 1, 0)), (1, None)]:
        outputs = [function(x)[pick] for function in (firesteel.compile(layer), layer)]
        tangent = torch.randn(1, 20, 4).mT if tangent is None else tangent
        torch.testing.assert_close(*(torch.autograd.grad(output, weights, tangent) for output in outputs), **CLOSE)


def test_an_output_may_be_overwritten_where_eager_allows_it(only_our_kernels):
    layer = nn.GRU(3, 4, batch_first=True)
    check(lambda x: layer(x)[0].relu_(), [torch.randn(2, 5, 3)], layer)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_without_a_batch(only_our_kernels, mode):
    layer = nn.LSTM(3, 40, num_layers=2, dropout=0.5).eval()
    with mode():
        x = torch.randn(6, 3)
        _core._census()
        torch.testing.assert_close(firesteel.compile(layer, fullgraph=True)(x), layer(x))
    assert _core._census()[2] == {FORWARD: 2}


def test_inside_a_checkpoint(only_our_kernels):
    layer = nn.LSTM(3, 4, num_layers=2, dropout=0.4)
    check(lambda x: checkpoint(lambda x: layer(x)[0].sin(), x, use_reentrant=False), [torch.randn(5, 2, 3)], layer)


@pytest.mark.parametrize(("kind", "options"), [(nn.LSTM, {"proj_size": 2}), (nn.GRU, {"bidirectional": True})])
def test_gradients_of_gradients(kind, options):
    layer, x = kind(3, 4, **options).double(), torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)

    def derivatives(function):
        loss, found = function(x)[0].sin().sum(), []
        for _ in range(3):
            found += torch.autograd.grad(loss, [x, *layer.parameters()], create_graph=True)
            loss = found[-1].square().sum() + found[-5].square().sum()
        return found

    torch.testing.assert_close(derivatives(firesteel.compile(layer, fullgraph=True)), derivatives(layer))


def test_batched_tangents():
    layer, x = nn.GRU(3, 4), torch.randn(3, 2, 3)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x, f=f: f(x)[0], x, vectorize=True)
        for f in (firesteel.compile(layer), layer)
    ]
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize("cell", list(recurrent_operators.GATES))
def test_the_definition_fills_the_reserve_as_the_kernels_do(cell):
    sums, is_lstm = 5 * recurrent_operators.GATES[cell], cell == "lstm"
    width = 2 if is_lstm else 5
    shapes = (4, 3, 6), (3, width), is_lstm and (3, 5), (sums, 6), (sums, width), (sums,), (sums,), is_lstm and (2, 5)
    operands = [torch.randn(shape) if shape else None for shape in shapes]

    def function(*operands):
        return recurrent_operators.recurrent(*operands, cell, True)

    torch.testing.assert_close(firesteel.compile(function, fullgraph=True)(*operands), function(*operands))


@pytest.mark.parametrize(("kind", "operator"), [(nn.GRU, torch.gru), (nn.RNN, torch.rnn_tanh)])
def test_packed_data_and_its_batch_sizes(kind, operator, only_our_kernels):
    layer = kind(3, 4, bidirectional=True)

    def packed(data, batch_sizes, state):
        return operator(data, batch_sizes, state, list(layer.parameters()), True, 1, 0.0, True, True)

    compiled = firesteel.compile(packed, fullgraph=True)
    data, state = torch.randn(7, 3, requires_grad=True), torch.randn(2, 3, 4, requires_grad=True)
    check(packed, [data, torch.tensor([3, 3, 1]), state], layer, compiled)
    for wrong in ([3, 3, 2], [3, 1, 3], [4, 2, 1], [3, 5, -1]):
        with pytest.raises(RuntimeError, match="batch_sizes of a packed sequence"):
            compiled(data, torch.tensor(wrong), state)


def test_an_lstm_on_packed_sequences(only_our_kernels):
    layer = nn.LSTM(3, 40, num_layers=2, bidirectional=True, proj_size=30, dropout=0.3)

    # Older versions of Dynamo fail on it under the settings of `firesteel.compile`.
    pad = torch.compiler.disable(pad_packed_sequence) if IS_OLD_TORCH else pad_packed_sequence

    def packed(x, lengths):
        output, state = layer(pack_padded_sequence(x.tanh(), lengths, enforce_sorted=False))
        return pad(output)[0] * 2, state

    compiled = firesteel.compile(packed)
    for lengths in ([2, 4, 1], [30, 1, 7, 30, 12, 3, 25, 9], [5]):
        x = torch.randn(max(lengths), len(lengths), 3, requires_grad=True)
        check(packed, [x, torch.tensor(lengths)], layer, compiled)
    with torch.profiler.profile() as profile:
        compiled(x, torch.tensor(lengths))
    assert "aten::lstm" not in {event.name for event in profile.events()}


def test_a_gradient_penalty_through_a_packed_sequence():
    layer, data = nn.LSTM(3, 4, bidirectional=True), torch.randn(7, 3, requires_grad=True)

    def output(data, batch_sizes):
        return layer(PackedSequence(data, batch_sizes))[0].data

    def penalty(function):
        [slope] = torch.autograd.grad(function(data, torch.tensor([3, 2, 2])).sum(), data, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [data, *layer.parameters()])

    torch.testing.assert_close(penalty(firesteel.compile(output)), penalty(output), **CLOSE)


def test_autocast_runs_in_eager():
    layer = nn.GRU(3, 4, bidirectional=True)

    def rounded(x):
        with torch.autocast("cpu"):
            return layer(x)[0] * 2

    check(rounded, [torch.randn(4, 3, 3)], layer, firesteel.compile(rounded))


def test_what_eager_refuses_is_refused():
    layer, x, state = nn.GRU(3, 4), torch.randn(5, 2, 3), torch.zeros(1, 2, 4)
    weights = list(layer.parameters())
    for args in [(x, state[:, :, :3], weights), (x, state, weights[::-1]), (x[:0], state, weights)]:

        def function(x, state, weights):
            return torch.gru(x, state, weights, True, 1, 0.0, False, False, False)

        refusal = refuses(function, *args)
        assert refusal and refuses(firesteel.compile(function), *args) == refusal


def test_an_expanded_state_and_sizes_that_change(only_our_kernels):
    layer = nn.GRU(1, 5, batch_first=True, bidirectional=True)
    layer.state = nn.Parameter(torch.randn(2, 1, 5))

    def function(x):
        return layer(x[:, 1:], layer.state.expand(-1, x.shape[0], -1))

    compiled = firesteel.compile(function, fullgraph=True)
    for batch, steps in [(2, 4), (3, 7), (4, 30)]:
        check(function, [torch.randn(batch, steps, 1, requires_grad=True)], layer, compiled)


def test_another_backend_gets_dynamos_own_treatment_of_a_layer():
    marks = []

    def other(module, _examples):
        marks.extend(key for node in module.graph.nodes for key in node.meta if "firesteel" in key)
        return module

    with torch._dynamo.config.patch(allow_rnn=True):
        torch.compile(nn.LSTM(3, 4), backend=other, fullgraph=True)(torch.randn(5, 2, 3))
    assert marks == []


def test_pytorchs_decompositions_are_its_own_outside_our_compiles(only_our_kernels):
    def modules_of_kernels():
        return {getattr(kernel, "__module__", "functools") for kernel in torch.ops.aten.lstm.input.py_kernels.values()}

    layer, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    compiled = firesteel.compile(layer)
    torch.compiler.reset()
    torch.testing.assert_close(compiled(x), layer(x), **CLOSE)
    assert all(name.startswith("torch.") for name in modules_of_kernels())
