"""Shrinks a failing FX graph, by cutting off its end and by turning runs of its nodes into inputs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from firesteel._compat import pytree
from firesteel.functorch import _fx

Check = Callable[[fx.GraphModule, Sequence[Tensor]], Any]


def dump_state(fx_g: fx.GraphModule, inps: Sequence[Tensor]) -> None:
    """Prints a graph that still fails, and the types of its inputs."""
    types = [(tuple(arg.shape), arg.dtype, str(arg.device)) if isinstance(arg, Tensor) else arg for arg in inps]
    print(f"# A failing graph of {len(fx_g.graph.nodes)} nodes, for inputs like {types}{fx_g.code.rstrip()}\n")


@dataclass(frozen=True)
class _Selection:
    """A part of the original graph."""

    inputs: tuple[fx.Node, ...]
    body: tuple[fx.Node, ...]
    results: tuple[Any, ...]

    @property
    def size(self) -> tuple[int, int, int]:
        return len(self.body), len(self.inputs), len(self.results)


class _Values(fx.Interpreter):
    """Keeps what each node gave when it ran, whatever is written to that later."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.values: dict[fx.Node, Any] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if isinstance(result, (Tensor, int, float)):
            self.values[node] = _copy(result)
        return result


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    copy = value.detach().clone()
    if value.layout is torch.strided and copy.stride() != value.stride():
        whole = torch.empty(0, dtype=value.dtype, device=value.device).set_(value.untyped_storage().clone())
        copy = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    copy.requires_grad_(value.requires_grad)
    # The graph may write to what was no leaf.
    return copy if value.is_leaf else copy.clone()


def minifier(
    fail_f: fx.GraphModule,
    inps: Sequence[Tensor],
    module_fails: Check,
    dump_state: Callable[[fx.GraphModule, Sequence[Tensor]], None] = dump_state,
    *,
    save_dir: str | None = None,
    offload_to_disk: bool = False,
    skip_offload: bool = False,
    skip_sanity: bool = False,
    max_granularity: int | None = None,
) -> tuple[fx.GraphModule, Sequence[Tensor]]:
    """A small graph, and inputs for it, for which `module_fails` is still true.

    `dump_state` is shown each smaller graph, and `save_dir` gets the last as `graph.py` and `inputs.pt`. At most
    `max_granularity` nodes become inputs in one step. Values stay in memory, so the two offload flags change nothing.
    """
    if max_granularity is not None and (max_granularity < 1 or max_granularity & (max_granularity - 1)):
        raise RuntimeError(f"max_granularity {max_granularity} not power of two")
    recorder, inputs = _Values(fail_f), _fx.placeholders(fail_f.graph)
    given = list(inps) if len(inps) == len(inputs) else pytree.tree_leaves(list(inps))
    # If running it is what fails, the values up to there will do.
    with contextlib.suppress(Exception):
        recorder.run(*map(_copy, given), enable_io_processing=False)
    values = recorder.values | dict(zip(inputs, given, strict=False))

    def build(selection: _Selection) -> tuple[fx.GraphModule, list[Any]]:
        graph = _fx.extract(selection.inputs, selection.body, selection.results)
        return fx.GraphModule(fail_f, graph), [_copy(values[node]) for node in selection.inputs]

    if not skip_sanity and not module_fails(fail_f, list(map(_copy, inps))):
        raise RuntimeError("Input graph did not fail the tester")
    body = tuple(node for node in fail_f.graph.nodes if node.op not in ("placeholder", "output"))
    best = whole = _Selection(tuple(node for node in inputs if node in values), body, tuple(_fx.outputs(fail_f.graph)))
    tried: set[tuple[Any, ...]] = set()

    def fails(candidate: _Selection) -> bool:
        key = candidate.inputs, candidate.body, tuple(map(id, candidate.results))
        if candidate.size >= best.size or key in tried:
            return False
        tried.add(key)
        return bool(module_fails(*build(candidate)))

    widest = max_granularity or len(body)
    while smaller := next(filter(fails, _smaller(best, values, widest)), None):
        best = smaller
        dump_state(*build(best))
    module, arguments = (fail_f, list(inps)) if best is whole else build(best)
    if best is whole:
        dump_state(module, arguments)
    if save_dir is not None:
        os.makedirs(save_dir, exist_ok=True)
        with open(os.path.join(save_dir, "graph.py"), "w", encoding="utf-8") as file:
            file.write(f"import torch\n{module.code}")
        torch.save(arguments, os.path.join(save_dir, "inputs.pt"))
    return module, arguments


def _smaller(best: _Selection, values: dict[fx.Node, Any], widest: int) -> Iterator[_Selection]:
    """Candidates, the boldest first."""
    body, given = best.body, set(best.inputs)

    def select(results: Sequence[Any], inputs: set[fx.Node], kept: Sequence[fx.Node] = ()) -> _Selection:
        computed, used = _fx.ancestors([*results, *kept], inputs.__contains__)
        return _Selection(tuple(sorted(used)), tuple(sorted(computed)), tuple(results))

    yield select(best.results, given)
    step = 1 << max(min(widest, len(body)).bit_length() - 1, 0)
    while step:
        for end in range(step, len(body) + 1, step):
            last = body[end - 1]
            yield select([last], given)
            yield select([last], given, body[:end])
        for start in range(0, len(body), step):
            inputs = given | {node for node in body[start : start + step] if node in values}
            yield select(best.results, inputs)
            yield select(best.results, inputs, [node for node in body[start + step :] if not node.users])
            yield select(best.results, inputs, body[start + step :])
        for start in range(0, len(best.results), step) if len(best.results) > step else ():
            yield select(best.results[:start] + best.results[start + step :], given)
        step //= 2
