"""An ahead-of-time autograd compiler for PyTorch: `torch.compile(model, backend="firesteel")`."""

from firesteel._backend import compile
from firesteel._core import InternalError, Unsupported, __version__, empty_cache
from firesteel._fallback import FallbackWarning

__all__ = ["FallbackWarning", "InternalError", "Unsupported", "__version__", "compile", "empty_cache"]
