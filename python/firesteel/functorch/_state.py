"""The Python state that a traced function can reach: its closure, the globals it names, its modules and its objects.

A snapshot is taken before the trace. Afterwards it says which places each call must read again, and what the trace has
assigned. Assignments of traced tensors and of flags are made again by every call. Others, such as a count of calls,
happen only when tracing.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from firesteel import _compat
from firesteel._core import Unsupported
from firesteel.functorch._trees import Description, Results, constant_pattern, contents, holds_fakes, is_value

# Code here is taken not to change how it behaves between calls.
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
# A larger container is data, and checking it would slow each call.
_LARGEST = 512
_UNLIKELY_SEED = 0x5EED_F1DE_57EE
_MODULE_BOOKKEEPING = set(vars(nn.Module())) - {"training"}
_MISSING: Any = object()
_LISTS = (list, collections.deque)


@dataclass
class _Holder:
    """A dict, a list or a cell, and what it held before the trace."""

    container: Any
    before: dict[Any, Any]
    watched: list[Any]
    """The keys that each call checks."""
    counted: bool
    """Whether each call checks its length."""
    is_whole: bool = False
    """Whether any change of it is the trace's. Other threads may use the rest of a module's globals."""

    def now(self) -> dict[Any, Any]:
        return _items(self.container)

    def place(self, key: Any) -> Description:
        return ("cell", self.container) if key is _CONTENTS else ("item", self.container, key)


_CONTENTS: Any = object()


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, types.CellType):
        return {_CONTENTS: contents(container)}
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


@dataclass
class _Change:
    holder: _Holder
    key: Any
    """For a list, a slice."""
    value: Any
    repeats: bool
    """Whether every call makes it."""


def _assign(container: Any, key: Any, value: Any) -> None:
    if key is _CONTENTS:
        container.cell_contents = value
    elif value is _MISSING:
        container.pop(key, None)
    elif isinstance(container, _LISTS):
        if key is not None:
            container.clear()
        container.extend(value)
    else:
        container[key] = value


def _assign_all(targets: list[tuple[Any, Any]], values: list[Any]) -> Any:
    for (container, key), value in zip(targets, values[1:], strict=True):
        _assign(container, key, value)
    return values[0]


class State:
    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self._holders: dict[int, _Holder] = {}
        self.known: dict[int, Any] = {}
        """Every object that was reached, by its id."""
        self._names: set[str] = set()
        self._partly_seen: dict[int, tuple[Any, set[str]]] = {}
        self._inherited: list[tuple[Any, str, Any]] = []
        """Attributes that objects have from their classes."""
        self._sets: list[tuple[set[Any], frozenset[Any]]] = []
        self._changes: list[_Change] = []
        self._walk(arguments, whole=True)
        self._walk([function], whole=False)

    def add(self, module: nn.Module) -> None:
        """Notes a module that the trace is about to call."""
        if id(module) not in self.known:
            self._walk([module], whole=False)
        if any(getattr(module, table) for table in _compat.BACKWARD_HOOK_TABLES):
            raise Unsupported("a module's backward hook is not traced without Dynamo")

    @contextlib.contextmanager
    def guarding_generators(self) -> Iterator[None]:
        """Refuses a trace that seeds a generator of the user's, which later calls would not do."""
        generators = [value for value in self.known.values() if isinstance(value, torch.Generator)]
        states = {
            generator: generator.get_state() for generator in generators if generator is not torch.default_generator
        }
        for generator in states:
            generator.manual_seed(_UNLIKELY_SEED)
        try:
            yield
            if not all(map(is_left_alone, states)):
                raise Unsupported("seeding a generator is not traced without Dynamo")
        finally:
            for generator, state in states.items():
                generator.set_state(state)

    def _walk(self, pending: list[Any], whole: bool) -> None:
        """Of a plain object, only the attributes that the user's code names are followed, unless it is `whole`."""
        pending = list(pending)
        while pending:
            while pending:
                value = pending.pop()
                if not (id(value) in self.known or is_value(value) or isinstance(value, Tensor)):
                    self.known[id(value)] = value
                    pending += self._enter(value, whole)
            for owner, seen in list(self._partly_seen.values()):
                names = self._names - seen
                seen |= names
                pending += self._attributes(owner, names)

    def _enter(self, value: Any, whole: bool) -> list[Any]:
        """Takes the snapshot of one object, and gives those that it leads to."""
        if isinstance(value, nn.Module):
            return self._enter_module(value)
        if isinstance(value, types.FunctionType):
            return self._enter_function(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, (staticmethod, classmethod, property)):
            return [getattr(value, "__func__", None), getattr(value, "fget", None)]
        if isinstance(value, (tuple, dict, *_LISTS)):
            if len(value) > _LARGEST:
                return []
            return list(value) if isinstance(value, tuple) else self._hold(value, None, counted=True)
        if type(value) is set and len(value) <= _LARGEST:
            self._sets.append((value, frozenset(value)))
        if isinstance(value, types.ModuleType) and _is_library(getattr(value, "__file__", None)):
            return []
        if hasattr(type(value), "__array_interface__") or not type(value).__dictoffset__:
            return []
        self._partly_seen[id(value)] = value, set()
        found = [vars(value).get("__wrapped__"), getattr(type(value), "__call__", None)]  # noqa: B004
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):
            found += [value.forward, value.setup_context, value.backward, value.vjp]
        is_plain = isinstance(vars(value), dict) and not isinstance(value, types.ModuleType)
        return found + (self._hold(vars(value), None, counted=True) if whole and is_plain else [])

    def _enter_module(self, module: nn.Module) -> list[Any]:
        fields = vars(module)
        found = self._hold(fields, [name for name in fields if name not in _MODULE_BOOKKEEPING], counted=True)
        self._holders[id(fields)].is_whole = True
        for table in (*_compat.MODULE_TABLES, *_compat.BACKWARD_HOOK_TABLES):
            is_optional = table in ("_parameters", "_buffers") or (table == "_modules" and not fields[table])
            found += self._hold(fields[table], None, counted=not is_optional or "Param" in type(module).__name__)
        if not _is_library(getattr(sys.modules.get(type(module).__module__), "__file__", "")):
            self._partly_seen[id(module)] = module, set(_MODULE_BOOKKEEPING)
            found.append(type(module).forward)
        return found

    def _enter_function(self, function: types.FunctionType) -> list[Any]:
        found = [value for cell in function.__closure__ or () for value in self._hold(cell, None, counted=False)]
        if _is_library(function.__code__.co_filename):
            return found
        names = set(_names_in(function.__code__))
        self._names |= names
        scope = function.__globals__
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        return [*found, *defaults, *self._hold(scope, sorted(names & scope.keys()), False)]

    def _attributes(self, owner: Any, names: set[str]) -> list[Any]:
        fields = vars(owner)
        found = self._hold(fields, sorted(names & fields.keys()), False) if isinstance(fields, dict) else []
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        users = (kind for kind in classes if not str(kind.__module__).startswith(("torch", "builtins")))
        for name, value in ((name, vars(kind)[name]) for kind in users for name in sorted(names & vars(kind).keys())):
            if not hasattr(type(value), "__get__"):
                self._inherited.append((owner, name, value))
            found.append(value)
        return found

    def _hold(self, container: Any, keys: list[Any] | None, counted: bool) -> list[Any]:
        """Watches the items at `keys`, or all, and gives their values."""
        if id(container) not in self._holders:
            self._holders[id(container)] = _Holder(container, _items(container), [], counted)
            self.known[id(container)] = container
        holder = self._holders[id(container)]
        holder.is_whole |= keys is None
        watched = set(holder.watched)
        new = [key for key in (holder.before if keys is None else keys) if key not in watched and key in holder.before]
        holder.watched += new
        return [holder.before[key] for key in new]

    def _undo(self, changes: list[_Change]) -> None:
        self._changes += changes
        for change in changes:
            container, before = change.holder.container, change.holder.before
            if isinstance(container, _LISTS):
                _assign(container, slice(None), before.values())
            else:
                _assign(container, change.key, before.get(change.key, _MISSING))

    def _find_changes(self) -> list[_Change]:
        return [change for holder in self._holders.values() for change in self._changes_in(holder)]

    def restore(self) -> bool:
        """Puts back all that the trace has changed. Tells whether that included a traced tensor."""
        changes = self._find_changes()
        for change in changes:
            change.repeats = False
        self._undo(changes)
        return any(holds_fakes(change.value, self.known) for change in changes)

    def _changes_in(self, holder: _Holder) -> Iterator[_Change]:
        before, after = holder.before, holder.now()
        if isinstance(holder.container, _LISTS):
            items = list(after.values())
            if any(after.get(at, _MISSING) is not old for at, old in before.items()):
                yield _Change(holder, slice(None), items, self._has_tensors([*before.values(), *items]))
            elif added := items[len(before) :]:
                yield _Change(holder, None, added, self._has_tensors(added))
            return
        for key in {**before, **after}:
            old, new = before.get(key, _MISSING), after.get(key, _MISSING)
            if new is not old and (holder.is_whole or key in self._names):
                yield _Change(holder, key, new, isinstance(new, bool) or self._has_tensors([old, new]))

    def _has_tensors(self, values: list[Any]) -> bool:
        return any(isinstance(value, Tensor) for value in values) or holds_fakes(values, self.known)

    def describe(self, results: Results, returned: Any) -> Description:
        """How each call makes its result and its assignments."""
        repeated = [change for change in self._find_changes() if change.repeats]
        self._undo(repeated)
        parts = [results.describe(value) for value in (returned, *(change.value for change in repeated))]
        targets = [(change.holder.container, change.key) for change in repeated]
        return ("made", functools.partial(_assign_all, targets), parts) if repeated else parts[0]

    def keep_the_rest(self) -> None:
        """Makes the assignments that happen only when tracing."""
        for change in self._changes:
            if not change.repeats:
                _assign(change.holder.container, change.key, change.value)

    def watches(self, read: Collection[int], leaves: list[Any], given: int) -> list[tuple[Description, Description]]:
        """The places to check on each call. `read` has the ids of the real tensors that the trace has come upon.

        The first `given` leaves are arguments. Each other is taken from the first place where it was seen, and must
        still be in the others.
        """
        changes: dict[int, list[_Change]] = {}
        for change in self._changes:
            changes.setdefault(id(change.holder), []).append(change)
        checks: list[tuple[Description, Description]] = [
            (("constant", items), ("opened", frozenset, ("equal", before)))
            for items, before in self._sets
            if items == before
        ]
        seen = [
            (("answer", functools.partial(getattr, owner, name)), value)
            for owner, name, value in self._inherited
            if getattr(owner, name, _MISSING) is value
        ]
        for holder in self._holders.values():
            seen += _relied_on(holder, changes.get(id(holder), []), read, checks)
        places: dict[int, list[Description]] = {}
        for place, value in seen:
            if id(value) in read:
                places.setdefault(id(value), []).append(place)
            else:
                checks.append((place, ("any tensor",) if isinstance(value, Tensor) else constant_pattern(value)))
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and id(leaf) in read:
                first, *others = places.get(id(leaf), [("constant", leaf)])
                checks.append((first, ("tensor",) if at >= given else ("leaf", at)))
                checks += [(place, ("leaf", at)) for place in others]
        return checks


