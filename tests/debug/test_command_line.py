"""`python -m firesteel` on scripts that do not know of firesteel, and the progress line."""

import io
import json
import re
import subprocess
import sys
import threading

import pytest
import torch

import firesteel
from firesteel import _core, _progress
from firesteel.__main__ import main

pytestmark = pytest.mark.cpu

TRAIN = """
import sys
import torch
from sibling import STEPS

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

model = Model(4, 4)
model.compile(backend="inductor", options={"max_autotune": True})

@torch.compile(mode="reduce-overhead")
def loss_of(y):
    return y.square().mean()

if __name__ == "__main__":
    for step in range(STEPS):
        loss_of(model(torch.ones(2 if step < 1 else 3, 4))).backward()
    print(sys.argv[1:], torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.zeros(1),)).item())
    sys.exit(7)
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    # Dynamo learns once which function is `torch.compile`, and the later tests need it to know the real one.
    torch.compile(lambda x: torch.sin(x), backend="eager")(torch.ones(1))
    monkeypatch.setattr(torch, "compile", torch.compile)
    (tmp_path / "sibling.py").write_text("STEPS = 4")
    (tmp_path / "train.py").write_text(TRAIN)


def test_run_passes_arguments_and_status_on(capsys):
    _core._census()
    assert main(["run", "train.py", "--help", "-o", "a b"]) == 7
    printed = capsys.readouterr()
    assert printed.out == "['--help', '-o', 'a b'] 0.0\n"
    assert "ignoring the option 'max_autotune'" in printed.err
    assert _core._census()[0] == 8


def test_verify_counts_the_calls_that_it_checked(capsys):
    assert main(["verify", "--calls", "1", "train.py"]) == 7
    assert "calls that agreed with eager: 4" in capsys.readouterr().err


UNCHECKABLE = """
import torch

torch.compile(lambda x: x + 1, options={"fallback": "warn"})(torch.ones(2, device="meta"))
"""


@pytest.mark.filterwarnings("ignore:firesteel")
@pytest.mark.parametrize("text", ["pass", "import torch; torch.compile(torch.sin)", UNCHECKABLE])
def test_verify_fails_if_it_could_check_nothing(text, tmp_path, capsys):
    (tmp_path / "train.py").write_text(text)
    assert main(["verify", "train.py"]) == 1
    printed = capsys.readouterr().err
    assert "nothing was checked" in printed and ("could not be checked: 1" in printed) == (text == UNCHECKABLE)


PACKAGED = """
import sys, torch
from . import SIZE

print(__name__, __spec__.name, sys.argv[0] == __file__, sys.argv[1:], torch.compile(torch.exp)(torch.zeros(SIZE)))
"""


@pytest.mark.parametrize(
    ("command", "name", "module"),
    [("run", "kit", "kit.__main__"), ("verify", "kit.train", "kit.train"), ("explain", "kit.train", "kit.train")],
)
def test_commands_take_a_module(command, name, module, tmp_path, capsys, request):
    (tmp_path / "kit").mkdir()
    for file, text in [("__init__", "SIZE = 1"), ("__main__", PACKAGED), ("train", PACKAGED)]:
        (tmp_path / "kit" / f"{file}.py").write_text(text)
    sys.path.insert(0, str(tmp_path))
    request.addfinalizer(lambda: sys.modules.pop("kit"))
    _core._census()
    assert main([command, "-m", name, "-m", "x"]) == 0 and _core._census()[0] > 0
    assert capsys.readouterr().out == f"__main__ {module} True ['-m', 'x'] tensor([1.])\n"
    assert main([command, "-m", "kit.absent"]) == 1 and "no such module: kit.absent" in capsys.readouterr().err


def test_explain_reports_on_a_late_step(tmp_path, capsys):
    assert main(["explain", "-o", "report.json", "train.py"]) == 7
    assert "4 graphs, 0 graph breaks, 2 recompiles" in capsys.readouterr().err
    data = json.loads((tmp_path / "report.json").read_text())
    assert [[program["calls"] for program in graph["programs"]] for graph in data["graphs"]] == [[0, 0]] * 2 + [
        [1, 1]
    ] * 2
    assert data["memory"]["eager"]["backward"] and data["memory"]["firesteel"]["backward"]
    assert data["timing"]["scope"] == "graphs" and data["timing"]["eager"]["seconds"] > 0
    recompiles = [advice for advice in data["advice"] if advice["kind"] == "recompile"]
    assert len(recompiles) == 2 and all("dynamic=True" in advice["remedy"] for advice in recompiles)


CHECKPOINTS = """
import torch
from torch.utils.checkpoint import checkpoint

