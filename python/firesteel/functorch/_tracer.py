"""Runs a Python function under the recorder, with no Dynamo to prepare it.

A torch function mode sees each call before autograd does. It does there what interpreting Dynamo's graph does for each
node, and refuses what a recording would lose. `_custom` and `_checkpoints` catch what no mode sees.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from firesteel import _compat
from firesteel._compat import FakeTensor
from firesteel._core import Unsupported
from firesteel._record import recurrent
from firesteel._record.block import Block, higher_order_name, source_line
from firesteel._record.composites import replacement_for
from firesteel._record.recorder import Recorder
from firesteel._record.trace import Slot, SourceLine, tensors_in
from firesteel.functorch._checkpoints import catching_checkpoints
from firesteel.functorch._custom import CustomFunctions
from firesteel.functorch._hooks import Hooks
from firesteel.functorch._patches import patched
from firesteel.functorch._state import State, is_left_alone
from firesteel.functorch._ties import Aliases

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = tuple(_TORCH + folder + os.sep for folder in ("nn", "distributions"))
_NOT_THE_USERS = (_TORCH, os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
# These give Python a tensor's value.
_READS = {"is_nonzero", "equal", "allclose"} | {
    f"__{name}__" for name in ("bool", "int", "float", "index", "complex", "contains")
}
_REFUSED = {
    "backward": "a call of backward()",
    "retain_grad": "retain_grad()",
    "register_post_accumulate_grad_hook": "a hook on a leaf",
    "numpy": "a conversion to NumPy",
    "__array__": "a conversion to NumPy",
    "__deepcopy__": "a deepcopy of a tensor",
    "data_ptr": "the address of a tensor",
    "share_memory_": "share_memory_()",
}
# No mode sees these.
_UNSEEN = [
    *((module, name) for module in (torch, torch.random) for name in ("manual_seed", "seed", "set_rng_state")),
    *((torch.cuda, name) for name in ("manual_seed", "manual_seed_all", "set_rng_state")),
    *((torch, name) for name in ("cond", "while_loop")),
]
_RECURRENT = {getattr(torch, cell): cell for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class ReadsData(Unsupported):
    """The program's path depends on a tensor's value."""


class Tracer(TorchFunctionMode):
    def __init__(self, recorder: Recorder, capture: Callable[[Tensor], Tensor], is_native: bool) -> None:
        """`capture` gives the fake of a real tensor. `is_native` says that our own kernels will run the program."""
        super().__init__()
        self.recorder, self._capture, self._is_native = recorder, capture, is_native
        self.uses_attention = False
        self.reads_standing = False
        """Whether the program has asked a tensor's offset, or whether it is a leaf."""
        self.differentiated: set[Slot] = set()
        """What `autograd.grad` has been asked for."""
        self.aliases = Aliases(recorder)
        self.tables: dict[SourceLine | None, Any] = {}
        self._thread = threading.get_ident()
        self._hooks, self._custom = Hooks(recorder), CustomFunctions(self)
        self._reals: dict[int, Tensor] = {}
        self._busy = False
        self._refusal: Unsupported | None = None
        self._deterministic, self._default_dtype = _compat.is_deterministic(), torch.get_default_dtype()

    def run(self, function: Callable[..., Any], state: State) -> Any:
        """Calls `function`. `state` hears of each module before it runs."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._custom.catching())
            stack.enter_context(catching_checkpoints(self))
            # What was given to `torch.compile` is traced like the rest.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._catch_unseen(stack)
            self._catch_arithmetic(stack)
            call = torch.nn.Module.__call__

            def call_module(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
                if self.is_here():
                    with self._remembering():
                        state.add(module)
                return call(module, *args, **kwargs)

            stack.enter_context(patched(torch.nn.Module, "__call__", call_module))
            try:
                with self.active():
                    result = function()
            except _compat.data_dependence() as error:
                if _is_from_a_layer(error):
                    self.refuse("code inside torch needs the value of a tensor, and so")
                self._refusal = self._refusal or _reads_data(_line_of_traceback(error))
        # The program may have caught it, and then taken a path that it never takes in eager.
        if self._refusal:
            raise self._refusal
        self.recorder.deferred.append(self._hooks.insert)
        return result

    def finish(self, outputs: list[Any], arguments: Sequence[Any]) -> list[Any]:
        """The outputs of the recording, for those of the function."""
        with self._remembering():
            self._custom.ends = tensors_in([outputs, arguments])
            for output in tensors_in(outputs):
                is_new_leaf = output.requires_grad and _compat.base_of(output) is None and output.is_leaf
                if is_new_leaf and not self._is_argument(output):
                    raise self.refuse("a result that is a new leaf and requires grad")
            return [*outputs, *self.aliases.extra_outputs(outputs)]

    @property
    def has_refused(self) -> bool:
        return self._refusal is not None

    def is_here(self) -> bool:
        return threading.get_ident() == self._thread

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _compat.with_functions(), self:
            yield

    def refuse(self, what: str) -> Unsupported:
        self._refusal = self._refusal or Unsupported(f"{what} is not traced without Dynamo")
        return self._refusal

    @contextlib.contextmanager
    def _remembering(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self._refusal = self._refusal or error
            raise

    def lift(self, value: Any) -> Any:
        """`value` with fakes in place of its real tensors."""
        if isinstance(value, Tensor):
            if isinstance(value, FakeTensor) or _compat.is_transformed(value):
                return value
            recorder = Recorder.current()
            if recorder is not None and recorder is not self.recorder:
                return recorder.capture(value)
            fake = self._capture(value)
            self._reals[id(fake)] = value
            return fake
        if type(value) in (tuple, list):
            return type(value)(map(self.lift, value))
        return {key: self.lift(item) for key, item in value.items()} if type(value) is dict else value

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        recorder = Recorder.current()
        if recorder is None or self._busy:
            # Beneath the recorder, which looks at tensors for its own ends.
            return func(*args, **(kwargs or {}))
        caller = sys._getframe(1)
        self._busy = True
        try:
            with self._remembering():
                result = self._call(recorder, caller, func, args, kwargs or {})
        finally:
            self._busy = False
        # An in-place operator gives back the very object, which `self.total += x` stores again.
        real = self._reals.get(id(result))
        return real if real is not None and args and real is args[0] else result

    def _call(self, recorder: Recorder, caller: FrameType, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            return self._attribute(recorder, caller, func, args)
        recorder.line = _line_of(caller) or recorder.line
        if name in _REFUSED:
            raise self.refuse(_REFUSED[name])
        # Inside a transform, an `autograd.Function` is applied through this one.
        if isinstance(func, _compat.HigherOrderOperator) and name != "custom_function_call":
            raise self.refuse(f"the higher-order operator {func}")
        generator = kwargs.get("generator")
        if generator is not None and not is_left_alone(generator):
            raise self.refuse("a generator that the function makes or seeds")
        if torch.is_inference_mode_enabled() or _compat.is_deterministic() != self._deterministic:
            raise self.refuse("a change of inference mode or of the deterministic flag")
        if torch.get_default_dtype() is not self._default_dtype and not self._is_native:
            raise self.refuse("a change of the default dtype")
        self.reads_standing |= name == "storage_offset" and _is_users(caller)
        args, kwargs = self.lift(tuple(args)), self.lift(kwargs)
        if name == "requires_grad_" and self._is_argument(args[0]):
            self._keep_requires_grad(args[0], [*args[1:], *kwargs.values(), True][0])
            return args[0]
        if name == "register_hook" and not _compat.is_grad_transformed(args[0]):
            return self._hooks.register(*args, **kwargs)
        if func is torch.autograd.grad:
            self._hooks.check_unused()
            self.differentiated.update(map(recorder.use, filter(self._is_argument, tensors_in(args[1]))))
            with _compat.python_dispatcher() if recorder.symbolic else contextlib.nullcontext():
                return func(*args, **kwargs)
        if func in _RECURRENT:
            return self._recurrent(func, args, kwargs)
        self.uses_attention |= "attention" in name
        # Dynamo's graphs give a method by its name.
        function = replacement_for(name if func is getattr(torch.Tensor, name, None) else func) or func
        try:
            return recorder.attempt(lambda: self._custom.call(function, args, kwargs))
        except _compat.data_dependence() as error:
            if name in _READS and not caller.f_code.co_filename.startswith(_TORCH):
                raise _reads_data(recorder.line) from None
            raise self.refuse(f"{name} needs the value of a tensor, and so") from error

    def _attribute(self, recorder: Recorder, caller: FrameType, func: Any, args: Any) -> Any:
        field = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        if field in ("grad", "_grad") or (field == "grad_fn" and _is_users(caller)):
            recorder.line = _line_of(caller) or recorder.line
            raise self.refuse(f"the use of .{field}")
        if field in ("is_leaf", "grad_fn", "_base", "_version") and not isinstance(args[0], FakeTensor):
            return func(*args)
        self.reads_standing |= field == "is_leaf" and _is_users(caller)
        args = self.lift(tuple(args))
        if func.__name__ == "__get__":
            if field in ("data", "T", "mT", "H", "mH", "real", "imag"):
                recorder.line = _line_of(caller) or recorder.line
            result = func(*args)
            if field == "data":
                recorder.note_data(result)
            return result
        recorder.line = _line_of(caller) or recorder.line
        if field == "data":
            return self._assign_data(recorder, *args)
        if field == "requires_grad" and self._is_argument(args[0]):
            return self._keep_requires_grad(*args)
        return func(*args)

    def _assign_data(self, recorder: Recorder, tensor: Tensor, source: Tensor) -> None:
        if _compat.is_transformed(tensor) or _compat.is_transformed(source):
            raise self.refuse("an assignment to .data inside a transform")
        view = recorder.use(source).data_view
        if view is not None and view.args[0] is recorder.use(tensor) and view.results[0] is recorder.use(source):
            # `weight.data -= step` has written in place already.
            return
        if tensor.requires_grad or tensor.dtype is not source.dtype:
            raise self.refuse("an assignment to .data that keeps a history or changes the dtype")
        tensor.set_(source.detach())  # type: ignore[call-overload]

    def _is_argument(self, tensor: Tensor) -> bool:
        if _compat.is_transformed(tensor) or not self.recorder.knows(tensor):
            return False
        slot = self.recorder.use(tensor)
        return any(slot is argument for argument in self.recorder.recording.arguments)

    def _keep_requires_grad(self, tensor: Tensor, wanted: bool) -> None:
        if tensor.requires_grad != wanted:
            raise self.refuse("a change of an argument's requires_grad")

    def _recurrent(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        cell = _RECURRENT[func]
        is_padded = len(args) == 9 and isinstance(args[3], bool)
        if self._is_native and is_padded and recurrent.suits(cell, *args):
            return recurrent.stack_of_layers(cell, *args)
        # With symbolic sizes this fails, and the call is traced again with fixed ones.
        with _compat.without_fused_recurrence():
            return func(*args, **kwargs)

    def _catch_unseen(self, stack: contextlib.ExitStack) -> None:
        def refusing(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.is_here() and not _compat.is_dynamos(sys._getframe(1)):
                self.recorder.line = _line_of(sys._getframe()) or self.recorder.line
                raise self.refuse(f"torch.{function.__name__}")
            return function(*args, **kwargs)

        for module, name in _UNSEEN:
            stack.enter_context(patched(module, name, functools.partial(refusing, getattr(module, name))))

    def _catch_arithmetic(self, stack: contextlib.ExitStack) -> None:
        """Python's arithmetic on symbolic floats has to be kept in its order, which sympy would change."""

        def noting(method: Callable[..., Any], function: Any, is_reflected: bool) -> Callable[..., Any]:
            def noted(number: Any, other: Any) -> Any:
                if self._busy or not self.is_here() or Recorder.current() is None:
                    return method(number, other)
                self._busy = True
                try:
                    result = method(number, other)
                finally:
                    self._busy = False
                if isinstance(result, torch.SymFloat):
                    self.recorder.note_scalar(function, (other, number) if is_reflected else (number, other), result)
                return result

            return noted

        for kind in (torch.SymInt, torch.SymFloat):
            for name in _ARITHMETIC:
                for method in (f"__{name}__", f"__r{name}__"):
                    if method in vars(kind):
                        noted = noting(vars(kind)[method], getattr(operator, name), method != f"__{name}__")
                        stack.enter_context(patched(kind, method, noted))


