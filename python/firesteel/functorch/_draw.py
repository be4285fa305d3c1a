"""Pictures of FX graphs. Graphviz lays them out if it is installed. An SVG can be drawn without it."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import torch
from torch import fx

from firesteel._record.block import source_line
from firesteel._record.trace import leaves
from firesteel.functorch._compilers import config, make_boxed_compiler

_COLOURS = {"placeholder": "#dbeafe", "output": "#dcfce7", "get_attr": "#fef9c3"}
_CALL_COLOUR = "#f4f4f5"
# Of a picture that we lay out ourselves, in pixels.
_LETTER, _LINE, _PADDING, _GAP = 7.3, 15, 8, 28


def draw_graph(
    traced: fx.GraphModule,
    fname: str,
    figname: str = "fx_graph",
    clear_meta: bool = True,
    prog: str | list[str] | None = None,
    parse_stack_trace: bool = False,
    dot_graph_shape: str | None = None,
) -> None:
    """Writes a picture of the graph, in the format that the extension of `fname` names, or else as SVG.

    `.dot` and `.svg` need nothing. Other formats need Graphviz, whose program and options `prog` may choose. Without
    `clear_meta`, nodes show their types, and with `parse_stack_trace` their lines too.
    """
    base, extension = os.path.splitext(os.fspath(fname))
    kind = extension[1:] or config.torch_compile_graph_format
    path = Path(f"{base}.{kind}")
    labels = {node: _label(node, not clear_meta, parse_stack_trace) for node in traced.graph.nodes}
    source = _dot(labels, figname, dot_graph_shape or "box")
    command = [prog] if isinstance(prog, str) else list(prog or ["dot"])
    if kind in ("dot", "raw", "gv"):
        path.write_text(source, encoding="utf-8")
    elif shutil.which(command[0]):
        done = subprocess.run([*command, f"-T{kind.lower()}"], input=source.encode(), capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(f"firesteel: {command[0]} could not draw {path}: {done.stderr.decode(errors='replace')}")
        path.write_bytes(done.stdout)
    elif kind == "svg" and prog is None:
        path.write_text(_svg(labels, figname), encoding="utf-8")
    else:
        raise RuntimeError(f"firesteel: drawing {path} needs Graphviz's {command[0]}; .svg and .dot need nothing")


def draw_graph_compile(name: str) -> Callable[..., Any]:
    """A compiler that prints each graph, draws it to the file `name`, and runs it as it is."""

    def compiler(fx_g: fx.GraphModule, _: Any) -> fx.GraphModule:
        print(fx_g.code)
        draw_graph(fx_g, name)
        return fx_g

    return make_boxed_compiler(compiler)


def _label(node: fx.Node, typed: bool, with_line: bool) -> list[str]:
    lines = [node.name]
    if node.op not in ("placeholder", "output"):
        is_function = node.op == "call_function" and not hasattr(node.target, "overloadpacket")
        lines.append(getattr(node.target, "__name__", "") if is_function else str(node.target))
        given = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
        lines.append(f"({', '.join(given)})")
    tensors = [value for value in leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)] if typed else []
    lines += [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors]
    if with_line and (line := source_line(node)):
        lines.append(f"{os.path.basename(line.file)}:{line.line}: {line.code}")
    return [_printable(line if len(line) <= 80 else line[:77] + "...") for line in lines]


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _quoted(lines: Sequence[str], special: str = '\\"') -> str:
    escaped = ("".join(f"\\{letter}" if letter in special else letter for letter in line) for line in lines)
    # Graphviz reads HTML's entities in plain strings too.
    return '"' + "\\n".join(escaped).replace("&", "&amp;") + '"'


def _dot(labels: dict[fx.Node, list[str]], name: str, shape: str) -> str:
    special = '\\"{}|<>' if "record" in shape else '\\"'
    lines = [f"digraph {_quoted([_printable(name)])} {{"]
    lines.append(f'  node [shape={_quoted([shape])}, style="filled,rounded", fontname="monospace"];')
    for node, label in labels.items():
        colour = _COLOURS.get(node.op, _CALL_COLOUR)
        lines.append(f'  "{node.name}" [label={_quoted(label, special)}, fillcolor="{colour}"];')
        lines += [f'  "{source.name}" -> "{node.name}";' for source in node.all_input_nodes]
    return "\n".join([*lines, "}", ""])


def _rows(nodes: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Each node below its operands, and each input just above its first use."""
    depth: dict[fx.Node, int] = {}
    for node in nodes:
        depth[node] = 1 + max((depth[source] for source in node.all_input_nodes), default=-1)
    for node in reversed(nodes):
        depth[node] = min((depth[user] - 1 for user in node.users), default=depth[node])
    rows: list[list[fx.Node]] = [[] for _ in range(max(depth.values(), default=0) + 1)]
    for node in nodes:
        rows[depth[node]].append(node)
    return rows


def _svg(labels: dict[fx.Node, list[str]], name: str) -> str:
    boxes: dict[fx.Node, tuple[float, float, float, float]] = {}
    top = right = float(_GAP)

    def centre(node: fx.Node) -> float:
        above = [boxes[source][0] + boxes[source][2] / 2 for source in node.all_input_nodes]
        return sum(above) / len(above) if above else float("inf")

    for row in _rows(list(labels)):
        left = float(_GAP)
        for node in sorted(row, key=centre):
            width = max(map(len, labels[node])) * _LETTER + 2 * _PADDING
            boxes[node] = left, top, width, len(labels[node]) * _LINE + 2 * _PADDING
            left += width + _GAP
        top, right = top + max((boxes[node][3] for node in row), default=0) + _GAP, max(right, left)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right:.0f}" height="{top:.0f}" font-family="monospace" '
        f'font-size="12"><title>{escape(_printable(name))}</title><rect width="100%" height="100%" fill="white"/>',
        '<marker id="tip" refX="6" refY="3" markerWidth="6" markerHeight="6" orient="auto">'
        '<path d="M0,0L6,3L0,6z" fill="#52525b"/></marker>',
    ]
    for node, (x, y, width, _) in boxes.items():
        for at, source in enumerate(node.all_input_nodes, 1):
            left, above, across, down = boxes[source]
            x0, y0, x1 = left + across / 2, above + down, x + width * at / (len(node.all_input_nodes) + 1)
            curve = f"M{x0:.0f},{y0:.0f}C{x0:.0f},{y0 + _GAP / 2:.0f} {x1:.0f},{y - _GAP / 2:.0f} {x1:.0f},{y:.0f}"
            parts.append(f'<path d="{curve}" fill="none" stroke="#52525b" marker-end="url(#tip)"/>')
    for node, (x, y, width, height) in boxes.items():
        colour = _COLOURS.get(node.op, _CALL_COLOUR)
        size = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"'
        parts.append(f'<rect {size} rx="6" fill="{colour}" stroke="#71717a"/>')
        for at, line in enumerate(labels[node], 1):
            parts.append(f'<text x="{x + _PADDING:.0f}" y="{y + _PADDING + at * _LINE - 4:.0f}">{escape(line)}</text>')
    return "\n".join([*parts, "</svg>", ""])
