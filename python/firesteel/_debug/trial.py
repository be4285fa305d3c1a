"""Runs a graph forward and backward on copies of its arguments, so that the real program notices nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from firesteel import _compat, _core
from firesteel._debug.copies import can_copy, copy_arguments
from firesteel._generators import generators_of, keeping_random_state
from firesteel._record.ambient import Ambient, aside
from firesteel._record.block import higher_order_name, run
from firesteel._values import is_inexact, leaves, tensors_in


@dataclass
class Outcome:
    """What a call left behind, under names such as "output 0" and "gradient of argument 1"."""

    values: dict[str, Any] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """For each tensor among the outputs and arguments, the first of those that is in the same memory."""
    errors: dict[str, Exception] = field(default_factory=dict)
    """What "forward" or "backward" raised."""


def numbers_in(value: Any) -> Tensor | None:
    """A value of an outcome, as `_core.first_difference` compares it."""
    if isinstance(value, (bool, int, float)):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu")
    if not isinstance(value, Tensor):
        return None
    dense = (value if value.layout is torch.strided else value.to_dense()).resolve_conj().resolve_neg()
    if dense.is_floating_point() and dense.element_size() == 1:
        return dense.to(torch.bfloat16)
    return torch.view_as_real(dense) if dense.is_complex() else dense


class Probe(_compat.DispatchMode):
    """Sees or alters the operators of a trial. Of one on a wrapper subclass, it sees those on the tensors inside."""

    is_in_backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_wrapped = any(hasattr(kind, "__tensor_flatten__") for kind in types)
        return NotImplemented if is_wrapped else self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def reading(self, tensor: Tensor) -> Tensor:
        """What the outcome is to hold in place of `tensor`."""
        return tensor


def why_no_trial(module: GraphModule, args: Sequence[Any]) -> str | None:
    """Names what cannot be copied, or an effect of the graph that copies of its arguments do not contain."""
    # Dynamo has traced through the `__torch_function__` of a subclass that only tags a tensor.
    with _compat.without_overrides():
        if not can_copy(args):
            return "its tensors are sparse, of a subclass without __tensor_flatten__, or under a transform from outside"
    is_alone = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_alone = is_alone and torch.distributed.get_world_size() == 1
    for inner in module.modules():
        for node in inner.graph.nodes if isinstance(inner, GraphModule) else ():
            origin = f"{getattr(node.target, '__module__', '')} {node.target}" if node.op == "call_function" else ""
            is_sharded = any(map(_compat.is_distributed, leaves(node.meta.get("example_value"))))
            if not is_alone and (is_sharded or "c10d" in origin or "torch.distributed" in origin):
                return "it communicates with other processes"
            if higher_order_name(node) == "print":
                return "it prints"
    return None


def held_by(module: GraphModule) -> dict[str, Tensor]:
    """By their names as attributes, the tensors that a graph has without taking them, such as an optimizer's state."""
    values = {str(node.target): run(node, (), {}) for node in module.graph.nodes if node.op == "get_attr"}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


@contextlib.contextmanager
def unnoticed(args: Sequence[Any] = ()) -> Iterator[None]:
    """Hides the caller's modes and hooks, and puts back the random state and the ambient settings."""
    # A wrapper may do its work in `__torch_function__`.
    functions = _compat.with_functions if any(map(_core.is_wrapper, args)) else contextlib.nullcontext
    with aside(), _compat.without_outer_saving_hooks(), keeping_random_state(args), functions():
        yield


def attempt(
    function: Callable[..., Any],
    args: Sequence[Any],
    probe: Probe | None = None,
    backward: bool = True,
    prefers_loss: bool = False,
    held: Sequence[Tensor] = (),
    lap: Callable[[], Any] = contextlib.nullcontext,
) -> Outcome:
    """Every attempt starts from the same random state, and its backward from the same random tangents.

    With `prefers_loss`, a graph that returns a loss is differentiated by that alone. The tensors `held` by
    `function` show copies of their memory meanwhile, and count as further arguments. Each pass runs inside a `lap`.
    """
    outcome = Outcome()
    with unnoticed(args), contextlib.ExitStack() as stack:
        copies, roots = copy_arguments([*args, *held])
        for at, tensor in enumerate(held, len(args)):
            copies[at] = stack.enter_context(_showing(tensor, copies[at]))
            roots.update({at: tensor} if at in roots else {})
        histories = [(copy, copy.grad_fn) for copy in tensors_in(copies)]
        try:
            with probe or lap():
                outputs = leaves(function(*copies[: len(args)]))
        except Exception as error:
            return Outcome(errors={"forward": error})
        results = {f"output {at}": output for at, output in enumerate(outputs)}
        arguments = {f"argument {at}": copy for at, copy in enumerate(copies) if isinstance(copy, Tensor)}
        outcome.values, outcome.aliases = results | arguments, _core.aliases_among(arguments | results)
        for name, value in list(outcome.values.items()) if backward else ():
            if name in outcome.aliases or _core.is_wrapper(value):
                outcome.values[f"requires_grad of {name}"] = str(value.requires_grad)
        outcome.values["random state"] = torch.cat([generator.get_state() for generator in generators_of(args)])
        written = [copy for copy, history in histories if copy.grad_fn is not history]
        ends = [end for end in tensors_in([outputs, written]) if end.requires_grad]
        if backward and ends and roots:
            try:
                _differentiate(outcome, ends, roots, probe, prefers_loss, lap)
            except Exception as error:
                outcome.errors["backward"] = error
        outcome.values = _core.without_wrappers(outcome.values)
        for name, value in outcome.values.items():
            if isinstance(value, Tensor):
                outcome.values[name] = probe.reading(value.detach()) if probe else value.detach()
    return outcome


def _differentiate(
    outcome: Outcome, ends: list[Tensor], roots: dict[int, Tensor], probe: Probe | None, prefers_loss: bool, lap: Any
) -> None:
    """Scalars get a backward of their own too, as in training. The tangents of larger outputs would drown theirs."""
    passes, losses = {"gradient": ends}, [end for end in ends if end.dim() == 0]
    if 0 < len(losses) < len(ends):
        passes = {**({} if prefers_loss else passes), "loss gradient": losses}
    Ambient.now().without_autocast().install()
    if probe:
        probe.is_in_backward = True
    for count, (name, outputs) in enumerate(passes.items(), 1):
        tangents = random_tangents(outputs)
        with probe or lap():
            gradients = torch.autograd.grad(
                outputs, list(roots.values()), tangents, retain_graph=count < len(passes), allow_unused=True
            )
        outcome.values.update(zip((f"{name} of argument {at}" for at in roots), gradients, strict=True))


@contextlib.contextmanager
def _showing(tensor: Tensor, copy: Tensor) -> Iterator[Tensor]:
    own, version = tensor.data, _compat.version_of(tensor)
    tensor.data = copy.data
    try:
        yield tensor
    finally:
        tensor.data = own
        _compat.set_version(tensor, version)


def random_tangents(ends: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu")

    def tangent(end: Tensor) -> Tensor:
        if end.layout is not torch.strided and not _core.is_wrapper(end):
            return draw(end).to(end)
        made = torch.empty_like(end)
        for part in filter(is_inexact, _core.parts_of(made).values()):
            part.copy_(draw(part))
        return made

    return list(map(tangent, ends))
