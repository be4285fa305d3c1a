"""What a workload is, and the table of all."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Compile = Callable[..., Callable[..., Any]]
Step = Callable[[], Sequence[Tensor]]
Builder = Callable[..., Step]


@dataclass(frozen=True)
class Workload:
    group: str
    builder: Builder
    tolerance: dict[str, float]
    """For each device that it runs on: the relative L2 error allowed in each result."""
    has_dropout: bool = False
    """If so, only a backend that draws eager's random numbers can be compared with eager."""
    updates_weights: bool = False
    """If so, backends cannot share one model."""
    captures_more: bool = False
    """If so, firesteel is reached through `firesteel.compile`."""
    needs: str | None = None
    """A package that may be missing."""
    miniature: dict[str, int] = field(default_factory=dict)
    """Sizes for `build` that make it quick enough for a test."""

    def build(self, compile: Compile, device: str, **sizes: int) -> Step:
        torch.manual_seed(0)
        with torch.device(device):
            return self.builder(compile, device, **sizes)

    def why_not_on(self, device: str) -> str | None:
        if self.needs and importlib.util.find_spec(self.needs) is None:
            return f"it needs {self.needs}"
        return None if device in self.tolerance else f"eager cannot run it on {device}"


WORKLOADS: dict[str, Workload] = {}


def workload(group: str, cpu: float | None = 1e-4, cuda: float = 1e-4, **traits: Any) -> Callable[[Builder], Builder]:
    """Registers a workload. `cpu` and `cuda` are its tolerances, and `traits` the other fields of `Workload`."""
    tolerance = {"cuda": cuda} if cpu is None else {"cpu": cpu, "cuda": cuda}

    def register(builder: Builder) -> Builder:
        WORKLOADS[builder.__name__] = Workload(group, builder, tolerance, **traits)
        return builder

    return register
