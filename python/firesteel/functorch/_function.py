"""A function that is traced when it is called, and traced again whenever a call differs in what a trace has read.

A plain function is traced directly, and a call that some trace fits never enters Python: see
`crates/bindings/src/functorch/dispatch.rs`. Once a direct trace cannot hold a call, Dynamo takes all that no trace fits.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from firesteel import _compat, _core
from firesteel._budget import Budget
from firesteel._compile.compilation import Compilation, check_plain, recording_state
from firesteel._compile.fallback import Fallback
from firesteel._compile.sharing import describe_sharing, share_storages
from firesteel._compile.variants import flip_signs, signs_of
from firesteel._core import Unsupported
from firesteel._options import Options, check_torch_version
from firesteel._record.ambient import autocast_state
from firesteel._record.recorder import Recorder
from firesteel._record.scalars import SYMBOLIC
from firesteel._record.trace import Slot, tensors_in
from firesteel.functorch._compilers import Compilers, raising_failures
from firesteel.functorch._delegate import Delegate
from firesteel.functorch._dynamo import MOST_TRACES, Captured
from firesteel.functorch._fakes import QuickArguments, undisturbed
from firesteel.functorch._state import NotPlain, State
from firesteel.functorch._ties import has_descendants, unless_descended
from firesteel.functorch._tracer import ReadsData, Tracer
from firesteel.functorch._trees import Arguments, Description, Results

_log = logging.getLogger("firesteel")
_MOST_LAYOUTS = 4096


class TracedFunction(_core.Dispatcher):
    def __init__(
        self,
        function: Callable[..., Any],
        compilers: Callable[[], Compilers | None],
        dynamic: bool = False,
        weights: Callable[[], Sequence[Tensor]] = tuple,
        static: int = 0,
    ) -> None:
        """`compilers` gives `None` where firesteel's own will do. `weights` are the first inputs of each graph.

        The first `static` arguments keep their sizes under `dynamic`.
        """
        check_torch_version()
        if not callable(function):
            raise TypeError(f"firesteel: expected a function or a module to compile, and got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.function, self.compilers, self.weights = function, compilers, weights
        self.dynamic, self.static = dynamic, static
        self.fullgraph = False
        """Whether a graph break is an error."""
        self._captured: Captured | None = None
        self._refusals: list[tuple[_core.Entry, Fallback]] = []
        self._fallback: Fallback | None = None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedFunction:
        return self

    def __reduce__(self) -> str:
        """Like a function, it is pickled by its name."""
        return str(getattr(self, "__qualname__", "<unnamed>"))

    @property
    def firesteel_traces(self) -> Callable[..., Any]:
        """What `firesteel.explain` compiles in its place."""
        return self.function

    @property
    def uses_dynamo(self) -> bool:
        return self._captured is not None

    def prepare(self, *args: Any) -> None:
        """Compiles a plain function for such arguments, which may be fake, and runs nothing."""
        call = _Call(self, tuple(map(_real_like, args)), {})
        if trace := next(call.traces(), None):
            self._entries.insert(0, trace.entry)
        elif isinstance(call.failure, ReadsData):
            raise Unsupported(str(call.failure))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call that no entry has taken."""
        is_watched = _compat.current_mode() or None in _compat.function_modes()
        # Modes and transforms, an enclosing trace among them, have to see each operator.
        if is_watched or _compat.under_transform():
            return self.function(*args, **kwargs)
        if self._captured:
            return self._captured(args, kwargs)
        for entry, fallback in self._refusals:
            if entry.attempt(args, kwargs):
                return fallback(args, kwargs)
        call = _Call(self, args, kwargs)
        for trace in call.traces():
            self._entries.insert(0, trace.entry)
            del self._entries[MOST_TRACES:]
            if results := trace.entry.attempt(args, kwargs):
                return results[0]
            with contextlib.suppress(ValueError):
                self._entries.remove(trace.entry)
        if isinstance(call.failure, ReadsData):
            raise Unsupported(str(call.failure))
        if isinstance(call.failure, Unsupported):
            _log.info("capturing %s with Dynamo: %s", getattr(self, "__name__", "a module"), call.failure)
            self._captured = Captured(self.function, self.compilers, self.dynamic, self.weights, self.fullgraph)
            return self._captured(args, kwargs)
        # What is left is eager's to refuse, such as a write to an inference tensor.
        cause = call.failure or RuntimeError("no trace accepts these arguments")
        function = self.function
        fallback = Fallback(lambda args, kwargs: function(*args, **kwargs), cause, Options.parse(), self._fallback)
        self._fallback = fallback
        self._refusals = [(call.refusal(), fallback), *self._refusals[: MOST_TRACES - 1]]
        return fallback(args, kwargs)


