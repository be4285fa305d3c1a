"""What a front end gives the specializer in `crates/bindings/src/specialize`, and how it makes fakes for arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from firesteel import _compat, _core
from firesteel._record.trace import Obstacle

Description = tuple[Any, ...]
"""A pattern, a place or a template of `pattern.rs`."""


class Recorded(NamedTuple):
    function: Callable[..., Any]
    """Takes the leaves. Gives a tuple of outputs, or `NotImplemented` with nothing done."""
    result: Description = ("constant", None)
    watched: Sequence[tuple[Description, Description]] = ()
    enters_autocast: bool = True


class FrontEnd(Protocol):
    """Serves a call that no recording holds for."""

    function: Callable[..., Any]

    def describe_constant(self, constant: Any, /) -> Description: ...

    def record(self, arguments: _core.Arguments, args: tuple[Any, ...]) -> Recorded | Obstacle: ...

    def is_hopeless(self, cause: Any) -> bool:
        """Whether the last recording has failed for a reason that no other escapes."""

    def give_up(self, cause: Any, args: tuple[Any, ...]) -> Recorded | None:
        """`cause` is what `record` gave or raised. The function that this gives takes such calls as they are.

        It gives `None` if `_miss` now has a way for them.
        """


def by_value(constant: Any) -> Description:
    """For the constants of a graph, which reads nothing else of them."""
    return ("equal", constant) if isinstance(constant, Hashable) else ("opened", repr, ("equal", repr(constant)))


def flip_signs(value: Any, like: Any) -> Any:
    """Toggles the lazy conjugate and negative bits that `like` has: off for the call, and on again in the recording."""
    if not isinstance(like, Tensor):
        return value
    value = value.conj() if like.is_conj() else value
    return _compat.negated_view(value) if like.is_neg() else value


def add_fake(made: _compat.FakeArguments, leaf: Any, symbolic_dims: set[int], is_exact: bool) -> None:
    if not isinstance(leaf, Tensor):
        made.add_symbol(leaf)
    elif is_exact:
        made.add_with_base(flip_signs(leaf, leaf))
    else:
        made.add_tensor(leaf, symbolic_dims)


def histories(leaves: Sequence[Any]) -> list[tuple[Any, Tensor | None, bool | None, bool]]:
    """Each without its signs, its base, whether it is a leaf unless spoiled, and whether its history is its own."""
    return [
        (it, _compat.base_of(it), None if _compat.is_spoiled_view(it) else it.is_leaf, _compat.has_own_history(it))
        if isinstance(it, Tensor)
        else (it, None, None, False)
        for it in map(flip_signs, leaves, leaves)
    ]
