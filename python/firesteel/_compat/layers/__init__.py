"""Has Dynamo trace one of a model's repeated layers, and copies that layer's nodes for the others.

The graph that results is the one that Dynamo would have made. docs/internals/layers.md says when a copy is right.
Importing this package imports Dynamo.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import exc
from torch._dynamo.code_context import code_context
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import ChainedSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable, UnspecializedNNModuleVariable, UserMethodVariable, builder
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatefulSymbolicContext

from firesteel._compat.layers.lookups import Lookups
from firesteel._compat.layers.observation import Observation
from firesteel._compat.layers.stamp import Diverged, Stamp
from firesteel._compat.layers.template import Failures, Template
from firesteel._compat.layers.variables import Call, Frame, ambient
from firesteel._compat.progress import is_serving_us

_log = logging.getLogger("firesteel")

# Below these, a guard in Python costs every call more than the compile gains. A size counts modules and parameters.
_LEAST_LAYERS, _LEAST_SIZE, _LEAST_TOTAL_SIZE = 3, 3, 30
# Layers that all differ leave the sharing to the modules inside them.
_MOST_MISSES = 3
# State that changes between calls, where Dynamo's own guards would not mind, must not compile for ever.
_MOST_GUARD_FAILURES = 2


def _failed_guards(code: CodeType) -> Failures:
    """`torch.compiler.reset()` forgets them."""
    notes: Any = code_context.get_context(code)
    failed: Failures = notes.setdefault("firesteel's failed guards", set())
    return failed


class _Layers:
    """The repeated layers of one frame, during one attempt of Dynamo's to trace it."""

    def __init__(self, output: Any, with_holes: bool) -> None:
        self.frame = Frame(output)
        self.observation: Observation | None = None
        self._with_holes = with_holes
        self._skeletons: dict[torch.nn.Module, tuple[int, int]] = {}
        self._counts: collections.Counter[int] = collections.Counter()
        self._misses: collections.Counter[Hashable] = collections.Counter()
        self._templates: dict[Hashable, list[Template]] = collections.defaultdict(list)
        self._is_stamping = False
        self._lookups = Lookups(self._observe)

    def call(self, call: Call, trace: Callable[[], Any]) -> Any:
        if self.observation or self._is_stamping or not (skeleton := self._repeated_skeleton(call)):
            return trace()
        key = skeleton, call.way, ambient(call.tx)
        if not self._templates[key] and self._misses[skeleton] >= _MOST_MISSES:
            return trace()
        for template in reversed(self._templates[key]):
            if stamp := Stamp.prepare(template, call, self.frame):
                self._misses[skeleton] = 0
                result = self._stamp(stamp)
                if template not in self._templates[key]:  # A hole has written to what the rest of the copy reads.
                    raise Diverged
                return result
        self._misses[skeleton] += 1
        if self._misses[skeleton] > _MOST_MISSES:
            return trace()
        observation, result = self._observe(call, trace)
        try:
            self._templates[key].append(Template(observation, result))
        except Exception:  # Mostly `Declined`. Whatever else it is, Dynamo can still trace each layer.
            _log.debug("%s is no template for other layers", call.layer.source.name, exc_info=True)
        return result

    def look_up(self, call: Call, trace: Callable[[], Any]) -> Any:
        return trace() if self.observation else self._lookups.look_up(call, trace)

    def _stamp(self, stamp: Stamp) -> Any:
        self._is_stamping = True
        try:
            return stamp.apply(_failed_guards(self.frame.output.root_tx.f_code))
        finally:
            self._is_stamping = False

    def _observe(self, call: Call, trace: Callable[[], Any]) -> tuple[Observation, Any]:
        self.observation = observation = Observation(call, self.frame, self._with_holes and call.layer is not None)
        try:
            with observation.watching():
                return observation, trace()
        finally:
            self.observation = None
            for variable in observation.changed():
                self._forget_readers_of(variable, is_in_hole=False)

    def note_write(self, variable: Any, name: str | None) -> None:
        self.frame.note_write(variable)
        if self.observation:
            self.observation.note_write(variable, name)
        if not self.observation or self.is_in_hole:
            self._forget_readers_of(variable, self.is_in_hole)

    @property
    def is_in_hole(self) -> bool:
        return self.observation.is_in_hole if self.observation else self._is_stamping

    def _forget_readers_of(self, variable: Any, is_in_hole: bool) -> None:
        self._lookups.note_write(variable)
        real = self.frame.value_of(variable)
        for templates in self._templates.values():
            templates[:] = [it for it in templates if not it.may_have_read(variable, real, is_in_hole)]

    def _repeated_skeleton(self, call: Call) -> int | None:
        module, source = call.layer.value, call.layer.source
        if module not in self._skeletons:
            # A function may call the layers of a container that is never called itself.
            while isinstance(source, ChainedSource) and not isinstance(
                self.frame.value_at(source), (list, tuple, dict)
            ):
                source = source.base
            holder = self.frame.value_at(source)
            siblings = holder.values() if isinstance(holder, dict) else holder if type(holder) in (list, tuple) else ()
            for sibling in (module, *siblings):
                if isinstance(sibling, torch.nn.Module):
                    self._survey(sibling)
        skeleton, size = self._skeletons[module]
        count = self._counts[skeleton]
        return skeleton if count >= _LEAST_LAYERS and size >= max(_LEAST_SIZE, _LEAST_TOTAL_SIZE / count) else None

    def _survey(self, module: torch.nn.Module) -> tuple[int, int]:
        """A hash that alike modules share, and this one's size."""
        if module not in self._skeletons:
            self._skeletons[module] = 0, 0
            children = [self._survey(child) for child in module._modules.values() if child is not None]
            shapes = (it.shape for it in module._parameters.values() if type(it) is torch.nn.Parameter)
            skeleton = hash((type(module), *children, *shapes))
            self._skeletons[module] = skeleton, 1 + len(module._parameters) + sum(size for _, size in children)
            self._counts[skeleton] += 1
        return self._skeletons[module]