class _Interpreter(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        recorder, line = Recorder.current(), source_line(node)
        if recorder is None or line is None:
            return super().run_node(node)
        recorder.line = line
        return _at_a_known_line(super().run_node, node)


def _at_a_known_line(function: Callable[[fx.Node], Any], node: fx.Node) -> Any:
    return function(node)


def with_stack_traces(module: torch.nn.Module) -> Callable[..., Any]:
    """`module`, so that operators keep the lines of its nodes, if it is a graph that has them."""
    if not isinstance(module, fx.GraphModule):
        return module
    if any(map(higher_order_name, module.graph.nodes)):
        # It was Dynamo's, and a backend has copied it.
        return Block.of(module)
    if not any(map(source_line, module.graph.nodes)):
        return module

    def interpret(*args: Any) -> Any:
        interpreter = _Interpreter(module)
        interpreter.extra_traceback = False
        return interpreter.run(*args) if Recorder.current() else module(*args)

    return interpret


@contextlib.contextmanager
def decomposing(table: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Under a tracer, the lines that run in the block are exported with this table."""
    tracer = _compat.function_mode(Tracer)
    start = len(tracer.recorder.recording.statements) if tracer else 0
    yield
    for statement in tracer.recorder.recording.statements[start:] if tracer else ():
        tracer.tables.setdefault(statement.line, table)


def _reads_data(line: SourceLine | None) -> ReadsData:
    return ReadsData(
        "firesteel cannot trace a function that branches on the value of a tensor, or makes a Python number of it:\n"
        f"  {line or 'at an unknown line'}\n"
        '  help: torch.compile(f, backend="firesteel") compiles the parts around such a line; or use torch.where'
    )


def _is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_NOT_THE_USERS)


def _is_from_a_layer(error: BaseException) -> bool:
    """Whether one of torch's layers or distributions has run since the last line of the user's."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    inner = itertools.takewhile(lambda frame: not _is_users(frame), reversed(frames))
    return any(frame.f_code.co_filename.startswith(_LAYERS) for frame in inner)


def _line_of(frame: FrameType | None) -> SourceLine | None:
    """The innermost line of the user's."""
    while frame is not None:
        code = frame.f_code
        if code is _at_a_known_line.__code__:
            return None
        if not code.co_filename.startswith(_NOT_THE_USERS):
            return _line(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None


def _line_of_traceback(error: BaseException) -> SourceLine | None:
    traceback, line = error.__traceback__, None
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not code.co_filename.startswith(_NOT_THE_USERS):
            line = _line(code.co_filename, traceback.tb_lineno, code.co_name)
        traceback = traceback.tb_next
    return line


def _line(file: str, number: int, function: str) -> SourceLine:
    return SourceLine(file, number, function, linecache.getline(file, number).strip())
