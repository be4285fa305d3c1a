"""A function that is traced when it is called, and traced again whenever a call differs in what a trace has read.

A plain function is traced directly, and a call that some trace fits never enters Python: see
`crates/bindings/src/specialize`. Once a direct trace cannot hold a call, Dynamo takes all that no trace fits.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from firesteel import _compat, _core
from firesteel._budget import Budget
from firesteel._compile.arguments import Description, Recorded
from firesteel._compile.compilation import Compilation, check_plain, recording_state
from firesteel._compile.fallback import Fallback
from firesteel._core import NotPlain, Results, State, Unsupported
from firesteel._options import Options, check_torch_version
from firesteel._record.obstacles import Obstacle, SourceLine
from firesteel._record.recorder import Recorder
from firesteel.functorch._compilers import Compilers, raising_failures
from firesteel.functorch._dynamo import Captured, Delegating
from firesteel.functorch._fakes import QuickFakes, undisturbed
from firesteel.functorch._pure import constant_pattern
from firesteel.functorch._ties import has_descendants, restoring, unless_descended
from firesteel.functorch._tracer import ReadsData, Tracer

T = TypeVar("T")

_log = logging.getLogger("firesteel")


class TracedFunction(_core.Specializer):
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
        self.dynamic = dynamic
        self._use_symbols("always" if dynamic else "never", static)
        self.fullgraph = False
        """Whether a graph break is an error."""
        self._captured: Captured | None = None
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
        failure = raising_failures(self._prepare, _Call(self), tuple(map(_real_like, args)))
        if isinstance(failure, ReadsData):
            raise Unsupported(str(failure))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call that no entry has taken."""
        is_watched = _compat.current_mode() or None in _compat.function_modes()
        # Modes and transforms, an enclosing trace among them, have to see each operator.
        if is_watched or _compat.under_transform():
            return self.function(*args, **kwargs)
        if self._captured:
            return self._captured(args, kwargs)
        return raising_failures(self._specialize, _Call(self), args, kwargs)

    def instead(self, cause: Exception, line: SourceLine | None) -> Fallback | None:
        """What takes a call that cannot be traced, unless Dynamo does from now on."""
        if isinstance(cause, ReadsData):
            raise Unsupported(str(cause))
        if isinstance(cause, Unsupported):
            _log.info("capturing %s with Dynamo: %s", getattr(self, "__name__", "a module"), cause)
            self._captured = Captured(self.function, self.compilers, self.dynamic, self.weights, self.fullgraph)
            return None
        self._fallback = Fallback(self.function, Obstacle(cause, line), Options.parse(), self._fallback)
        return self._fallback


