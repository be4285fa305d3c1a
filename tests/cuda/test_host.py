"""The host's part of fused dropout, of CUDA graphs and of reports, as far as CPU tensors can stand in for a GPU's."""

import contextlib
import functools
import threading
import types

import pytest
import torch
from isolation import end_if_the_gpu_is_lost
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from firesteel import _compat, _core
from firesteel._compile.compilation import Compilation, recording_state
from firesteel._debug.observer import Observer, watching
from firesteel._options import Options
from firesteel._run import dropout, replay

pytestmark = pytest.mark.cpu
CPU = torch.device("cpu")
GRAPH_BYTES = _core.Replayer.MOST_FURTHER_BYTES // 3 + 1


def test_the_dropout_trial_passes_equal_kernels_and_leaves_no_trace():
    before = torch.get_rng_state()
    assert dropout.agrees_with_eager(CPU, torch.float32, 256)
    assert torch.equal(torch.get_rng_state(), before)


def other_draws(x, probability):
    return [result.flip(0) for result in torch.native_dropout(x, probability, True)]


def other_scale(x, probability):
    y, mask = torch.native_dropout(x, probability, True)
    return y.nextafter(y * 2), mask


def other_offset(x, probability):
    results = torch.native_dropout(x, probability, True)
    torch.rand(1)
    return results


@pytest.mark.parametrize("ours", [other_draws, other_scale, other_offset])
def test_the_dropout_trial_sees_a_difference(ours, monkeypatch):
    monkeypatch.setattr(_core, "run_dropout", ours)
    assert not dropout.agrees_with_eager(CPU, torch.float32, 256)


def test_dropout_is_not_fused_untried(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert not dropout.is_exact(torch.device("cuda", 100), torch.float32)


@pytest.fixture
def captured(monkeypatch):
    """The graphs that a `Replayer` makes. Their replay runs the program on what a real one would read."""
    graphs = []

    class Graph:
        def __init__(self, run, inputs, staged, device):
            self.run, self.staged, self.addresses = run, staged, []
            run(inputs)
            graphs.append(self)

        def is_free(self):
            return True

        def replay(self, inputs):
            return self.run([self.staged[at].copy_(x) if at in self.staged else x for at, x in enumerate(inputs)])

    monkeypatch.setattr(replay, "_Graph", Graph)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: len(graphs) * GRAPH_BYTES)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(_compat, "cuda_stream", lambda device: 0)
    return graphs


