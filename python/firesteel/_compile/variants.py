"""Compiles a function for the tensors that it is called with, without Dynamo.

This serves the calls that break what a graph's first compile assumed, the pieces of a split graph, and a backward that
is differentiated again. A call is first given to a variant that takes its arguments to be separate, and in which the
sizes and integers that have been seen to change are symbols. If that declines, the call goes to a variant made for
exactly its sizes and for how its tensors share memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from firesteel import _compat, _core
from firesteel._compat import pytree
from firesteel._compile.compilation import NUMBERS, Compilation, check_plain, recording_state
from firesteel._compile.fallback import Fallback
from firesteel._compile.sharing import describe_sharing, share_storages
from firesteel._core import Unsupported
from firesteel._options import Options
from firesteel._record.ambient import autocast_state
from firesteel._record.scalars import MisjudgedNumber

T = TypeVar("T")
Variant = Callable[..., Any]
"""Takes flat arguments. Returns NotImplemented, having done nothing, if they are not what it was compiled for."""
Guard = Callable[[Sequence[Any]], bool]

Cut = Callable[[Exception], Callable[..., Any] | None]
"""Given why a function failed to compile: the same function in pieces that may succeed, if there is such a thing."""

_MOST_VARIANTS = 64
_MOST_ENTRIES = 8


def specialize(
    function: Callable[..., Any], options: Options | None = None, cut: Cut | None = None, symbolic_only: bool = False
) -> Specialized:
    """`function` compiled on demand. Its arguments and results are any nesting of tensors and other values.

    With `symbolic_only`, new sizes that no symbolic compile can serve go to `function` itself, not to a compile each.
    """
    return Specialized(function, options or Options.parse(), cut, symbolic_only)


class Specialized(_core.Dispatcher):
    """A call that repeats an earlier one is matched in Rust, and any other goes to `_miss`."""

    def __init__(self, function: Callable[..., Any], options: Options, cut: Cut | None, symbolic_only: bool) -> None:
        self._function, self._options, self._cut, self._symbolic_only = function, options, cut, symbolic_only
        self._pieces: Callable[..., Any] | None = None
        self._families: dict[Hashable, _Family] = {}
        self._fallback: Fallback | None = None

    def _miss(self, args: tuple[Any, ...], _kwargs: dict[str, Any]) -> Any:
        if self._pieces is not None:
            return self._pieces(*args)
        flat, structure = pytree.tree_flatten(args)
        tensors = [arg for arg in flat if isinstance(arg, torch.Tensor)]
        if _compat.under_transform() or any(map(_compat.is_transformed, tensors)):
            return self._function(*args)
        try:
            check_plain(tensors)
        except Unsupported as error:
            return self._give_up(error)(*args)
        signs = signs_of(tensors)
        if any(map(any, signs)):
            flat = flip_signs(flat, signs)

        def new_family() -> _Family:
            function = functools.partial(_call_flat, self._function, structure, signs)
            return _Family(function, self._options, self._symbolic_only)

        family = cached(self._families, (structure, signs, _kinds(flat)), new_family)
        separate = family.separate(flat)
        if family.obstacle and self._cut and (pieces := self._cut(family.obstacle)):
            self._pieces = pieces
            return pieces(*args)
        entry = separate.entry(args) if isinstance(separate, _Compiled) and not any(map(any, signs)) else None
        result = separate(*flat)
        if result is not NotImplemented:
            if entry:
                self._entries[:] = [entry, *self._entries[: _MOST_ENTRIES - 1]]
            return result
        variant = family.exact(flat)
        if isinstance(variant, Exception):
            pieces = self._cut and self._cut(variant)
            if isinstance(variant, Unsupported):
                # Pieces are right for any call, and other layouts would only fail again, after a recording each.
                self._pieces = pieces
            return (pieces or self._give_up(variant))(*args)
        result = variant(*flat)
        if result is not NotImplemented:
            return result
        # What is left is eager's to refuse, such as a write to an inference tensor.
        return self._give_up(RuntimeError("no compiled variant accepts these arguments"))(*args)

    def _give_up(self, cause: Exception) -> Fallback:
        self._fallback = Fallback(self._function, cause, self._options, self._fallback)
        return self._fallback


@dataclass
class _Family:
    """The variants for calls that differ only in their layouts and numbers."""

    function: Callable[..., Any]
    options: Options
    symbolic_only: bool
    by_layout: dict[Hashable, Any] = field(default_factory=dict)
    symbolic: list[tuple[Guard, Variant]] = field(default_factory=list)
    first_seen: dict[tuple[int, int], int] = field(default_factory=dict)
    """The sizes of the first call, by argument and dimension. An integer is its own dimension 0."""
    varying: set[tuple[int, int]] = field(default_factory=set)
    floats_are_constants: bool = False
    has_given_up: bool = False
    obstacle: Exception | None = None
    """What has kept sizes or numbers from being symbols, if a cut would remove it."""

    def separate(self, flat: Sequence[Any]) -> Variant:
        return cached(self.by_layout, self._layout(flat), lambda: self._find_separate(flat))

    def exact(self, flat: Sequence[Any]) -> Variant | Exception:
        def build() -> Variant | Exception:
            try:
                return self._compile(flat, exact=True)[1]
            except Exception as error:
                # Its traceback would keep the arguments alive.
                return error.with_traceback(None)

        return cached(self.by_layout, (self._layout(flat), describe_sharing(flat)), build)

    def _layout(self, flat: Sequence[Any]) -> Hashable:
        return tuple(
            (arg.shape, arg.stride()) if isinstance(arg, torch.Tensor) else repr(arg)
            for arg in flat
            if isinstance(arg, (torch.Tensor, int)) or (isinstance(arg, float) and self.floats_are_constants)
        )

    def _find_separate(self, flat: Sequence[Any]) -> Variant:
        for guard, variant in self.symbolic:
            if guard(flat):
                return variant
        for at, arg in enumerate(flat):
            sizes = arg.shape if isinstance(arg, torch.Tensor) else [arg] if type(arg) is int else []
            changed = (dim for dim, size in enumerate(sizes) if self.first_seen.setdefault((at, dim), size) != size)
            self.varying.update((at, dim) for dim in changed)
        may_be_symbolic = not (self.floats_are_constants or self.has_given_up) and len(self.symbolic) < _MOST_VARIANTS
        if self.varying and may_be_symbolic and (guarded := self._attempt(flat, self.varying)):
            self.symbolic.append(guarded)
            return guarded[1]
        if self.varying and self.symbolic_only:
            self.has_given_up = True
            return self.function
        if fixed := self._attempt(flat, None):
            return fixed[1]
        if not self.floats_are_constants and any(isinstance(arg, float) for arg in flat):
            self.floats_are_constants = True
            self.by_layout.clear()
            self.symbolic.clear()
        # The exact variant tries once more, and reports the cause if it fails too.
        return lambda *_: NotImplemented

    def _attempt(self, flat: Sequence[Any], varying: set[tuple[int, int]] | None) -> tuple[Guard, Variant] | None:
        try:
            return self._compile(flat, varying=varying)
        except Exception as error:
            if isinstance(error, MisjudgedNumber):
                self.obstacle = error.with_traceback(None)
            return None

    def _compile(
        self, flat: Sequence[Any], exact: bool = False, varying: set[tuple[int, int]] | None = None
    ) -> tuple[Guard, Variant]:
        with recording_state():
            arguments = _compat.FakeArguments()
            for at, arg in enumerate(flat):
                dims = {dim for position, dim in varying or () if position == at}
                if isinstance(arg, torch.Tensor) and exact:
                    _check_unspoiled(arg, at)
                    arguments.add_with_base(arg)
                elif isinstance(arg, torch.Tensor):
                    arguments.add_tensor(arg, dims)
                elif dims or (isinstance(arg, float) and not self.floats_are_constants):
                    arguments.add_symbol(arg)
                else:
                    arguments.fakes.append(arg)
            compilation = Compilation(self.function, arguments.fakes, arguments.mode)
            extras = share_storages(compilation, flat) if exact else []
            options = self.options
            compiled = compilation.compile(
                None, not exact, replay=options.cuda_graphs, budget=options.memory_budget, delegate=options.delegate
            )
            guard = arguments.guard() if varying else bool
        constants = [None if isinstance(leaf, (torch.Tensor, *NUMBERS)) else leaf for leaf in compilation.results]
        return guard, _Compiled(compiled, extras, constants, compilation.structure, not exact and not varying)


@dataclass
class _Compiled:
    function: Callable[..., Any]
    extras: Sequence[tuple[int, Callable[..., Any]]]
    """Further arguments, each made from one of the call's."""
    constants: list[Any]
    """For each output, its value if the program does not compute it."""
    structure: Any
    checks_all: bool
    """Whether `function` itself declines any tensors that it was not compiled for."""

    def __call__(self, *flat: Any) -> Any:
        outputs = self.function(*(make(flat[at]) for at, make in self.extras), *flat)
        if outputs is NotImplemented:
            return outputs
        pairs = zip(outputs, self.constants, strict=True)
        return self.structure.unflatten([output if constant is None else constant for output, constant in pairs])

    def entry(self, args: Sequence[Any]) -> _core.Entry | None:
        """The way here without Python, if `args` are distinct tensors and the outputs are a plain sequence."""
        places = self.structure.unflatten([at if fixed is None else None for at, fixed in enumerate(self.constants)])
        takes_tensors = len({id(arg) for arg in args if isinstance(arg, torch.Tensor)}) == len(args)
        gives_sequence = type(places) in (tuple, list) and all(type(place) is int for place in places)
        if not (self.checks_all and takes_tensors and gives_sequence):
            return None
        pattern, settings = (
            ("sequence", tuple, [("tensor",)] * len(args)),
            (("answer", _settings), ("equal", _settings())),
        )
        return _core.Entry(
            pattern, [], [settings], self.function, (type(places).__name__, [("output", at) for at in places])
        )


