"""Spells a case in Python, for the script that `_core.script_text` makes of it."""

from __future__ import annotations

import base64
import importlib
import io
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from firesteel import _compat, _core
from firesteel._core import Difference
from firesteel._debug.case import Case
from firesteel._record.ambient import autocast_state
from firesteel._record.block import FUNCTION, Block, run, source_line
from firesteel._record.nodes import higher_order_name
from firesteel._values import tensors_in

_NAMESPACES = ("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft", "operator", "math")


def drawn(args: Sequence[Any]) -> list[Any]:
    """`args` with random numbers, which a script can draw, for the floats whose layout is nothing special."""
    generator = torch.Generator("cpu").manual_seed(1)

    def draw(arg: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            made = torch.randn(arg.shape, generator=generator, dtype=torch.float32, device="cpu").to(arg)
            if isinstance(arg, Parameter):
                return Parameter(made, arg.requires_grad)
            return made.requires_grad_(arg.requires_grad) if arg.is_leaf else made.requires_grad_().view_as(made)

    return [draw(arg) if is_drawable else arg for arg, is_drawable in zip(args, _drawable(args), strict=True)]


def _drawable(args: Sequence[Any]) -> list[bool]:
    storages = [_compat.storage_id(part) for arg in tensors_in(args) for part in _core.parts_of(arg).values()]
    return [
        isinstance(arg, Tensor)
        and not _core.is_wrapper(arg)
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
    parts = {
        "summary": summary,
        "versions": f"firesteel {_core.__version__} and torch {torch.__version__}",
        "functions": writer.functions,
        "arguments": arguments,
        "stored": stored,
        "default_dtype": str(torch.get_default_dtype()),
        "contexts": contexts,
        "settings": [(name, writer.literal(value)) for name, value in settings.items()],
        "difference": (difference.kind, difference.name, difference.size),
        "imports": list(writer.imports),
    }
    return _core.script_text(parts)


def _arguments(writer: _Writer, args: Sequence[Any], is_drawn: bool) -> tuple[list[Any], str]:
    """A description of each, and the data of the tensors that are not drawn."""
    described, kept, first = list[Any](), list[Tensor](), dict[int, int]()
    for at, (arg, is_drawable) in enumerate(zip(args, _drawable(args), strict=True)):
        if not isinstance(arg, Tensor) or first.setdefault(id(arg), at) != at:
            described.append(first[id(arg)] if isinstance(arg, Tensor) else writer.literal(arg))
            continue
        form = {"sizes": list(arg.shape) if is_drawable else [], "dtype": str(arg.dtype), "device": str(arg.device)}
        history = {
            "is_parameter": isinstance(arg, Parameter),
            "requires_grad": arg.requires_grad,
            "is_leaf": arg.is_leaf,
        }
        described.append({"is_drawn": is_drawn and is_drawable, **form, **history})
        if not (is_drawn and is_drawable):
            kept.append(arg.detach())
    file = io.BytesIO()
    torch.save(kept, file)
    return described, base64.encodebytes(zlib.compress(file.getvalue(), 1)).decode()


class _Writer:
    def __init__(self) -> None:
        self.functions: list[dict[str, Any]] = []
        self.imports: set[str] = set()
        self._bodies = 0

    def function(self, module: GraphModule, name: str) -> str:
        block = Block.of(module)
        statements = [
            (node.name, self._expression(node), (line := source_line(node)) and line[:2]) for node in block.body
        ]
        parameters, result = [node.name for node in block.inputs], self.literal(block.outputs)
        self.functions.append({"name": name, "parameters": parameters, "statements": statements, "result": result})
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
        if name == "invoke_subgraph":
            return f"torch.compiler.nested_compile_region({args[0]})({', '.join(args[2:])})"
        function = {FUNCTION: "traced_function", "scan": "traced_scan"}.get(name) or self._qualified(node.target)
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
