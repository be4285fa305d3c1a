"""An expression for each native operator, at any size. The tests compare each with eager, and `operators.py` times it.

`x`, `y` and `z` are `h` by `w` tensors of one dtype, `mask` is a bool one, and `rows` holds `n` positions that fit
either side. `image` shows a tensor as a batch of images. Commas and line breaks separate the expressions.
"""

import ast
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Equal bit for bit, on every pair of special values too.
EXACT = """
x + y, x - 0.3337, 0.3337 - x, x + 1000, x.add(y, alpha=3), x.sub(y, alpha=0.3337), -x, x.abs(), x.sign()
x * y, x * 0.3337, x * y[0, 0].float(), y[0, 0].float() * x, x / y, x / 0.3337, x.reciprocal()
x // 3, x // -0.3337, x.div(3, rounding_mode="trunc"), x % 3, x.fmod(-2.5)
x.addcmul(y, z), x.addcmul(y, z, value=0.3337), x.addcdiv(y, z, value=0.3337), x.lerp(y, 0.3), x.lerp(y, z)
x**0, x**1, x**2, x**3, x**-2, x**-1
x & y, x | 5, x ^ y, ~x, x << y, x >> y, x.logical_and(y), x.logical_xor(mask), x.logical_not()
x == y, x != 0.5, x < y, x <= 1000, x > mask, x >= y.double(), x.isnan(), x.isinf(), x.isposinf(), x.signbit()
x.floor(), x.ceil(), x.trunc(), x.round(), x.frac(), x.nan_to_num(), x.copysign(y), x.heaviside(y), x.deg2rad()
x.where(mask, y), x.masked_fill(mask, 2), x.maximum(y), x.fmin(y), x.clamp(-1, 1), x.clamp(min=0), x.clamp(y, z)
x.relu(), F.threshold(x, 0.5, 9), F.leaky_relu(x, 0.3), F.hardtanh(x), F.hardshrink(x), F.relu6(x)
x.double(), x.half(), x.bool(), x.t().clone(), x.t().contiguous(), x.clone().copy_(y[0]), x.clone().fill_(3)
mask.to(x.dtype) / 0.9, mask / y[0, 0], F.pixel_shuffle(image(x), 2), F.pixel_unshuffle(image(x), 2)
x.t() * 1, x[1:-3:3, 11:] * 1, x[-1] * 1, x.diagonal(2) * 1, x.unfold(1, 5, 3) * 1, x.reshape(4, -1, 2).flip(0, 2)
torch.cat([x, y.float()], 1), torch.stack([x, y], 1), x.roll((5, -1), (0, 1)), x.roll(7), x.tril(1), x.triu(-2)
F.pad(x, (2, -1, 0, 3), value=1), x.slice_scatter(y[1::2], 0, 1, h, 2), x.select_scatter(y[0], 0, -2)
x[0, :h].diag_embed(1), x.diagonal_scatter(y.diagonal()), x.index_put((mask,), y.detach()[0, 0])
x.index_select(0, rows), x[rows - h], x[:, rows[:w]], x[rows, rows], x.gather(0, rows[:, None]), F.embedding(rows, x)
x.index_fill(0, rows, 1), x.index_copy(0, rows[:2], y[:2]), x.scatter(1, rows[:, None], 1), x.take(rows)
x.amax(0), x.amin(), x.argmax(1), x.argmin(), x.max(1), x.min(0, keepdim=True), x.detach().aminmax(dim=1)
x.any(), x.all(1), x.count_nonzero(0), torch.zeros_like(x.t()), x.new_full((3,), 1)
torch.eye(3, 4, dtype=x.dtype, device=x.device)
x.gcd(y), x.lcm(y), x.detach().nextafter(y.detach()), x.frexp(), x.rot90(), x.rot90(-2, (1, 0)), x.rot90(3)
F.channel_shuffle(image(x), 2), torch.block_diag(x[:2, :3], y[0], z[0, 0]), x[:4].cummax(0), x.cummax(0), x.cummin(1)
torch.bucketize(x, y[11]), torch.searchsorted(x, y, side="right"), torch.isin(x, y[0]), torch.isin(x, 3, invert=True)
F.unfold(image(x), (2, 3), (2, 1), (1, 0), (1, 2)), F.softshrink(x)
torch.arange(9, -4, -3, dtype=x.dtype, device=x.device)
torch._foreach_add([x, y], [y, z], alpha=2), torch._foreach_neg([x, y])
"""
# Within rounding, on special values too.
POINTWISE = """
x.sqrt(), x.rsqrt(), x.exp(), x.exp2(), x.expm1(), x.log(), x.log2(), x.log10(), x.log1p(), x.erf(), x.erfc()
x.sin(), x.cos(), x.tan(), x.asin(), x.acos(), x.atan(), x.sinh(), x.cosh(), x.tanh(), x.asinh(), x.acosh(), x.atanh()
x.sigmoid(), (x + 0).angle(), torch.special.entr(x), x.atan2(y), x.hypot(y), x.xlogy(y), x.logaddexp(y), x.logaddexp2(y)
x**0.5, x**-0.5, x**1.7, x**y, 2**x, F.silu(x), F.mish(x), F.softplus(x, 2, 3), F.logsigmoid(x), F.elu(x), F.selu(x)
F.celu(x, 0.7), F.hardsigmoid(x), F.hardswish(x), F.prelu(x, y[0]), x.logit(), x.logit(0.1)
x.lgamma(), x.digamma(), x.abs().polygamma(1), x.polygamma(2), x.polygamma(5), x.erfinv(), (x / 4).erfinv()
S.ndtri(x / 4), S.erfcx(x), S.log_ndtr(x), x.i0(), S.i0e(x * 9), S.i1(x), S.i1e(x * 9), S.modified_bessel_i1(x)
S.ndtri(x * 1e-30), S.spherical_bessel_j0(x), S.modified_bessel_i0(x)
"""
# Within rounding, on ordinary values.
ORDINARY = """
F.gelu(x), F.gelu(x, approximate="tanh"), F.glu(x), x.sinc(), x // (y * y + 1), x % (y * y + 1)
x.sum(), x.sum(0), x.sum(1), x.amax(1), x.argmax(0), x.any(0), x.var(0), x.gather(1, mask.long())
x.mean(1), x.prod(0), x.nansum(1), x.logsumexp(1), x[0].dot(y[0]), x.max(), x.repeat(2, 1, 3)
x.var(1), x.std(), torch.var_mean(x, 0, correction=0), x.norm(dim=1), x.norm(1), x.norm(3, 0), x.norm(torch.inf)
x.softmax(1), x.softmax(0), x.log_softmax(1), aten._safe_softmax(x.masked_fill(mask[:, :1], -torch.inf), 1)
F.layer_norm(x, [w], y[0], z[0]), F.layer_norm(x, [h, w]), F.group_norm(x.reshape(3, w, -1), 4, y[0], z[0])
F.batch_norm(x, None, None, y[0], z[0], True), F.batch_norm(x, y[0].detach(), z[0].detach().abs() + 1, y[1], z[1])
F.cross_entropy(x[:n], rows), F.nll_loss(x[:n], rows, y[0].detach().abs(), ignore_index=3, reduction="none")
F.mse_loss(x, y), F.smooth_l1_loss(x, y, beta=0.5), F.huber_loss(x, y, reduction="sum")
F.binary_cross_entropy((x / 64).sigmoid(), y.sigmoid()), F.binary_cross_entropy_with_logits(x, y.sigmoid())
x.index_add(0, rows, y[:n], alpha=2), x.index_put((rows,), y[0], True), x.scatter_add(0, rows[:, None], y[:n, :1])
F.embedding(rows, x, 5, scale_grad_by_freq=True).sum(0) * x, F.embedding(rows, x)[0] + x
x.ldexp(y), x.ldexp(rows[0]), x.trace(), x.round(decimals=1)
x.cumsum(1), x.cumsum(0), x.t().cumsum(0, dtype=torch.float64)
x.dist(y), x.dist(y, 1), x.renorm(2, 0, 7), (x.abs() + 2).mvlgamma(3)
x.addr(y[:, 0], z[0], beta=2, alpha=3), x[:, :3].cross(y[:1, :3], 1), torch._weight_norm(x, y[:, :1]), torch.std_mean(x)
F.soft_margin_loss(x, y.detach().sign()), F.fold(x[None], (w // 4 + 1, 4), 2, padding=(0, 2), stride=(1, 2))
F.pad(x, (2, 3), "reflect"), F.pad(x[None], (2, 3, 1, 0), "replicate"), torch._foreach_norm([x, y])
"""
# Within rounding, in floating point.
IMAGES = """
F.max_pool2d(image(x), 2), F.max_pool2d(image(x), 3, 2, 1), F.avg_pool2d(image(x), 2), F.avg_pool2d(image(x), 3, 1, 1)
F.adaptive_avg_pool2d(image(x), 3), F.adaptive_max_pool2d(image(x), 3), F.avg_pool1d(x, 4), image(x).mean((2, 3))
F.interpolate(image(x), scale_factor=2), F.interpolate(image(x), scale_factor=1.5, mode="nearest-exact")
F.interpolate(image(x), scale_factor=2, mode="bilinear"), F.interpolate(image(x), scale_factor=0.5, mode="bicubic")
F.interpolate(x[None], scale_factor=2, mode="linear"), F.interpolate(image(x)[None], scale_factor=2, mode="trilinear")
F.pad(image(x), (1, 1, 1, 1), "reflect"), F.batch_norm(image(x), None, None, training=True), F.group_norm(image(x), 2)
"""
# Routines. Some are the library's on some processors.
ROUTINES = """
x.sort(1), x.sort(dim=0, descending=True, stable=True), x.flatten().sort(), x.topk(2), x.topk(8, 0, largest=False)
x.topk(w // 2), x.topk(4, sorted=False), x.flatten().topk(50), (x / 9).cumprod(1), x.logcumsumexp(1)
x.flatten().cumsum(0)
x @ y[:64].t(), x.t() @ y[:, :64], x @ y[0], x.t() @ y[:, 0], x[:, :1] @ y[:1], image(x) @ image(y).mT
"""
# On complex numbers. These are equal bit for bit.
COMPLEX_EXACT = """
x + y, x - y.real, 2j - x, x.add(y, alpha=0.3 - 2j), -x, x * y, x * 0.3337, x * (1 - 2j), y.imag * x, x * y.conj()
x / y, x / 3, x.real / y, x.reciprocal(), x**2, x**3, x**-1, x.conj_physical(), x.conj().imag + 1, x.imag * 1j
torch.complex(x.imag, y.real[0]), torch.view_as_complex(torch.view_as_real(x).flip(-1)) * 2, x.to(torch.complex128) + 1
x == y, x != 0, x.isnan(), x.where(mask, y), x.masked_fill(mask, 2), torch.zeros_like(x), torch.full_like(x, 1 + 2j)
x.t().contiguous(), x[1::2, 3:].clone(), torch.cat([x, y.real], 1), torch.stack([x, y], -1), x.flip(1), x.roll(3, 0)
F.pad(x, (2, 1)), x.tril(), x.repeat(2, 1), x.detach().slice_scatter(y[1::2].detach(), 0, 1, h, 2), x.real.to(x.dtype)
"""
COMPLEX_ORDINARY = """
x.abs(), x.sgn(), x.angle(), x.exp(), torch.polar(x.real, y.imag), torch.exp(1j * x.real), x.sum(), x.sum(0), x.mean(1)
x.flatten().dot(y.flatten()), x[0].vdot(y[0]), torch.linalg.vector_norm(x, dim=1), x.abs().square().sum(1)
"""


def expressions(text: str) -> list[str]:
    found = []
    for line in text.strip().splitlines():
        items = ast.parse(f"{line},", mode="eval").body
        assert isinstance(items, ast.Tuple)
        found += [line[item.col_offset : item.end_col_offset] for item in items.elts]
    return found


def function_of(expression: str, height: int, width: int) -> Callable[..., Any]:
    """It takes `x`, `y`, `z`, `mask` and `rows`. The height is a multiple of 12, and the width one of 16."""
    side = 32 if height * width % 4096 == 0 else 4
    channels = math.gcd(height * width // side**2, 32)

    def image(x: Tensor) -> Tensor:
        """Channels-last if `x` is column-major."""
        if x.is_contiguous():
            return x.view(-1, channels, side, side)
        return x.t().reshape(-1, side, side, channels).permute(0, 3, 1, 2)

    names = {"torch": torch, "F": F, "S": torch.special, "aten": torch.ops.aten, "image": image}
    sizes = {"h": height, "w": width, "n": height * 7 // 12}
    function: Callable[..., Any] = eval(f"lambda x, y, z, mask, rows: {expression}", names | sizes)
    return function
