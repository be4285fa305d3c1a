"""Prints what `measure.py` has measured, as Markdown."""

import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from digits import TIMES, print_table, rounded, with_spread
from meters import KINDS, compiler_of

Row = dict[str, dict]
"""For each backend, what is known of it on one workload."""


class Column(NamedTuple):
    title: str
    value: Callable[[Row, str], float | None]
    spec: str = ".2f"
    has_mean: bool = False


def reading(key: str, scale: float = 1) -> Callable[[Row, str], float | None]:
    return lambda row, backend: row[backend][key] * scale if key in row.get(backend, {}) else None


step_ms, peak_mib = reading("step_s", 1e3), reading("peak_bytes", 2**-20)


def first_s(row: Row, backend: str) -> float | None:
    cell = row.get(backend, {})
    return cell.get("cold_s", cell.get("first_s"))


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def quickest(row: Row, *compilers: str) -> str:
    """The backend with the shortest step among all modes of these compilers, or the first compiler if none has run."""
    timed = [backend for backend in row if compiler_of(backend) in compilers and step_ms(row, backend)]
    return min(timed, key=lambda backend: step_ms(row, backend), default=compilers[0])


def lead_over(*compilers: str) -> Callable[[Row, str], float | None]:
    return lambda row, backend: ratio(step_ms(row, quickest(row, *compilers)), step_ms(row, backend))


def share_of_inductors_compile(row: Row, backend: str) -> float | None:
    own, floor, inductor = (first_s(row, name) for name in (backend, "dynamo", "inductor"))
    if backend in ("eager", "dynamo") or None in (own, floor, inductor):
        return None
    return ratio(own - floor, inductor - floor)


def gpu_ms(*kinds: str) -> Callable[[Row, str], float | None]:
    return lambda row, backend: sum(row[backend].get("gpu_ms", {}).get(kind, 0) for kind in kinds) or None


STEPS = [
    Column("step ms", step_ms, ".4g"),
    Column("speedup", lead_over("eager"), has_mean=True),
    Column("over Inductor's best", lead_over("inductor"), has_mean=True),
    Column("cold s", first_s),
    Column("cold / dynamo", lambda row, b: ratio(first_s(row, b), first_s(row, "dynamo")), has_mean=True),
    Column("beyond dynamo / inductor", share_of_inductors_compile),
    Column("warm s", reading("warm_s")),
    Column("peak MiB", peak_mib, ".0f"),
    Column("peak / eager", lambda row, b: ratio(peak_mib(row, b), peak_mib(row, "eager")), has_mean=True),
    Column("peak / inductor", lambda row, b: ratio(peak_mib(row, b), peak_mib(row, "inductor")), has_mean=True),
    Column("graphs", reading("graphs"), "d"),
    Column("error", reading("relative_error"), ".0e"),
]
KERNELS = [
    Column("launches", reading("launches"), "d"),
    Column("GPU ms", gpu_ms(*KINDS)),
    *(Column(kind, gpu_ms(kind)) for kind in KINDS),
]


def verdict(cell: dict) -> str:
    if "error" in cell:
        return f"FAILED: {cell['error']}"
    words = {True: ["yes"], False: ["MISMATCH"], None: []}[cell.get("matches")]
    return "; ".join(words + cell.get("fallbacks", [])[:1])


def grouped(results: dict[str, dict]) -> dict[str, dict[str, Row]]:
    """`results` has a row for each workload, which also holds the name of its group."""
    groups: dict[str, dict[str, Row]] = {}
    for name, row in results.items():
        groups.setdefault(row["group"], {})[name] = {b: cell for b, cell in row.items() if b != "group"}
    return groups


def summarize(results: dict[str, dict]) -> None:
    """One line for each workload: its times, and firesteel's lead over eager and over the quickest peer."""

    def time(cell: dict) -> str:
        if "step_s" not in cell:
            return "fails"
        flaws = ", differs" * (cell.get("matches") is False) + ", runs eager" * bool(cell["fallbacks"])
        return with_spread(cell["samples"], 1e3) + flaws

    def leads(rows: list[Row]) -> list[str]:
        columns = (
            [lead(row, "firesteel") for row in rows] for lead in (lead_over("eager"), lead_over("eager", "inductor"))
        )
        return [rounded(statistics.geometric_mean(column)) + TIMES if all(column) else "" for column in columns]

    lines = []
    for group, members in grouped(results).items():
        for name, row in members.items():
            cells = (row.get(quickest(row, compiler), {}) for compiler in ("eager", "inductor", "firesteel"))
            lines.append([f"`{name}`", *map(time, cells), *leads([row])])
        lines.append(
            [f"**{group}**, geometric mean", "", "", "", *(f"**{lead}**" for lead in leads([*members.values()]))]
        )
    print_table(["Workload", "Eager, ms", "Inductor, ms", "firesteel, ms", "Over eager", "Over the quicker"], lines)


def report(results: dict[str, dict]) -> None:
    """All that was measured, with a line for each backend."""
    groups = grouped(results)
    rows = {name: row for group in groups.values() for name, row in group.items()}
    columns = [c for c in STEPS if any(c.value(row, b) is not None for row in rows.values() for b in row)]
    lines = []
    for group, members in groups.items():
        for name, row in members.items():
            lines += ([name, b, *(show(c, c.value(row, b)) for c in columns), verdict(row[b])] for b in row)
        lines += means(group, list(members.values()), columns)
    if len(groups) > 1:
        lines += means("all", list(rows.values()), columns)
    print_table(["workload", "backend", *(column.title for column in columns), "matches"], lines)
    if profiled := [(name, row, b) for name, row in rows.items() for b in row if "launches" in row[b]]:
        print()
        lines = [[name, b, *(show(column, column.value(row, b)) for column in KERNELS)] for name, row, b in profiled]
        print_table(["workload", "backend", *(column.title for column in KERNELS)], lines)


def means(title: str, rows: list[Row], columns: list[Column]) -> Iterator[list[str]]:
    """Each is over the workloads that have a value, and says how many those are if some have none."""
    for backend in dict.fromkeys(backend for row in rows for backend in row if backend != "eager"):
        cells = []
        for column in columns:
            values = [value for row in rows if column.has_mean and (value := column.value(row, backend))]
            count = f" ({len(values)} of {len(rows)})" if len(values) < len(rows) else ""
            cells.append(show(column, statistics.geometric_mean(values)) + count if values else "")
        yield [f"**{title}**, geometric mean", backend, *cells, ""]


def show(column: Column, value: float | None) -> str:
    return "" if value is None else format(value, column.spec)
