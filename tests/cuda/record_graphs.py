"""Writes the graphs of real programs that the CUDA back end is tested on without a GPU.

Each program runs on the CPU. Its forward and backward graphs are kept as text, with every tensor moved to `cuda:0`,
below comments that give the inputs which may be overwritten and the values of those that hold indices. An argument
picks the programs whose names start with it.
"""

import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask

import firesteel
from firesteel._debug.observer import Observer, watching

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "crates/cuda/tests/gpu/graphs"
sys.path.insert(0, str(ROOT / "bench"))

from workloads import WORKLOADS, function_step  # noqa: E402


class Recorder(Observer):
    def __init__(self):
        super().__init__()
        self.texts = {}

    def is_listening(self, tap):
        return True

    def stand_in(self, tap):
        graph, program = tap.stages[tap.role], tap.stages["program"]

        def run(inputs, symbols):
            self.texts.setdefault(tap, comments(program.text(), inputs) + on_gpu(graph.text()))
            return graph.stand_in(program, inputs, symbols)

        return run


def comments(program, inputs):
    reused = sorted(int(buffer) for buffer in re.findall(r"= reuse b(\d+)", program))
    lines = [["donated", *(buffer for buffer in reused if buffer < len(inputs))]]
    lines += [[f"v{at}", *x.flatten().tolist()] for at, x in enumerate(inputs) if x.dtype == torch.int64]
    return "".join(f"# {' '.join(map(str, line))}\n" for line in lines if line[1:])


def on_gpu(graph):
    graph = re.sub(r"\bcpu\b", "cuda:0", re.sub(r"  @ .*", "", graph))
    return re.sub(r": \w+\[[^]]*\](\{[^}]*\})?", r"\g<0>@cuda:0", graph)


def leaves(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def train(f, *inputs, dynamic=False):
    return function_step(firesteel.compile(f, dynamic=dynamic, fullgraph=True), *inputs)


def function_of(workload, **sizes):
    """The function that a workload compiles, with other values for the sizes that it closes over."""
    found = []
    WORKLOADS[workload].build(found.append, "cpu")
    for name, cell in zip(found[0].__code__.co_freevars, found[0].__closure__ or (), strict=True):
        cell.cell_contents = sizes[name]
    return found[0]


def adamw(shapes):
    parameters = leaves(*shapes, dtype=torch.float32)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return firesteel.compile(torch.optim.AdamW(parameters, weight_decay=0.1, foreach=True).step)


def transformer_layer():
    """Under autocast. `native_dropout` is what `F.dropout` calls on a GPU."""
    qkv, out, up, down = nn.Linear(64, 192), nn.Linear(64, 64), nn.Linear(64, 128), nn.Linear(128, 64)
    first, second = nn.LayerNorm(64), nn.LayerNorm(64)

    def dropout(x):
        return torch.native_dropout(x, 0.1, True)[0]

    def f(x, *_):
        with torch.autocast("cpu", torch.bfloat16):
            q, k, v = qkv(first(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            future = torch.ones(32, 32, dtype=torch.bool).triu(1)
            weights = (q @ k.mT * 32**-0.5).masked_fill(future, -torch.inf).float().softmax(-1)
            x = x + dropout(out((dropout(weights) @ v).transpose(1, 2).flatten(2)))
            return [x + dropout(down(F.gelu(up(second(x)))))]

    parameters = nn.ModuleList([qkv, out, up, down, first, second]).parameters()
    return train(f, *leaves((2, 32, 64), dtype=torch.float32), *parameters)


def convolution_block():
    layers = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1)).bfloat16()
    return train(lambda x, *_: [model(x)], *leaves((2, 3, 8, 8)), *model.parameters())


def padded_product():
    """About the smallest that is padded. Only the forward, since the interpreter is slow at this size."""
    operands = [x.detach() for x in leaves((640, 648), (651, 648), 651)]
    return lambda: firesteel.compile(F.linear, dynamic=False)(*operands)


def batch_norm(x, weight, bias, mean, variance):
    return [F.silu(F.batch_norm(x, mean, variance, weight, bias, training=True))]


def pooling(x):
    return [F.max_pool2d(x, 2) + F.avg_pool2d(x, 3, 2, 1)]


def resampling(x):
    return [F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 11), mode="bilinear")]


