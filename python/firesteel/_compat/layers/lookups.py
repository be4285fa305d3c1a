"""Traces a `__getattribute__` that is written in Python once for each object and name.

Transformers' configurations have one, and the code around the layers asks them the same things for each layer.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch._dynamo import exc
from torch._dynamo.variables import UserDefinedObjectVariable

from firesteel._compat.layers.observation import Observation, nodes_after
from firesteel._compat.layers.variables import Call, ambient, is_constant

Observe = Callable[[Call, Callable[[], Any]], tuple[Observation, Any]]


class _Answer(NamedTuple):
    value: Any
    """A variable, or a list of the arguments of an `AttributeError`."""
    touched: dict[int, Any]


class Lookups:
    def __init__(self, observe: Observe) -> None:
        self._observe = observe
        self._asked: set[Hashable] = set()
        self._answers: dict[Hashable, _Answer] = {}

    def look_up(self, call: Call, trace: Callable[[], Any]) -> Any:
        """`call.way` is the function, and its arguments are the object and the name."""
        owner, name = (argument.realize() for argument in call.args)
        if type(owner) is not UserDefinedObjectVariable or not owner.source or not is_constant(name):
            return trace()
        key = call.way, owner.source, name.value, ambient(call.tx)
        if key not in self._asked:
            self._asked.add(key)
            return trace()
        value = self._answers[key].value if key in self._answers else self._learn(key, call, trace)
        if type(value) is list:
            exc.raise_observed_exception(AttributeError, call.tx, args=value)
        return value

    def _learn(self, key: Hashable, call: Call, trace: Callable[[], Any]) -> Any:
        def answer() -> Any:
            try:
                return trace()
            except exc.ObservedAttributeError:
                error = call.tx.exn_vt_stack._current_exception
                if error.python_type() is not AttributeError:
                    raise
                exc.handle_observed_exception(call.tx)
                return list(error.args)

        seen, value = self._observe(call, answer)
        # Anything else may be a new object each time.
        is_lasting = type(value) is list or value.source or is_constant(value)
        if is_lasting and seen.has_left_all_as_it_was() and not nodes_after(seen.start):
            self._answers[key] = _Answer(value, seen.touched())
        return value

    def note_write(self, variable: Any) -> None:
        kept = () if variable.source else self._answers.items()
        self._answers = {key: answer for key, answer in kept if id(variable) not in answer.touched}
