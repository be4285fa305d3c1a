"""Our part of what `aot_compile` returns, `save_compiled_function` writes and `load_compiled_function` reads.

It holds Dynamo's graph, from which any call can be compiled again, and no machine code. It also holds the graph's
trace. Where a recording would come out the same, the first call compiles that, and runs no fake tensor.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from firesteel import _compat, _core
from firesteel._compile.compilation import Recording
from firesteel._compile.graph import compile_graph, compile_symbolic
from firesteel._debug.case import calls_user_code
from firesteel._debug.verify import Verified
from firesteel._options import Options
from firesteel._record.ambient import autocast_state
from firesteel._record.nodes import higher_order_name
from firesteel._run.host import plain_torch
from firesteel._saving import pickling


class SavedGraph:
    """A compiled graph that can be saved. Files name this class and its `deserialize_compile_artifacts`."""

    def __init__(self, module: GraphModule, asked: tuple[str | None, Mapping[str, Any]], fraction: float) -> None:
        """The options are as they were `asked` for, so that the loading process's environment gives the others."""
        self._module, self._asked, self._fraction = module, asked, fraction
        settings = Options.parse(*asked)
        self._settings = dataclasses.replace(settings, memory_budget=settings.memory_budget._replace(fraction=fraction))
        self._recordings: dict[str, bytes] = {}
        """By `_surroundings`."""
        self._compiled: Callable[..., Any] | None = None

    def compile(self, examples: Sequence[Any]) -> SavedGraph:
        """While Dynamo waits for its backend."""
        _compat.mark_float_arguments(self._module)
        keep = functools.partial(self._keep, _surroundings())
        self._compiled = self._compile(examples, functools.partial(compile_symbolic, keep=keep))
        return self

    @_compat.hidden_from_dynamo
    def __call__(self, *args: Any) -> Any:
        if self._compiled is None:
            self._compiled = self._compile(args, self._compile_kept)
        return self._compiled(*args)

    def _compile(self, examples: Sequence[Any], first: Callable[..., Any]) -> Callable[..., Any]:
        if self._settings.verify:
            return Verified(self._module, examples, self._settings, compile_graph)
        return compile_graph(self._module, examples, self._settings, first)

    def _keep(self, surroundings: str, recording: Recording) -> None:
        """The user's operators, kernels and opaque functions are to be those of the process that loads."""
        parts = [part for part in self._module.modules() if isinstance(part, GraphModule)]
        launches = (higher_order_name(node) == _compat.TRITON_LAUNCH for part in parts for node in part.graph.nodes)
        if not any(map(calls_user_code, parts)) and not any(launches):
            self._recordings[surroundings] = pickling.dumps(recording)

    def _compile_kept(self, _module: Any, _examples: Any, variants: Callable[..., Any], settings: Options) -> Any:
        if (kept := self._recordings.get(_surroundings())) is None:
            raise _core.Unsupported("no saved recording holds here")
        with plain_torch():
            recording: Recording = pickle.loads(kept)
        return recording.compile(settings, respecialize=variants)

    @classmethod
    def serialize_compile_artifacts(cls, saved: SavedGraph) -> bytes:
        with plain_torch():
            graph = pickling.dumps((saved._module, saved._asked, saved._fraction))
        return _core.seal(pickle.dumps((str(torch.__version__), graph, saved._recordings)))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavedGraph:
        version, graph, recordings = pickle.loads(_core.unseal(data))
        refusal = "firesteel cannot load this compiled function"
        if version != str(torch.__version__):
            raise RuntimeError(f"{refusal}: it was saved with torch {version}, and this is torch {torch.__version__}")
        try:
            with plain_torch():
                saved = cls(*pickle.loads(graph))
        except (ImportError, AttributeError) as error:
            raise RuntimeError(f"{refusal}: {error}; import or define it before the load") from error
        saved._recordings = recordings
        return saved


def _surroundings() -> str:
    """All but the graph and its arguments that decides which operators are recorded, and their layouts."""
    backends = torch.backends
    gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count())) if torch.cuda.is_initialized() else ()
    machine = _core.__version__, _core.cpu_target(), backends.cpu.get_cpu_capability(), *gpus
    libraries = backends.mkldnn.enabled, backends.cudnn.enabled, _compat.is_deterministic()
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_state(), torch.get_default_dtype()
    return repr((machine, libraries, modes))
