"""torchao's quantized weights, float8 training and 8-bit optimizer compile, and agree with eager."""

import copy

import pytest
import torch
from torch import nn

from firesteel import _core

quantization = pytest.importorskip("torchao.quantization")


def network(bias=True):
    """Nothing but the matmuls may round otherwise, since a quantizer makes a last bit large."""
    return nn.Sequential(nn.Linear(64, 128, bias), nn.ReLU(), nn.Linear(128, 64, bias))


def assert_near(ours, theirs, share):
    for our, their in zip(ours, theirs, strict=True):
        assert (our.dtype, our.shape) == (their.dtype, their.shape)
        assert (our.double() - their.double()).norm() <= share * their.double().norm()
    assert _core._census()[1] > 0


def gradients(loss, model, x):
    value = loss(x)
    return value, *torch.autograd.grad(value, [x, *model.parameters()])


CONFIGS = {
    "int8 weights": lambda: quantization.Int8WeightOnlyConfig(),
    "int4 weights": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "dynamic int8": lambda: quantization.Int8DynamicActivationInt8WeightConfig(),
}


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_quantized_inference_at_several_batch_sizes(name):
    config = CONFIGS[name]()
    config.set_inductor_config = False
    quantization.quantize_(model := network().eval(), config)
    compiled = torch.compile(model, backend="firesteel", fullgraph=True)
    for rows in 24, 40, 56:
        x = torch.randn(rows, 64)
        _core._census()
        assert_near([compiled(x)], [model(x)], 1e-5)


def test_an_adapter_trains_on_nf4_weights():
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

    weight = quantization.to_nf4(torch.randn(64, 64) / 8, block_size=16, scaler_block_size=16)
    adapter, x = nn.Sequential(nn.Linear(64, 4), nn.Linear(4, 64)), torch.randn(8, 64, requires_grad=True)

    def loss(x):
        return linear_nf4((linear_nf4(x, weight) + adapter(x)).tanh(), weight).square().mean()

    compiled = torch.compile(loss, backend="firesteel", fullgraph=True)
    assert_near(gradients(compiled, adapter, x), gradients(loss, adapter, x), 1e-5)


def test_float8_training():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = convert_to_float8_training(network(bias=False), config=Float8LinearConfig(emulate=True))
    x = torch.randn(32, 64, requires_grad=True)

    def loss(x):
        return model(x).square().mean()

    compiled = torch.compile(loss, backend="firesteel", fullgraph=True)
    assert_near(gradients(compiled, model, x), gradients(loss, model, x), 1e-5)


def test_an_optimizer_with_8_bit_states():
    """It compiles its own step, and takes no backend."""
    from torchao.optim import AdamW8bit

    def train(model, **stance):
        start, optimizer = model.weight.detach().clone(), AdamW8bit(model.parameters(), lr=0.01)
        torch.manual_seed(1)
        for _ in range(3):
            model.weight.grad = torch.randn(64, 64)
            with torch.compiler.set_stance(**stance):
                optimizer.step()
        return model.weight - start, optimizer.state[model.weight]["exp_avg"].dequantize()

    model = nn.Linear(64, 64, bias=False)
    theirs = train(copy.deepcopy(model), stance="force_eager")
    _core._census()
    assert_near(train(model, force_backend="firesteel"), theirs, 1e-5)
