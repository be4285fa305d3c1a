"""Functions whose recording would differ from eager, written as they run on real tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from firesteel import _compat
from firesteel._options import torch_version
from firesteel._record.obstacles import NeedsEager
from firesteel._record.recorder import Recorder
from firesteel._values import leaves


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """On fakes it is a comparison, which accepts a class that does not exist."""
    if tensor.dtype is not torch.int64 or _compat.is_transformed(tensor) or num_classes == -1:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """For symbolic sizes PyTorch has only a decomposition, which does not always pick eager's pixels."""
    rank = input.dim() - 2
    name = _UPSAMPLERS.get((mode, rank, antialias))
    is_symbolic = any(isinstance(number, torch.SymInt) for number in leaves([input.shape, size]))
    if not (name and is_symbolic) or recompute_scale_factor or torch.are_deterministic_algorithms_enabled():
        settings = mode, align_corners, recompute_scale_factor, antialias
        return torch.nn.functional.interpolate(input, size, scale_factor, *settings)
    scales, sizes = (given if isinstance(given, (list, tuple)) else [given] * rank for given in (scale_factor, size))
    if size is None:
        sizes = [torch.sym_int(old * float(scale)) for old, scale in zip(input.shape[2:], scales, strict=True)]
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    return getattr(_compat.aten, name).default(input, sizes, *corners, *scales)


def _pad(input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> torch.Tensor:
    """Eager keeps the input's layout only if nothing is added, which fakes do not ask of a symbol."""
    if mode == "constant" and any(isinstance(amount, torch.SymInt) for amount in pad) and not input.is_contiguous():
        pad = pad if any(amount > 0 for amount in pad) else [int(amount) for amount in pad]
    return torch.nn.functional.pad(input, pad, mode, value)


def _angle(input: torch.Tensor, **keywords: Any) -> torch.Tensor:
    """Our kernel gives pi for -0.0, as the newest torch does. Where eager gives 0, adding 0.0 clears the sign."""
    with _compat.without_modes():
        ignores_sign = not torch.full((), -0.0, device=input.device).angle()
    return torch.angle(input + 0.0 if ignores_sign and input.is_floating_point() else input, **keywords)


def _matmul(input: torch.Tensor, other: torch.Tensor, **keywords: Any) -> torch.Tensor:
    """For symbolic sizes, older versions give a product of batches as a view, and eager does not."""
    product = torch.matmul(input, other, **keywords)
    is_view = min(input.dim(), other.dim()) > 2 and not keywords and _compat.base_of(product) is not None
    return _compat.UNSAFE_VIEW(product, product.shape) if is_view else product


def _istft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> torch.Tensor:
    """Eager's version reads data to refuse windows that leave a gap. The Python one divides by zero there."""
    settings = hop_length, win_length, window, center, normalized, onesided, length, return_complex
    with _compat.python_dispatcher():
        signal = torch.istft(input, n_fft, *settings)
        hop, frames = hop_length or n_fft // 4, input.shape[-1]
        weights = input.real.new_ones(win_length or n_fft) if window is None else window.detach()
        spare, total = n_fft - weights.shape[0], n_fft + hop * (frames - 1)
        squares = torch.nn.functional.pad(weights.square(), (spare // 2, spare - spare // 2))
        envelope = _compat.aten.unfold_backward(squares.expand(frames, n_fft), [total], 0, n_fft, hop)
        start = n_fft // 2 if center else 0
        kept = envelope[start : total - start if length is None else start + length]
        _compat.ASSERT_ASYNC(~(kept.abs() < 1e-11).any(), "istft: window overlap add min is 0")
    return signal


def _matrix_rank(*args: Any, out: torch.Tensor | None = None, **keywords: Any) -> torch.Tensor:
    """On fakes it never writes to `out`."""
    rank: torch.Tensor = torch.linalg.matrix_rank(*args, **keywords)
    return rank if out is None else torch.add(rank, 0, out=out)


def _detach_(input: torch.Tensor) -> torch.Tensor:
    """No recorder sees it, and it spoils the tensor for each node that has saved it."""
    _check_history_is_open(input, requires_grad=False)
    return input.detach_()


def _requires_grad_(tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    _check_history_is_open(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _check_history_is_open(tensor: torch.Tensor, requires_grad: bool) -> None:
    recorder = Recorder.current()
    changes = tensor.requires_grad != requires_grad and not _compat.is_transformed(tensor)
    if changes and recorder and not recorder.is_fresh(tensor):
        raise NeedsEager("a change of requires_grad, on a tensor that is already in use, is not compiled")


def _floor_divide(dividend: Any, divisor: Any) -> Any:
    """PyTorch merges two divisions of sizes into one, which is right only if the second divisor is positive."""
    is_negative = isinstance(dividend, torch.SymInt) and type(divisor) is int and divisor < 0
    return -dividend // -divisor if is_negative else dividend // divisor


def _experts(input: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> Any:
    """Transformers calls a loop of its own only while it is traced, because older fakes refuse all but bfloat16."""
    is_aligned = all(side * input.element_size() % 16 == 0 for side in weight.shape[1:])
    is_dense = input.is_contiguous() and (weight.is_contiguous() or weight.mT.is_contiguous())
    if input.is_cpu and input.dtype is torch.float32 and offs.dtype is torch.int32 and is_aligned and is_dense:
        return torch.nn.functional.grouped_mm(input, weight, offs=offs)
    return torch.ops.transformers.grouped_mm_fallback(input, weight, offs)


_UPSAMPLERS = {
    **{("nearest", rank, False): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank, False): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1, False): "upsample_linear1d",
    ("bilinear", 2, False): "upsample_bilinear2d",
    ("bilinear", 2, True): "_upsample_bilinear2d_aa",
    ("bicubic", 2, False): "upsample_bicubic2d",
    ("bicubic", 2, True): "_upsample_bicubic2d_aa",
    ("trilinear", 3, False): "upsample_trilinear3d",
}
_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    torch.angle: _angle,
    "angle": _angle,
    torch.istft: _istft,
    "istft": _istft,
    torch.detach_: _detach_,
    "detach_": _detach_,
    "requires_grad_": _requires_grad_,
    operator.floordiv: _floor_divide,
    torch.linalg.matrix_rank: _matrix_rank,
    torch.nn.functional.one_hot: _one_hot,
    torch.nn.functional.pad: _pad,
    _compat.PAD: _pad,
    torch.nn.functional.interpolate: _interpolate,
    **dict.fromkeys((torch.matmul, operator.matmul, "matmul") if torch_version() < (2, 16) else (), _matmul),
    **({"transformers.grouped_mm_fallback": _experts} if torch_version() >= (2, 15) else {}),
}


def replacement_for(function: object) -> Callable[..., Any] | None:
    return _REPLACEMENTS.get(function) or _REPLACEMENTS.get(str(function).removesuffix(".default"))