class _Sharing:
    """Stands in Dynamo's way during the compile of one frame, for which Dynamo may start over several times."""

    def __init__(self) -> None:
        self._layers: _Layers | None = None
        self._is_on = self._with_holes = True

    @functools.cached_property
    def _is_ours(self) -> bool:
        return is_serving_us()

    def _of(self, output: Any) -> _Layers:
        if self._layers is None or self._layers.frame.output is not output:
            self._layers = _Layers(output, self._with_holes)
        return self._layers

    def _applies(self, output: Any) -> bool:
        is_plain = output.current_tracer is output.root_tracer and not torch._C._are_functorch_transforms_active()
        return self._is_on and is_plain and not (output.export or output.package) and self._is_ours

    def inline(
        self, trace: Callable[..., Any], tx: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
    ) -> Any:
        if len(args) != 2 or kwargs or function.get_name() != "__getattribute__" or not self._applies(tx.output):
            return trace(tx, function, args, kwargs, *rest, **options)
        call = Call(tx, None, function.get_code(), args, kwargs)
        return self._of(tx.output).look_up(call, lambda: trace(tx, function, args, kwargs, *rest, **options))

    def _call(self, call: Call, trace: Callable[[], Any]) -> Any:
        output = call.tx.output
        if not (call.layer.source and self._applies(output)):
            return trace()
        try:
            return self._of(output).call(call, trace)
        except Diverged:
            self._with_holes = False
            raise _restart(call.tx) from None

    def call_module(self, trace: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        return self._call(Call(tx, module, None, args, kwargs), lambda: trace(module, tx, args, kwargs))

    def call_checkpoint(self, trace: Callable[..., Any], operator: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        body = args[0].realize() if args else None
        layer, method = body, None
        if type(body) is UserMethodVariable:
            layer, method = vars(body).get("im_self", vars(body).get("obj")), body.get_code()
        if not isinstance(layer, UnspecializedNNModuleVariable):
            return trace(operator, tx, args, kwargs)
        call = Call(tx, layer.realize(), (operator.value, method), args[1:], kwargs)
        return self._call(call, lambda: trace(operator, tx, args, kwargs))

    def write(self, trace: Callable[..., Any], effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_on:
            self._of(effects.output_graph_weakref()).note_write(variable, args[0] if args else None)
        return trace(effects, variable, *args, **kwargs)

    def choose_sizes(self, choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Equal sizes in holes get one symbol. With one for each layer's cache, no fake operator's result is reused."""
        context = choose(*args, **kwargs)
        if not (self._layers and self._layers.is_in_hole and type(context) is StatefulSymbolicContext):
            return context
        for dim, constraint in enumerate(context.constraint_sizes):
            if context.dynamic_sizes[dim] is DimDynamic.DYNAMIC and constraint and constraint.warn_only:
                context.dynamic_sizes[dim], context.constraint_sizes[dim] = DimDynamic.DUCK, None
        return context

    def differentiate(self, trace: Callable[..., Any], variable: Any, *args: Any, **kwargs: Any) -> Any:
        """Dynamo runs a call of autograd on its fakes, and those of a copied layer have no history."""
        if self._is_on and self._layers and self._layers.frame.stamps:
            self._is_on = False
            raise _restart(self._layers.frame.output.root_tx)
        return trace(variable, *args, **kwargs)


def _restart(tx: Any) -> Exception:
    tx.speculation_log.clear()
    return exc.RestartAnalysis(restart_reason="firesteel traces each layer")


def _around(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs))


@contextlib.contextmanager
def sharing_layers(code: CodeType) -> Iterator[None]:
    """Around Dynamo's compile of a frame of `code`, which holds the lock on all compiles."""
    if "backward" in code.co_names or len(_failed_guards(code)) >= _MOST_GUARD_FAILURES:
        yield
        return
    sharing, handlers = _Sharing(), TorchInGraphFunctionVariable._get_handlers()
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (UnspecializedNNModuleVariable, "call_function", sharing.call_module),
        (CheckpointHigherOrderVariable, "_call_function", sharing.call_checkpoint),
        (InstructionTranslatorBase, "inline_user_function_return", sharing.inline),
        (builder, "_automatic_dynamic", sharing.choose_sizes),
        (SideEffects, "mutation", sharing.write),
        (SideEffects, "store_attr", sharing.write),
        (TensorVariable, "method_backward", sharing.differentiate),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(patch.object(owner, name, _around(hook, getattr(owner, name))))
        grad = torch.autograd.grad
        stack.enter_context(patch.dict(handlers, {grad: _around(sharing.differentiate, handlers[grad])}))
        yield
