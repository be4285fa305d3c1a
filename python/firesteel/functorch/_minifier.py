"""Shrinks a failing FX graph, by turning its nodes into inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from firesteel._compat import pytree
from firesteel._debug.case import Case
from firesteel._debug.copies import copy_arguments
from firesteel._debug.shrink import shrink
from firesteel.functorch import _fx

Check = Callable[[fx.GraphModule, Sequence[Tensor]], Any]


def dump_state(fx_g: fx.GraphModule, inps: Sequence[Tensor]) -> None:
    """Prints a graph that still fails, and the types of its inputs."""
    types = [(tuple(arg.shape), arg.dtype, str(arg.device)) if isinstance(arg, Tensor) else arg for arg in inps]
    print(f"# A failing graph of {len(fx_g.graph.nodes)} nodes, for inputs like {types}{fx_g.code.rstrip()}\n")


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
    inputs = _fx.placeholders(fail_f.graph)
    whole = Case(fail_f, list(inps) if len(inps) == len(inputs) else pytree.tree_leaves(list(inps)))
    if not skip_sanity and not module_fails(fail_f, copy_arguments(inps)[0]):
        raise RuntimeError("Input graph did not fail the tester")

    def fails(case: Case) -> bool:
        if still_fails := bool(module_fails(case.module, copy_arguments(case.args)[0])):
            dump_state(case.module, copy_arguments(case.args)[0])
        return still_fails

    smallest = shrink(whole, fails, longest=max_granularity)
    arguments = list(inps) if smallest is whole else copy_arguments(smallest.args)[0]
    if smallest is whole:
        dump_state(fail_f, arguments)
    if save_dir is not None:
        Path(save_dir).mkdir(parents=True, exist_ok=True)
        Path(save_dir, "graph.py").write_text(f"import torch\n{smallest.module.code}", encoding="utf-8")
        torch.save(arguments, Path(save_dir, "inputs.pt"))
    return smallest.module, arguments