class _Call:
    """The attempts to compile for one call, from the most general trace to the most special."""

    def __init__(self, owner: TracedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.owner, self._args, self._kwargs = owner, args, kwargs
        self.failure: Exception | None = None
        self._last: _Trace | None = None

    def traces(self) -> Iterator[_Trace]:
        kinds = ["dynamic"] * self.owner.dynamic + ["separate", "exact"]
        if any(any(signs) for signs in signs_of(Arguments(self._args, self._kwargs, False).leaves)):
            kinds = ["exact"]
        for kind in kinds:
            if trace := raising_failures(self.trace, kind):
                yield trace
            elif isinstance(self.failure, NotPlain) or (kind != "dynamic" and self._last and self._last.is_refused):
                return

    def trace(self, kind: str) -> _Trace | None:
        self._last = trace = _Trace(self.owner, Arguments(self._args, self._kwargs, kind == "dynamic"), kind)
        try:
            trace.compile()
        except Exception as error:
            self.failure = error
            return None
        self.failure = None
        return trace

    def refusal(self) -> _core.Entry:
        """An entry that does nothing, and takes the calls that would fail as this one has."""
        assert self._last is not None
        leaves = self._last.leaves
        expected = _kinds(leaves)
        return self._last.make_entry(lambda *flat: () if _kinds(flat) == expected else NotImplemented, ("constant", 0))


class _Trace:
    """`kind` is "dynamic" for symbolic sizes, "separate" for fixed ones, or "exact" for how memory is shared too."""

    def __init__(self, owner: TracedFunction, arguments: Arguments, kind: str) -> None:
        self._owner, self._arguments, self._kind = owner, arguments, kind
        self.leaves = list(arguments.leaves)
        """The real arguments of the recording: those of the call, and then the tensors that it has come upon."""
        self.is_refused = False
        """Whether it has failed for a reason that no other kind of trace escapes."""
        self._fakes: dict[int, Tensor] = {}
        self._read: set[int] = set()
        self._ambient = _ambient()
        self._result: Description = ()

    def compile(self) -> None:
        exact, compilers = self._kind == "exact", self._owner.compilers()
        check_plain(self.leaves)
        with recording_state():
            self._state = state = State([self._owner.function, *self._arguments.objects], self._arguments.classes)
            state.check_tensors(self.leaves, state.names)
            if self._kind == "dynamic" and state.reaches(isinstance) and state.reaches(int, float):
                raise NotPlain("it may ask for the type of a number that is a symbol")
            if state.reaches(torch.autocast, torch.cpu.amp.autocast, torch.cuda.amp.autocast):
                self._ambient.append(_answer(autocast_state, autocast_state()))
            self._made = QuickArguments()
            for at, leaf in enumerate(self.leaves):
                self._add_fake(leaf, self._kind == "dynamic" and at >= self._owner.static)
            record = functools.partial(self._record, compilers)
            with undisturbed(), state.unchanged():
                compilation = Compilation(record, self._made.fakes, self._made.mode)
            signs = signs_of(self.leaves)
            extras = share_storages(compilation, flip_signs(self.leaves, signs)) if exact else []
            delegate = functools.partial(Delegate, compilers, weights=self._weights()) if compilers else None
            compiled = compilation.compile(check_overlap=not exact, budget=Budget.parse(None), delegate=delegate)
            if self._kind == "dynamic":
                compiled = _Guarded(compiled, self._made.guard(), len(self._arguments.leaves))
        if exact:
            compiled = functools.partial(_call_exact, compiled, _sharing(self.leaves), signs, extras)
        if self._differentiated:
            if has_descendants(self.leaves, self._differentiated):
                self.is_refused = True
                raise Unsupported("autograd.grad through the history of an argument is not traced")
            compiled = functools.partial(unless_descended, compiled, self._differentiated)
        self.entry = self.make_entry(self._aliases.restoring(compiled), self._result)

    def make_entry(self, function: Callable[..., Any], result: Description) -> _core.Entry:
        arguments = self._arguments
        if not isinstance(function, _core.Compiled):
            # The caller may be under `torch.compile`, which would take up any Python frame.
            function = torch.compiler.disable(function.__call__)  # type: ignore[operator]
        guards = self._state.guards(self._read, self.leaves, len(arguments.leaves))
        return _core.Entry(arguments.positional, arguments.keywords, self._ambient + guards, function, result)

    def _add_fake(self, leaf: Any, is_dynamic: bool) -> None:
        if not isinstance(leaf, Tensor):
            self._made.add_symbol(leaf) if is_dynamic else self._made.fakes.append(leaf)
        elif self._kind == "exact":
            self._made.add_with_base(flip_signs([leaf], signs_of([leaf]))[0])
        elif self._kind == "separate":
            self._made.add_fixed(leaf)
        else:
            is_dynamic &= not isinstance(leaf, nn.Parameter)
            self._made.add_tensor(leaf, set(range(leaf.dim() if is_dynamic else 0)))

    def _as_seen(self, leaf: Any, fake: Any) -> Any:
        """The program gets a lazily conjugated or negated argument as a view of a plain one."""
        return flip_signs([fake], signs_of([leaf]))[0] if self._kind == "exact" else fake

    def _record(self, compilers: Compilers | None, *fakes: Any) -> list[Any]:
        recorder = Recorder.current()
        assert recorder is not None
        seen = [self._as_seen(leaf, fake) for leaf, fake in zip(self.leaves, fakes, strict=True)]
        self._fakes = {id(leaf): fake for leaf, fake in zip(self.leaves, seen, strict=True)}
        tracer = Tracer(recorder, functools.partial(self._capture, recorder), compilers is None)
        # Under a transform, a real tensor may reach the recorder inside a wrapper that no mode opens.
        recorder.capture = functools.partial(self._capture, recorder)  # type: ignore[method-assign]
        tracer.lift(list(self._owner.weights()))
        args, kwargs = self._arguments.rebuild(seen)
        results = Results(self._state.known, tracer.lift)
        try:
            returned = tracer.run(lambda: self._owner.function(*args, **kwargs))
            self._result = results.describe(returned)
            self._arguments.check_copies(results.made)
            self._state.check_tensors([*seen, *results.leaves], self._state.stored)
            outputs = tracer.finish(results.leaves, list(self._fakes.values()))
        finally:
            self.is_refused = tracer.has_refused
        if tracer.reads_standing and self._kind != "exact":
            raise Unsupported("only an exact trace checks offsets and leaves")
        self._aliases = tracer.aliases
        slots = enumerate(recorder.recording.arguments)
        self._differentiated = [at for at, slot in slots if isinstance(slot, Slot) and slot in tracer.differentiated]
        if recorder.chose_attention:
            self._ambient.append(_answer(_compat.attention_switches, _compat.attention_switches()))
        return outputs

    def _capture(self, recorder: Recorder, real: Tensor) -> Tensor:
        """Makes a further argument of a tensor that the program has come upon."""
        self._read.add(id(real))
        if id(real) not in self._fakes:
            with _compat.outside_transforms(), _compat.without_modes(), _compat.without_functions():
                check_plain([real])
                self._add_fake(real, False)
                fake = self._made.fakes[-1]
                recorder.recording.arguments.append(recorder.add_argument(fake))
            self.leaves.append(real)
            with torch.enable_grad(), _compat.without_functions():
                self._fakes[id(real)] = self._as_seen(real, fake)
        return self._fakes[id(real)]

    def _weights(self) -> list[int]:
        """The positions of the owner's weights among the leaves."""
        positions = {id(leaf): at for at, leaf in enumerate(self.leaves)}
        return list(dict.fromkeys(positions[id(weight)] for weight in self._owner.weights()))


def _real_like(example: Any) -> Any:
    """A real argument that a fake one stands for. Its memory is never touched."""
    if isinstance(example, SYMBOLIC):
        return _compat.hint(example)
    if not isinstance(example, _compat.FakeTensor):
        return example
    sizes, strides = (list(map(_real_like, numbers)) for numbers in (example.shape, example.stride()))
    with _compat.without_modes():
        real = torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)
    return real.requires_grad_(example.requires_grad)


