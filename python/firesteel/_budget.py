"""What the user says about memory: a budget for what is saved for backward, and the policy of a checkpoint."""

import numbers
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from firesteel import _compat

_AMOUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b|b|bytes?)?", re.IGNORECASE | re.ASCII)
_MOST_BYTES = 2**63


class Budget(NamedTuple):
    bytes: int | None = None
    fraction: float = 1.0
    """PyTorch's own setting: 0 saves as little as can be, and 1 what is quickest."""

    @staticmethod
    def parse(given: object) -> "Budget":
        """Reads the option `memory_budget`, and PyTorch's fraction as it is now."""
        fraction = _compat.activation_memory_budget()
        if not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) <= 1:
            raise ValueError(f"firesteel: activation_memory_budget must lie between 0 and 1, and is {fraction!r}")
        return Budget(None if given is None else min(_bytes(given), _MOST_BYTES), float(fraction))

    def for_graph(self, module: GraphModule) -> "Budget":
        """A fraction that annotates a region takes the place of the global one, for the whole graph."""
        return self._replace(fraction=min(_compat.region_memory_budgets(module), default=self.fraction))


UNLIMITED = Budget()


def _bytes(given: object) -> int:
    if isinstance(given, str) and (match := _AMOUNT.fullmatch(given.strip())):
        number, prefix, binary = match.groups()
        amount = Fraction(number.replace("_", ""))
        amount *= (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
        if not 0 < amount < 1:
            return int(amount)
    elif isinstance(given, numbers.Integral) and not isinstance(given, bool) and int(given) >= 0:
        return int(given)
    # A float up to 1 is most likely meant as PyTorch's fraction.
    elif isinstance(given, float) and (given == 0 or given > 1):
        return int(min(given, _MOST_BYTES))
    raise ValueError(
        f"firesteel: the option 'memory_budget' takes a number of bytes, or text such as '2GiB' or '500 MB', and not "
        f"{given!r}; for a fraction, set activation_memory_budget in PyTorch's functorch config"
    )


def policy_keeps(policy: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    """Whether a selective checkpoint saves the result of this call."""
    context = SelectiveCheckpointContext(is_recompute=False)
    context.op_output = result
    answer = policy(context, op, *args, **kwargs)
    return answer in (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
