"""Forward and backward in train mode, at real depth: float32 on the CPU, and bfloat16 autocast on a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from workloads.registry import Compile, Step, workload


def model_step(compile: Compile, device: str, model: nn.Module, half: bool = False, **inputs: Tensor) -> Step:
    compiled = compile(model)
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    watched = [matrices[0], matrices[len(matrices) // 2], matrices[-1], vectors[0]]

    def step() -> Sequence[Tensor]:
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=half or device == "cuda"):
            loss = compiled(**inputs)["loss"]
        loss.backward()
        return [loss.detach(), *(p.grad for p in watched)]

    return step


SHALLOW = {"layers": 2, "vocab": 8192}


@workload("models", cuda=0.1, has_dropout=True, miniature=SHALLOW)
def gpt2(compile: Compile, device: str, layers: int = 12, vocab: int = 50257) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = (8, 1024) if device == "cuda" else (2, 128)
    config = GPT2Config(n_layer=layers, vocab_size=vocab, bos_token_id=0, eos_token_id=0, use_cache=False)
    ids = torch.randint(vocab, shape)
    return model_step(compile, device, GPT2LMHeadModel(config).train(), input_ids=ids, labels=ids)


@workload("models", cuda=0.1, has_dropout=True, miniature=SHALLOW)
def bert(compile: Compile, device: str, layers: int = 12, vocab: int = 30522) -> Step:
    from transformers import BertConfig, BertForMaskedLM

    shape = (16, 512) if device == "cuda" else (2, 128)
    model = BertForMaskedLM(BertConfig(num_hidden_layers=layers, vocab_size=vocab)).train()
    ids = torch.randint(vocab, shape)
    labels = ids.masked_fill(torch.rand(shape) > 0.15, -100)
    return model_step(compile, device, model, input_ids=ids, labels=labels)


@workload("models", cuda=0.1, miniature=SHALLOW)
def llama(compile: Compile, device: str, layers: int = 0, vocab: int = 0, half: bool = False) -> Step:
    """On the CPU, the sizes of SmolLM2-135M. On a GPU, 8 of TinyLlama's 22 layers."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = (8, 32000, 2048, 5632, 4) if device == "cuda" else (30, 49152, 576, 1536, 3)
    depth, words, width, hidden, key_heads = sizes
    config = LlamaConfig(
        num_hidden_layers=layers or depth,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=width // 64,
        num_key_value_heads=key_heads,
        vocab_size=vocab or words,
        use_cache=False,
    )
    ids = torch.randint(config.vocab_size, (4, 2048) if device == "cuda" else (2, 128))
    return model_step(compile, device, LlamaForCausalLM(config).train(), half, input_ids=ids, labels=ids)


@workload("models", cuda=0.1, miniature={"layers": 2})
def vit(compile: Compile, device: str, layers: int = 12) -> Step:
    from transformers import ViTConfig, ViTForImageClassification

    batch = 64 if device == "cuda" else 2
    model = ViTForImageClassification(ViTConfig(num_hidden_layers=layers, num_labels=1000)).train()
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return model_step(compile, device, model, pixel_values=images, labels=labels)


# Rounding flips ReLUs and max-pool choices, which makes the early layers' gradients noisy.
@workload("models", cpu=2e-2, cuda=0.6, miniature={"side": 112})
def resnet18(compile: Compile, device: str, side: int = 224) -> Step:
    from transformers import ResNetConfig, ResNetForImageClassification

    batch = 128 if device == "cuda" else 8
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    model = ResNetForImageClassification(config).train()
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return model_step(compile, device, model, pixel_values=images, labels=labels)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(40, 768, batch_first=True)
        self.linear = nn.Linear(768, 256)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"loss": self.linear(self.lstm(x)[0]).sigmoid().sum()}


@workload("models", cuda=0.1)
def lstm(compile: Compile, device: str) -> Step:
    return model_step(compile, device, Recurrent(), x=torch.randn(64, 50, 40))