torch.compiler.reset()

@torch.compile
def layer(x):
    return x.sin()

x = torch.ones(4, requires_grad=True)
for step in range(5):
    checkpoint(layer, checkpoint(layer, x * 1, use_reentrant=True), use_reentrant=True).sum().backward()
torch.compile(lambda x: x.cos())(x.detach())
"""


def test_explained_step_has_its_recomputation_and_not_the_evaluation_after_it(tmp_path):
    (tmp_path / "train.py").write_text(CHECKPOINTS)
    assert main(["explain", "-o", "report.json", "train.py"]) == 0
    data = json.loads((tmp_path / "report.json").read_text())
    assert [sum(program["calls"] for program in graph["programs"]) for graph in data["graphs"]] == [2, 4, 0]
    assert data["compile_seconds"]["dynamo"] > 0 or torch.__version__ < "2.16"


RESTLESS = """
import torch

@torch.compile
def tagged(x, tag):
    return x.sin().sum() * len(tag.strip())

with torch._dynamo.config.patch(recompile_limit=3):
    for step in range(5):
        tagged(torch.ones(2, requires_grad=True), "a" * step).backward()
"""


def test_recompile_on_every_step_has_its_cause_and_is_no_part_of_one_step(tmp_path):
    (tmp_path / "train.py").write_text(RESTLESS)
    assert main(["explain", "-o", "report.json", "train.py"]) == 0
    data = json.loads((tmp_path / "report.json").read_text())
    (advice,) = (it for it in data["advice"] if it["kind"] != "host")
    assert advice["title"] == "tagged recompiled 2 times and then fell back to eager" and "tag ==" in advice["cause"]
    assert sum(program["calls"] for graph in data["graphs"] for program in graph["programs"]) == 2


def test_failing_script_shows_its_own_traceback(tmp_path, capsys):
    (tmp_path / "train.py").write_text("import os; os.chdir('..'); raise KeyError('mine')")
    assert main(["explain", "train.py"]) == 1
    printed = capsys.readouterr().err
    assert "KeyError: 'mine'" in printed and "made no call of torch.compile" in printed
    assert re.findall(r'File ".*/(.*)"', printed) == ["train.py"]


def test_script_keeps_its_double_dash_and_its_exception_hook(tmp_path, capsys):
    (tmp_path / "train.py").write_text("import sys; sys.excepthook = lambda *_: print(sys.argv[1:]); 1 / 0")
    assert main(["run", "train.py", "--", "-x", "--"]) == 1
    assert capsys.readouterr().out == "['--', '-x', '--']\n"


NESTED = """
import torch

def keep_all(guards):
    print("filtered")
    return [True] * len(guards)

@torch.compile(fullgraph=True, options={"guard_filter_fn": keep_all})
def f(x):
    return torch.compile(torch.exp)(x)

print(f(torch.zeros(1)).item())
"""


def test_nested_compile_and_dynamos_own_option_work(tmp_path, capsys):
    (tmp_path / "train.py").write_text(NESTED)
    assert main(["run", "train.py"]) == 0
    assert capsys.readouterr() == ("filtered\n1.0\n", "")


DUPLICATES = """
import copy, torch

