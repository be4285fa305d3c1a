"""What an installation relies on: one module for torch's private names, and the doctor."""

import ast
import re
from pathlib import Path

import pytest

import firesteel
from firesteel.__main__ import main

pytestmark = pytest.mark.cpu

PACKAGE = Path(firesteel.__file__).parent
EXTENSION = Path(__file__).parents[2] / "crates" / "bindings" / "src"
# Those of named tuples, enums and `sys`.
STANDARD = {
    "_make",
    "_replace",
    "_asdict",
    "_fields",
    "_name_",
    "_value_",
    "_value2member_map_",
    "_getframe",
    "_current_frames",
}


def is_private(dotted):
    return any(part.startswith("_") and not part.endswith("__") for part in dotted.split("."))


def foreign_private_names(source, ours):
    """Private modules that are imported from torch, and private attributes that no class or module of ours defines."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
            yield from (name for name in names if name.startswith("torch.") and is_private(name))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr not in ours or re.match(r"(torch|aten)\b", ast.unparse(node)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name) and name not in ours:
                yield name


def defined_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_every_private_name_of_torch_is_in_one_package():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py*") if path.suffix in (".py", ".pyi")}
    sources = {path: text for path, text in sources.items() if "_compat" not in path.parts}
    ours = STANDARD.union(*map(defined_names, sources.values()))
    found = [f"{path.name}: {name}" for path, text in sources.items() for name in foreign_private_names(text, ours)]
    lookup = re.compile(r'(?:getattr|setattr|call_method\d?|import|intern!)\((?:py, |[\w.]+\(\), )?"([\w.]+)"')
    for path in EXTENSION.rglob("*.rs"):
        names = (name for name in lookup.findall(path.read_text()) if not name.startswith("firesteel"))
        found += [f"{path.name}: {name}" for name in names if is_private(name) and name not in ours]
    assert found == []


def test_the_search_for_private_names_finds_each_way_to_use_one():
    source = (
        "import torch._a\nfrom torch.b import _c\ntorch._own\nx._version\ngetattr(x, '_base')\nself._own\nx.__len__"
    )
    found = set(foreign_private_names(source, {"_own"}))
    assert found == {"torch._a", "torch.b._c", "torch._own", "x._version", "_base"}


def test_the_doctor_reports_versions_and_a_compile(capsys, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_ISA", "portable")
    assert main(["doctor"]) == 0
    report = dict(re.findall(r"^(.+?): +(.*)", capsys.readouterr().out, re.MULTILINE))
    assert report["firesteel"].startswith(firesteel.__version__)
    assert report["CPU path"].startswith("portable")
    assert report["compile on cpu"].startswith("ok")
    assert {"python", "torch", "threads", "CUDA"} <= report.keys()


def test_the_doctor_names_a_bad_setting_and_fails(capsys, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_ISA", "sse9")
    assert main(["doctor"]) == 1
    assert re.search(r"CPU path: +FAILED: .*sse9", capsys.readouterr().out)