def _check_unspoiled(tensor: torch.Tensor, position: int) -> None:
    if _compat.is_spoiled_view(tensor):
        error = Unsupported("an argument is a view that a write to its base has spoiled for autograd")
        error.firesteel_argument = position  # type: ignore[attr-defined]
        raise error


def cached(cache: dict[Hashable, Any], key: Hashable, build: Callable[[], T]) -> T:
    """The oldest entry makes room when the cache is full."""
    found: T | None = cache.get(key)
    if found is None:
        found = cache[key] = build()
        if len(cache) > _MOST_VARIANTS:
            cache.pop(next(iter(cache)), None)
    return found


def _settings() -> Hashable:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return deterministic, autocast_state(), torch.get_default_dtype(), _compat.attention_switches()


def _kinds(flat: Sequence[Any]) -> Hashable:
    """All that a recording depends on, other than layouts and numbers."""
    first: dict[int, int] = {}
    described: list[Any] = [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), _settings()]
    for at, arg in enumerate(flat):
        if isinstance(arg, torch.Tensor):
            described.append((first.setdefault(id(arg), at), arg.dtype, arg.device, arg.dim(), arg.requires_grad))
        elif type(arg) in (int, float):
            described.append(type(arg))
        else:
            described.append((type(arg), arg if isinstance(arg, Hashable) else repr(arg)))
    return tuple(described)


def _call_flat(function: Callable[..., Any], structure: Any, signs: Sequence[tuple[bool, bool]], *flat: Any) -> Any:
    return function(*pytree.tree_unflatten(flip_signs(flat, signs), structure))


def signs_of(flat: Sequence[Any]) -> tuple[tuple[bool, bool], ...]:
    return tuple((arg.is_conj(), arg.is_neg()) for arg in flat if isinstance(arg, torch.Tensor))


def flip_signs(flat: Sequence[Any], signs: Sequence[tuple[bool, bool]]) -> list[Any]:
    """Toggles the lazy conjugate and negative bits: off for the call, and on again inside the recording."""
    flipped, bits = [], iter(signs)
    for arg in flat:
        if isinstance(arg, torch.Tensor):
            conjugate, negative = next(bits)
            arg = arg.conj() if conjugate else arg
            arg = _compat.negated_view(arg) if negative else arg
        flipped.append(arg)
    return flipped