model = torch.compile(torch.nn.Tanh())
model(torch.ones(1))
copy.deepcopy(model)(torch.ones(1).double())
torch.save(model, "model.pt")
"""


def test_explained_script_can_copy_and_save_a_compiled_model(tmp_path, capsys):
    (tmp_path / "train.py").write_text(DUPLICATES)
    assert main(["explain", "train.py"]) == 0
    assert "2 graphs" in capsys.readouterr().err
    x = torch.randn(3)
    torch.testing.assert_close(torch.load("model.pt", weights_only=False)(x), x.tanh())


def test_only_the_first_rank_writes_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert main(["explain", "train.py"]) == 7 and not list(tmp_path.glob("*.html"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.py"], "no such file: absent.py"),
        (["run", "-m", "absent.train"], "no such module: absent.train"),
        (["explain", "-o", "report.txt", "train.py"], "must end in .html or .json"),
        (["explain", "-o", "absent/report.html", "train.py"], "cannot write"),
        (["explain", "-o", "folder.html", "train.py"], "cannot write"),
        (["explain", "-o", "train.py/report.html", "train.py"], "cannot write"),
        (["verify", "--calls", "0", "train.py"], "from 1 up"),
        ([], "required"),
    ],
)
def test_bad_command_is_refused_before_anything_runs(arguments, message, capsys, tmp_path):
    (tmp_path / "folder.html").mkdir()
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == 2 and message in capsys.readouterr().err


def test_verify_fails_although_the_script_catches_the_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("firesteel._debug.case.Case.difference", lambda *_: True)
    monkeypatch.setattr("firesteel._debug.verify.diagnose", lambda *_: firesteel.VerificationError())
    script = "import torch\ntry: torch.compile(torch.sin)(torch.ones(2))\nexcept RuntimeError: pass"
    (tmp_path / "train.py").write_text(script)
    assert main(["verify", "train.py"]) == 1
    assert "calls that differed from eager: 1" in capsys.readouterr().err


def test_script_may_fork_and_close_its_standard_error_in_isolated_mode(tmp_path):
    script = """
import os, sys
print(sys.path, flush=True)
os.wait() if os.fork() else sys.exit()
with open(os.devnull, "w") as sys.stderr: pass
"""
    (tmp_path / "train.py").write_text(script)
    plain, ours = (
        subprocess.run([sys.executable, "-I", *words, "train.py"], capture_output=True, text=True)
        for words in ([], ["-m", "firesteel", "verify"])
    )
    assert (plain.returncode, ours.returncode) == (0, 1) and "Traceback" not in ours.stderr
    assert ours.stdout == plain.stdout and ours.stderr.count("calls that agreed") == 1


def test_module_runs_as_a_program(tmp_path):
    at_exit = "atexit.register(lambda: print(sys.modules['__main__'].__name__, sys.modules['__main__'].argv))"
    (tmp_path / "train.py").write_text(f"import atexit, sys; argv = sys.argv; {at_exit}; sys.exit(3)")
    done = subprocess.run([sys.executable, "-m", "firesteel", "run", "train.py", "x"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "__main__ ['train.py', 'x']\n")


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.shows_dynamo = threading.Event()

    def write(self, text):
        if "Dynamo is at test_command_line.py" in text:
            self.shows_dynamo.set()
        return super().write(text)


def shown_by_a_compile(monkeypatch, is_terminal, quiet_seconds, backend="firesteel", patience=0.3, explains=False):
    screen = Screen(is_terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_progress, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")

    @torch.compiler.assume_constant_result
    def slow():
        screen.shows_dynamo.wait(patience)
        return 2

    torch.compile(torch.cos, backend="firesteel")(torch.ones(1))
    screen.truncate(screen.seek(0))
    compiled = torch.compile(lambda x: x * slow(), backend=backend)
    firesteel.explain(compiled, torch.ones(1)) if explains else compiled(torch.ones(1))
    return screen.getvalue()


@pytest.mark.parametrize("explains", [False, True])
def test_long_compile_shows_where_it_is_and_erases_the_line(monkeypatch, explains):
    shown = shown_by_a_compile(monkeypatch, True, 0.0, patience=60, explains=explains)
    assert "Dynamo is at test_command_line.py" in shown and shown.endswith("\r\x1b[K") and "\n" not in shown


@pytest.mark.parametrize("case", [(False, 0.0), (True, 600.0), (True, 0.0, "eager")], ids=["file", "short", "other"])
def test_no_progress_is_shown(monkeypatch, case):
    assert shown_by_a_compile(monkeypatch, *case) == ""
