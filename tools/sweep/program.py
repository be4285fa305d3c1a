"""A small tensor program as source text, with the inputs of each call to it."""

from __future__ import annotations

import functools
import math
import re
import textwrap
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel._core import is_wrapper

from .control import CONTROL
from .effects import FUNCTIONS, noting_effects
from .observe import Backward, Detail, Observation, Region, halves, jittered, observe, pair, storage_of, unchanged

_NAME = re.compile(r"\b[pvx]\d+\b")
_PICKS_A_ZERO = re.compile(r"amax|amin|max\(\)|maximum|minimum")
# The gradient of a product goes by whether a factor is zero, and that of control flow by the path taken.
_LAYS_OUT_BY_DATA = re.compile(r"\.prod\(|lambda")
_NUMBER = re.compile(r"\b[ijr]\b")
# Dynamo breaks the graph at some of these.
_CHANGES_METADATA = re.compile(r"\.(t|transpose|\w*squeeze|as_strided|resize|set|detach|requires_grad)_\(")
_SCOPE = {"torch": torch, "F": torch.nn.functional, "math": math, **FUNCTIONS, **CONTROL}
_LARGEST = 3000


@dataclass(frozen=True)
class Statement:
    text: str
    """`v3 = ...`, or a write to the first variable that it names."""
    rounds: bool = False
    """A correct compiler may round its result differently."""
    jumps: bool = False
    """Its result or its gradient is discontinuous, so its operands must be exact."""
    no_grad: bool = False

    @property
    def target(self) -> str | None:
        return self.text.partition(" ")[0] if re.match(r"\w+ = ", self.text) else None

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.text)[self.target is not None :]

    def __str__(self) -> str:
        return f"with torch.no_grad():\n    {self.text}" if self.no_grad else self.text


@dataclass(frozen=True)
class Call:
    sizes: tuple[int, int, int]
    """The values of `n`, `m` and `k`."""
    numbers: tuple[int, int, float]
    """The arguments `i`, `j` and `r`."""
    aliased: bool = True
    """If not, `alias(t)` has the layout of `t` in memory of its own."""


@dataclass
class Replay:
    """The variables after an eager run of one call."""

    variables: dict[str, Any]
    inexact: set[int]
    """Storages whose contents depend on rounding."""
    raised: bool = False

    def is_exact(self, name: str) -> bool:
        return storage_of(self.variables[name]) not in self.inexact


@dataclass(frozen=True)
class Program:
    setup: tuple[Statement, ...]
    """Makes the arguments `x0`, `x1`, ... outside the compiled function."""
    body: tuple[Statement, ...]
    outputs: tuple[str, ...]
    differentiated: tuple[str, ...]
    calls: tuple[Call, ...]
    dynamic: bool
    device: str
    overwritten: tuple[str, ...] = ()
    """The arguments and outputs that the caller writes to before the backward."""
    returned: tuple[str, ...] = ()
    """Expressions of integers, which follow the outputs."""
    backward: Backward = Backward.PLAIN
    breaks: bool = False
    """Whether the graph breaks before about half of the statements, so that values of all kinds become arguments."""
    wrapped: bool = False
    """Whether most floating-point arguments are `TwoTensor`s."""

    @property
    def arguments(self) -> list[str]:
        return [line.target for line in self.setup if line.target and line.target.startswith("x")]

    @property
    def is_one_graph(self) -> bool:
        return not self.breaks and not _CHANGES_METADATA.search(self.source())

    @property
    def _takes_numbers(self) -> bool:
        return any(map(_NUMBER.search, [*self.returned, *(line.text for line in self.body)]))

    @property
    def details(self) -> Detail:
        """Which of two tied zeros is the extreme depends on eager's vector width. See the docs for the strides."""
        signs = Detail.NONE if _PICKS_A_ZERO.search(self.source()) else Detail.ZERO_SIGNS
        is_plain = all(line.target and not _LAYS_OUT_BY_DATA.search(line.text) for line in self.body)
        return signs | (Detail.GRADIENT_STRIDES if is_plain else Detail.NONE)

    def source(self) -> str:
        # By a statement's text, so that shrinking leaves the other breaks where they are.
        broken = {line for line in self.body if self.breaks and zlib.crc32(line.text.encode()) % 2}
        lines = ["torch._dynamo.graph_break()\n" * (line in broken) + str(line) for line in self.body]
        lines.append(f"return ({''.join(f'{name}, ' for name in self.outputs + self.returned).rstrip()})")
        parameters = self.arguments + ["i", "j", "r"] * self._takes_numbers
        return f"def f({', '.join(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ")

    def __str__(self) -> str:
        def describe(call: Call) -> str:
            numbers = f", i, j, r = {call.numbers}" * self._takes_numbers
            return f"n, m, k = {call.sizes}{numbers}{'' if call.aliased else ' without aliasing'}"

        calls = "; ".join(map(describe, self.calls))
        notes = f"# {calls}; dynamic={self.dynamic}; gradient of {', '.join(self.differentiated) or 'nothing'}"
        notes += "".join(f"; {name} is overwritten first" for name in self.overwritten)
        return "\n".join([notes, *map(str, self.setup), self.source()])

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = dict(_SCOPE)
        exec(compile(self.source(), "<generated>", "exec"), scope)
        return scope["f"]  # type: ignore[no-any-return]

    def _variables(self, call: Call, device: str, wrapped: bool = False) -> dict[str, Any]:
        variables: dict[str, Any] = dict(zip("nmkijr", call.sizes + call.numbers, strict=True))
        variables.update(_SCOPE, fresh=functools.partial(_fresh_pair if wrapped else _fresh, device))
        variables["alias"] = (lambda tensor: tensor) if call.aliased else _apart
        for line in self.setup:
            exec(_compiled(str(line)), variables)
        return variables

    def _named(self, name: str) -> str | None:
        """The variable behind the name of an observation."""
        role, index = name.split()
        return {"input": self.arguments, "output": self.outputs}[role][int(index)] if role != "gradient" else None

    def _observe(self, function: Callable[..., Any], call: Call, region: Region = unchanged) -> Observation:
        variables = self._variables(call, self.device, self.wrapped)
        made = [variables[line.target] for line in self.setup if line.target]
        leaves = list({id(t): t for t in made if t.is_leaf and t.requires_grad}.values())
        inputs = [variables[name] for name in self.arguments]

        def among(names: tuple[str, ...]) -> Callable[[str], bool]:
            return lambda name: self._named(name) in names

        differentiated, overwritten = among(self.differentiated), among(self.overwritten)
        numbers = call.numbers if self._takes_numbers else ()
        with noting_effects() as effects:
            seen = observe(
                lambda *tensors: function(*tensors, *numbers),
                *(inputs, leaves, differentiated, region, overwritten, self.backward),
            )
        seen.facts.update(effects)
        if self.wrapped:
            # A view of a tensor that the caller never sees is returned as a tensor of its own.
            seen.facts = {name: None if fact == "hidden" else fact for name, fact in seen.facts.items()}
        return seen

    def run(self, function: Callable[..., Any]) -> list[Observation]:
        return [self._observe(function, call) for call in self.calls]

    def crashes_eager(self) -> bool:
        if not (self.wrapped and ".set_(" in self.source()):
            return False
        runs = [self._observe(self.function(), call, lambda _: _RefusingMixedSets()) for call in self.calls]
        return any(isinstance(run.error, _MixedSet) for run in runs)

    def alternatives(self, call: int) -> list[Observation]:
        return jittered(lambda region: self._observe(self.function(), self.calls[call], region))

    def is_exact(self, name: str) -> bool:
        variable = self._named(name)
        return variable is not None and all(replay.raised or replay.is_exact(variable) for replay in self.replays or [])

    @functools.cached_property
    def replays(self) -> list[Replay] | None:
        """An eager run of each call. `None` if eager does not define the result, or rounding could decide it."""
        replays = []
        for call in self.calls:
            try:
                # Even for a GPU, where a bad index would end the process.
                replay = Replay(self._variables(call, "cpu"), set())
            except (RuntimeError, IndexError):
                return None
            torch.default_generator.manual_seed(0)
            try:
                with noting_effects():
                    if not all(replay.raised or _step(replay, statement, self.device) for statement in self.body):
                        return None
                for expression in self.returned:
                    eval(expression, replay.variables)
            except ArithmeticError:
                return None
            replays.append(replay)
        return replays


