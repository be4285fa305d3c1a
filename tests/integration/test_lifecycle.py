"""What happens around a compiled model: it is copied, saved, resumed, forked, interrupted and reset."""

import copy
import functools
import gc
import io
import re
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from firesteel import _core

pytestmark = pytest.mark.cpu


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 1))


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def through_a_file(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_resuming_from_a_checkpoint_continues_eagers_run():
    reference = network()
    train(reference, sgd(reference), 4)

    model = network()
    model.compile(backend="firesteel")
    train(model, optimizer := sgd(model), 2)
    weights, moments, random = through_a_file((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()))
    resumed = network()
    resumed.compile(backend="firesteel")
    resumed.load_state_dict(weights)
    (optimizer := sgd(resumed)).load_state_dict(moments)
    torch.set_rng_state(random)
    train(resumed, optimizer, 2)
    torch.testing.assert_close(resumed.state_dict(), reference.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_duplicate_of_a_compiled_model_trains_apart_from_it(duplicate):
    reference, original = network(), torch.compile(network(), backend="firesteel")
    twins = []
    for model in reference, original:
        torch.manual_seed(1)
        train(model, sgd(model), 1)
        twins.append(duplicate(model))
        train(twins[-1], sgd(twins[-1]), 2)
    torch.testing.assert_close(list(original.parameters()), list(reference.parameters()))
    torch.testing.assert_close(list(twins[1].parameters()), list(twins[0].parameters()))


def test_results_are_saved_without_the_memory_around_them():
    result = torch.compile(lambda x: x.sin() + 1, backend="firesteel")(x := torch.randn(100_000))
    loaded = through_a_file(result)
    assert loaded.untyped_storage().nbytes() == x.nbytes
    torch.testing.assert_close(loaded, x.sin() + 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_loader_workers_can_call_a_compiled_function():
    def normalize(images):
        return (images - images.mean()) / images.std()

    images, compiled = torch.randn(8, 3, 96, 96), torch.compile(normalize, backend="firesteel")
    compiled(images[:2])
    loader = torch.utils.data.DataLoader(
        images,
        2,
        num_workers=2,
        multiprocessing_context="fork",
        collate_fn=lambda b: compiled(torch.stack(b)),
        timeout=60,
    )
    torch.testing.assert_close(list(loader), [normalize(batch) for batch in images.split(2)])


def test_a_selective_checkpoint_policy_gives_eagers_gradients():
    def keep_products(_context, operator, *_args, **_kwargs):
        is_product = operator is torch.ops.aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, keep_products)
    model, x = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 4)), torch.randn(16, 8)

    def loss(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts).sin().sum()

    def gradients(loss):
        torch.manual_seed(1)
        return torch.autograd.grad(loss(x), list(model.parameters()))

    torch.testing.assert_close(gradients(torch.compile(loss, backend="firesteel")), gradients(loss))


@pytest.fixture
def interruptible():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_at_call(count, work):
    """Sends Ctrl-C when `work` enters the `count`th function of ours. Whether there were that many."""

    def watch(frame, event, _arg):
        nonlocal count
        if event == "call" and frame.f_globals.get("__name__", "").startswith("firesteel."):
            count -= 1
            if count == 0:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert count > 0, "the interrupt was swallowed"
    return False


def test_ctrl_c_during_a_compile_arrives_and_leaves_nothing_behind(interruptible):
    def f(x):
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            scale = (x @ x).float().sum()
        return (x.sin().cummax(0).values * scale).sum()

    x = torch.randn(4, 4, requires_grad=True)
    expected = torch.autograd.grad(f(x), x)
    count, interrupted = 1, True
    while interrupted:
        torch.compiler.reset()
        compiled = torch.compile(f, backend="firesteel")
        interrupted = interrupt_at_call(count, lambda: torch.autograd.grad(compiled(x), x))  # noqa: B023
        assert torch.is_grad_enabled()
        assert not torch.is_autocast_enabled("cpu")
        assert type(torch.ones(1)) is torch.Tensor
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x), expected)
        count = 2 * count + 1
    assert count > 100


def test_ctrl_c_during_a_step_arrives_and_the_next_step_works(interruptible):
    @torch.library.custom_op("lifecycle::press", mutates_args=())
    def press(x: torch.Tensor) -> torch.Tensor:
        if presses:
            signal.raise_signal(presses.pop())
        return x.clone()

    press.register_fake(torch.empty_like)
    presses, x = [], torch.randn(1 << 16)
    compiled = torch.compile(lambda x: press(x.sin()).cos(), backend="firesteel")
    compiled(x)
    presses.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        compiled(x)
    torch.testing.assert_close(compiled(x), x.sin().cos())
    assert (x.requires_grad_() * 2).grad_fn is not None


def test_reset_frees_code_and_memory(monkeypatch):
    made, compile = [], _core.compile

    def noting(*args, **kwargs):
        compiled = compile(*args, **kwargs)
        made.append(weakref.ref(compiled))
        return compiled

    def f(x):
        return (x.sin() @ x).sum()

    monkeypatch.setattr(_core, "compile", noting)
    torch.compile(f, backend="firesteel")(torch.randn(1024, 1024, requires_grad=True)).backward()
    gc.collect()
    held = _core.memory_statistics()[1]
    torch.compiler.reset()
    assert _core.memory_statistics()[1] <= held - (4 << 20)
    gc.collect()
    assert [compiled() for compiled in made] == [None]


def test_accelerate_learns_the_name_with_no_import_of_firesteel(tmp_path):
    # An editable installation keeps the entry points of the day when it was made.
    settings = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    entry = re.search(r'entry-points."torch.backends"]\n(.*)', settings)[1].replace('"', "")
    (tmp_path / "hook-1.dist-info").mkdir()
    (tmp_path / "hook-1.dist-info" / "METADATA").write_text("Name: hook")
    (tmp_path / "hook-1.dist-info" / "entry_points.txt").write_text(f"[torch.backends]\n{entry}")
    script = """
import sys
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import TorchDynamoPlugin
name = launch_command_parser().parse_args(["--dynamo_backend", "firesteel", "train.py"]).dynamo_backend
assert TorchDynamoPlugin(name).to_kwargs()["backend"] == "firesteel" and "firesteel" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
