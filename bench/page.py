"""Runs the benchmarks, one at a time, and writes their tables into the page of figures.

The page marks the place of each with `<!-- NAME -->` and `<!-- end -->`. A section that is not measured stays as it is.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference" / "performance.md"
STEPS = "measure.py --steps-only --brief"
# Each command prints Markdown.
ON_THE_CPU = {
    "steps": [
        f"{STEPS} --backends inductor,firesteel --seconds 0.7 --jobs 2 --json {{scratch}}/steps.json",
        "plot.py {scratch}/steps.json docs/reference/performance.svg",
    ],
    "engines": ["engines.py"],
    "cold-starts": ["cold_starts.py"],
    "quick-start": ["quick_start.py"],
    "compile-scaling": ["compile_scaling.py"],
    "kernels": ["kernel_shares.py --seconds 0.3"],
    "operators": ["operators.py"],
    "overlap": ["overlap.py"],
    "functorch": ["without_dynamo.py"],
    "memory-budget": ["memory_budget.py --batch 2 --shares 0.5 0.15"],
}
ON_A_GPU = {
    "gpu-steps": [f"{STEPS} --device cuda --backends inductor,inductor:reduce-overhead,firesteel"],
    "gpu-products": ["gpu_products.py"],
    "gpu-bandwidth": ["bandwidth.py"],
}
SECTIONS = ON_THE_CPU | ON_A_GPU


def provenance(section: str) -> str:
    if section in ON_A_GPU:
        machine = torch.cuda.get_device_name()
    else:
        facts = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        machine = f"{torch.get_num_threads()} threads of {facts.get('model name')}, family {facts.get('cpu family')}"
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()
    return f"<sub>{machine}, torch {torch.__version__}, commit {commit}.</sub>"


def with_section(page: str, section: str, text: str) -> str:
    before, start, rest = page.partition(f"<!-- {section} -->\n")
    return before + start + text + rest[rest.index("<!-- end -->") :]


def measure(section: str) -> bool:
    """Whether all went well. A table is written even if not, since it shows which of its lines failed."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = []
        for command in SECTIONS[section]:
            script, *arguments = (word.format(scratch=scratch) for word in shlex.split(command))
            words = [sys.executable, ROOT / "bench" / script, *arguments]
            runs.append(subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, text=True))
    if table := "".join(run.stdout for run in runs).strip():
        print(f"{section}:\n{table}\n", flush=True)
        PAGE.write_text(with_section(PAGE.read_text(), section, f"\n{table}\n\n{provenance(section)}\n\n"))
    return not any(run.returncode for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="with no SECTION, all of its sections")
    args = parser.parse_args()
    if unknown := [section for section in args.sections if section not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; there are: {', '.join(SECTIONS)}")
    sections = args.sections or list(ON_A_GPU if args.device == "cuda" else ON_THE_CPU)
    if ON_A_GPU.keys() & sections and not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if failed := [section for section in sections if not measure(section)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
