"""Other number formats and operators."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.jobs import capped_gpt, half, language_loss, qwen, training
from workloads.registry import Compile, Step, workload


@workload("formats", cpu=None, cuda=0.1)
def packed_gpt(compile: Compile, device: str) -> Step:
    """Documents packed into one row, through flex_attention. Eager has no backward for it on the CPU."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = 4096 if device == "cuda" else 256
    document = (torch.rand(length) < 1 / 400).cumsum(0)
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (document[q] == document[k]), 1, 1, length, length, device)
    return capped_gpt(compile, device, lambda q, k, v: flex_attention(q, k, v, block_mask=mask), (1, length))


def feed_forward(device: str, layers: int = 2) -> tuple[nn.Module, int]:
    width = 4096 if device == "cuda" else 1024
    model = nn.Sequential()
    for _ in range(layers):
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        model.extend([nn.LayerNorm(width), up, nn.GELU(), down])
    return model, width


def inference(compile: Compile, f: Callable[..., Tensor], *inputs: Tensor) -> Step:
    compiled = compile(f)
    return torch.no_grad()(lambda: [compiled(*inputs)])


@workload("formats", cpu=0.1, cuda=0.1, needs="torchao")
def int8_decode(compile: Compile, device: str) -> Step:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, width = feed_forward(device, 4)
    quantize_(model.bfloat16().eval(), Int8WeightOnlyConfig())
    return inference(compile, model, torch.randn(1, width).bfloat16())


@workload("formats", cpu=0.1, cuda=0.1, needs="torchao")
def int8_prefill(compile: Compile, device: str) -> Step:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model, width = feed_forward(device)
    quantize_(model.eval(), Int8DynamicActivationInt8WeightConfig())
    return inference(compile, model, torch.randn(width // 8, width))


@workload("formats", cpu=0.1, cuda=0.1, needs="torchao")
def float8_training(compile: Compile, device: str) -> Step:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, width = feed_forward(device, 1)
    convert_to_float8_training(half(model, device), config=Float8LinearConfig(emulate=device == "cpu"))
    x = half(torch.randn(8192 if device == "cuda" else 64, width), device)
    return training(compile, device, model, lambda m, x: m(x).float().square().mean(), x, autocast=False)


@workload("formats", cpu=0.1, cuda=0.1, needs="torchao")
def nf4_adapter(compile: Compile, device: str) -> Step:
    from torchao.quantization import to_nf4
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

    width = 4096 if device == "cuda" else 1024
    weight, x = to_nf4(half(torch.randn(width, width) * 0.03, device)), half(torch.randn(width // 16, width), device)
    adapter = half(nn.Sequential(nn.Linear(width, 8), nn.Linear(8, width)), device)

    def loss(adapter: nn.Module, x: Tensor) -> Tensor:
        return linear_nf4(F.gelu(linear_nf4(x, weight) + adapter(x)), weight).float().square().mean()

    return training(compile, device, adapter, loss, x, autocast=False)


@workload("formats", cuda=3e-2)
def windowed_attention(compile: Compile, device: str) -> Step:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = 16384 if device == "cuda" else 2048
    document = torch.arange(length) // 700

    def seen(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & (q - k < 256) & (document[q] == document[k])

    mask, capped = create_block_mask(seen, None, None, length, length, device), lambda s, *_: 30 * torch.tanh(s / 30)
    return inference(
        compile, lambda q, k, v: flex_attention(q, k, v, capped, mask), *half(torch.randn(3, 1, 4, length, 64), device)
    )


@workload("formats")
def linear_recurrence(compile: Compile, device: str) -> Step:
    from torch._higher_order_ops import associative_scan

    def combine(a: Sequence[Tensor], b: Sequence[Tensor]) -> Sequence[Tensor]:
        return a[0] * b[0], a[1] * b[0] + b[1]

    def f(gate: Tensor, x: Tensor) -> Tensor:
        return associative_scan(combine, (gate.sigmoid(), x), 0, combine_mode="pointwise")[1]

    return inference(compile, f, *torch.randn(2, 4096 if device == "cuda" else 256, 8, 256))


@workload("formats", cpu=1e-3, cuda=1e-3)
def fourier_layers(compile: Compile, device: str) -> Step:
    batch, width, side, modes = (32, 64, 128, 16) if device == "cuda" else (4, 24, 64, 12)
    weights = nn.ParameterList(torch.randn(width, width, modes, modes, dtype=torch.cfloat) / width for _ in range(3))

    def loss(weights: nn.ParameterList, x: Tensor) -> Tensor:
        for weight in weights:
            spectrum = torch.fft.rfft2(x)
            kept = torch.zeros_like(spectrum)
            kept[..., :modes, :modes] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :modes, :modes], weight)
            x = F.gelu(x + torch.fft.irfft2(kept * torch.exp(-spectrum.abs() / 1e3), s=(side, side)))
        return x.square().mean()

    return training(compile, device, weights, loss, torch.randn(batch, width, side, side), autocast=False)


@workload("formats", cpu=0.1, cuda=0.1)
def bfloat16_finetune(compile: Compile, device: str) -> Step:
    model, vocab = qwen(device, use_cache=False)
    ids = torch.randint(vocab, (8, 512) if device == "cuda" else (2, 192))
    return training(compile, device, model.bfloat16().train(), language_loss, ids, autocast=False)
