"""An ahead-of-time autograd compiler for PyTorch: `torch.compile(model, backend="firesteel")`."""

import _firesteel_accelerate
from firesteel import _compat
from firesteel._backend import compile
from firesteel._compile.fallback import FallbackWarning
from firesteel._core import ExportedModel, InternalError, Unsupported, __version__, empty_cache, load
from firesteel._debug.explain import Report, explain
from firesteel._debug.verify import VerificationError
from firesteel._export import export

__all__ = [
    "ExportedModel",
    "FallbackWarning",
    "InternalError",
    "Report",
    "Unsupported",
    "VerificationError",
    "__version__",
    "compile",
    "empty_cache",
    "explain",
    "export",
    "flex_attention",
    "load",
]


def __getattr__(name: str) -> object:
    if name != "flex_attention":
        raise AttributeError(f"module 'firesteel' has no attribute {name!r}")
    # Its module imports Dynamo, which takes seconds.
    return globals().setdefault(name, _compat.flex_attention_on_any_device())


# TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps `import torch` from doing this.
_firesteel_accelerate.introduce()
