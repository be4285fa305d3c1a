"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from page import SECTIONS, with_section

import firesteel

pytestmark = pytest.mark.cpu

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def examples(page):
    return [code for language, code in FENCE.findall(page.read_text()) if language == "python"]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A short example may speak of the reader's own model and batch.
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))
    names = {"__name__": __name__, "torch": torch, "firesteel": firesteel, "model": model, "batch": torch.randn(2, 8)}
    for number, code in enumerate(examples(page)):
        script = tmp_path / f"example_{number}.py"
        script.write_text(code)
        exec(compile(code, script, "exec"), names)
    if isinstance(names["model"], torch._dynamo.OptimizedModule) and names["model"]._orig_mod is model:
        torch.testing.assert_close(names["model"](batch := torch.randn(2, 8)), model(batch))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("section", SECTIONS)
def test_the_benchmark_rewrites_only_its_own_section(section):
    page = (ROOT / "docs/reference/performance.md").read_text()
    rewritten = with_section(page, section, "new\n")
    before, after = rewritten.split(f"<!-- {section} -->\nnew\n")
    assert page.startswith(before) and page.endswith(after)
    assert rewritten.count("<!--") == page.count("<!--")
