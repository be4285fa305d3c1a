"""A drop-in for `functorch.compile`: traces without Dynamo, and gives FX graphs to compilers of your own."""

from firesteel.functorch._api import (
    aot_autograd,
    aot_function,
    aot_module,
    aot_module_simplified,
    debug_compile,
    default_decompositions,
    memory_efficient_fusion,
    nnc_jit,
    pythonkey_decompose,
    ts_compile,
)
from firesteel.functorch._check import aot_autograd_check
from firesteel.functorch._compilers import (
    config,
    decomposition_table,
    get_aot_compilation_context,
    get_aot_graph_name,
    make_boxed_compiler,
    make_boxed_func,
    nop,
    print_compile,
)
from firesteel.functorch._cse import fx_graph_cse
from firesteel.functorch._draw import draw_graph, draw_graph_compile
from firesteel.functorch._minifier import minifier
from firesteel.functorch._partition import default_partition, min_cut_rematerialization_partition

compiled_function = aot_function
compiled_module = aot_module
get_graph_being_compiled = get_aot_graph_name

__all__ = [
    "aot_autograd",
    "aot_autograd_check",
    "aot_function",
    "aot_module",
    "aot_module_simplified",
    "compiled_function",
    "compiled_module",
    "config",
    "debug_compile",
    "decomposition_table",
    "default_decompositions",
    "default_partition",
    "draw_graph",
    "draw_graph_compile",
    "fx_graph_cse",
    "get_aot_compilation_context",
    "get_aot_graph_name",
    "get_graph_being_compiled",
    "make_boxed_compiler",
    "make_boxed_func",
    "memory_efficient_fusion",
    "min_cut_rematerialization_partition",
    "minifier",
    "nnc_jit",
    "nop",
    "print_compile",
    "pythonkey_decompose",
    "ts_compile",
]