def embedding(table, positions, ids):
    return [F.embedding(ids, table, padding_idx=0) + positions]


def message_passing(h, source, target):
    score = F.leaky_relu((h[source] * h[target]).mean(-1)).exp()
    weight = score / score.new_zeros(len(h)).index_add(0, target, score)[target]
    return [torch.zeros_like(h).index_add(0, target, h[source] * weight[:, None])]


def decoding():
    """One token's projections, the norms and rotations of its heads, and the updates of its cache."""

    def rotated(x):
        first, second = F.rms_norm(x.float(), (128,), eps=1e-6).bfloat16().chunk(2, -1)
        return torch.cat([first - second, first + second], -1)

    def f(x, position, keys, values, *weights):
        query, key, value = (F.linear(x, weight).view(-1, 1, 128) for weight in weights)
        keys.index_copy_(1, position, rotated(key))
        values.index_copy_(1, position, value)
        return rotated(query)

    shapes = (1, 256), (2, 4, 128), (2, 4, 128), (512, 256), (256, 256), (256, 256)
    x, *others = (leaf.detach() for leaf in leaves(*shapes))
    return lambda: firesteel.compile(f, dynamic=False)(x, torch.tensor([2]), *others)


def float8():
    """Scales and casts to each float8 type, with overflows and subnormals, and a transposed copy of one."""
    dtypes = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz

    def f(x, codes):
        scaled = x * x * x * (x - 1) * 9000
        narrow = [scaled.to(dtype) for dtype in dtypes]
        widened = [(codes * 57 + x.abs().mul(120).to(torch.uint8)).view(dtype).float().nan_to_num() for dtype in dtypes]
        return *narrow, narrow[0].t().contiguous(), *widened

    return lambda: firesteel.compile(f, dynamic=False)(torch.rand(48, 64), torch.ones(48, 64, dtype=torch.uint8))


def residual_norm(x, residual, weight):
    return [F.layer_norm(torch.native_dropout(x, 0.1, True)[0] + residual, weight.shape, weight)]


