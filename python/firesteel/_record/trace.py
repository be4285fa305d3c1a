"""What the recorder writes and `_core.Trace` reads: the mirror of `firesteel_ir::trace`, which explains the fields.

Sizes stay symbolic numbers here, because PyTorch may still learn that two of them are equal.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from firesteel._core import Unsupported


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}: {self.code}"


class GraphLine(SourceLine):
    """A line, with the node of Dynamo's graph that stands for it and, before that, the nodes whose bodies hold it."""

    nodes: tuple[Node, ...]


class NeedsEager(Unsupported):
    """One operator has to run on real tensors, between compiled pieces. By default it is the one being recorded."""

    def __init__(self, message: str, line: SourceLine | None = None) -> None:
        super().__init__(message)
        self.line = line


class NotCompiled(NeedsEager):
    """As `NeedsEager`, for an operator whose work the user expects to be compiled, and so has to be told of."""


@dataclass(frozen=True)
class Obstacle:
    """Why a function was not compiled, and what could run on real tensors so that the rest is."""

    cause: Exception
    line: SourceLine | None = None
    """Where the recording stopped."""
    culprit: SourceLine | None = None
    """The line of one operator that stands in the way."""
    argument: int | None = None
    """The position of an argument that does, whose first reader must then run for real."""

    def __post_init__(self) -> None:
        # Tracebacks would keep the call's arguments alive.
        error: BaseException | None = self.cause
        while error is not None:
            error = error.with_traceback(None).__context__

    @staticmethod
    def of(cause: Obstacle | Exception) -> Obstacle:
        return cause if isinstance(cause, Obstacle) else Obstacle(cause)


class Slot:
    """One tensor with fixed sizes and strides: a `trace::Tensor`."""

    __slots__ = (
        "aliased",
        "base",
        "data_view",
        "device",
        "dtype",
        "offset",
        "opaque",
        "requires_grad",
        "sizes",
        "strides",
    )

    def __init__(self, tensor: torch.Tensor, view_of: Slot | None = None) -> None:
        self.dtype, self.device, self.sizes = tensor.dtype, tensor.device, tensor.shape
        self.opaque = tensor.layout is not torch.strided
        self.strides = () if self.opaque else tensor.stride()
        self.offset = 0 if self.opaque else tensor.storage_offset()
        self.requires_grad = False
        self.aliased = view_of is not None
        """Whether another tensor may show its memory."""
        if view_of is not None:
            view_of.aliased = True
        self.base: Slot | None = view_of and view_of.owner
        self.data_view: View | None = view_of.data_view if view_of else None
        """The `.data` that it is, or is a view of."""

    @property
    def owner(self) -> Slot:
        """The argument or result whose memory this is."""
        return self.base or self

    @property
    def is_inexact(self) -> bool:
        """Whether its dtype can have a gradient."""
        return self.dtype.is_floating_point or self.dtype.is_complex


@dataclass(eq=False, slots=True)
class Compute:
    op: str
    args: list[Any]
    results: list[Any]
    line: SourceLine | None
    ordered: bool = False
    checkpointed: bool = False
    writes: tuple[int, ...] = ()
    derivative: Derivative | None = None
    grad_enabled: bool = False


@dataclass(eq=False, slots=True)
class View:
    op: str
    args: list[Any]
    results: list[Slot]
    line: SourceLine | None
    grad_enabled: bool


@dataclass(eq=False, slots=True)
class Write:
    target: Slot
    source: Slot
    line: SourceLine | None
    tracked: bool
    counted: bool
    exclusive: bool = False
    reads: tuple[Slot, ...] = ()


@dataclass
class SharedStorage:
    whole: Slot
    members: list[Slot]
    bases: list[tuple[Slot, Slot]]


@dataclass(eq=False)
class Recording:
    arguments: list[Any] = field(default_factory=list)
    shared: list[SharedStorage] = field(default_factory=list)
    statements: list[Compute | View | Write] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    rebound: list[tuple[int, Slot]] = field(default_factory=list)
    assumed: list[Any] = field(default_factory=list)


DerivativeInput = tuple[Literal["operand", "result", "tangent"], int]


@dataclass
class Derivative:
    body: Recording
    inputs: list[DerivativeInput]
    gradients: list[int]


def leaves(values: Any) -> list[Any]:
    """The items of nested lists and tuples, in order."""
    if not isinstance(values, (list, tuple)):
        return [values]
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += leaves(value)
        else:
            found.append(value)
    return found


def slots_in(values: Any) -> list[Slot]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, Slot)]


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor)]
