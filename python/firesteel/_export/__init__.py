"""`firesteel.export`: records a program of `torch.export` on fake CPU tensors, and has `crates/model` keep it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firesteel import _compat, _core
from firesteel._compile.compilation import Compilation, recording_state
from firesteel._core import ExportedModel, Unsupported
from firesteel._export.program import RECURRENT_LAYERS, Program
from firesteel._export.training import Training
from firesteel._options import check_torch_version

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def export(
    model: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    optimizer: torch.optim.Optimizer | None = None,
    max_grad_norm: float | None = None,
) -> ExportedModel:
    """A model's program and a copy of its weights, to `save` as one file that runs without the model's code.

    `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`, whose result may stand for all four. With
    an `optimizer`, each call is a training step on the model's loss, with gradients clipped to `max_grad_norm`.
    """
    check_torch_version()
    if max_grad_norm is not None and optimizer is None:
        raise TypeError("max_grad_norm needs an optimizer")
    program = Program(_exported_program(model, args, kwargs, dynamic_shapes))
    training = Training(optimizer, max_grad_norm, program) if optimizer else None
    structures = []

    def run(*_fakes: Any) -> list[Any]:
        with torch.set_grad_enabled(training is not None):
            results = program.run()
        structure, leaves = _core.structure_of(results)
        structures.append(structure)
        leaves = [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        if training:
            training.step(results)
        return leaves + _compat.guards_of(program.mode)

    with recording_state(), _compat.taking_guards(program.mode):
        compilation = Compilation(program.fakes(), program.mode)
        if obstacle := compilation.record(run):
            raise Unsupported(f"the model cannot be exported: {obstacle.cause}\n  {obstacle.line}") from obstacle.cause
        trace, literals = compilation.derived_trace(), compilation.literals
    # `Dim.AUTO` too begins at 2, and PyTorch lets a call go below that.
    asks_for_two = any(getattr(dim, "min", None) == 2 for dim in _compat.pytree.tree_leaves(dynamic_shapes))
    return _core.export(
        trace,
        weights=[*((f"literal.{at}", literal) for at, literal in enumerate(literals)), *program.weights.items()],
        literals=len(literals),
        tied=program.tied,
        arguments=program.arguments,
        results=structures[0],
        ranges=[(at, dim, low if low != 2 or asks_for_two else 0, high) for at, dim, low, high in program.ranges],
    )


def _exported_program(model: Any, args: Sequence[Any], kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, torch.export.ExportedProgram):
        if dynamic_shapes is not None:
            raise TypeError("an ExportedProgram has its dynamic shapes already")
        return model
    if not callable(model) or not isinstance(args, (tuple, list)):
        raise TypeError("export takes a module or a function and a tuple of its arguments, or an ExportedProgram")
    if not isinstance(model, torch.nn.Module):
        function, model = model, torch.nn.Module()
        model.forward = function
    # PyTorch's own decompositions take a step at a time, which fixes the length of a sequence.
    with _compat.decomposing(RECURRENT_LAYERS):
        return torch.export.export(model, tuple(args), kwargs, dynamic_shapes=dynamic_shapes, strict=False)
