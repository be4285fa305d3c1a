"""The examples give eager's results, on pretrained weights where they use them."""

import functools

import accelerate_loop
import generate
import layers_and_optimizer
import lightning_module
import lora_trainer
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from scenarios import IS_OLD_TORCH

from firesteel import _core

pytestmark = pytest.mark.cpu


def language_model():
    """The first two layers of the real thing."""
    return transformers.AutoModelForCausalLM.from_pretrained(generate.MODEL, n_layer=2)


@pytest.fixture
def compare(monkeypatch):
    """Runs an example in eager and compiled, and gives both results."""

    def forget_accelerate():
        # Its settings are global, and the Trainer leaves some in the environment.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")

    def run(example, eager=None):
        forget_accelerate()
        expected = example(backend=eager)
        forget_accelerate()
        _core._census()
        actual = example(backend="firesteel")
        assert _core._census()[1] > 0
        return actual, expected

    yield run
    forget_accelerate()


def test_trainer_with_lora(compare, tmp_path):
    actual, expected = compare(lambda backend: lora_trainer.train(language_model(), tmp_path, backend, steps=3))
    assert len(actual) == 3
    assert actual == pytest.approx(expected, rel=1e-4)


def test_accelerate_with_checkpointing_accumulation_and_clipping(compare):
    actual, expected = compare(lambda backend: accelerate_loop.train(language_model(), backend, steps=4), eager="no")
    assert len(actual) == 4
    assert actual == pytest.approx(expected, rel=1e-4)


def test_lightning(compare):
    actual, expected = compare(functools.partial(lightning_module.train, steps=2))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_text(cache):
    model, prompts = language_model(), ["The lighthouse keeper", "Every night at ten, the lamp"]
    expected = generate.generate(model, prompts, cache, tokens=8)
    model.forward = torch.compile(model.forward, backend="firesteel")
    _core._census()
    assert generate.generate(model, prompts, cache, tokens=8) == expected
    assert 2 <= _core._census()[0] <= 3


def test_equal_layers_and_a_scheduled_optimizer_compile_once():
    expected = layers_and_optimizer.train(None, layers=3, steps=5)
    _core._census()
    assert layers_and_optimizer.train(layers=3, steps=5) == pytest.approx(expected, rel=1e-4)
    # A layer's forward and backward, and the optimizer's step. Older versions of Dynamo skip torch's own layers.
    assert _core._census()[0] == (1 if IS_OLD_TORCH else 3)
