"""Lets Accelerate, and so Hugging Face's `Trainer`, accept this backend by name.

Accelerate checks the name against lists of its own before it reaches `torch.compile`, so Dynamo's entry point comes too
late. `import torch` calls `introduce` through another one, in every process. That is why this package stands apart from
`firesteel`, needs only the standard library, and does nothing until someone imports Accelerate.
"""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_NAME = "FIRESTEEL"


def introduce() -> None:
    for name, extend in _EXTENDERS.items():
        if name in sys.modules:
            extend(sys.modules[name])
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


def _extend_choices(module: ModuleType) -> None:
    """Those of `accelerate launch` and `accelerate config`."""
    choices = getattr(module, "DYNAMO_BACKENDS", None)
    if isinstance(choices, list) and _NAME not in choices:
        choices.append(_NAME)


def _extend_enumeration(module: ModuleType) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if backends is None or hasattr(backends, _NAME):
        return
    member: Any = str.__new__(backends, _NAME)
    member._name_ = member._value_ = _NAME
    setattr(backends, _NAME, member)
    backends._value2member_map_[_NAME] = member


_EXTENDERS = {
    "accelerate.commands.config.config_utils": _extend_choices,
    "accelerate.utils.dataclasses": _extend_enumeration,
}


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path) if fullname in _EXTENDERS else None
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(spec.loader.name, spec.loader.path)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _EXTENDERS[self.name](module)


_WATCHER = _Watcher()
