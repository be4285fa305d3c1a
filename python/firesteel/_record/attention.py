"""Records `flex_attention` as eager computes it, on whole scores, which the scheduler then fuses away.

The score function and the mask are ordinary operators, with their ordinary derivatives. Operators of ours stand around
them. What is written here defines those, and runs where a target has no routine; their derivatives are in
`crates/ops/src/families/attention.rs`. Their tensors are [batch, head, position, feature], and one with fewer batches
or heads serves several with each. Outside the `live` tiles, whatever is summed from scores is zero.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat, _core
from firesteel._record.recorder import Recorder
from firesteel._record.recurrent_operators import define


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    of_scores: Sequence[Any] = (),
    of_mask: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    recorder = Recorder.current()
    assert recorder is not None
    enclosed, recorder.checkpointed = recorder.checkpointed, True
    try:
        positions = [torch.arange(size, device=query.device) for size in (*query.shape[:3], key.shape[2])]
        mask = _everywhere(block_mask[-1], positions, of_mask)
        recorder.checkpointed = enclosed
        live = live_tiles(mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:2])])
        recorder.checkpointed = True
        raw = scores(query, key, live)
        # A score function may have no derivative where it is masked.
        raw = torch.where(mask, raw, 0) if raw.requires_grad else raw
        modified = _everywhere(score_mod, [raw * scale, *positions], of_scores)
        modified = torch.where(mask, modified, raw.new_full((), -math.inf)).to(raw.dtype)
    finally:
        recorder.checkpointed = enclosed
    output, normalizer, peak = attend(modified, value, live, _order(query))
    return output, normalizer / math.log(2), peak.detach() / math.log(2)


def _everywhere(function: Callable[..., Tensor], points: Sequence[Tensor], captured: Sequence[Any]) -> Tensor:
    """A score function or a mask's, at every batch, head, query and key."""
    batches, heads, queries, keys = (positions.shape[0] for positions in points[-4:])
    # With a copy of a small table for each batch and head, its gradient is summed over those last, when it is small.
    most = _compat.hint(heads, 0) * (_compat.hint(queries, 0) + _compat.hint(keys, 0)) * 4
    is_copied = [isinstance(it, Tensor) and it.requires_grad and _compat.hint(it.numel(), 0) <= most for it in captured]
    for axis in reversed(range(4)):
        along = [0] * (len(points) - 4) + [0 if own == axis else None for own in range(4)]
        function = torch.vmap(function, (*along, *(0 if copied and axis < 2 else None for copied in is_copied)))
    pairs = zip(captured, is_copied, strict=True)
    return function(*points, *(it.expand(batches, heads, *it.shape) if copied else it for it, copied in pairs))


def _order(like: Tensor) -> list[int]:
    return [*sorted(range(3), key=lambda dim: -_compat.hint(like.stride()[dim], 0)), 3]


def _spread(vectors: Tensor, like: Sequence[int]) -> Tensor:
    return vectors.repeat_interleave(like[1] // vectors.shape[1], 1)


def _empty_live(mask: Tensor) -> Tensor:
    return mask.new_empty(*mask.shape[:2], *((size + _core.TILE - 1) // _core.TILE for size in mask.shape[2:]))


def _empty_scores(left: Tensor, right: Tensor, _live: Tensor) -> Tensor:
    sizes = *map(torch.sym_max, left.shape[:2], right.shape[:2]), left.shape[2], right.shape[2]
    return left.new_empty(sizes, dtype=torch.promote_types(left.dtype, torch.float32))


def _scores(left: Tensor, right: Tensor, live: Tensor) -> Tensor:
    result = _empty_scores(left, right, live)
    return _spread(left, result.shape).to(result.dtype) @ _spread(right, result.shape).to(result.dtype).mT


def _empty_sum(weights: Tensor, values: Tensor, _live: Tensor, order: Sequence[int]) -> Tensor:
    sizes = *weights.shape[:3], values.shape[3]
    return torch.empty_permuted(sizes, list(order), dtype=values.dtype, device=values.device)


def _weigh(weights: Tensor, values: Tensor, live: Tensor, order: Sequence[int]) -> Tensor:
    return _empty_sum(weights, values, live, order).copy_(weights @ _spread(values, weights.shape).to(weights.dtype))


def _empty_attention(scores: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _empty_sum(scores, *rest), scores.new_empty(scores.shape[:3]), scores.new_empty(scores.shape[:3])


def _attend(scores: Tensor, values: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    weights = _compat.SAFE_SOFTMAX(scores, -1).to(values.dtype)
    return _weigh(weights, values, *rest), scores.logsumexp(-1), scores.amax(-1)


def _normalizers(scores: Tensor, _live: None) -> tuple[Tensor, ...]:
    peak = scores.amax(-1)
    return (scores - peak.masked_fill(peak == -math.inf, 0)[..., None]).exp().sum(-1), peak


def _refuse(*_: Any) -> None:
    raise NotImplementedError("only firesteel's compiler differentiates the parts of attention")


def _define(name: str, schema: str, run: Any, types: Any) -> Any:
    return define(name, schema, run, types, None, _refuse)


_SUM = "(Tensor weights, Tensor values, Tensor? live, int[] order)"
live_tiles = _define("live_tiles", "(Tensor mask) -> Tensor", lambda it: _empty_live(it).fill_(True), _empty_live)
scores = _define("scores", "(Tensor left, Tensor right, Tensor? live) -> Tensor", _scores, _empty_scores)
attend = _define("attend", f"{_SUM} -> (Tensor, Tensor, Tensor)", _attend, _empty_attention)
_define("weigh", f"{_SUM} -> Tensor", _weigh, _empty_sum)
_define("normalizers", "(Tensor scores, Tensor? live) -> (Tensor, Tensor)", _normalizers, _normalizers)
