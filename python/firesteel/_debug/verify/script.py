"""Writes a case as a Python script that needs only torch and the backend."""

from __future__ import annotations

import base64
import importlib
import io
import math
import textwrap
import zlib
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from firesteel import _compat
from firesteel._core import __version__
from firesteel._debug.case import Case
from firesteel._debug.compare import Difference
from firesteel._record.ambient import autocast_state
from firesteel._record.block import FUNCTION, Block, run, source_line
from firesteel._record.nodes import higher_order_name

_NAMESPACES = ("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft", "operator", "math")
_TRACED_FUNCTION = """\
def traced_function(run_forward, run_backward, *args, **marks):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            outputs, ctx.saved = run_forward(*inputs)
            return outputs

        @staticmethod
        def backward(ctx, *tangents):
            return tuple(run_backward(*tangents, *ctx.saved))

    return Function.apply(*args)
"""


def drawn(args: Sequence[Any]) -> list[Any]:
    """`args` with random numbers, which a script can draw, for the floats whose layout is nothing special."""
    generator = torch.Generator("cpu").manual_seed(1)

    def draw(arg: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            made = torch.randn(arg.shape, generator=generator, dtype=torch.float32, device="cpu").to(arg)
            if isinstance(arg, torch.nn.Parameter):
                return torch.nn.Parameter(made, arg.requires_grad)
            return made.requires_grad_(arg.requires_grad) if arg.is_leaf else made.requires_grad_().view_as(made)

    return [draw(arg) if is_drawable else arg for arg, is_drawable in zip(args, _drawable(args), strict=True)]


def _drawable(args: Sequence[Any]) -> list[bool]:
    storages = [_compat.storage_id(arg) for arg in args if isinstance(arg, Tensor)]
    return [
        isinstance(arg, Tensor)
        and arg.is_floating_point()
        and arg.is_contiguous()
        and storages.count(_compat.storage_id(arg)) == 1
        for arg in args
    ]


def script(case: Case, difference: Difference, summary: str, is_drawn: bool, settings: Mapping[str, Any]) -> str:
    """With `is_drawn`, the arguments came from `drawn`. `settings` are keywords for `torch.compile`."""
    writer = _Writer()
    writer.function(case.module, "program")
    arguments, stored = _arguments(writer, case.args, is_drawn)
    contexts = [f"torch.set_grad_enabled({torch.is_grad_enabled()})"]
    contexts += ["torch.inference_mode()"] * torch.is_inference_mode_enabled()
    devices = zip(("cpu", "cuda"), autocast_state(), strict=True)
    contexts += [f"torch.autocast({device!r}, {dtype})" for device, (enabled, dtype) in devices if enabled]
    names = {"error": "error", "aliasing": f"memory of {difference.name}"}
    return Template(resources.files(__package__).joinpath("script.txt").read_text()).substitute(
        summary="\n".join(f"# {_comment(line)}".rstrip() for line in summary.split("\n")),
        versions=f"firesteel {__version__} and torch {torch.__version__}",
        imports="".join(f"import {name}\n" for name in sorted({"torch", *writer.imports})),
        functions="\n\n".join(writer.definitions),
        arguments=textwrap.indent("\n".join(arguments), " " * 4),
        stored=stored,
        default_dtype=torch.get_default_dtype(),
        contexts=", ".join(contexts),
        settings="".join(f", {name}={writer.literal(value)}" for name, value in settings.items()),
        name=repr(names.get(difference.kind, difference.name)),
        tolerance=f"{difference.size / 2:.3g}",
    )


def _arguments(writer: _Writer, args: Sequence[Any], is_drawn: bool) -> tuple[list[str], str]:
    """The lines that make the arguments, and the definition of the data that they read."""
    lines, kept = [], list[Tensor]()
    first: dict[int, int] = {}
    for at, (arg, is_drawable) in enumerate(zip(args, _drawable(args), strict=True)):
        if not isinstance(arg, Tensor) or first.setdefault(id(arg), at) != at:
            lines.append(f"x{at} = {f'x{first[id(arg)]}' if isinstance(arg, Tensor) else writer.literal(arg)}")
            continue
        if is_drawn and is_drawable:
            made = f"torch.randn({list(arg.shape)}, generator=generator, dtype=torch.float32)"
            made += f".to({str(arg.device)!r}, {arg.dtype})" * (arg.dtype is not torch.float32 or not arg.is_cpu)
        else:
            made = f"stored[{len(kept)}]"
            kept.append(arg.detach())
        if isinstance(arg, torch.nn.Parameter):
            made = f"torch.nn.Parameter({made}, {arg.requires_grad})"
        elif arg.requires_grad:
            made += ".requires_grad_()" + ".clone()" * (not arg.is_leaf)
        lines.append(f"x{at} = {made}")
    lines.append(f"return [{', '.join(f'x{at}' for at in range(len(args)))}]")
    if is_drawn:
        lines.insert(0, "generator = torch.Generator().manual_seed(1)")
    if not kept:
        return lines, ""
    writer.imports |= {"base64", "io", "zlib"}
    file = io.BytesIO()
    torch.save(kept, file)
    data = base64.encodebytes(zlib.compress(file.getvalue(), 1)).decode()
    load = "stored = torch.load(io.BytesIO(zlib.decompress(base64.b64decode(STORED))), weights_only=True)"
    return [load, *lines], f'STORED = """\n{data}"""\n\n'


def _comment(text: str) -> str:
    """Text that cannot leave a comment."""
    return "".join(char if char.isprintable() else " " for char in text)


class _Writer:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.imports: set[str] = set()
        self._bodies = 0

    def function(self, module: GraphModule, name: str) -> str:
        block = Block.of(module)
        lines = [f"def {name}({', '.join(node.name for node in block.inputs)}):"]
        for node in block.body:
            line = source_line(node)
            place = f"  # {_comment(f'{line.file}:{line.line}')}" if line else ""
            lines.append(f"    {node.name} = {self._expression(node)}{place}")
        self.definitions.append("\n".join([*lines, f"    return {self.literal(block.outputs)}\n"]))
        return name

    def _expression(self, node: Node) -> str:
        if node.op == "get_attr":
            held, self._bodies = run(node, (), {}), self._bodies + 1
            return self.function(held, f"body_{self._bodies}") if isinstance(held, GraphModule) else self.literal(held)
        args, name = list(map(self.literal, node.args)), higher_order_name(node)
        keywords = [f"{keyword}={self.literal(value)}" for keyword, value in node.kwargs.items()]
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:] + keywords)})"
        if name.endswith("activation_checkpoint"):
            self.imports.add("torch.utils.checkpoint")
            return f"torch.utils.checkpoint.checkpoint({', '.join(args)}, use_reentrant=False)"
        if name == FUNCTION and _TRACED_FUNCTION not in self.definitions:
            self.definitions.append(_TRACED_FUNCTION)
        function = "traced_function" if name == FUNCTION else self._qualified(node.target)
        return f"{function}({', '.join(args + keywords)})"

    def _qualified(self, target: Any) -> str:
        name = getattr(target, "__name__", type(target).__name__)
        if isinstance(target, _compat.HigherOrderOperator):
            return f"torch.ops.higher_order.{name}"
        if isinstance(target, (_compat.OpOverload, _compat.OpOverloadPacket)):
            return f"torch.ops.{target}"
        if getattr(Tensor, name, None) is target:
            return f"torch.Tensor.{name}"
        homes = (home for home in _NAMESPACES if getattr(importlib.import_module(home), name, None) is target)
        home = next(homes, None) or getattr(target, "__module__", None) or "torch"
        self.imports.add("torch" if home.startswith("torch.") else home)
        return f"{home}.{name}"

    def _items(self, values: Any) -> Iterator[str]:
        return map(self.literal, values)

    def literal(self, value: Any) -> str:
        match value:
            case Node():
                return value.name
            case float() if not math.isfinite(value):
                return f'float("{value}")'
            case tuple():
                return f"({', '.join(self._items(value))}{',' * (len(value) == 1)})"
            case list():
                return f"[{', '.join(self._items(value))}]"
            case dict():
                return f"{{{', '.join(f'{key!r}: {self.literal(item)}' for key, item in value.items())}}}"
            case slice():
                return f"slice({', '.join(self._items((value.start, value.stop, value.step)))})"
            case torch.device():
                return f"torch.device({str(value)!r})"
            case torch.Generator():
                return f"torch.Generator({str(value.device)!r})"
            case Tensor():
                return (
                    f"torch.tensor({self.literal(value.tolist())}, dtype={value.dtype}, device={str(value.device)!r})"
                )
        return self._qualified(value) if callable(value) else repr(value)