class _MixedSet(Exception):
    pass


class _RefusingMixedSets(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is torch.ops.aten.set_ and not is_wrapper(args[0]) and any(map(is_wrapper, args)):
            raise _MixedSet
        return func(*args, **(kwargs or {}))


def _step(replay: Replay, statement: Statement, device: str) -> bool:
    """Runs the statement, and says whether its result is well defined."""
    operands = [replay.variables[name] for name in statement.operands]
    exact = all(map(replay.is_exact, statement.operands))
    if statement.jumps and not exact:
        return False
    room = operands[0].untyped_storage().nbytes() if operands else 0
    try:
        exec(_compiled(str(statement)), replay.variables)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        replay.raised = True
        return not isinstance(error, NotImplementedError | TypeError)
    if statement.target is None:
        result = operands[0]
        if result.untyped_storage().nbytes() > room and statement.text.startswith(f"{statement.operands[0]}.resize_"):
            # It now shows memory that nothing has written.
            return False
        # Eager does not always notice an overlap. Its result then depends on the order of its loops, or on a race.
        read = [name for name in statement.operands[1:] if name != statement.operands[0]]
        shared = [name for name in read if storage_of(replay.variables[name]) == storage_of(result)]
        overlaps = any(f"{name}.clone()" not in statement.text for name in shared)
        if device != "cpu" and (overlaps or _overlaps_itself(result)):
            return False
    else:
        result = replay.variables[statement.target]
    if not exact and not result.is_floating_point():
        return False
    if not exact or (statement.rounds and result.is_floating_point()):
        replay.inexact.add(storage_of(result))
    small = not result.is_floating_point() or bool((result.detach().abs() < _LARGEST).all())
    return small and result.numel() < 20_000 and result.dim() < 6


def _overlaps_itself(tensor: Tensor) -> bool:
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (
        tensor.numel() > 0
        and len(torch.arange(span + 1).as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()
    )


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> Any:
    return compile(text, "<generated>", "exec")


def _fresh(device: str, shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    """Random numbers. For an even seed they are quarters, so that there are ties and zeros."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    if dtype == torch.bool:
        return (values > 0).to(device)
    if not dtype.is_floating_point:
        return (values * 4).long().to(device, dtype)
    return (values if seed % 2 else (values * 4).round() / 4 + 0.0).to(device, dtype)


def _fresh_pair(device: str, shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    """The second half has the numbers of the first in reverse, so that the program suits both."""
    first = _fresh(device, shape, dtype, seed)
    if seed % 5 == 0 or not dtype.is_floating_point:
        return first
    return pair(first, first.flatten().flip(0).view(shape).clone())


def _apart(tensor: Tensor) -> Tensor:
    if is_wrapper(tensor):
        return pair(*(_apart(half.detach()) for half in halves(tensor))).requires_grad_(tensor.requires_grad)
    whole = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
    copy = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    return copy.requires_grad_(tensor.requires_grad)