def flex(queries, keys, features, dtype, score, *captured, late=0):
    """Two query heads share one of keys and values. Some tiles are masked whole."""
    document = torch.arange(max(queries, keys)) // 100

    def seen(b, h, q, k):
        return (k == 0) & (h == 0) | (q + late >= k) & (document[q + late] == document[k]) | (k < late // 2)

    mask = create_block_mask(seen, None, 2, queries, keys, "cpu")

    def f(q, k, v, *captured):
        modify = score and (lambda *point: score(*point, *captured))
        return [firesteel.flex_attention(q, k, v, modify, mask, scale=1 / features[0], enable_gqa=True)]

    shapes = (1, 2, queries, features[0]), (1, 1, keys, features[0]), (1, 1, keys, features[1])
    return train(f, *leaves(*shapes, dtype=dtype), *leaves(*captured, dtype=torch.float32))


def spelled(attention, dtype, bias_dtype, queries, keys):
    """Recorded with as many scores as a CPU needs to tile them, and then given these smaller lengths as hints."""
    shapes = (2, 2, 1500, 32), (2, 2, 1501, 32), (2, 2, 1501, 32)
    inputs = *leaves(*shapes, dtype=dtype), *leaves((2, 1500, 1501), dtype=bias_dtype)
    for tensor, dim in *((tensor, 2) for tensor in inputs), (inputs[3], 1):
        torch._dynamo.mark_dynamic(tensor, dim)
    step = train(lambda *inputs: [attention(*inputs)], *inputs, dynamic=None)
    step.hints = {1500: queries, 1501: keys}
    return step


def widened_attention(q, k, v, bias):
    weights = (q.float() @ k.float().mT * 0.1 + bias).softmax(-1)
    return (torch.native_dropout(weights, 0.1, True)[0] @ v.float()).to(q.dtype)


def narrow_attention(q, k, v, bias):
    return (q @ k.mT * 0.1 + bias).softmax(-1) @ v


def programs():
    """The name and the step of each."""
    f32, labels = {"dtype": torch.float32}, torch.tensor([3, 1000, -100, 0, 517, 3])
    norm, loss = function_of("bias_gelu_layernorm", width=768), function_of("cross_entropy")
    yield "bias_gelu_layernorm", train(norm, *leaves((12, 768), 768, 768, 768))
    yield "rmsnorm_swiglu", train(function_of("rmsnorm_swiglu"), *leaves((10, 512), 512))
    yield "cross_entropy", train(loss, *leaves((6, 4096)), labels)
    yield "cross_entropy_dynamic", train(loss, *leaves((6, 1001)), labels, dynamic=True)
    angles = torch.randn(2, 6, 128, dtype=torch.bfloat16).unbind()
    yield "rotary", train(function_of("rotary"), *leaves((2, 6, 4, 128), (2, 6, 2, 128)), *(x + 0 for x in angles))
    cell = function_of("lstm_cell_loop", batch=16, width=64)
    yield "lstm_cell_loop", train(cell, *leaves((2, 16, 64), (64, 256), (64, 256), 256, **f32))
    n = 32
    yield "adamw", adamw([(3 * n, n), 3 * n, (n, n), n, (4 * n, n), 4 * n, (n, 4 * n), n, n, n])
    yield "adamw_alike", adamw([4096] * 24)
    for name, workload in WORKLOADS.items():
        if workload.group == "small":
            yield name, workload.build(firesteel.compile, "cpu")
    yield "transformer_layer", transformer_layer()
    yield "residual_norm_dynamic", train(residual_norm, *leaves((9, 200), (9, 200), 200), dynamic=True)
    yield "padded_product", padded_product()
    yield "decoding", decoding()
    yield "float8", float8()
    yield "flex_capped", flex(170, 170, (64, 64), torch.bfloat16, lambda s, *_: 3 * torch.tanh(s / 3))
    yield "flex_wide", flex(130, 128, (128, 80), torch.float16, None)
    yield "flex_decoding", flex(3, 600, (32, 32), torch.bfloat16, lambda s, b, h, q, k, it: s * it[h], 2, late=597)
    yield "flex_one_stage", flex(70, 130, (80, 80), torch.float32, None)
    yield "flex_odd", flex(70, 67, (6, 19), torch.float32, lambda s, b, h, q, k, it: s + it[h] * (k - q) / 50, 2)
    yield "spelled_widened", spelled(widened_attention, torch.bfloat16, torch.float32, 70, 132)
    yield "spelled_narrow", spelled(narrow_attention, torch.bfloat16, torch.bfloat16, 66, 71)
    yield "convolution_block", convolution_block()
    statistics = torch.zeros(6), torch.ones(6)
    yield "batch_norm_dynamic", train(batch_norm, *leaves((4, 6, 35), 6, 6, **f32), *statistics, dynamic=True)
    yield "pooling", train(pooling, *leaves((2, 3, 8, 10), **f32))
    yield "resampling", train(resampling, *leaves((2, 3, 6, 8), **f32))
    yield "embedding", train(embedding, *leaves((20, 64), (12, 64), **f32), torch.randint(20, (3, 12)))
    yield (
        "message_passing",
        train(message_passing, *leaves((12, 16), **f32), *(torch.randint(12, (150,)) for _ in "st")),
    )


def main():
    torch.manual_seed(0)
    prefix = "".join(sys.argv[1:])
    for stale in FOLDER.glob(f"{prefix}*.txt"):
        stale.unlink()
    for name, step in programs():
        if not name.startswith(prefix):
            continue
        torch.compiler.reset()
        recorder = Recorder()
        with watching(recorder):
            step()
        assert recorder.texts, f"{name} was not compiled"
        for number, text in enumerate(recorder.texts.values()):
            for recorded, hint in getattr(step, "hints", {}).items():
                text = text.replace(f"!hint({recorded})", f"!hint({hint})")
            (FOLDER / f"{name}.{number}.txt").write_text(text)


if __name__ == "__main__":
    main()