def is_left_alone(generator: torch.Generator) -> bool:
    """Under `guarding_generators`: whether it was there before the trace, which has not seeded it."""
    return generator is torch.default_generator or generator.initial_seed() == _UNLIKELY_SEED


def _relied_on(
    holder: _Holder, changes: list[_Change], read: Collection[int], checks: list[tuple[Description, Description]]
) -> list[tuple[Description, Any]]:
    """The places of a holder that a trace relies on, with their values. Checks of its size are added to `checks`."""
    container, before = holder.container, holder.before
    # An empty list that gets tensors may be a cache. The next trace shows whether they are read.
    may_be_cache = not before and any(change.repeats for change in changes)
    if changes and isinstance(container, _LISTS) and not (may_be_cache or any(id(v) in read for v in before.values())):
        # A log, which the function only adds to.
        return []
    items = [change for change in changes if not isinstance(container, _LISTS)]
    once = {change.key for change in items if not change.repeats}
    for change in items:
        # What a first call makes, a later one may find.
        if change.repeats and change.key not in before:
            checks.append((("answer", functools.partial(container.__contains__, change.key)), ("same", False)))
    # What a compiler has changed since, such as a count of its own, is none of the function's business.
    now = holder.now()
    if holder.counted and not items and len(now) == len(before):
        checks.append((("constant", container), ("length", len(before))))
    kept = (key for key in holder.watched if key not in once and now.get(key, _MISSING) is before[key])
    return [(holder.place(key), before[key]) for key in kept]


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith(_LIBRARIES) or file.startswith("<frozen")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
