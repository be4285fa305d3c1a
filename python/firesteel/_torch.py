"""Every private name of torch that firesteel uses, so that a new version of torch changes this file alone.

Dynamo and sympy are slow to import, so they are imported where they are used; by then Dynamo has loaded them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch._C import _autograd, _functorch
from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

if TYPE_CHECKING:
    from torch.fx import GraphModule, Node

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "python_dispatcher",
    "pytree",
]

aten = torch.ops.aten
ASSERT_SCALAR = aten._assert_scalar.default
ASSERT_ASYNC = aten._assert_async.msg
TO_COPY = aten._to_copy.default
ZERO_TENSOR = aten._efficientzerotensor.default
CONJUGATE = aten._conj.default
ITEM = str(aten._local_scalar_dense.default)
current_mode = _get_current_dispatch_mode
without_modes = _disable_current_modes
suggested_memory_format = suggest_memory_format
negated_view = torch._neg_view
assume = torch._check
# Unlike `torch.compiler.disable`, it imports Dynamo only at the first call.
hidden_from_dynamo = torch._disable_dynamo
is_transformed = _functorch.is_functorch_wrapped_tensor
is_grad_transformed = _functorch.is_gradtrackingtensor
BATCH_NORM_WITH_STATISTICS = aten._native_batch_norm_legit_functional.default
READ_ITEM = aten._local_scalar_dense.default
UNSAFE_VIEW = aten._unsafe_view.default
TensorBase = torch._C.TensorBase
without_functions = torch._C.DisableTorchFunction
without_transforms = torch._C._DisableFuncTorch
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
storage_holders = torch._C._storage_Use_Count
takes_numbers_as_tensors = torch._C._should_allow_numbers_as_tensors
will_execute = torch._C._will_engine_execute_node
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
current_pass = torch._C._current_graph_task_id
# The attribute of `forward_ad` that the extension reads at each call.
DUAL_LEVEL = "_current_level"


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Dynamo is off while we record, and its wrapper would cost time for every operator.
        return False


# Operators


def schema(op: OpOverload) -> Any:
    return op._schema


def binding(op: OpOverload) -> Callable[..., Any]:
    """What calling `op` comes to, without a Python frame."""
    return op._op if type(op) is OpOverload else op


def dispatch_key(name: str) -> int:
    key: Any = torch._C._dispatch_key_parse(name)
    return int(key)


def dispatch_bits(name: str) -> int:
    return int(torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr())


def has_autograd(op: OpOverload) -> bool:
    keys = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return not torch._C._dispatch_has_kernel(op.name()) or any(map(has_kernel, keys))


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The C++ kernel that defines `op` by other operators, if eager has no other."""
    key, name = torch._C.DispatchKey.CompositeImplicitAutograd, op.name()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name) or not has_kernel(name, key) or has_kernel(name, "CPU"):
        return None
    return functools.partial(op._op_dk, key)


# Tensors


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def address_of(owner: torch.Tensor | torch.Generator) -> int:
    """That of the C++ object."""
    return int(owner._cdata)  # type: ignore[union-attr]


def keys_and_version(tensor: torch.Tensor) -> tuple[int, int]:
    return torch._C._dispatch_keys(tensor).raw_repr(), tensor._version