@pytest.mark.parametrize(
    ("owner", "flag"),
    [
        (torch.backends.cudnn, "allow_tf32"),
        (torch.backends.cudnn, "deterministic"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    ],
    ids=["tf32", "deterministic", "reduction"],
)
def test_a_graph_is_replayed_only_under_the_flags_of_its_capture(captured, request, owner, flag):
    request.addfinalizer(functools.partial(setattr, owner, flag, getattr(owner, flag)))
    replayer, inputs = _core.Replayer(0, [], False, 0), [torch.ones(3)]
    for count in 1, 2:
        for _ in range(3):
            replayer(list, inputs, "sizes")
        assert len(captured) == count
        setattr(owner, flag, not getattr(owner, flag))


def test_a_copied_input_of_dropout_keeps_its_alignment(captured):
    replayer, memory = _core.Replayer(0, [], True, 0), torch.arange(100.0)
    for start in 1, 5, 9:
        x = memory[start : start + 6].view(2, 3).t()
        (read,) = replayer(list, [x], "sizes")
        assert (read.data_ptr() % 16, read.stride(), read.tolist()) == (4, x.stride(), x.tolist())
    assert len(captured) == 1
    assert read.data_ptr() != x.data_ptr()


def test_a_thread_does_not_capture_in_its_first_call(captured):
    replayer, inputs = _core.Replayer(0, [], False, 0), [torch.ones(3)]
    thread = threading.Thread(target=replayer, args=(list, inputs, "sizes"))
    thread.start()
    thread.join()
    for count in 0, 1:
        replayer(list, inputs, "sizes")
        assert len(captured) == count


def test_a_program_runs_without_a_graph_that_has_no_room(captured):
    replayer, x, calls = _core.Replayer(0, [], False, 0), torch.ones(3), []

    def run(inputs):
        calls.append(inputs)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return [inputs[0] + 1]

    assert [replayer(run, [x], "sizes")[0].tolist() for _ in range(3)] == [[2, 2, 2]] * 3
    assert not captured


def call_thrice(replayer, sizes, x):
    for _ in range(3):
        assert replayer(lambda inputs: [inputs[0] + 1], [x], sizes)[0].tolist() == [2]


@pytest.mark.parametrize("programs", [1, 60], ids=["one dynamic program", "a program for each length"])
def test_graphs_for_further_sizes_share_a_bound(captured, programs):
    replayers, x = [_core.Replayer(0, [], False, family=0) for _ in range(programs)], torch.ones(1)
    for length in range(60):
        call_thrice(replayers[length % programs], length, x)
    assert len(captured) == 1 + 3

    other, twin = _core.Replayer(0, [], False, family=1), _core.Replayer(0, [], False, family=0)
    for replayer, length, count in (other, 7, 5), (other, 8, 5), (twin, 0, 6):
        call_thrice(replayer, length, x)
        assert len(captured) == count

    replayers.clear()
    call_thrice(other, 9, x)
    assert len(captured) == 7


@pytest.fixture
def events(monkeypatch):
    """What a real `_Graph` asks of streams and of `CUDAGraph`, in order."""
    events = []

    class Stream:
        def __init__(self, name):
            self.name, self.cuda_stream = name, 0

        def wait_stream(self, other):
            events.append(f"{self.name} waits for {other.name}")

    class Graph:
        def capture_begin(self, capture_error_mode):
            events.append("begin")

        def capture_end(self):
            events.append("end")

        def replay(self):
            events.append("replay")

    monkeypatch.setattr(replay, "_capture_stream", lambda *_: Stream("side"))
    monkeypatch.setattr(_core, "release_cublas_workspaces", lambda stream: None)
    monkeypatch.setattr(_compat, "cuda_stream", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream("main"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for context in "device", "stream":
        monkeypatch.setattr(torch.cuda, context, contextlib.nullcontext)
    return events


def test_a_capture_is_ordered_between_the_replays_around_it(events):
    replayer, inputs = _core.Replayer(0, [], False, 0), [torch.ones(3)]
    for _ in range(2):
        replayer(lambda inputs: [inputs[0] + 1], inputs, "sizes")
    assert events == ["side waits for main", "begin", "end", "main waits for side", "replay"]


def test_a_graph_whose_output_is_held_is_not_replayed(events):
    replayer, inputs = _core.Replayer(0, [], False, 0), [torch.ones(3)]
    call = functools.partial(replayer, lambda inputs: [inputs[0] + 1], inputs, "sizes")
    held = [call()[0] for _ in range(7)]
    assert len({output.data_ptr() for output in held}) == 7
    assert (events.count("begin"), events.count("replay")) == (4, 4)
    held.clear()
    call()
    assert (events.count("begin"), events.count("replay")) == (4, 5)


def test_an_input_that_is_written_is_never_copied(captured):
    replayer, tensors = _core.Replayer(0, [0], False, 0), [torch.zeros(3) for _ in range(3)]
    for x in tensors:
        assert replayer(list, [x], "sizes")[0] is x
    assert [graph.staged for graph in captured] == [{}, {}]


def refusing_capture(events):
    def run(inputs):
        if events[-1:] == ["begin"]:
            raise RuntimeError("not under capture")
        return [inputs[0] + 1]

    return functools.partial(_core.Replayer(0, [], False, 0), run, [torch.ones(3)], "sizes")


def test_a_program_that_refuses_capture_runs_without_a_graph(events):
    call = refusing_capture(events)
    assert [call()[0].tolist() for _ in range(3)] == [[2, 2, 2]] * 3
    assert (events.count("begin"), events.count("replay")) == (1, 0)


def test_a_capture_that_cannot_end_is_an_error(events, monkeypatch):
    def capture_end(self):
        raise RuntimeError("the capture was invalidated")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", capture_end)
    call = refusing_capture(events)
    call()
    with pytest.raises(RuntimeError, match="invalidated"):
        call()


def test_a_report_lists_a_kernel_that_only_checks_positions(monkeypatch):
    gpu = types.SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda ordinal: gpu)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        x = torch.empty(5, 9, device="cuda:0")
    # Without a GPU the program is made, and then cannot be loaded.
    with watching(observer := Observer()), recording_state():
        compilation = Compilation([x], mode)
        assert compilation.record(lambda x: x.index_select(0, torch.arange(4, device=x.device))) is None
        compilation.compile(Options("error"))
    loops, target, code = _core.kernel_code(observer.taps[0].stages["program"], 0)
    assert "store" not in loops and target == "CUDA C" and "__global__" in code


def test_a_test_that_loses_the_gpu_is_named_and_is_the_last(monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    item = types.SimpleNamespace(nodeid="culprit", config=None, session=types.SimpleNamespace())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(pytest.fail.Exception, match=r"culprit.*device-side assert"):
        end_if_the_gpu_is_lost(item)
    assert "culprit" in item.session.shouldfail
