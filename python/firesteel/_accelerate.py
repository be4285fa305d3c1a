"""Lets Accelerate, and so Hugging Face's `Trainer`, accept this backend by name.

Accelerate checks the name against an enumeration of its own before it reaches `torch.compile`. Importing Accelerate
takes seconds, so the name is added when someone else does.
"""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_MODULE, _NAME = "accelerate.utils.dataclasses", "FIRESTEEL"


def introduce() -> None:
    if _MODULE in sys.modules:
        _add_name(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Watcher())


def _add_name(module: ModuleType) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if backends is None or hasattr(backends, _NAME):
        return
    member: Any = str.__new__(backends, _NAME)
    member._name_ = member._value_ = _NAME
    setattr(backends, _NAME, member)
    backends._value2member_map_[_NAME] = member


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path) if fullname == _MODULE else None
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(spec.loader.name, spec.loader.path)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_name(module)
