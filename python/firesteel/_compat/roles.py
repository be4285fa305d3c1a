"""What the functions in Dynamo's graphs do."""

from __future__ import annotations

import torch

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
