"""The front door: the backend that Dynamo calls with each graph, and `firesteel.compile`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from firesteel import _compat
from firesteel._compile.graph import compile_graph
from firesteel._core import Compiled, empty_cache
from firesteel._debug.verify import Verified
from firesteel._options import Options, check_torch_version
from firesteel._progress import follow_dynamo
from firesteel._record.recurrent import answering_for_dynamo
from firesteel._saving import SavedGraph

__all__ = ["backend", "capturing_more", "compile", "compile_graph", "drop_size_arguments", "settings_for"]

_DYNAMO_SETTINGS = {
    "allow_rnn": True,
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    # By default a hook that is added to a compiled module is ignored.
    "skip_nnmodule_hook_guards": False,
}


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `name` is the label that `torch.compile` passes on to any backend."""
    settings = settings_for(module, mode, options)
    if _compat.is_compiling_to_save(SavedGraph):
        return SavedGraph(module, (mode, dict(options or {})), settings.memory_budget.fraction).compile(examples)
    examples = drop_size_arguments(module, examples, backend)
    if settings.verify:
        return Verified(module, examples, settings, compile_graph)
    compiled = compile_graph(module, examples, settings)
    return _compat.called_directly(module, backend, compiled) if isinstance(compiled, Compiled) else compiled


def drop_size_arguments(module: GraphModule, examples: Sequence[Any], served: object) -> Sequence[Any]:
    """Has the graph read sizes from its tensors. Dynamo takes three Python calls to fetch each as an argument."""
    sizes = _compat.sizes_passed_apart(module, served)
    if not sizes:
        return examples
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node, place in sizes.items():
            if node.users:
                read = graph.call_method("size", place)
                read.meta["example_value"] = node.meta["example_value"]
                node.replace_all_uses_with(read)
            graph.erase_node(node)
    module.recompile()
    return [example for node, example in zip(inputs, examples, strict=True) if node not in sizes]


def settings_for(module: GraphModule, mode: str | None, options: Mapping[str, object] | None) -> Options:
    """How every backend of ours begins."""
    check_torch_version()
    _join_dynamo()
    settings = Options.parse(mode, options)
    return dataclasses.replace(settings, memory_budget=settings.memory_budget.for_graph(module))


def _join_dynamo() -> None:
    """Takes part in Dynamo's tracing, which comes before a backend is called. `torch.compiler.reset()` undoes it."""
    follow_dynamo()
    _compat.while_serving_us(answering_for_dynamo)


# `torch.compiler.reset()` calls this. Compiled code goes when Dynamo drops it.
backend.reset = empty_cache  # type: ignore[attr-defined]
_compat.on_choosing(backend, _join_dynamo)
follow_dynamo()
if _compat.is_dynamo_loaded():
    _join_dynamo()


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`torch.compile` with this backend, and with Dynamo set to capture more while the result is being called.

    Recurrent layers, `item()`, sizes that depend on data and calls of autograd then stay in the graph, and a
    repeated layer is traced once. Without `model`, a decorator.
    """
    check_torch_version()
    options = {**(options or {}), "cuda_graphs": Options.parse(mode, options).cuda_graphs}
    if model is None:
        return lambda model: compile(model, fullgraph=fullgraph, dynamic=dynamic, mode=mode, options=options)
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph, dynamic=dynamic, options=dict(options or {}))
    return capturing_more(compiled)


def capturing_more(compiled: Any, autograd: object = _compat.VETTED) -> Any:
    """What `torch.compile` returned, with our settings for Dynamo in force during its calls."""
    _compat.vet_autograd_calls()
    inner = compiled.forward if isinstance(compiled, torch.nn.Module) else compiled
    settings = {**_DYNAMO_SETTINGS, "trace_autograd_ops": autograd}
    outer = _compat.capturing(inner, settings, _join_dynamo)
    if hasattr(inner, "aot_compile"):
        outer.aot_compile = _compat.dynamo_settings(**settings)(answering_for_dynamo()(inner.aot_compile))
    outer.firesteel_wraps = inner
    if inner is compiled:
        return outer
    compiled.forward = outer
    return compiled
