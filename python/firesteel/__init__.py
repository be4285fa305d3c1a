"""An ahead-of-time autograd compiler for PyTorch: `torch.compile(model, backend="firesteel")`."""

from firesteel import _accelerate
from firesteel._backend import compile
from firesteel._compile.fallback import FallbackWarning
from firesteel._core import InternalError, Unsupported, __version__, empty_cache
from firesteel._explain import Report, explain
from firesteel._verify import VerificationError

__all__ = [
    "FallbackWarning",
    "InternalError",
    "Report",
    "Unsupported",
    "VerificationError",
    "__version__",
    "compile",
    "empty_cache",
    "explain",
]

_accelerate.introduce()
