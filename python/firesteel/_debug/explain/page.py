"""Builds the one-file page of a report. Its script makes the content from JSON, and only ever as text nodes."""

from __future__ import annotations

import json
from importlib import resources
from string import Template

from firesteel import _core
from firesteel._debug.explain.facts import Facts

_WIDTH, _HEAD, _ROW, _MOST_ROWS = 176, 36, 15, 6
_SCRIPTS = ("common.js", "graphs.js", "tables.js", "main.js")


def page(data: Facts) -> str:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath("page").joinpath(name).read_text(encoding="utf-8")

    drawings = [[_drawing(program) for program in graph["programs"]] for graph in data["graphs"]]
    # With no `<` in it, no text of the user's can end the element that holds it.
    payload = json.dumps({**data, "drawings": drawings}, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(map(read, _SCRIPTS))
    return Template(read("index.html")).substitute(style=read("style.css"), data=payload, script=script)


def _drawing(program: Facts) -> Facts:
    """A box for each step, with a row for each of a kernel's operators, and an edge for each use of a result."""
    steps = program["steps"]
    rows = [
        min(_MOST_ROWS, sum(not it["is_view"] for it in step["operators"])) * (step["kind"] == "kernel")
        for step in steps
    ]
    sizes = [(_WIDTH, _HEAD + _ROW * count + 4 * bool(count)) for count in rows]
    edges = [(source, at) for at, step in enumerate(steps) for source in step["after"]]
    corners, routes = _core.lay_out(sizes, edges)
    boxes = [(*corner, *size) for corner, size in zip(corners, sizes, strict=True)]
    return {"boxes": boxes, "rows": rows, "edges": [(*edge, route) for edge, route in zip(edges, routes, strict=True)]}
