"""The two partitioners, for any joint FX graph. They describe its nodes, and the extension chooses what to save."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils.checkpoint import CheckpointPolicy

from firesteel import _compat, _core
from firesteel._budget import Budget
from firesteel._compat import OpOverload, pytree
from firesteel.functorch import _fx
from firesteel.functorch._compilers import config
from firesteel.functorch._cse import fx_graph_cse

# Operators without the tag `pointwise` or `reduction` that a fusing compiler treats as such.
_MOVES = {
    *("_to_copy", "clone", "copy", "convert_element_type", "constant_pad_nd", "flip", "repeat", "tril", "triu"),
    *("full", "zeros", "ones", "arange", "iota", "scalar_tensor", "fill", "masked_fill", "lift_fresh_copy"),
    *("full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones", "empty", "empty_like"),
    *("select_scatter", "slice_scatter", "index", "gather", "gelu", "gelu_backward", "threshold_backward"),
}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "var", "std", "var_mean", "_softmax", "_log_softmax"}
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
    fraction = Budget.parse(None).fraction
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
    nodes = [node for node in graph.nodes if node.op != "output"]
    position = {node: at for at, node in enumerate(nodes)}
    results, inputs = _fx.outputs(graph), _fx.placeholders(graph)
    if not 0 <= count <= len(results):
        raise ValueError(f"firesteel: num_fwd_outputs is {count}, and the joint graph has {len(results)} outputs")
    given, gradients = results[:count], results[count:]
    early = _forward_nodes(nodes, given)
    recalled = [node for node in nodes if _fx.RECALLED in node.meta]
    kept = [node for node in nodes if _fx.must_run(node)]
    late_kept = [node for node in kept if node not in early]

    def positions(values: Sequence[Any]) -> list[int]:
        return [position[value] for value in values if isinstance(value, fx.Node)]

    described = [
        (_kind(node), positions(node.all_input_nodes), _bytes(node), node in early, _must_save(node)) for node in nodes
    ]
    demands = positions([*gradients, *recalled, *late_kept])
    saved = [nodes[at] for at in _core.choose_saved(described, positions(given), demands, fraction)]
    numbers, tensors = list(filter(_fx.is_number, saved)), [node for node in saved if not _fx.is_number(node)]
    numbers = list(dict.fromkeys([*_size_sources(nodes, early, [*saved, *filter(_fx.is_tangent, inputs)]), *numbers]))

    primals = [node for node in inputs if not _fx.is_tangent(node)]
    forward = _fx.prune(primals, [*given, *tensors, *numbers], (node for node in kept if node in early))
    backward_inputs = [*numbers, *tensors, *filter(_fx.is_tangent, inputs)]
    backward = _fx.prune(backward_inputs, gradients, late_kept, order=lambda body: _when_needed(body, early))
    return fx.GraphModule(module, forward), fx.GraphModule(module, backward)


def _forward_nodes(nodes: list[fx.Node], given: Sequence[Any]) -> set[fx.Node]:
    """Those that eager runs in the forward. Without tags, they end with the last that an output needs."""
    needed, _ = _fx.ancestors(given, lambda _: False)
    last = max((at for at, node in enumerate(nodes) if node in needed), default=-1)
    early: set[fx.Node] = set()
    late = set(filter(_fx.is_tangent, nodes))
    for at, node in enumerate(nodes):
        if node in late or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
            continue
        tag = node.meta.get(_fx.PHASE)
        is_item = node.target is operator.getitem and node.args[0] in early
        is_placed = tag in ("is_forward", "must_be_in_forward") if tag else at <= last
        if is_placed or is_item or node in needed or node.op == "placeholder" or _fx.is_number(node):
            early.add(node)
    return early


def _size_sources(nodes: list[fx.Node], early: set[fx.Node], inputs: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """The numbers that a compiler needs to make sense of the backward's symbolic sizes, such as `s0` for `2 * s0`."""
    wanted = set()
    value: Any
    for node in inputs:
        value = node.meta.get("val")
        numbers = (*value.shape, *value.stride()) if _is_strided(value) else [value]
        expressions = (_compat.expression(number) for number in numbers if isinstance(number, torch.SymInt))
        wanted |= {
            symbol for expression in expressions if not expression.is_Symbol for symbol in expression.free_symbols
        }
    for node in nodes if wanted else ():
        value = node.meta.get("val")
        if node in early and isinstance(value, torch.SymInt) and _compat.expression(value) in wanted:
            wanted.remove(_compat.expression(value))
            yield node


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _when_needed(body: Collection[fx.Node], early: set[fx.Node]) -> Iterator[fx.Node]:
    """The backward's own nodes in their order, each after whatever has to be computed again for it."""
    done: set[fx.Node] = set()
    for root in sorted(body, key=lambda node: (node in early, node)):
        missing, _ = _fx.ancestors([root], lambda node: node in done or node not in body)
        done.update(missing)
        yield from sorted(missing)


def _kind(node: fx.Node) -> str:
    if node.op == "placeholder":
        return "tangent" if _fx.is_tangent(node) else "foreign primal" if _fx.FOREIGN in node.meta else "primal"
    if node.op == "get_attr":
        return "constant"
    if _fx.has_effect(node):
        return "ordered"
    if _fx.is_number(node):
        return "number"
    overloads = _fx.overloads_of(node)
    if node.target is operator.getitem or _fx.is_view(node):
        return "view"
    if not overloads or overloads[0].namespace not in ("aten", "prims"):
        return "library"
    name = overloads[0].overloadpacket.__name__
    if name in _MOVES or any(torch.Tag.pointwise in op.tags for op in overloads):
        return "pointwise"
    is_tagged = isinstance(node.target, OpOverload) and any(tag.name == "reduction" for tag in node.target.tags)
    return "reduction" if name in _REDUCTIONS or is_tagged else "library"


def _bytes(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        sizes = (_compat.hint(size) if isinstance(size, torch.SymInt) else size for size in value.shape)
        return math.prod(_GUESS if size is None else int(size) for size in sizes) * value.dtype.itemsize
    if (meta := node.meta.get("tensor_meta")) and hasattr(meta, "dtype"):
        return int(math.prod(meta.shape) * meta.dtype.itemsize)
    return 0 if _fx.is_number(node) or node.op == "placeholder" else None


def _must_save(node: fx.Node) -> bool | None:
    policy = node.meta.get("recompute")
    if policy in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE):
        return False
    return True if policy is CheckpointPolicy.MUST_SAVE and _bytes(node) is not None else None
