"""A 6-layer BERT in inference: firesteel beside OpenVINO, ONNX Runtime and Inductor with freezing.

Every engine gets PyTorch's number of threads and its own settings for latency. The engines take turns, so that a
drift of the machine reaches them all. `pip install --group bench` brings them.
"""

import argparse
import copy
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import digits
import torch

import firesteel

Run = Callable[[], object]
SETTINGS = {
    f"{name} {batch}x{length}": (getattr(torch, name), (batch, length))
    for name in ("float32", "bfloat16")
    for batch, length in ((1, 32), (8, 128))
}
# The root-mean-square difference from eager's output, which a layer norm has scaled to 1.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2}
TURN_SECONDS = 0.12
# Long enough for the threads of the engine before to stop spinning.
REST_SECONDS = 0.05

# Both engines would report their use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


class Unsupported(Exception):
    """The engine has no kernels for this setting."""


class Encoder(torch.nn.Module):
    def __init__(self, layers: int):
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(num_hidden_layers=layers), add_pooling_layer=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids=ids).last_hidden_state


def eager(model: Encoder, ids: torch.Tensor, dtype: torch.dtype) -> Run:
    return functools.partial(copy.deepcopy(model).to(dtype), ids)


def compiled(model: Encoder, ids: torch.Tensor, dtype: torch.dtype) -> Run:
    return functools.partial(torch.compile(copy.deepcopy(model).to(dtype), backend="firesteel", dynamic=False), ids)


def exported(model: Encoder, ids: torch.Tensor, dtype: torch.dtype) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        firesteel.export(copy.deepcopy(model).to(dtype), (ids,)).save(path)
        return functools.partial(firesteel.load(path), ids)


def inductor(model: Encoder, ids: torch.Tensor, dtype: torch.dtype) -> Run:
    frozen = torch.compile(copy.deepcopy(model).to(dtype), dynamic=False)
    # Dynamo reads this setting too, so an option of the backend would not do.
    with torch._inductor.config.patch(freezing=True):
        frozen(ids)
    return functools.partial(frozen, ids)


def openvino(model: Encoder, ids: torch.Tensor, dtype: torch.dtype) -> Run:
    import openvino as ov

    core, precision = ov.Core(), "bf16" if dtype == torch.bfloat16 else "f32"
    if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise Unsupported("this processor has no bfloat16 instructions")
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
    }
    converted = ov.convert_model(torch.export.export(model, (ids,)), input=[list(ids.shape)])
    request, inputs = core.compile_model(converted, "CPU", settings).create_infer_request(), [ids.numpy()]
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def onnxruntime(model: Encoder, ids: torch.Tensor, dtype: torch.dtype) -> Run:
    import onnxruntime as ort

    if dtype == torch.bfloat16:
        raise Unsupported("its CPU provider has no bfloat16 matmul on x86-64")
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    # Its threads spin during a run, and would otherwise go on into the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (ids,), path, input_names=["ids"], verbose=False)
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {"ids": ids.numpy()}
    return lambda: session.run(None, inputs)[0]


OURS = {"firesteel": compiled, "firesteel export": exported}
RIVALS = {"eager": eager, "Inductor, frozen": inductor, "OpenVINO": openvino, "ONNX Runtime": onnxruntime}
ENGINES = OURS | RIVALS


@torch.no_grad()
def prepare(setting: str, engines: Iterable[str], layers: int = 6) -> tuple[dict[str, Run], dict[str, dict]]:
    """The engines that run the setting, and for each engine its difference from eager or why it was left out."""
    dtype, shape = SETTINGS[setting]
    torch.manual_seed(0)
    torch.compiler.reset()
    model = Encoder(layers).eval()
    ids = torch.randint(model.bert.config.vocab_size, shape)
    expected, runs, notes = eager(model, ids, dtype)().float(), {}, {}
    for name in engines:
        try:
            runs[name] = ENGINES[name](model, ids, dtype)
        except (ModuleNotFoundError, Unsupported) as reason:
            print(f"{name} is left out of {setting}: {reason}", file=sys.stderr)
            notes[name] = {"skipped": str(reason)}
            continue
        error = (torch.as_tensor(runs[name]()).float() - expected).square().mean().sqrt().item()
        if not error <= TOLERANCES[dtype]:
            raise AssertionError(f"{name} differs from eager by {error:.3g} in {setting}")
        notes[name] = {"error": error}
    return runs, notes


def turn(run: Run) -> float:
    """The median milliseconds of the calls that fit one turn, after one that wakes the threads."""
    time.sleep(REST_SECONDS)
    run()
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def take_turns(runs: dict[str, Run], rounds: int) -> dict[str, dict]:
    """Each engine's time in each round, with their median and spread."""
    times = [[turn(run) for run in runs.values()] for _ in range(rounds)]
    return {
        name: {"median_ms": statistics.median(turns), "spread_ms": digits.spread(turns), "turns_ms": turns}
        for name, turns in zip(runs, zip(*times, strict=True), strict=True)
    }


def measure(settings: Iterable[str] = SETTINGS, engines: Iterable[str] = ENGINES, rounds: int = 9) -> dict:
    """`{"settings": {setting: {"engines": {name: figures}, "speedup": x}}, "geometric_mean": x, "threads": n}`.

    A speedup is that of the quicker of our two ways over the quickest of the rivals.
    """
    results = {}
    for setting in settings:
        runs, notes = prepare(setting, engines)
        times = take_turns(runs, rounds)
        ours, rival = (min(times[name]["median_ms"] for name in side if name in times) for side in (OURS, RIVALS))
        results[setting] = {
            "engines": {name: times.get(name, {}) | note for name, note in notes.items()},
            "speedup": rival / ours,
        }
    mean = statistics.geometric_mean(result["speedup"] for result in results.values())
    return {"settings": results, "geometric_mean": mean, "threads": torch.get_num_threads()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument("--against", nargs="+", default=list(RIVALS), choices=RIVALS)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    engines = [*OURS, *args.against]
    results, lines = measure(args.k, engines, args.rounds), []
    for setting, result in results["settings"].items():
        cells = [digits.with_spread(it["turns_ms"]) if "turns_ms" in it else "" for it in result["engines"].values()]
        lines.append([setting, *cells, digits.ratio(result["speedup"], 1)])
    lines.append(["Geometric mean", *[""] * len(engines), digits.ratio(results["geometric_mean"], 1)])
    digits.print_table(["Tokens", *(f"{name}, ms" for name in engines), "Speedup over the quickest"], lines)


if __name__ == "__main__":
    main()
