"""Writes the results of the OpInfo sweep as `docs/reference/operators.md`."""

from __future__ import annotations

import collections
import itertools
import textwrap
from collections.abc import Iterable

import torch

from .operators import STEPS, Report
from .verdict import Kind


def render(reports: dict[tuple[str, str], Report], command: str) -> str:
    """`reports` is keyed by OpInfo entry and dtype."""
    every = reports.values()
    tally = collections.Counter(verdict.kind for report in every for _, verdict in report.verdicts)
    native = {name for report in every for name in report.native}
    library = {name for report in every for name in report.declined}
    library |= {name for report in every for called in report.library.values() for name in called} - native
    captured = tally.total() - tally[Kind.SKIPPED]
    direct = sum(report.direct for report in every)
    counted = {name for name in native if not name.startswith("_foreach")}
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
        *_paragraph(
            f"{tally[Kind.OK] / max(captured, 1):.2%} of the captured cases compile and agree. A case is *not "
            "captured* if Dynamo refuses it as one graph, or differs from eager with no compiler behind it. Cases are "
            "drawn at random from an entry's samples, and are contiguous, have gaps, or are permuted in memory. "
            f"{direct} of those that agree were recorded without Dynamo, which is quicker. They are further cases of "
            "the entries that run native: samples with NaN, infinities and zeros put in, and the database's reference "
            "and error inputs. Where a special value meets running moments, NaN and an infinity count as alike. Where "
            "it meets GELU, eager runs without oneDNN. A `_foreach_` case whose backward fails in eager is compared "
            "without gradients. [Numerics](numerics.md) explains the differences that remain."
        ),
        *(["", "| Case that does not agree | How |", "|---|---|", *faults] if faults else []),
        "",
        "## ATen operators",
        "",
        *_paragraph(
            f"{len(counted - library)} operators ran native in every case, and {len(counted & library)} more for some "
            "arguments. These counts leave out views and their `_copy` forms, aliases, allocations, in-place and "
            "`out=` variants, and the `_foreach_` operators. An operator counts once, whatever its overloads. Cases "
            "with complex or sparse tensors do not count. Matrix products, convolutions and attention are listed as "
            "library calls even where firesteel's own routines answer the call."
        ),
        *_section("Native", counted - library),
        *_section("Native on lists of tensors", native - counted - library),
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
            steps = " | ".join(_cell(group, step) for step in STEPS)
            lines.append(f"| `{name}` | {steps} | {kinds.count(Kind.OK)} of {len(kinds)} |")
    return "\n".join(lines) + "\n"


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(text, 120)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _section(title: str, names: set[str]) -> list[str]:
    return ["", f"### {title} ({len(names)})", "", *_paragraph(_names(names))]


def _cell(group: list[Report], step: str) -> str:
    ran = [report.library[step] for report in group if step in report.library]
    return (_names(set().union(*ran)) or "native") if ran else ""
