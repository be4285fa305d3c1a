"""A report, as a short text, as JSON and as a page."""

from __future__ import annotations

import html
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from firesteel._debug.explain.facts import Facts
from firesteel._debug.explain.page import page

_MOST_LISTED = 5


class Report:
    """What `firesteel.explain` found. It prints as a summary, and shows as a page in a notebook."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        """All of it, as `save` writes it to a JSON file."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes JSON or one page that needs no network, as the name ends in `.json` or in `.html`."""
        target = Path(path)
        is_json = is_json_name(target)
        target.write_text(json.dumps(self.data) if is_json else page(self.data), encoding="utf-8")
        return target

    def __str__(self) -> str:
        return "\n".join(_summary(self.data))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 780px; border: 0"
        document = html.escape(page(self.data))
        return f'<iframe title="firesteel report" sandbox="allow-scripts" style="{style}" srcdoc="{document}"></iframe>'


def is_json_name(path: Path) -> bool:
    if path.suffix.lower() not in (".json", ".html", ".htm"):
        raise ValueError(f"firesteel: the name of a report must end in .html or .json, and this is {str(path)!r}")
    return path.suffix.lower() == ".json"


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def _size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _place(line: Any) -> str:
    return f"{os.path.basename(line[0])}:{line[1]}" if line else "an unknown line"


def _listed(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LISTED
    return [f"  {line.splitlines()[0][:200]}" for line in lines[:_MOST_LISTED]] + [f"  and {rest} more"] * (rest > 0)


def _summary(data: Facts) -> Iterator[str]:
    graphs, breaks = data["graphs"], data["graph_breaks"]
    recompiled = [graph for graph in graphs if graph["recompile_reasons"]]
    counts = _count(len(graphs), "graph"), _count(len(breaks), "graph break"), _count(len(recompiled), "recompile")
    yield f"firesteel report for {data['title']}: {', '.join(counts)}"
    yield from _listed([f"break at {_place(found['line'])}: {found['reason']}" for found in breaks])
    yield from _listed([f"{graph['function']} recompiled: {graph['recompile_reasons'][0]}" for graph in recompiled])
    yield from _listed([f"{graph['function']}: {graph['fallback']}" for graph in graphs if graph["fallback"]])
    if not graphs:
        yield "  nothing was compiled: Dynamo has captured no operator on tensors"
        return
    stages = ", ".join(f"{stage} {_time(seconds)}" for stage, seconds in data["compile_seconds"].items() if seconds)
    yield f"compile   {_time(sum(data['compile_seconds'].values()))} ({stages})"
    programs = [program for graph in graphs for program in graph["programs"] if program["calls"]]
    if programs:
        yield from _step_summary(programs)
        yield from _memory_summary(data)


def _step_summary(programs: list[Facts]) -> Iterator[str]:
    for role in ("forward", "backward"):
        if own := [program for program in programs if (program["role"] == "forward") == (role == "forward")]:
            kinds = Counter(step["kind"] for program in own for step in program["steps"] * program["calls"])
            names = {"kernel": "fused kernel", "routine": "matrix routine", "library": "library call"}
            listed = ", ".join(_count(kinds[kind], name) for kind, name in names.items())
            yield f"{role:<9} {_time(sum(program['seconds'] * program['calls'] for program in own))} in {listed}"
    groups: dict[tuple[str, str, Any], list[Facts]] = defaultdict(list)
    for program in programs:
        for step in filter(lambda step: step["seconds"], program["steps"]):
            line = next((it["line"] for it in reversed(step["operators"]) if it["line"]), None)
            groups[program["role"], step["name"], _place(line)] += [step] * program["calls"]
    times = {key: sum(step["seconds"] for step in steps) for key, steps in groups.items()}
    yield from ["slowest"] * bool(times)
    for key in sorted(times, key=times.__getitem__, reverse=True)[:_MOST_LISTED]:
        (role, name, place), steps = key, groups[key]
        line = f"  {times[key] / sum(times.values()):4.0%} {_time(times[key]):>8}  {len(steps)} x {name}"
        line += f" ({steps[0]['kind']}), {role} of {place}"
        if steps[0]["limit"]:
            share = sum(step["share_of_limit"] * step["seconds"] for step in steps) / times[key]
            line += f", at {f'{share:.0%}' if share >= 0.005 else 'under 1%'} of the {steps[0]['limit']} limit"
        yield line


def _memory_summary(data: Facts) -> Iterator[str]:
    values = [value for graph in data["graphs"] for value in graph["saved"] if not value["is_borrowed"]]
    if values:
        saved = [value["bytes"] for value in values if value["is_saved"]]
        yield f"saved     {_size(sum(saved))} in {_count(len(saved), 'tensor')}; {len(values) - len(saved)} recomputed"
    ours, eager = data["memory"]["firesteel"], data["memory"]["eager"]
    yield f"memory    {_size(ours['peak'])} at the peak" + (f", and {_size(eager['peak'])} in eager" if eager else "")