def _answer(function: Callable[[], Any], expected: Any) -> tuple[Description, Description]:
    return ("answer", function), ("equal", expected)


def _ambient() -> list[tuple[Description, Description]]:
    """The settings that each call checks, besides grad mode and inference mode. Details are asked only if needed."""
    functions: list[Callable[[], Any]] = [_compat.is_any_autocast_enabled, _compat.count_function_modes]
    functions += [autocast_state] * _compat.is_any_autocast_enabled()
    functions += [_compat.function_modes] * bool(_compat.count_function_modes())
    functions += [torch.get_default_dtype, _compat.is_deterministic]
    return [_answer(_compat.count_modes, 0), *(_answer(function, function()) for function in functions)]


def _sharing(leaves: Sequence[Any]) -> Hashable:
    """`None` unless all tensors are plain."""
    tensors = tensors_in(list(leaves))
    try:
        check_plain(tensors)
    except Unsupported:
        return None
    return None if any(map(_compat.is_transformed, tensors)) else describe_sharing(leaves)


def _kinds(leaves: Sequence[Any]) -> Hashable:
    def kind(tensor: Tensor) -> Hashable:
        is_strided = tensor.layout is torch.strided and not tensor.is_nested
        layout = (tensor.shape, tensor.stride(), tensor.is_inference()) if is_strided else tensor.layout
        return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, layout

    return tuple(kind(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves), _sharing(leaves)


def _call_exact(
    compiled: Callable[..., Any],
    sharing: Hashable,
    signs: Sequence[tuple[bool, bool]],
    extras: list[tuple[int, Callable[..., Any]]],
    *flat: Any,
) -> Any:
    if signs_of(flat) != signs or _sharing(flat) != sharing:
        return NotImplemented
    plain = flip_signs(flat, signs)
    return compiled(*(make(plain[at]) for at, make in extras), *plain)


class _Guarded:
    """A compile for symbolic sizes, behind the guards that its trace has made. Only the first leaves have symbols."""

    def __init__(self, compiled: Callable[..., Any], guard: Callable[[Sequence[Any]], bool], count: int) -> None:
        self._compiled, self._guard, self._count = compiled, guard, count
        self._accepted: set[Hashable] = set()

    def __call__(self, *flat: Any) -> Any:
        try:
            key = tuple(
                (leaf.shape, leaf.stride(), leaf.storage_offset()) if isinstance(leaf, Tensor) else leaf
                for leaf in flat[: self._count]
            )
            if key not in self._accepted and not self._guard(flat):
                return NotImplemented
        except (IndexError, RuntimeError, ZeroDivisionError):
            # A tensor has another rank, or no strides.
            return NotImplemented
        if len(self._accepted) < _MOST_LAYOUTS:
            self._accepted.add(key)
        return self._compiled(*flat)
