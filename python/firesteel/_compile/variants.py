"""Compiles a function for the tensors that it is called with, without Dynamo.

This serves the calls that break what a graph's first compile assumed, the pieces of a split graph, and a backward that
is differentiated again. Which recordings are made, and which one a call takes, is decided in `crates/driver`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from firesteel import _compat, _core
from firesteel._compile.arguments import Arguments, Description, add_fake, by_value, flip_signs
from firesteel._compile.compilation import NUMBERS, Compilation, check_plain, recording_state
from firesteel._compile.fallback import Fallback
from firesteel._core import Unsupported
from firesteel._options import Options
from firesteel._record.scalars import MisjudgedNumber
from firesteel._record.trace import Obstacle, tensors_in

Cut = Callable[[Obstacle], Callable[..., Any] | None]
"""Given why a function failed to compile: the same function in pieces that may succeed, if there is such a thing."""


class Call(Protocol):
    """What a front end gives the specializer, for a call that no entry holds for."""

    function: Callable[..., Any]
    is_hopeless: bool
    """Whether the last recording has failed for a reason that no other escapes."""

    def values(self) -> list[Any]:
        """Its distinct tensors and its numbers."""

    def record(self, how: _core.How) -> _core.Entry | Obstacle: ...

    def give_up(self, cause: Obstacle | Exception) -> _core.Entry | None:
        """An entry whose function takes such calls as they are, or `None` if `_miss` now has a way for them."""


class Specialized(_core.Specializer):
    """`function` compiled on demand. Its arguments and results are any nesting of tensors and other values."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options | None = None,
        cut: Cut | None = None,
        symbolic_only: bool = False,
        limit: int | None = None,
    ) -> None:
        """With `symbolic_only`, new sizes that no symbolic compile serves go to `function`, not to a compile each."""
        self._use_symbols("on change only" if symbolic_only else "on change", limit=limit)
        self.function, self.options, self.cut = function, options or Options.parse(), cut
        self.pieces: Callable[..., Any] | None = None
        self.fallback: Fallback | None = None

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.pieces is not None:
            return self.pieces(*args)
        if _compat.under_transform() or any(map(_compat.is_transformed, tensors_in(args))):
            return self.function(*args)
        return self._specialize(_Call(self, args), args, kwargs)


specialize = Specialized


class _Call:
    def __init__(self, owner: Specialized, args: tuple[Any, ...]) -> None:
        self._owner, self._args = owner, args
        self.function, self.is_hopeless = owner.function, False

    def values(self) -> list[Any]:
        return Arguments(self._args, {}).values

    def record(self, how: _core.How) -> _core.Entry | Obstacle:
        arguments = Arguments(self._args, {}, how.symbols, by_value)
        leaves, owner = arguments.leaves, self._owner

        def run(*fakes: Any) -> Any:
            return self.function(*arguments.rebuild(list(map(flip_signs, fakes, leaves)))[0])

        self.is_hopeless = True
        check_plain(leaves)
        self.is_hopeless = False
        if how.is_exact and (obstacle := _spoiled_argument(self._args)):
            return obstacle
        with recording_state():
            made = _compat.FakeArguments()
            for leaf, dims in zip(leaves, arguments.symbolic_dims, strict=True):
                add_fake(made, leaf, dims, how.is_exact)
            compilation = Compilation(made.fakes, made.mode)
            exact, guard = leaves if how.is_exact else None, made.guard if how.is_symbolic else None
            compiled = compilation.record(run) or compilation.compile(owner.options, exact=exact, guard=guard)
        if not isinstance(compiled, Obstacle):
            return _core.Entry(arguments.positional, [], [], compiled, _describe_results(compilation), True)
        # A cut lets the other operators keep their symbols.
        self.is_hopeless = isinstance(compiled.cause, MisjudgedNumber) and bool(owner.cut and owner.cut(compiled))
        return compiled

    def give_up(self, cause: Obstacle | Exception) -> _core.Entry | None:
        owner, obstacle = self._owner, Obstacle.of(cause)
        instead = owner.cut and owner.cut(obstacle)
        if instead and isinstance(obstacle.cause, Unsupported):
            # Pieces are right for any call, and other layouts would only fail again, after a recording each.
            owner.pieces = instead
            return None
        if not instead:
            instead = owner.fallback = Fallback(self.function, obstacle, owner.options, owner.fallback)
        return _core.Entry(Arguments(self._args, {}, {}, by_value).positional, [], [], instead, ("constant", 0), True)


def _describe_results(compilation: Compilation) -> Description:
    results = enumerate(compilation.results)
    items = [("output", at) if isinstance(it, (torch.Tensor, *NUMBERS)) else ("constant", it) for at, it in results]
    places = compilation.structure.unflatten(range(len(items)))
    if type(places) is int:
        return items[0]
    if (type(places) is tuple or isinstance(places, list)) and all(type(place) is int for place in places):
        return "tuple" if type(places) is tuple else "list", items
    return "made", compilation.structure.unflatten, items


def _spoiled_argument(args: tuple[Any, ...]) -> Obstacle | None:
    for at, arg in enumerate(args):
        if any(map(_compat.is_spoiled_view, tensors_in(arg))):
            cause = Unsupported("an argument is a view that a write to its base has spoiled for autograd")
            return Obstacle(cause, argument=at)
    return None
