"""Exports one architecture, and compares `firesteel.load` and `firesteel-run` with eager."""

from __future__ import annotations

import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import firesteel
from tools.zoo.architectures import Subject
from tools.zoo.trial import LENGTHS, TOLERANCES

NOT_EXPORTED = {"fcos"}
"""docs/guide/export.md says what they lack."""


def try_export(subject: Subject, command: Path) -> str:
    """What keeps it from running in `command` as in eager, or nothing. It is exported for inference."""
    model, batch = subject.model.eval(), subject.batch(LENGTHS[0])
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        batch = {name: value for name, value in batch.items() if name not in ("labels", "targets")}
    with torch.no_grad():
        # Some layers begin as zeros, which would hide all before them.
        for parameter in (parameter for parameter in model.parameters() if not parameter.any()):
            parameter.normal_(std=0.02)
        want = dict(_named(model(**batch), ""))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        file, inputs, outputs = (Path(folder, name) for name in ("model.firesteel", "in", "out"))
        firesteel.export(model, kwargs=batch).save(file)
        save_file({name: tensor.contiguous() for name, tensor in _named(batch, "")}, inputs)
        ran = subprocess.run([command, file, inputs, "-o", outputs], capture_output=True, text=True)
        if ran.returncode:
            return ran.stderr.strip()
        both = {"firesteel-run": load_file(outputs), "firesteel.load": dict(_named(firesteel.load(file)(**batch), ""))}
    for runner, got in both.items():
        if got.keys() != want.keys():
            return f"{runner} gives {list(got)}, and eager {list(want)}"
        for name, expected in want.items():
            error = torch.dist(got[name].double(), expected.double()) / expected.double().norm()
            if got[name].shape != expected.shape or not error <= TOLERANCES[0]:
                return f"{name} from {runner} is off by {error:.1e}"
    return ""


def _named(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Its tensors, by the names that they have in a file."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named(item, f"{name}.{key}" if name else key)
    elif isinstance(value, (list, tuple)):
        yield from _named(dict(enumerate(value)), name or "output")
    elif isinstance(value, Tensor):
        yield name or "output", value
