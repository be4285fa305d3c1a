"""Why a recording stops, and at which line of the user's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from firesteel._core import Unsupported


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}: {self.code}"

    def as_stack_trace(self) -> str:
        """As an FX node holds it."""
        return '  File "{}", line {}, in {}\n    {}\n'.format(*self)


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


class MisjudgedNumber(NeedsEager):
    """Python itself has to compute a number. Taking it as a constant would serve too, at a compile for each value."""


class EndsPiece(NeedsEager):
    """It is enough that a compiled piece ends after this operator, so that its result is a real tensor."""


class MakesWrappers(Unsupported):
    """A function that Dynamo has left whole computes with tensor subclasses, so its graph has to be flattened."""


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
