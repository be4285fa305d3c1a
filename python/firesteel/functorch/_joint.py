"""The joint FX graph of a program: its forward, followed by the backward of each of its autograd nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from firesteel import _compat
from firesteel._compat import FakeTensorMode
from firesteel.functorch import _fx
from firesteel.functorch._compilers import Compilers, config
from firesteel.functorch._export import Exporter, export
from firesteel.functorch._graph import Formulas, Needs, Program, Value


@dataclass
class Part:
    """Where one autograd node is in the joint graph."""

    needs: Needs
    tangents: list[str]
    """The names of the placeholders for its tangents and buffers."""
    given: list[int | None]
    """For each of `Formulas.given`, its position among the gradients of the joint graph."""
    needed: list[fx.Node]


class Joint:
    def __init__(
        self, program: Program, examples: Sequence[Any], order: list[int], mode: FakeTensorMode, compilers: Compilers
    ) -> None:
        """`examples` has a fake for each argument. Their placeholders come in this `order`."""
        self.program, self.mode, self.compilers, self._examples = program, mode, compilers, examples
        self.autocast = config.backward_pass_autocast
        self.primals = [at for at in order if program.arguments[at] is not None]
        """The position among the arguments of each placeholder of the forward."""
        self.count = len(program.forward.overwrites) + program.seen + len(program.bound)
        """Of the forward's outputs: new contents of arguments, results, and numbers that depend on data."""
        self.parts: list[Part] = []
        self.symbols: dict[int, Any] = {}
        self.graph = export(mode, compilers.decompositions, self._run)

        results = _fx.outputs(self.graph)
        for part in reversed(self.parts):
            part.needed = [results.pop() for _ in part.needs.needed][::-1]
            for node in part.needed:
                node.meta[_fx.RECALLED] = True
        self.graph.output_node().args = (results,)
        self.graph.eliminate_dead_code(lambda node: _fx.RECALLED in node.meta or _is_fixed(node))
        borrowed = {slot for needs in program.nodes for slot in needs.borrowed}
        for at, node in zip(self.primals, _fx.placeholders(self.graph), strict=False):
            if at not in borrowed and not _fx.is_number(node):
                node.meta[_fx.FOREIGN] = True

    def add_primals(self, exporter: Exporter) -> list[Tensor]:
        """Adds their placeholders and binds their symbols. Returns the inputs of the forward."""
        program, forward, examples = self.program, self.program.forward, self._examples
        for number, at in enumerate(self.primals, 1):
            exporter.placeholder(f"primals_{number}", examples[at])
        for at in sorted(self.primals, key=lambda at: isinstance(examples[at], Tensor)):
            if isinstance(argument := program.arguments[at], Value):
                exporter.bind_type(forward.types[argument.id], examples[at])
                exporter.bind(program.offsets[at], examples[at].storage_offset())
            else:
                exporter.bind(argument, examples[at])
        return [example for example in examples if isinstance(example, Tensor)]

    def _run(self, exporter: Exporter) -> list[Any]:
        program, forward, inputs = self.program, self.program.forward, self.add_primals(exporter)
        values = exporter.run(forward, inputs, {_fx.PHASE: "is_forward"}, self.compilers.tables)
        outputs = [values[output] for output in forward.outputs]
        contents = [values[value] for _, value in forward.overwrites]
        results = outputs[: program.seen]
        if self.compilers.keeps_writes and not program.nodes:
            contents, results = _write([inputs[at] for at, _ in forward.overwrites], contents, results)
        results = [*contents, *results, *(exporter.symbols[symbol.id] for symbol in program.bound)]
        self.symbols = exporter.symbols

        slots, needed, count = [*self._examples, *outputs], [], 0
        gradients: list[Any] = [None] * len(self.primals) if program.nodes else []
        for at, needs in enumerate(program.nodes):
            saved = [slots[slot] for slot in needs.needed]
            names = [f"tangents_{count + n}" for n in range(1, len(needs.formulas.graph.inputs) - len(saved) + 1)]
            given = self.differentiate(exporter, needs.formulas, saved, names, at)
            self.parts.append(Part(needs, names, self.arrange(gradients, given, needs), []))
            needed += saved
            count += len(names)
        return [*results, *gradients, *needed]

    def differentiate(
        self, exporter: Exporter, formulas: Formulas, saved: Sequence[Tensor], names: Sequence[str], owner: int
    ) -> list[Tensor | None]:
        """Adds a placeholder for each tangent, and the formulas. Returns the values of `formulas.given`."""
        graph = formulas.graph
        types = [graph.types[value] for value in graph.inputs[len(saved) :]]
        tangents = [exporter.placeholder(name, exporter.dense(ty)) for name, ty in zip(names, types, strict=True)]
        with self._under_autocast():
            values = exporter.run(graph, [*saved, *tangents], {_fx.PHASE: "is_backward", _fx.OWNER: owner}, {})
        return [None if value is None else values[value] for value in formulas.given]

    @contextlib.contextmanager
    def _under_autocast(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for settings in self.autocast if isinstance(self.autocast, (list, tuple)) else ():
                stack.enter_context(torch.autocast(**{**settings, "cache_enabled": False}))
            yield

    def arrange(self, gradients: list[Any], given: Sequence[Any], needs: Needs) -> list[int | None]:
        """Puts each gradient at the place of its primal if that is free, and else at the end. Returns the places."""
        place_of = {argument: place for place, argument in enumerate(self.primals)}
        places: list[int | None] = []
        for at, value in enumerate(given):
            argument = needs.arguments[at] if at < len(needs.arguments) else None
            place = None if argument is None else place_of[argument]
            if value is None:
                place = None
            elif place is None or gradients[place] is not None:
                place = len(gradients)
                gradients.append(value)
            else:
                gradients[place] = value
            places.append(place)
        return places

    def module(self) -> tuple[fx.GraphModule, tuple[list[Any], list[Any]]]:
        """A copy that a partitioner may change, and its example inputs."""
        inputs, results = _fx.placeholders(self.graph), _fx.outputs(self.graph)
        graph = _fx.extract(inputs, [node for node in self.graph.nodes if node.op.startswith(("call", "get"))], results)
        values = [node.meta["val"] for node in inputs]
        examples = values[: len(self.primals)], values[len(self.primals) :]
        nesting = [0] * self.count, [0] * (len(results) - self.count)
        _compat.call_with_lists(graph, ["primals", "tangents"], examples, nesting)
        return fx.GraphModule(self.root, graph), examples

    @property
    def root(self) -> torch.nn.Module:
        """Holds the constants that decompositions have made."""
        root = self.graph.owning_module
        assert root is not None
        return root


def _is_fixed(node: fx.Node) -> bool:
    return node.op in ("placeholder", "output") or _fx.must_run(node)


def _write(targets: list[Tensor], contents: list[Tensor], results: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Ends an inference graph with a `copy_` into each written input."""
    written = set(map(_compat.storage_id, targets))

    def apart(tensor: Tensor) -> Tensor:
        is_shared = tensor.layout is torch.strided and _compat.storage_id(tensor) in written
        return tensor.clone() if is_shared else tensor

    contents, results = list(map(apart, contents)), list(map(apart, results))
    for target, source in zip(targets, contents, strict=True):
        if 0 not in target.stride():
            target.copy_(source)
    return contents, results