def restride(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives a tensor the geometry of another, under autograd, and leaves its version as it is."""
    before = tensor._version
    tensor.as_strided_(like.size(), like.stride(), like.storage_offset())
    _autograd._unsafe_set_version_counter((tensor,), (before,))


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is the kind of zeros that has no memory."""
    return tensor._is_zerotensor()


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    _autograd._unsafe_set_version_counter((tensor,), (version,))


def node_number(node: Any) -> int:
    """Autograd's nodes are numbered in the order that a thread makes them."""
    return int(node._sequence_nr())


def next_node_number() -> int:
    return int(_autograd._get_sequence_nr())


def is_batched(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (
        _functorch.is_batchedtensor(value) or _functorch.is_legacy_batchedtensor(value)
    )


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def made_by_python_function(tensor: torch.Tensor) -> bool:
    """Whether its gradient goes to an `autograd.Function`, other than the one that wraps a custom operator."""
    node = tensor.grad_fn
    return (
        isinstance(node, torch.autograd.function.BackwardCFunction) and "GeneratedBackward" not in type(node).__name__
    )


def has_own_history(tensor: torch.Tensor) -> bool:
    """Whether it is a view whose history autograd cannot derive from its base's.

    Such is one that was made without grad, by a split or by an `autograd.Function`, or that asked for gradients itself.
    """
    if tensor._base is None or not tensor.requires_grad:
        return False
    return _autograd._get_creation_meta(tensor) != _autograd.CreationMeta.DEFAULT or not tensor._base.requires_grad


def is_spoiled_view(tensor: torch.Tensor) -> bool:
    """Whether autograd refuses it: a piece of a split, or a view made without grad, whose base was written since."""
    if not tensor._is_view() or _autograd._get_creation_meta(tensor) == _autograd.CreationMeta.DEFAULT:
        return False
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return True
    return False


def saved_by(node: Any) -> list[Any]:
    """What an autograd node has saved: tensors, tuples of them, and `None`."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return list(node.saved_tensors)
    return [getattr(node, name.removeprefix("_raw")) for name in dir(node) if name.startswith("_raw_saved_")]


def empty_fake(
    mode: FakeTensorMode, dtype: torch.dtype, device: torch.device, sizes: Sequence[Any], strides: Sequence[Any]
) -> torch.Tensor:
    with without_modes(), mode:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


# The state of the thread


def under_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation surrounds this call."""
    return _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def outside_transforms() -> Any:
    """A context in which no `torch.func` transform is running."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def after_this_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def cuda_stream(device: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device))


def gpu_library_settings() -> tuple[Any, ...]:
    """The flags by which cuBLAS and cuDNN choose their kernels."""
    flags = torch._C
    return (
        flags._get_fp32_precision_getter("cuda", "matmul"),
        flags._get_fp32_precision_getter("cuda", "conv"),
        flags._get_cublas_allow_fp16_reduced_precision_reduction(),
        flags._get_cublas_allow_bf16_reduced_precision_reduction(),
        flags._get_cublas_allow_fp16_accumulation(),
        flags._get_cudnn_enabled(),
        flags._get_cudnn_deterministic(),
        flags._get_deterministic_algorithms(),
    )


def transform_depth() -> int:
    return int(_functorch.get_dynamic_layer_stack_depth())


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Hides the caller's hooks and modes from fake tensors, and closes what a failed recording leaves open."""
    from torch._dynamo.convert_frame import compile_lock

    depth, dual_level = transform_depth(), forward_ad._current_level
    hooks_were_enabled = _autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    with compile_lock, without_modes(), torch._C.DisableTorchFunction():
        was_tracing = _autograd._saved_tensors_hooks_set_tracing(True)
        try:
            yield
        finally:
            _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
            while forward_ad._current_level > dual_level:
                forward_ad.exit_dual_level()
            if hooks_were_enabled:
                _autograd._saved_tensors_hooks_enable()
            _autograd._saved_tensors_hooks_set_tracing(was_tracing)


@contextlib.contextmanager
def without_outer_saving_hooks() -> Iterator[None]:
    """Inside `isolated`, lets the program's own saved-tensor hooks work again, and still not the caller's."""
    autograd: Any = _autograd
    outer = []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        outer.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    was_tracing = autograd._saved_tensors_hooks_set_tracing(False)
    try:
        yield
    finally:
        autograd._saved_tensors_hooks_set_tracing(was_tracing)
        for hooks in reversed(outer):
            autograd._push_saved_tensors_default_hooks(*hooks)


def attention_switches() -> tuple[bool, ...]:
    """Quicker than `attention_backends`, and without their order."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()


def attention_backends() -> tuple[Any, ...]:
    return tuple(torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True))


def set_attention_backends(backends: Sequence[Any]) -> None:
    torch.nn.attention._sdpa_kernel(backends, set_priority=True)


# Dynamo


def dynamo_settings(**settings: object) -> Any:
    """A decorator that changes Dynamo's settings during each call."""
    import torch._dynamo

    return torch._dynamo.config.patch(settings)


def answer_for_dynamo(op: OpOverload, answer: Callable[..., Any]) -> None:
    """When Dynamo runs a node on fakes to learn its types, and that calls the composite `op`, `answer(node, *args)` is
    asked before PyTorch's decomposition. It may return NotImplemented. Nothing else that calls `op` is affected."""

    def kernel(decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        dynamo = sys.modules.get("torch._dynamo.utils")
        node = dynamo.get_current_node() if dynamo else None
        result = NotImplemented if node is None or kwargs else answer(node, *args)
        return decomposition(*args, **kwargs) if result is NotImplemented else result

    for key in (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd):
        if key in op.py_kernels:
            op.py_kernels[key] = functools.partial(kernel, op.py_kernels[key])
    op._dispatch_cache.clear()


def activation_memory_budget() -> object:
    from torch._functorch import config

    return config.activation_memory_budget


def region_memory_budgets(module: GraphModule) -> list[float]:
    """The fractions that `torch.autograd.graph.region_activation_memory_budget` has left on the nodes."""
    notes = (node.meta.get("custom") or {} for node in module.graph.nodes)
    return [fraction for note in notes if (fraction := note.get("_region_activation_memory_budget")) is not None]


def checkpoint_policy(body: Sequence[Node]) -> Callable[..., Any] | None:
    """The function that tells the checkpoint with these nodes what to save, if it is selective."""
    module = body[0].graph.owning_module if body else None
    contexts = module.meta.get("_checkpoint_context_fn") if module is not None else None
    return getattr(contexts()[0], "policy_fn", None) if contexts else None


def dynamo_fake_mode() -> FakeTensorMode | None:
    """The mode that Dynamo keeps for its backend. Guards made under it become Dynamo's own."""
    context = torch._guards.TracingContext.try_get()
    mode = context and context.fake_mode
    return mode if isinstance(mode, FakeTensorMode) else None


def dynamo_fakes(mode: FakeTensorMode, module: GraphModule, examples: Sequence[Any]) -> list[Any]:
    """Fakes for the arguments of Dynamo's graph, with Dynamo's symbols."""
    contexts = torch._guards.TracingContext.get().tensor_to_context
    fakes = []
    for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        if not isinstance(example, torch.Tensor):
            fakes.append(node.meta.get("example_value", example))
        elif (context := contexts.get(example)) is not None:
            fakes.append(mode.from_tensor(example, symbolic_context=context, source=context.tensor_source, trace=False))
        else:
            fakes.append(mode.from_tensor(example, static_shapes=True))
    return fakes


def sizes_passed_apart(module: GraphModule, backend: object) -> dict[Node, tuple[Node, int]]:
    """The arguments that are a size of a tensor argument, each with that tensor and the dimension.

    None unless Dynamo itself has called `backend` with its own graph. Only then does it pass the arguments that remain.
    """
    from torch._dynamo.source import TensorProperty, TensorPropertySource
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    if tracer is None or tracer.output.graph is not module.graph or backend_being_served() is not backend:
        return {}
    arguments = {node: node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")}
    plain = (torch.Tensor, torch.nn.Parameter)
    tensors = {argument.source: node for node, argument in arguments.items() if type(argument.example) in plain}
    return {
        node: (tensors[source.base], source.idx)
        for node, argument in arguments.items()
        if isinstance(source := argument.source, TensorPropertySource) and source.prop is TensorProperty.SIZE
        if source.base in tensors and source.idx is not None
    }


def unspecialized_float(node: Node) -> torch.SymFloat | None:
    """Dynamo's symbol, if `node` reads a Python float that Dynamo passes as a tensor."""
    if node.op != "call_method" or node.target != "item":
        return None
    argument = node.all_input_nodes[0].meta.get("grapharg")
    value = node.meta.get("example_value")
    return value if argument and argument.pass_arg_as_tensor and isinstance(value, torch.SymFloat) else None


# What the functions in Dynamo's graphs do, by name: they move between modules from one version to the next.
ROLES = {
    "_get_data_attr": "data",
    "set_": "rebind",
    "shallow_copy_data_": "rebind",
    "_lower_version_count_by_1": "uncount",
    "_set_grad_enabled": "ambient",
    "set_grad_enabled": "ambient",
    "_enter_autocast": "ambient",
    "_exit_autocast": "ambient",
    "set_autocast_enabled": "ambient",
    "set_autocast_dtype": "ambient",
    "set_autocast_cache_enabled": "ambient",
    "autocast_increment_nesting": "ambient",
    "autocast_decrement_nesting": "ambient",
    "clear_autocast_cache": "ambient",
    "_backend_from_string": "ambient",
    "_sdpa_kernel": "ambient",
    "_enter_inference_mode": "run-time state",
    "_exit_inference_mode": "run-time state",
    "_set_deterministic_algorithms": "run-time state",
    "_exchange_device": "run-time state",
    "_maybe_exchange_device": "run-time state",
    "_unsafe_set_version_counter": "run-time state",
    "_tensor_version": "run-time state",
    "resize_storage_bytes_": "run-time state",
    "_grad_increment_nesting": "enter transform",
    "_vmap_increment_nesting": "enter transform",
    "_jvp_increment_nesting": "enter transform",
    "_enter_dual_level": "enter transform",
    "_grad_decrement_nesting": "exit transform",
    "_vmap_decrement_nesting": "exit transform",
    "_jvp_decrement_nesting": "exit transform",
    "_exit_dual_level": "exit transform",
    "_autograd_grad": "backward",
}
_PUBLIC_ROLES: dict[object, str] = {
    torch.autograd.grad: "backward",
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), "recurrent"),
}


def role(function: object) -> str | None:
    """`function` is the target of a node, so it may be the name of a method."""
    if isinstance(function, str):
        return "rebind" if function == "set_" else None
    if not (getattr(function, "__module__", None) or "torch").startswith("torch"):
        return None
    return ROLES.get(getattr(function, "__name__", "").partition(".")[0]) or _PUBLIC_ROLES.get(function)


# What Dynamo is doing, for reports and progress


class GraphBreak(NamedTuple):
    reason: str
    line: tuple[str, int] | None


def _graph_break(reason: Any) -> GraphBreak:
    stack = reason.user_stack
    return GraphBreak(str(reason.reason), (stack[-1].filename, stack[-1].lineno) if stack else None)


def graph_break_of(module: GraphModule) -> GraphBreak | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return _graph_break(reason) if reason and reason.graph_break else None


def graph_break_counts() -> tuple[int, dict[str, int]]:
    from torch._dynamo import utils

    return len(utils.graph_break_reasons), dict(utils.counters["graph_break"])


def graph_breaks_since(counts: tuple[int, dict[str, int]]) -> list[GraphBreak]:
    """A break that makes Dynamo skip its whole frame, as one in a loop does, is only counted and has no line."""
    from torch._dynamo import utils

    placed = list(dict.fromkeys(map(_graph_break, utils.graph_break_reasons[counts[0] :])))
    titles = {found.reason.strip().partition("\n")[0] for found in placed}
    counted = (reason for reason, count in utils.counters["graph_break"].items() if count > counts[1].get(reason, 0))
    return placed + [GraphBreak(it, None) for it in counted if it.strip().partition("\n")[0] not in titles]


def guard_failures(code: CodeType | None) -> list[str]:
    """Why Dynamo has compiled `code` again so far, other than for another backend."""
    from torch._dynamo import utils

    return [str(reason) for reason in utils.guard_failures.get(code, ()) if "BACKEND_MATCH" not in str(reason)]


def code_being_compiled() -> CodeType | None:
    return _compile_argument("code")  # type: ignore[no-any-return]


def backend_being_served() -> Callable[..., Any] | None:
    """The one that a stance forces has no wrapper of `torch.compile` around it."""
    wrapper = _compile_wrapper(_compile_argument("compiler_fn"))
    return getattr(wrapper, "compiler_fn", wrapper)  # type: ignore[no-any-return]


def _compile_argument(name: str) -> Any:
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (
        "torch._dynamo.convert_frame",
        "_compile",
    ):
        frame = frame.f_back
    return frame.f_locals.get(name) if frame else None


def _compile_wrapper(backend: Any) -> Any:
    """What `torch.compile` made of its arguments, under Dynamo's own wrappers."""
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def line_being_traced(frame: FrameType) -> tuple[str, int] | None:
    """The user's line, if `frame` is Dynamo's loop over the user's bytecode. It may be another thread's."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) != ("torch._dynamo.symbolic_convert", "run"):
        return None
    tracer = frame.f_locals.get("self")
    return (tracer.f_code.co_filename, tracer.lineno) if tracer else None


def listen_to_dynamo(starts: Callable[[Any], None], ends: Callable[[Any], None]) -> None:
    from torch._dynamo import callback_handler

    if starts not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(starts)
        callback_handler.register_end_callback(ends)


def on_choosing(backend: Any, callback: Callable[[], None]) -> None:
    """Newer versions call `callback` whenever `torch.compile` is given `backend`."""
    backend._dynamo_backend_init = callback


def stop_listening_to_dynamo(starts: Callable[[Any], None], ends: Callable[[Any], None]) -> None:
    from torch._dynamo import callback_handler

    if starts in callback_handler.start_callbacks:
        callback_handler.remove_start_callback(starts)
        callback_handler.remove_end_callback(ends)


def uncompiled(function: Any, backend: Callable[..., Any]) -> tuple[Any, dict[str, Any]]:
    """What `torch.compile` made `function` from, and the keywords that hold for `backend` too. Or `function` itself."""
    from torch._dynamo import eval_frame

    if isinstance(function, eval_frame.OptimizedModule):
        original, held = function._orig_mod, [function.dynamo_ctx]
    elif isinstance(function, torch.nn.Module) and function._compiled_call_impl:
        return function, uncompiled(function._compiled_call_impl, backend)[1]
    elif inspect.isfunction(function) and hasattr(function, "_torchdynamo_orig_callable"):
        original, held = function._torchdynamo_orig_callable, list(inspect.getclosurevars(function).nonlocals.values())
    else:
        return function, {}
    for context in held:
        if isinstance(context, eval_frame.OptimizeContext):
            wrapper = _compile_wrapper(context.callback)
            keywords = wrapper.kwargs if getattr(wrapper, "compiler_fn", None) is backend else {}
            return original, {**keywords, "dynamic": getattr(wrapper, "dynamic", None)}
    return function, {}


@contextlib.contextmanager
def passing_compile() -> Iterator[dict[str, Any]]:
    """For a compile that Dynamo is to forget. Gives keywords for its `torch.compile`.

    It then neither makes later compiles dynamic nor uses up their limit. Code that Dynamo knew before keeps what was
    compiled for it, and so it keeps ours as well.
    """
    from torch._dynamo import convert_frame, pgo, reset_code

    known, sizes_seen = set(convert_frame.input_codes.seen_ids), pgo._CODE_STATE
    pgo._CODE_STATE = copy.deepcopy(sizes_seen)
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    try:
        yield {"isolate_recompiles": True} if can_isolate else {}
    finally:
        pgo._CODE_STATE = sizes_seen
        for code in filter(None, [reference() for reference in convert_frame.input_codes.seen]):
            if id(code) not in known:
                reset_code(code)
                convert_frame.input_codes.seen_ids.discard(id(code))
        convert_frame.input_codes.seen[:] = [it for it in convert_frame.input_codes.seen if id(it()) in known]


# Symbolic numbers


def with_unknown_history(fake: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    with torch.enable_grad(), mode:
        return torch._C._functions.DelayedError("an argument has no history", 1)(fake.requires_grad_())


class FakeArguments:
    """Makes fakes for real arguments without Dynamo, in a mode of their own."""

    def __init__(self) -> None:
        from torch.fx.experimental import symbolic_shapes

        self._shapes = symbolic_shapes
        self._environment = symbolic_shapes.ShapeEnv(allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True)
        self._made: dict[int, torch.Tensor] = {}
        self.mode = FakeTensorMode(shape_env=self._environment)
        self.fakes: list[Any] = []

    def _source(self) -> Any:
        from torch._dynamo.source import LocalSource

        return LocalSource(f"argument{len(self.fakes)}")

    def add_with_base(self, tensor: torch.Tensor) -> None:
        """Keeps its storage and its base, as it shares them with the other arguments."""
        self.fakes.append(self.mode.from_tensor(tensor, static_shapes=True))

    def add_tensor(self, tensor: torch.Tensor, symbolic_dims: set[int]) -> None:
        """Makes neither a view nor a leaf, so that the recording holds for any tensor."""
        if id(tensor) not in self._made:
            kinds = self._shapes.DimDynamic
            sizes = [kinds.DYNAMIC if dim in symbolic_dims else kinds.STATIC for dim in range(tensor.dim())]
            context: Any = self._shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
            fake = self.mode.from_tensor(tensor.detach(), source=self._source(), symbolic_context=context)
            self._made[id(tensor)] = with_unknown_history(fake, self.mode) if tensor.requires_grad else fake
        self.fakes.append(self._made[id(tensor)])

    def add_symbol(self, number: float) -> None:
        """An integer may be guarded. A float may not: the recording fails if it needs the value."""
        if isinstance(number, int):
            kind = self._shapes.DimDynamic.DYNAMIC
            self.fakes.append(self._environment.create_unspecified_symint_and_symbol(number, self._source(), kind))
        else:
            self.fakes.append(self._environment.create_unbacked_symfloat())

    def guard(self) -> Callable[[Sequence[Any]], bool]:
        """Tells whether other arguments meet all that was assumed of these."""
        guarded = [at for at, fake in enumerate(self.fakes) if isinstance(fake, (torch.Tensor, torch.SymInt))]
        constants = {at: fake for at, fake in enumerate(self.fakes) if type(fake) is int}
        code = self._environment.produce_guards_expression([self.fakes[at] for at in guarded], ignore_static=False)
        evaluate = self._environment.evaluate_guards_expression
        return lambda args: (
            all(args[at] == number for at, number in constants.items())
            and evaluate(code or "True", [args[at] for at in guarded])
        )


def is_about_symbols(error: RuntimeError) -> bool:
    """Whether C++ code failed for want of a size or a value that a fake tensor does not have."""
    return (
        re.search("symbolic|SymInt|IntList|data is not allocated|DataDependent|data-dependent", repr(error)) is not None
    )


@contextlib.contextmanager
def refusing_to_specialize(mode: FakeTensorMode, applies: Callable[[], bool]) -> Iterator[None]:
    """While `applies()`, code that would fix the value of a symbolic integer raises instead."""
    environment = shape_env(mode)
    evaluate = environment.evaluate_sym_node

    def checked(node: Any, *args: Any, **kwargs: Any) -> Any:
        if node.is_int() and not node.expr.is_number and applies():
            raise RuntimeError(f"an operator needs the value of the symbolic integer {node.expr}")
        return evaluate(node, *args, **kwargs)

    environment.evaluate_sym_node = checked
    try:
        yield
    finally:
        environment.evaluate_sym_node = evaluate


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Enters the mode, and leaves Dynamo unaware of the symbols that it makes for data."""
    with mode, shape_env(mode).ignore_fresh_unbacked_symbols():
        yield


def shape_env(mode: FakeTensorMode) -> Any:
    return mode.shape_env


def expression(number: Any) -> Any:
    """The sympy form of a symbolic number, with all that is known by now."""
    return number.node.expr


def identity(number: Any) -> int:
    """Equal for two symbolic numbers if one operation gave both, also after they have passed through C++."""
    return id(number.node)


def belongs_to(number: Any, mode: FakeTensorMode) -> bool:
    return number.node.shape_env is mode.shape_env


def first_expression(number: Any) -> Any:
    """The sympy expression that a symbolic number had before any symbol in it was replaced."""
    return number.node._expr


def hint(number: Any) -> Any:
    """The value at recording, or None if it depends on data."""
    return number.node.hint


def symbol_hint(environment: Any, symbol: Any) -> Any:
    values = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    return values.get(symbol)


def lower_bound(environment: Any, symbol: Any) -> int | None:
    lower = environment.var_to_range[symbol].lower
    return int(lower) if lower.is_Integer and abs(lower) < 2**62 else None


def symbolic_math(names: Sequence[str]) -> dict[object, str]:
    """What Dynamo puts in a graph for the functions of `math` with these names."""
    return {getattr(torch, f"_sym_{name}"): name for name in names if hasattr(torch, f"_sym_{name}")}


def is_distributed(value: object) -> bool:
    """Whether it is a `DTensor` or the pending result of a collective. Neither exists until its module is imported."""
    kinds = ("tensor", "DTensor"), ("_functional_collectives", "AsyncCollectiveTensor")
    return any(type(value) is getattr(sys.modules.get(f"torch.distributed.{at}"), name, None) for at, name in kinds)


def wait_for_collective(result: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.ops._c10d_functional.wait_tensor.default, result)


@contextlib.contextmanager
def firing_saved_tensor_hooks() -> Iterator[None]:
    """Undoes the part of `isolated` that silences them."""
    was_tracing = _autograd._saved_tensors_hooks_set_tracing(False)
    try:
        yield
    finally:
        _autograd._saved_tensors_hooks_set_tracing(was_tracing)


# Tracing without Dynamo. `firesteel.functorch` loads Dynamo when it is imported, so all of torch is there by now.

with_functions = torch._C._EnableTorchFunction
without_autocast = torch._C._DisableAutocast
without_python_dispatch = torch._C._DisableTorchDispatch
is_deterministic = torch._C._get_deterministic_algorithms
count_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOK_TABLES = ("_backward_hooks", "_backward_pre_hooks")


def load_functorch() -> tuple[Any, dict[Any, Callable[..., Any]]]:
    """PyTorch's settings for `functorch.compile`, and its table of all decompositions. Fake tensors need Dynamo."""
    from torch._decomp import decomposition_table
    from torch._functorch import config

    return config, decomposition_table


def decompositions_of(operators: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return get_decompositions(operators)


def data_dependence() -> tuple[type[Exception], ...]:
    """What is raised for want of a fake tensor's value."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode, torch._subclasses.fake_tensor.DataDependentOutputException


def checkpoint_steps() -> str:
    """The name of the generator that `checkpoint` steps before and after its function."""
    name = "_checkpoint_without_reentrant_generator"
    return f"{name}_impl" if hasattr(torch.utils.checkpoint, f"{name}_impl") else name


def checkpoint_result() -> Any:
    """What the function gave, when that generator asks in its second step."""
    return sys._getframe(2).f_locals.get("ret")


def is_plain_fake(value: Any, mode: FakeTensorMode) -> bool:
    """Whether it is a fake of `mode` that its dtype, device, fixed sizes, strides and offset describe in full."""
    if type(value) is not FakeTensor or value.fake_mode is not mode or value.constant is not None:
        return False
    is_lazy = value.is_conj() or value.is_neg() or value._is_zerotensor()
    is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return is_dense and not is_lazy and not value._has_symbolic_sizes_strides


def function_of(ctx: Any) -> Any:
    return ctx._forward_cls


def sets_up_apart(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


def is_dynamos(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch._dynamo")


def function_modes() -> tuple[Any, ...]:
    """The device of each `with torch.device(...)` in force, and `None` for any other torch function mode."""
    from torch.utils._device import DeviceContext

    modes = torch.overrides._get_current_function_mode_stack()
    return tuple(mode.device if isinstance(mode, DeviceContext) else None for mode in modes)


def function_mode(kind: type) -> Any:
    return next((mode for mode in torch.overrides._get_current_function_mode_stack() if type(mode) is kind), None)


def with_autograd() -> Any:
    """Undoes, for a while, that a compiled program runs its library calls below autograd."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("ADInplaceOrView", "AutogradOther", "AutogradFunctionality", "AutogradNestedTensor"):
        if not torch.is_inference_mode_enabled():
            excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


@contextlib.contextmanager
def without_fused_recurrence() -> Iterator[None]:
    """Recurrent layers run a step at a time. Their fused operators keep a workspace that fake tensors cannot size."""
    before = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before[0])
        torch._C._set_cudnn_enabled(before[1])


def open_container(value: Any) -> tuple[list[Any], Any, Callable[[list[Any]], Any]] | None:
    """The children of a node that pytree knows, what else describes it, and how to make another like it."""
    definition = pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
    if definition is None:
        return None
    children, context = definition.flatten_fn(value)
    return list(children), context, lambda items: definition.unflatten_fn(items, context)


def is_from_dynamo(module: Any) -> bool:
    return hasattr(module, "_param_name_to_source") and dynamo_fake_mode() is not None


# FX graphs for a user's compilers


def _proxies() -> Any:
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor


def trace_to_fx(function: Callable[[], Any], decompositions: Any) -> GraphModule:
    module: GraphModule = _proxies().make_fx(function, decompositions, _error_on_data_dependent_ops=False)()
    return module


def proxy_mode() -> Any:
    """The mode of the `make_fx` in progress, if there is one."""
    return _proxies().get_proxy_mode()


def without_proxies() -> Any:
    return _proxies().disable_proxy_modes_tracing()


def decompositions_in_force() -> Any:
    """Those of the `make_fx` in progress. Older versions keep them in a global."""
    return getattr(_proxies(), "CURRENT_DECOMPOSITION_TABLE", None) or getattr(proxy_mode(), "decomposition_table", {})


def swap_decompositions(table: Any) -> Any:
    return _proxies().decompose(table)


def add_node(kind: str, target: Any, args: Sequence[Any], value: Any) -> None:
    """Adds a node to the graph in progress without running it. `value` is its result from now on."""
    tracer = proxy_mode().tracer
    proxy = tracer.create_proxy(kind, target, pytree.tree_map(tracer.unwrap_proxy, tuple(args)), {})
    _proxies().track_tensor_tree(value, proxy, constant=None, tracer=tracer)
    proxy.node.meta.setdefault("val", value)


def functional_form(op: OpOverload) -> Callable[..., Any] | None:
    """For a custom operator that writes: a function of its keywords that returns its results and new contents."""
    from torch._higher_order_ops.auto_functionalize import auto_functionalized, can_auto_functionalize

    return functools.partial(auto_functionalized, op) if can_auto_functionalize(op) else None


def call_with_lists(graph: torch.fx.Graph, names: list[str], inputs: Any, outputs: Any) -> None:
    """Makes a graph take and return nested lists, as a joint graph does."""
    nesting = torch.fx.graph._PyTreeInfo(names, pytree.tree_structure(inputs), pytree.tree_structure(outputs))
    graph.set_codegen(torch.fx.graph._PyTreeCodeGen(nesting))


def copy_calling_convention(source: torch.fx.Graph, target: torch.fx.Graph) -> None:
    target.set_codegen(source._codegen)


def is_boxed(function: object) -> bool:
    return bool(getattr(function, "_boxed_call", False))


def mark_boxed(function: Any) -> Any:
    function._boxed_call = True
    return function


@contextlib.contextmanager
def lenient(mode: FakeTensorMode) -> Iterator[None]:
    """Lets fake tensors meet real ones and give numbers, as compilers and exported graphs expect."""
    before = mode.allow_non_fake_inputs, mode.allow_scalar_outputs
    mode.allow_non_fake_inputs = mode.allow_scalar_outputs = True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs, mode.allow_scalar_outputs = before


def compiling(mode: FakeTensorMode) -> Any:
    """The context in which compilers such as Inductor look for the fake mode and its symbols."""
    context = torch._guards.TracingContext.try_get()
    return torch._guards.tracing(context if dynamo_fake_mode() is mode else torch._guards.TracingContext(mode))


def decompositions_needed_by(compiler: object) -> dict[Any, Callable[..., Any]]:
    """If a user has passed Inductor's inner compiler: the table without which it cannot lower most graphs."""
    if not str(getattr(getattr(compiler, "func", compiler), "__module__", "")).startswith("torch._inductor"):
        return {}
    return dict(sys.modules["torch._inductor.decomposition"].select_decomp_table())


def apply_default_device(module: GraphModule) -> None:
    """In torch 2.11, Dynamo leaves `arange`, `rand` and `tensor` to a mode that is off while we record."""
    from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr as set_aside
    from torch.utils._device import DeviceContext, _device_constructors

    modes = [*set_aside.stack, *torch.overrides._get_current_function_mode_stack()]
    devices = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
    if not devices:
        return
    factories = _device_constructors()
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function" and node.target in factories and node.kwargs.get("device") is None:
                    node.update_kwarg("device", devices[-1])
            part.recompile()
