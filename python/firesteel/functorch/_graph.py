"""A pure graph as the extension exports it: the mirror of `firesteel_ir::graph`, which explains the fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Value:
    id: int


@dataclass(frozen=True)
class Symbol:
    id: int


@dataclass(frozen=True)
class Formula:
    op: str
    operands: tuple[Any, ...]


@dataclass
class Type:
    dtype: torch.dtype
    device: torch.device
    sizes: list[Any]
    strides: list[Any]
    order: list[int] | None
    """The dimensions from outermost to innermost, unless it is sparse."""


@dataclass
class Node:
    op: str
    args: list[Any]
    results: list[Value | Symbol | None]
    writes: list[int]
    ordered: bool
    checked: bool
    checkpointed: bool
    line: tuple[str, int, str, str] | None


@dataclass
class Graph:
    inputs: list[int]
    types: list[Type]
    nodes: list[Node]
    outputs: list[int]
    overwrites: list[tuple[int, int]]


@dataclass
class Formulas:
    """A backward. It takes the values that eager saves, the tangents that are present, and the buffers it writes."""

    graph: Graph
    given: list[int | None]
    """The gradient of each input of the autograd node, and then the new contents of each buffer."""


@dataclass
class Needs:
    """What one autograd node asks of the forward. A slot counts the arguments, and then the forward's outputs."""

    formulas: Formulas
    needed: list[int]
    borrowed: list[int]
    arguments: list[int | None]


@dataclass
class Program:
    forward: Graph
    seen: int
    """How many outputs of the forward the caller gets. The rest are what eager saves."""
    arguments: list[Any]
    offsets: list[Any]
    bound: list[Symbol]
    """The symbols that depend on data."""
    nodes: list[Needs]