class _Call:
    """The `FrontEnd` of one call. Each of its recordings starts anew."""

    describe_constant = staticmethod(constant_pattern)

    def __init__(self, owner: TracedFunction) -> None:
        self._owner, self.function = owner, owner.function
        self._line: SourceLine | None = None
        """Where the last recording has stopped."""

    def record(self, arguments: _core.Arguments, args: tuple[Any, ...]) -> Recorded:
        self._arguments, self._is_refused = arguments, False
        self._fakes: dict[int, Tensor] = {}
        self._read: set[int] = set()
        compiled = self._compile()
        if self._differentiated:
            if has_descendants(self._made.reals, self._differentiated):
                self._is_refused = True
                raise Unsupported("autograd.grad through the history of an argument is not traced")
            compiled = functools.partial(unless_descended, compiled, self._differentiated)
        compiled = restoring(compiled, self._copies)
        # The caller may be under `torch.compile`, which would take up any Python frame.
        return self._recorded(compiled if isinstance(compiled, _core.Compiled) else torch.compiler.disable(compiled))

    def is_hopeless(self, cause: Exception) -> bool:
        return isinstance(cause, NotPlain) or (self._is_refused and not self._arguments.is_symbolic)

    def give_up(self, cause: Exception, args: tuple[Any, ...]) -> Recorded | None:
        fallback = self._owner.instead(cause, self._line)
        return None if fallback is None else self._recorded(fallback)

    def _compile(self) -> Callable[..., Any]:
        arguments, compilers, leaves = self._arguments, self._owner.compilers(), self._arguments.leaves
        self._result: Description | Results = "constant", None
        check_plain(leaves)
        with recording_state():
            self._state = state = State([self.function, *arguments.objects], arguments.classes)
            state.check_reads(leaves)
            if arguments.is_symbolic and state.reaches(isinstance) and state.reaches(int, float):
                raise NotPlain("it may ask for the type of a number that is a symbol")
            # The tensors that the trace comes upon join them.
            self._made = made = QuickFakes(arguments)
            with undisturbed(), contextlib.ExitStack() as afterwards:
                afterwards.callback(state.check_unchanged)
                compilation = Compilation(made.fakes, made.mode)
                self._unless_stopped(compilation.record(functools.partial(self._record, compilers)))
            options = Delegating("error", memory_budget=Budget.now(), compilers=compilers, weights=self._weights())
            return self._unless_stopped(made.compile(compilation, options))

    def _unless_stopped(self, result: T | Obstacle) -> T:
        """There is no graph to cut here, and the tracer's own errors say what to do instead."""
        if not isinstance(result, Obstacle):
            return result
        self._line = result.line
        try:
            raise result.cause
        finally:
            del result  # Or the traceback would be in a cycle, and hold the arguments.

    def _recorded(self, function: Callable[..., Any]) -> Recorded:
        arguments, state = self._arguments, self._state
        leaves = self._made.reals if self._read else arguments.leaves
        enters_autocast = state.reaches(torch.autocast, torch.cpu.amp.autocast, torch.cuda.amp.autocast)
        return Recorded(
            function, self._result, _modes(), enters_autocast, (state, self._read, leaves, len(arguments.leaves))
        )

    def _record(self, compilers: Compilers | None, *fakes: Any) -> list[Any]:
        recorder = Recorder.current()
        assert recorder is not None
        seen = [self._made.as_seen(at) for at in range(len(fakes))]
        self._fakes = {id(leaf): fake for leaf, fake in zip(self._made.reals, seen, strict=True)}
        tracer = Tracer(recorder, functools.partial(self._capture, recorder), compilers is None)
        # Under a transform, a real tensor may reach the recorder inside a wrapper that no mode opens.
        recorder.capture = functools.partial(self._capture, recorder)  # type: ignore[method-assign]
        given, held = set(self._fakes), self._state.told_apart()
        tracer.lift(list(self._owner.weights()))
        # No fake is a tensor that the function holds. Once those are leaves, each call checks that no argument is.
        if not given.isdisjoint(map(id, held)):
            raise NotPlain("it may ask whether an argument is a tensor that it holds")
        tracer.lift(held)
        args, kwargs = self._arguments.rebuild(seen)
        try:
            returned = tracer.run(lambda: self.function(*args, **kwargs))
            self._result = results = Results(returned, self._arguments, self._state.known, tracer.lift)
            self._state.check_stores([*seen, *results.leaves])
            outputs = tracer.finish(results.leaves, list(self._fakes.values()))
        finally:
            self._is_refused = tracer.has_refused
        if tracer.reads_standing and not self._arguments.is_exact:
            raise Unsupported("only an exact trace checks offsets and leaves")
        self._copies, self._differentiated = tracer.copies, tracer.differentiated
        return outputs

    def _capture(self, recorder: Recorder, real: Tensor) -> Tensor:
        """Makes a further argument of a tensor that the program has come upon."""
        self._read.add(id(real))
        if id(real) not in self._fakes:
            with _compat.outside_transforms(), _compat.without_modes(), _compat.without_functions():
                check_plain([real])
                self._made.add(real, set())
                recorder.add_argument(self._made.fakes[-1])
            with torch.enable_grad(), _compat.without_functions():
                self._fakes[id(real)] = self._made.as_seen(-1)
        return self._fakes[id(real)]

    def _weights(self) -> list[int]:
        """The positions of the owner's weights among the leaves."""
        positions = {id(leaf): at for at, leaf in enumerate(self._made.reals)}
        return list(dict.fromkeys(positions[id(weight)] for weight in self._owner.weights()))


def _real_like(example: Any) -> Any:
    """A real argument that a fake one stands for. Its memory is never touched."""
    if not isinstance(example, _compat.FakeTensor):
        return _compat.hint(example)
    sizes, strides = (list(map(_compat.hint, numbers)) for numbers in (example.shape, example.stride()))
    with _compat.without_modes():
        real = torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)
    return real.requires_grad_(example.requires_grad)


def _modes() -> list[tuple[Description, Description]]:
    """What each call checks of the modes in force. Details are asked only if there are some."""
    questions: list[Callable[[], Any]] = [_compat.count_function_modes]
    questions += [_compat.function_modes] * bool(_compat.count_function_modes())
    answers = [(_compat.count_modes, 0), *((ask, ask()) for ask in questions)]
    return [(("answer", ask), ("equal", answer)) for ask, answer in answers]
