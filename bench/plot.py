"""Draws each backend's speed-up over eager, from a file that `measure.py --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

BACKENDS = {"inductor": ("Inductor", "#8a94a0"), "firesteel": ("firesteel", "#d9480f")}


def draw(results: dict, picture: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "firesteel", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.8 + 0.24 * len(results)), layout="constrained")
    for backend, (label, color) in BACKENDS.items():
        rows = [(at, row) for at, row in enumerate(results.values()) if "step_s" in row.get(backend, {})]
        speed_ups = [row["eager"]["step_s"] / row[backend]["step_s"] for _, row in rows]
        axes.scatter(speed_ups, [at for at, _ in rows], color=color, label=label, zorder=3)
    groups = [row["group"] for row in results.values()]
    for at in (at for at in range(1, len(groups)) if groups[at] != groups[at - 1]):
        axes.axhline(at - 0.5, color="#8a94a0", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [tick for tick in (0.5, 1, 2, 4, 8, 16, 32, 64) if axes.get_xlim()[0] <= tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(results)), list(results))
    axes.set(xlabel="Speed-up over eager", ylim=(len(results) - 0.5, -0.5))
    axes.grid(color="#e9ecef")
    axes.legend(loc="upper right")
    figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="its suffix picks the format")
    args = parser.parse_args()
    draw(json.loads(args.results.read_text()), args.picture)
