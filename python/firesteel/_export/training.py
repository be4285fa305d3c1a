"""The rest of a training step: gradients by our own autograd, and the user's optimizer on fake tensors."""

from __future__ import annotations

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat
from firesteel._core import Unsupported
from firesteel._export.program import Program
from firesteel._record.recorder import Recorder

_ONE_BY_ONE = {"foreach": False, "fused": False, "capturable": False}


class Training:
    """Adds the optimizer's state to the program's weights. The user's optimizer is left as it is."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_grad_norm: float | None, program: Program) -> None:
        if _compat.has_step_hooks(optimizer):
            raise Unsupported("an optimizer with hooks on its step cannot be exported")
        self._program, self._max_grad_norm, self._optimizer = program, max_grad_norm, object.__new__(type(optimizer))
        vars(self._optimizer).update(vars(optimizer), param_groups=[], state=defaultdict(dict))
        for at, group in enumerate(optimizer.param_groups):
            settings: dict[str, Any] = group | {key: off for key, off in _ONE_BY_ONE.items() if key in group}
            settings["params"] = []
            for real in (real for real in group["params"] if real.requires_grad):
                name, fake = program.find(real) or (None, None)
                if fake is None:
                    raise ValueError("the optimizer has a parameter that is not the model's")
                state = optimizer.state.get(real) or _compat.first_state(optimizer, settings, real)
                self._optimizer.state[fake] = self._as_weights(f"optimizer.{name}", state)
                settings["params"].append(fake.requires_grad_())
            self._optimizer.param_groups.append(self._as_weights(f"optimizer.{at}", settings))

    def _as_weights(self, prefix: str, values: dict[str, Any]) -> dict[str, Any]:
        tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        return values | {key: self._program.weight(f"{prefix}.{key}", value) for key, value in tensors.items()}

    def step(self, results: Any) -> None:
        loss = results["loss"] if isinstance(results, dict) and "loss" in results else getattr(results, "loss", None)
        loss = next(iter(_compat.pytree.tree_leaves(results)), None) if loss is None else loss
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise Unsupported("its first result, or the one named loss, must be one number that requires grad")
        # As in eager, the optimizer skips a parameter that gets no gradient.
        reached, recorder = _leaves_of(loss), Recorder.current()
        trained = {at: fake for at, fake in enumerate(self._program.fakes()) if id(fake) in reached}
        for fake in trained.values():
            fake.grad = _compat.empty_fake(self._program.mode, fake.dtype, fake.device, fake.shape, fake.stride())
        assert recorder is not None
        recorder.add_call("firesteel.gradients", [loss, list(trained)], *(fake.grad for fake in trained.values()))
        before = {fake: dict(state) for fake, state in self._optimizer.state.items()}
        with torch.no_grad():
            if self._max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(trained.values(), self._max_grad_norm, foreach=False)
            try:
                inspect.unwrap(type(self._optimizer).step)(self._optimizer)
            except _compat.data_dependence() as error:
                raise Unsupported(f"the step of {type(self._optimizer).__name__} branches on its state") from error
            for fake, state in self._optimizer.state.items():
                for key, new in state.items():
                    _carry(key, before[fake].get(key), new)


def _carry(key: str, old: Any, new: Any) -> None:
    """Makes the next step begin with what this one has left."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if new is not old:
            old.copy_(new)
    elif old is None and new is not None:
        raise Unsupported(f"the optimizer makes its state {key!r} in its first step, so take one before exporting")
    elif new != old:
        raise Unsupported(f"the optimizer's state {key!r} changes with each step, and is not a tensor")


def _leaves_of(loss: Tensor) -> set[int]:
    """The ids of the leaves in its history."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
