"""`firesteel.export`, `firesteel.load` and `firesteel-run` against eager. `crates/firesteel` tests bad files."""

import collections
import copy
import dataclasses
import json
import os
import resource
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import firesteel

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes")

ROOT = Path(__file__).parents[2]
COMMAND = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/firesteel-run")
needs_command = pytest.mark.skipif(not COMMAND.exists(), reason="`make test` builds firesteel-run")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.firesteel"


@pytest.fixture
def reloaded(path):
    def export_and_load(*args, **kwargs):
        firesteel.export(*args, **kwargs).save(path)
        return firesteel.load(path)

    return export_and_load


def run_command(path, inputs, *options, isa=""):
    save_file({name: tensor.contiguous() for name, tensor in inputs.items()}, path.with_name("in"))
    arguments = [COMMAND, path, path.with_name("in"), "-o", path.with_name("out"), *options]
    ran = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"FIRESTEEL_ISA": isa})
    assert ran.returncode == bool(ran.stderr) and ran.stderr.count("\n") <= 1
    return ran.stderr or load_file(path.with_name("out"))


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    missing: torch.Tensor | None = None


torch.export.register_dataclass(Scores, serialized_type_name="test_export.Scores")
Pair = collections.namedtuple("Pair", "first rest")


def test_arguments_go_by_name_and_results_keep_their_structure(reloaded):
    def model(x, batch, scale=1.0, *, bias):
        y = x * scale + batch["b"][0] - batch["a"] + bias
        return {"pair": Pair(y[0], [y[1:].t(), None]), "scores": Scores(y.amax(1)), 3: (x.shape[0], "text", x)}

    x, a, b, bias = torch.randn(4, 3, 2)
    loaded = reloaded(model, (x, {"a": a, "b": [b]}, 2.5), {"bias": bias})
    got, want = loaded(batch={"b": [a], "a": b}, bias=x, x=bias), model(bias, {"a": b, "b": [a]}, 2.5, bias=x)
    assert_close(got["pair"]._asdict(), want["pair"]._asdict())
    assert_close([got["scores"].best, got["scores"]["best"], got["scores"][0]], [want["scores"].best] * 3)
    assert got["scores"].missing is None and got[3][:2] == (3, "text") and got[3][2].equal(bias)
    for error, words, call in [
        (ValueError, "scale is 3.0, and the model was exported for 2.5", lambda: loaded(x, {"a": a, "b": [b]}, 3.0)),
        (TypeError, "bias is missing", lambda: loaded(x, {"a": a, "b": [b]})),
        (TypeError, "4 positional arguments", lambda: loaded(x, {"a": a, "b": [b]}, 2.5, bias)),
        (TypeError, r"batch must have just the items \(a, b\)", lambda: loaded(x, {"a": a}, bias=bias)),
        (TypeError, "batch.b.0 is a <class 'int'>", lambda: loaded(x, {"a": a, "b": [1]}, bias=bias)),
        (ValueError, r"x is f64\[3, 2\]", lambda: loaded(x.double(), {"a": a, "b": [b]}, bias=bias)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_dynamic_sizes_hold_within_their_ranges(reloaded):
    layers = nn.Sequential(nn.Conv1d(3, 8, 3, padding=1), nn.GroupNorm(2, 8))

    def model(x, y, z):
        return layers(x).sum(2) + y[1::2, None], z.reshape(-1, 2) if z.shape[0] % 2 == 0 else z, z.shape[0] * 3

    batch = Dim("batch", min=1, max=20)
    shapes = {0: batch, 2: Dim("length", min=3)}, {0: 2 * batch + 1}, {0: Dim.AUTO}

    def inputs(*sizes):
        return torch.randn(sizes[0], 3, sizes[1]), torch.randn(2 * sizes[2] + 2)[1:], torch.randn(sizes[3], 2)[:, 0]

    loaded = reloaded(model, tuple(it.clone() for it in inputs(4, 6, 4, 8)), dynamic_shapes=shapes)
    for sizes in (1, 3, 1, 4), (20, 50, 20, 6):
        assert_close(loaded(*(given := inputs(*sizes))), model(*given))
    for sizes, words in [
        ((21, 3, 21, 4), "dimension 0 of x must be from 1 to 20"),
        ((2, 2, 2, 4), "dimension 2 of x must be at least 3"),
        ((2, 3, 3, 4), r"y is f32\[7\], and the model takes f32\[2\*s0 \+ 1\] \(s0 is 2 in dimension 0 of x\)"),
        ((2, 3, 2, 5), "only for sizes where .* is 5 in dimension 0 of z"),
    ]:
        with pytest.raises(ValueError, match=words):
            loaded(*inputs(*sizes))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(500, 8), nn.Linear(8, 500, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("total", torch.zeros(8))

    def forward(self, ids, seen):
        with torch.no_grad():
            self.total += self.embedding(ids).sum(0)
        seen[1:] += 1
        with torch.autocast(ids.device.type, torch.bfloat16):
            return self.head(self.total + torch.tensor([1.0, 2.0]).repeat(4))


def test_autocast_for_a_gpu_is_refused_and_not_replaced_by_that_of_the_cpu():
    program = torch.export.export(Stateful(), (torch.tensor([1, 7]), torch.zeros(3)))
    (region,) = (node for node in program.graph.nodes if "autocast" in str(node.target))
    region.update_arg(0, "cuda")
    with pytest.raises(firesteel.Unsupported, match="autocast for cuda"):
        firesteel.export(program)


@pytest.mark.cpu
@pytest.mark.parametrize("functional", [False, True])
def test_writes_last_and_tied_weights_are_stored_once(path, functional):
    model, ids = Stateful(), torch.tensor([1, 7])
    program = torch.export.export(model, (ids, torch.zeros(3)))
    firesteel.export(program.run_decompositions({}) if functional else program).save(path)
    ours, theirs = torch.zeros(3, 2)[:, 0], torch.zeros(3)
    for _ in range(2):
        loaded = firesteel.load(path)
        assert_close([loaded(ids, ours) for _ in range(2)], [model(ids, theirs) for _ in range(2)])
        loaded.save(path)
    assert_close(ours, theirs)
    assert_close({name: loaded.state_dict()[name] for name in model.state_dict()}, model.state_dict())
    assert len({"embedding.weight", "head.weight"} & load_file(path).keys()) == 1


def test_branches_loops_and_sizes_from_data(reloaded):
    def model(x, count):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        _, y = torch.while_loop(lambda at, y: at < count, lambda at, y: (at + 1, y * 2), (count * 0, y))
        torch._check((length := count.item()) >= 0)
        torch._check(length <= 6)
        return y[y > 1].exp(), x.narrow(0, 0, length) + 1, torch.fft.rfft(x).abs()

    loaded = reloaded(model, (torch.randn(6), torch.tensor(2)))
    for x, count in (torch.rand(6), 3), (-torch.rand(6), 1), (torch.zeros(6), 0):
        y = (x.sin() if x.sum() > 0 else x.cos()) * 2**count
        assert_close(loaded(x, torch.tensor(count)), (y[y > 1].exp(), x[:count] + 1, torch.fft.rfft(x).abs()))


class Mixed(nn.Module):
    """Each layer that has portable code of its own."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(2, 8, 3, stride=2, padding=1, groups=2, bias=False),
            nn.BatchNorm2d(8),
            nn.ConvTranspose2d(8, 4, 2, dilation=2),
            nn.Dropout(0.3),
        )
        self.lstm, self.gru = nn.LSTM(4, 6, proj_size=4, bidirectional=True), nn.GRU(8, 8, num_layers=2, dropout=0.2)
        self.rnn, self.unused = nn.RNN(8, 8, nonlinearity="relu", bias=False), nn.Linear(2, 2)

    def forward(self, x):
        x = self.rnn(self.gru(self.lstm(self.convolutions(x).flatten(2).permute(2, 0, 1))[0])[0])[0]
        heads = x.unflatten(2, (4, 2)).permute(1, 2, 0, 3)
        x = F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True)
        return {"last": x[:, :, -1], "loss": (x - 0.5).square().mean()}


def train_in_eager(model, optimizer, x, seed):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    results = model(x)
    results["loss"].backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return results


@pytest.mark.cpu
@needs_command
def test_a_training_step_runs_in_both_and_on_any_processor(path):
    model, x = Mixed(), torch.randn(3, 2, 5, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.1)
    firesteel.export(model, (x,), optimizer=optimizer, max_grad_norm=0.5, dynamic_shapes=[{0: Dim.AUTO}]).save(path)
    assert not optimizer.state
    for seed, isa in enumerate(["portable", "", None]):
        want = train_in_eager(model, optimizer, x := torch.randn(seed + 2, 2, 5, 4), seed)
        if isa is None:
            torch.manual_seed(seed)
            assert_close((loaded := firesteel.load(path))(x), want)
        else:
            assert_close(run_command(path, {"x": x}, "--save", path, "--seed", str(seed), isa=isa), want)
    assert_close({name: loaded.state_dict()[name] for name in model.state_dict()}, model.state_dict())


class Regression(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sin().mean()}


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad])
def test_an_optimizer_goes_on_from_its_state(reloaded, kind):
    model = Regression(4, 3)
    optimizer = kind([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.2}], lr=0.05)
    train_in_eager(model, optimizer, x := torch.randn(5, 4), 0)
    loaded = reloaded(model, (x,), optimizer=optimizer, max_grad_norm=0.5)
    for _ in range(3):
        assert_close(loaded(x), train_in_eager(model, optimizer, x, 0))
    assert_close(loaded.state_dict()["weight"], model.weight.detach())


def test_what_cannot_be_exported_says_why():
    model, x = Regression(4, 3), torch.randn(5, 4)
    for error, words, optimizer in [
        (firesteel.Unsupported, "RAdam branches on its state", torch.optim.RAdam(model.parameters())),
        (firesteel.Unsupported, "take one before", torch.optim.SGD(model.parameters(), momentum=0.9, dampening=0.1)),
        (ValueError, "not the model's", torch.optim.SGD(copy.deepcopy(model).parameters())),
    ]:
        with pytest.raises(error, match=words):
            firesteel.export(model, (x,), optimizer=optimizer)
    with pytest.raises(firesteel.Unsupported, match="one number that requires grad"):
        firesteel.export(plain := nn.Linear(4, 3), (x,), optimizer=torch.optim.SGD(plain.parameters()))


@pytest.mark.cpu
@needs_command
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_portable_code_takes_what_no_routine_does(path, dtype):
    def model(x, weight, vector, experts):
        volume, ends = F.conv3d(x, weight, padding=1), torch.histc(vector.float(), 2, -9, 9).cumsum(0).int()
        mask = (vector > 0).expand(8, 8).t()
        attended = F.scaled_dot_product_attention(*[volume[..., 0, :].repeat(1, 1, 4, 1)] * 3, attn_mask=mask)
        return attended, experts[0] @ vector, torch._grouped_mm(experts[1], experts.mT, ends)

    inputs = {"x": (1, 2, 2, 3, 8), "weight": (3, 2, 3, 3, 3), "vector": (8,), "experts": (2, 8, 8)}
    inputs = {name: torch.randn(sizes, dtype=dtype) / 4 for name, sizes in inputs.items()}
    if dtype is torch.float32:  # PyTorch exports a grouped product only in bfloat16.
        whole, model = model, lambda x, weight, vector, experts: whole(x, weight, vector.bfloat16(), experts.bfloat16())
    firesteel.export(model, kwargs=inputs).save(path)
    for isa in "", "portable":
        want = {f"output.{at}": result for at, result in enumerate(model(**inputs))}
        assert_close(run_command(path, inputs, isa=isa), want, atol=0.02, rtol=0.02)


@torch.library.custom_op("test_export::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_fake(torch.empty_like)


@pytest.mark.cpu
@needs_command
def test_an_operator_that_needs_libtorch_is_named(path, reloaded):
    assert_close(reloaded(lambda x: torch.linalg.inv(x), (x := torch.randn(3, 3),))(x), torch.linalg.inv(x))
    assert "aten.linalg_inv_ex.default needs PyTorch" in run_command(path, {"x": x})


def test_a_file_calls_an_unlisted_operator_only_if_it_is_trusted(path):
    with pytest.warns(UserWarning, match="test_export.triple.default"):
        firesteel.export(lambda x: triple(x) + 1, (x := torch.randn(3),)).save(path)
    with pytest.raises(firesteel.Unsupported, match=r"test_export\.triple\.default is not among"):
        firesteel.load(path)
    assert_close(firesteel.load(path, operators=["test_export.triple.default"])(x), 3 * x + 1)

    header = json.loads(path.read_bytes()[8:])
    header["__metadata__"]["crc32"] = "00000000"
    header["__metadata__"]["graph"] = 'v0: f32[3] = input; v1: f32[3] = aten.from_file.default "x", true, 3; return v1'
    text = json.dumps(header, separators=(",", ":")).encode()
    forged = len(text).to_bytes(8, "little") + text
    path.write_bytes(forged.replace(b"00000000", b"%08x" % zlib.crc32(forged)))
    with pytest.raises(firesteel.Unsupported, match=r"aten\.from_file\.default is not among"):
        firesteel.load(path)
    path.write_bytes(forged)
    with pytest.raises(ValueError, match="the file is damaged"):
        firesteel.load(path)


def test_a_save_that_fails_leaves_the_old_file(path):
    exported = firesteel.export(nn.Linear(64, 64), (torch.randn(64),))
    path.write_bytes(b"old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            exported.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


def test_the_files_of_version_1_run_on_the_device_of_their_inputs():
    kept = ROOT / "crates/firesteel/tests/version_1"
    eager = load_file(kept / "eager.safetensors", str(torch.empty(0).device))
    assert_close(firesteel.load(kept / "classifier.firesteel")(eager["wide.tokens"]), {"logits": eager["wide.logits"]})
    step = firesteel.load(kept / "step.firesteel", device=eager["wide.tokens"].device)
    losses = [step(eager["wide.tokens"], eager["wide.labels"])["loss"] for _ in range(20)]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.cpu
def test_loading_imports_no_dynamo():
    script = """import sys, torch, firesteel
assert firesteel.load(sys.argv[1])(torch.tensor([[1, 2]]))["logits"].shape == (1, 3)
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()"""
    subprocess.run(
        [sys.executable, "-c", script, ROOT / "crates/firesteel/tests/version_1/classifier.firesteel"], check=True
    )
