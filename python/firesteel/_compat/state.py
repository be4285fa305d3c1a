"""The state of the thread: modes, transforms and the settings that choose operators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C import _autograd, _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

current_mode = _get_current_dispatch_mode
without_modes = _disable_current_modes
without_functions = torch._C.DisableTorchFunction
without_overrides = torch._C.DisableTorchFunctionSubclass
are_overrides_enabled = torch._C._is_torch_function_enabled
without_transforms = torch._C._DisableFuncTorch
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# The attribute of `forward_ad` that the extension reads at each call.
DUAL_LEVEL = "_current_level"
with_functions = torch._C._EnableTorchFunction
without_autocast = torch._C._DisableAutocast
set_grad_mode = torch._C._set_grad_enabled
is_deterministic = torch._C._get_deterministic_algorithms
count_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack


def under_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation surrounds this call."""
    return _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def outside_transforms() -> Any:
    """A context in which no `torch.func` transform is running."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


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


def attention_switches() -> tuple[Any, ...]:
    """All that decides which operators `scaled_dot_product_attention` calls."""
    flags = torch._C
    return (
        flags._get_flash_sdp_enabled(),
        flags._get_mem_efficient_sdp_enabled(),
        flags._get_cudnn_sdp_enabled(),
        flags._get_math_sdp_enabled(),
        flags._get_math_sdp_allow_fp16_bf16_reduction(),
        *flags._get_sdp_priority_order(),
    )


def was_autocast_enabled() -> bool:
    """Beneath the dispatcher: whether autocast was in force where the operator at hand was called."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return is_any_autocast_enabled()


def attention_backends() -> tuple[int, ...]:
    return tuple(map(int, torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)))


def set_attention_backends(backends: Sequence[int]) -> None:
    torch.nn.attention._sdpa_kernel(list(map(torch.nn.attention.SDPBackend, backends)), set_priority=True)


def function_modes() -> tuple[Any, ...]:
    """The device of each `with torch.device(...)` in force, and `None` for any other torch function mode."""
    from torch.utils._device import DeviceContext

    modes = torch.overrides._get_current_function_mode_stack()
    return tuple(mode.device if isinstance(mode, DeviceContext) else None for mode in modes)


def with_autograd() -> Any:
    """Undoes, for a while, that a compiled program runs its library calls below autograd."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("ADInplaceOrView", "AutogradOther", "AutogradFunctionality", "AutogradNestedTensor"):
        if not torch.is_inference_mode_enabled():
            excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
