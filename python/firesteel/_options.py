"""What the user may ask of a compile, and the versions of torch that it works with."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields

import torch

# They tune Inductor. Those that use CUDA graphs there do so here, and the rest change nothing.
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
REPLAYING_MODES = ("reduce-overhead", "max-autotune")
FALLBACKS = ("warn", "error")
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)


@dataclass(frozen=True)
class Options:
    fallback: str
    """What a graph that cannot be compiled does: run eager with one warning, or raise."""
    cuda_graphs: bool = False
    """Whether programs on a GPU are replayed as CUDA graphs."""

    @staticmethod
    def parse(mode: str | None = None, options: Mapping[str, object] | None = None) -> "Options":
        """Reads the arguments of `torch.compile`. The environment gives what they leave out."""
        options = options or {}
        if mode is not None:
            _one_of(MODES, mode, "mode")
        for name in options:
            _one_of([field.name for field in fields(Options)], name, "option")
        if "fallback" in options:
            fallback = _one_of(FALLBACKS, options["fallback"], "value of the option 'fallback'")
        else:
            fallback = _one_of(FALLBACKS, os.environ.get("FIRESTEEL_FALLBACK") or "warn", "value of FIRESTEEL_FALLBACK")
        return Options(fallback, bool(options.get("cuda_graphs", mode in REPLAYING_MODES)))


def _one_of(accepted: Collection[str], given: object, what: str) -> str:
    if not isinstance(given, str) or given not in accepted:
        raise ValueError(f"firesteel: unknown {what}: {given!r}; accepted: {', '.join(map(repr, accepted))}")
    return given


def torch_version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def check_torch_version() -> None:
    if not OLDEST_TORCH <= torch_version() <= NEWEST_TORCH:
        oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST_TORCH, NEWEST_TORCH))
        raise RuntimeError(f"firesteel supports torch {oldest} to {newest}, and this is torch {torch.__version__}")
