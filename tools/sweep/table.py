"""Writes the results of the OpInfo sweep as `docs/operators.md`."""

from __future__ import annotations

import collections
import itertools
import textwrap
from collections.abc import Iterable

import torch

from .operators import Report
from .verdict import Kind


def render(reports: dict[tuple[str, str], Report], command: str) -> str:
    """`reports` is keyed by OpInfo entry and dtype."""
    every = reports.values()
    tally = collections.Counter(verdict.kind for report in every for _, verdict in report.verdicts)
    native = {name for report in every for name in report.native}
    library = {name for report in every for called in report.library.values() for name in called}
    verdicts = sorted((item for report in every for item in report.verdicts), key=lambda item: item[0])
    faults = [
        f"| `{label}` | {textwrap.shorten(v.detail, 80, placeholder='…')} |" for label, v in verdicts if v.is_fault
    ]
    lines = [
        "# Operators",
        "",
        "An operator runs *native*, in a kernel that firesteel generates, or as a *library* call to ATen from",
        "inside the compiled plan. Both give eager's results; only native operators fuse.",
        "",
        f"This page is written by a sweep of the OpInfo database of torch {torch.__version__}.",
        "It compares values, layouts, aliasing and gradients with eager, and notes the library calls in each plan:",
        "",
        f"```sh\n{command}\n```",
        "",
        "| Result | Cases |",
        "|---|---|",
        *(f"| {kind.value} | {tally[kind]} |" for kind in Kind),
        "",
        "A case is *not captured* if Dynamo refuses it as one graph, or differs from eager with no compiler behind it.",
        *(["", "| Case that does not agree | How |", "|---|---|", *faults] if faults else []),
        "",
        "## ATen operators",
        "",
        "These are the operators that the sweep reached. Views and allocations are left out, and in-place variants",
        "are listed under their functional name. A native operator may be missing if every case paired it with a",
        "library call.",
        *_section("Native", native - library),
        *_section("Native or library, depending on the arguments", native & library),
        *_section("Library", library - native),
        "",
        "## Functions",
        "",
        "Where a step is not native, the table names the library calls that any of its cases made.",
        "",
        "| OpInfo entry | Forward | Backward | Cases that agree |",
        "|---|---|---|---|",
    ]
    for name, items in itertools.groupby(sorted(reports), key=lambda item: item[0]):
        group = [reports[item] for item in items]
        kinds = [verdict.kind for report in group for _, verdict in report.verdicts if verdict.kind != Kind.SKIPPED]
        if kinds:
            steps = " | ".join(_cell(group, step) for step in ("forward", "backward"))
            lines.append(f"| `{name}` | {steps} | {kinds.count(Kind.OK)} of {len(kinds)} |")
    return "\n".join(lines) + "\n"


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _section(title: str, names: set[str]) -> list[str]:
    return ["", f"### {title} ({len(names)})", "", *textwrap.wrap(_names(names), 120)]


def _cell(group: list[Report], step: str) -> str:
    ran = [report.library[step] for report in group if step in report.library]
    return (_names(set().union(*ran)) or "native") if ran else ""
