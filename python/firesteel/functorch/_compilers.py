"""A user's choice of compilers, how they are called, and the small ones that come with the interface."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from firesteel import _compat
from firesteel._compat import FakeTensorMode
from firesteel.functorch import _fx

Compiler = Callable[..., Any]
Boxed = Callable[[list[Any]], Sequence[Any]]

config, decomposition_table = _compat.load_functorch()
_programs, _graphs = itertools.count(), itertools.count()


class _Naming(threading.local):
    parts: tuple[str, ...] = ()
    number = 0


_naming = _Naming()


class CompilerFailed(BaseException):
    """Carries what a user's compiler or partitioner raised past the handlers that would run the program eager."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    try:
        with _compat.with_functions():
            yield
    except Exception as error:
        raise CompilerFailed(error) from None


def raising_failures(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function`, and raises the very exception of any compiler that fails in it."""
    try:
        return function(*args)
    except CompilerFailed as failure:
        error = failure.error
    raise error


@dataclass
class Compilers:
    forward: Compiler
    backward: Compiler
    inference: Compiler
    partition: Callable[..., Any]
    decompositions: Mapping[Any, Callable[..., Any]]
    keeps_writes: bool
    """Whether an inference graph writes to its inputs itself."""
    tables: dict[Any, Any] = field(default_factory=dict)
    """By source line, the decompositions that take the place of the others in the forward."""
    id: int = field(default_factory=lambda: next(_programs))

    def compile(self, role: str, module: fx.GraphModule, mode: FakeTensorMode) -> Boxed:
        """Has `module` compiled. `role` is "forward", "backward" or "inference"."""
        examples = [node.meta.get("val") for node in _fx.placeholders(module.graph)]
        output = module.graph.output_node()
        # Inductor keeps the strides of these, on which the other half relies.
        output.meta["user_visible_output_idxs"] = list(range(len(_fx.outputs(module.graph))))
        outer = _naming.parts, _naming.number
        _naming.parts, _naming.number = (f"{self.id}_{role}",), next(_graphs)
        try:
            with users_code(), _compat.compiling(mode), _compat.lenient(mode), _compat.without_autocast():
                compiled = getattr(self, role)(module, examples)
                if not callable(compiled):
                    raise TypeError(f"firesteel: the {role} compiler must return a callable, and gave {compiled!r}")
        finally:
            _naming.parts, _naming.number = outer
        if not _compat.is_boxed(compiled):
            message = (
                "A compiler returned a function that doesn't take boxed arguments, so they stay alive until it "
                "returns. Wrap it in make_boxed_func, or take one list and set _boxed_call."
            )
            warnings.warn(message, stacklevel=2)
            compiled = make_boxed_func(compiled)
        return _listing(compiled)


def _listing(compiled: Boxed) -> Boxed:
    def run(args: list[Any]) -> Sequence[Any]:
        with torch.no_grad():
            results = compiled(args)
        return results if isinstance(results, (list, tuple)) else [results]

    return run


def with_overloads(decompositions: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """A table whose keys may be whole operators, such as `aten.gelu`, with one entry for each overload."""
    whole = {key: rule for key, rule in decompositions.items() if hasattr(key, "overloads")}
    spread = {getattr(key, name): rule for key, rule in whole.items() for name in key.overloads()}
    return spread | {key: rule for key, rule in decompositions.items() if isinstance(key, _compat.OpOverload)}


def get_aot_compilation_context() -> tuple[list[str], str, int]:
    """Inside a compiler: the parts of `get_aot_graph_name()`, such as `(["5_forward"], "model", 8)`."""
    return list(_naming.parts), "model", _naming.number


def get_aot_graph_name() -> str:
    """Inside a compiler: a name for its graph, such as `model__5_forward_8`."""
    parts, model, number = get_aot_compilation_context()
    return f"{model}__{'_'.join(parts)}_{number}"


def make_boxed_func(f: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    """`f` as a function of one list."""

    def boxed(args: list[Any]) -> Any:
        return f(*args)

    result: Callable[[list[Any]], Any] = _compat.mark_boxed(boxed)
    return result


def make_boxed_compiler(compiler: Callable[..., Any]) -> Callable[..., Any]:
    """`compiler`, with `make_boxed_func` applied to what it returns."""

    @functools.wraps(compiler)
    def boxing(fx_g: fx.GraphModule, inps: Any) -> Any:
        return make_boxed_func(compiler(fx_g, inps))

    return boxing


@make_boxed_compiler
def nop(fx_g: fx.GraphModule, _: Any) -> fx.GraphModule:
    """Runs the graph as it is."""
    return fx_g


@make_boxed_compiler
def print_compile(fx_g: fx.GraphModule, _: Any) -> fx.GraphModule:
    """Prints the graph's code, and runs it as it is."""
    print(fx_g.code)
    return fx_g
