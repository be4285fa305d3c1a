"""The two partitioners, for any joint FX graph. The extension chooses what each half runs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from firesteel import _compat, _core
from firesteel._budget import Budget
from firesteel._compat import pytree
from firesteel._values import NUMBERS, is_strided, leaves
from firesteel.functorch import _fx
from firesteel.functorch._compilers import config
from firesteel.functorch._cse import fx_graph_cse

# What we plan for when a size depends on data.
_GUESS = 64


def default_partition(
    joint_module: fx.GraphModule,
    _joint_inputs: Any,
    *,
    num_fwd_outputs: int,
    static_lifetime_input_indices: list[int] | None = None,
    static_lifetime_input_nodes: Any = None,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Leaves each operator where eager runs it.

    The forward returns its outputs, the saved tensors and the saved numbers. The backward takes the numbers, the
    tensors and the tangents, and returns the rest of the joint graph's outputs.
    """
    _add_values(joint_module, _joint_inputs)
    return _partition(joint_module, joint_module.graph, num_fwd_outputs, None)


def min_cut_rematerialization_partition(
    joint_module: fx.GraphModule,
    _joint_inputs: Any,
    compiler: str = "inductor",
    *,
    num_fwd_outputs: int,
    static_lifetime_input_indices: list[int] | None = None,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """As `default_partition`, but the backward computes cheap values again where that moves less memory.

    It follows `config.cse` and `config.activation_memory_budget`. `compiler` changes nothing.
    """
    fraction = Budget.now().fraction
    _add_values(joint_module, _joint_inputs)
    graph = fx_graph_cse(joint_module.graph, _what_must_agree) if config.cse else joint_module.graph
    return _partition(joint_module, graph, num_fwd_outputs, fraction)


def _what_must_agree(node: fx.Node) -> Any:
    # A value that is found again by its name has to keep it.
    return node.name if _fx.RECALLED in node.meta else (node.meta.get("recompute"), node.meta.get(_fx.OWNER))


def _add_values(module: fx.GraphModule, inputs: Any) -> None:
    """A graph from `symbolic_trace`, or one built by hand, has no fake values yet."""
    if all("val" in node.meta for node in _fx.placeholders(module.graph)):
        return
    flat = pytree.tree_leaves(inputs)
    mode = next((value.fake_mode for value in flat if isinstance(value, _compat.FakeTensor)), None)
    mode = mode or _compat.FakeTensorMode(allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(value) if type(value) in (torch.Tensor, torch.nn.Parameter) else value for value in flat]
    with mode:
        FakeTensorProp(module, mode).run(*fakes, enable_io_processing=False)


def _partition(
    module: fx.GraphModule, graph: fx.Graph, count: int, fraction: float | None
) -> tuple[fx.GraphModule, fx.GraphModule]:
    early, saved, late = _core.partition(graph, count, fraction, _bytes, _size_sources)
    results = _fx.outputs(graph)
    forward, backward = _fx.extract(*early, [*results[:count], *saved]), _fx.extract(*late, results[count:])
    return fx.GraphModule(module, forward), fx.GraphModule(module, backward)


def _size_sources(numbers: list[fx.Node], inputs: list[fx.Node]) -> list[fx.Node]:
    """The numbers that a compiler needs to make sense of the backward's symbolic sizes, such as `s0` for `2 * s0`."""
    values: list[Any] = [node.meta.get("val") for node in inputs]
    sizes = leaves([(value.shape, value.stride()) if is_strided(value) else value for value in values])
    expressions = (_compat.expression(size) for size in sizes if isinstance(size, torch.SymInt))
    wanted = {symbol for expression in expressions if not expression.is_Symbol for symbol in expression.free_symbols}
    sources: dict[Any, fx.Node] = {}
    for node in numbers:
        if isinstance(value := node.meta["val"], torch.SymInt) and _compat.expression(value) in wanted:
            sources.setdefault(_compat.expression(value), node)
    return list(sources.values())


def _bytes(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return math.prod(int(_compat.hint(size, _GUESS)) for size in value.shape) * value.dtype.itemsize
    if (meta := node.meta.get("tensor_meta")) and hasattr(meta, "dtype"):
        return int(math.prod(meta.shape) * meta.dtype.itemsize)
    return 0 if isinstance(value, NUMBERS) or node.op == "placeholder" else None
