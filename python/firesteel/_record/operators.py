"""What an operator's schema says about recording it: which arguments it writes, and its functional twin."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from firesteel import _compat
from firesteel._compat import OpOverload, aten
from firesteel._record.trace import tensors_in

# These return views, though their schemas do not say so.
_UNDECLARED_VIEWS = {"aten._unsafe_view", "aten.unsafe_split", "aten.unsafe_split_with_sizes"}
# In training these update `running_mean` and `running_var`, though their schemas do not say so.
_UNDECLARED_WRITES = {
    "aten.native_batch_norm",
    "aten.cudnn_batch_norm",
    "aten.miopen_batch_norm",
    "aten.batch_norm_update_stats",
    "aten.batch_norm_gather_stats",
    "aten.batch_norm_gather_stats_with_counts",
}
# Eager lets these write to a tensor whose elements overlap.
_TOLERATE_OVERLAP = {"fill", "zero", "masked_fill", "index_fill", "index_put", "_index_put_impl"}
# In place, these have another derivative: one that reads the result, or none at all.
_OWN_DERIVATIVES = {f"aten.{name}_" for name in ("elu", "celu", "leaky_relu", "acosh", "asinh", "atanh")}
# Their first derivative reuses a factorization, and one that is differentiated again takes a far slower way.
_REUSE_FACTORS = {f"aten._linalg_{name}" for name in ("solve_ex", "det", "slogdet")}
# Forward-mode differentiation keeps its tangents above us, and leaves these as plain aliases.
_DUAL_VIEWS = {"aten._make_dual", "aten._fw_primal"}

_ABOUT_STREAMS = {"aten._pin_memory", "aten.pin_memory", "aten.is_pinned", "aten.record_stream"}

_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

# Schemas give their defaults as numbers.
_ENUMS: dict[str, Mapping[int, object]] = {
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "Layout": {0: torch.strided},
    "ScalarType": {3: torch.int32, 4: torch.int64, 6: torch.float32, 7: torch.float64},
}


class Operator:
    def __init__(self, op: OpOverload) -> None:
        schema, family, tags = _compat.schema(op), str(op.overloadpacket), op.tags
        self.op, self.name = op, str(op)
        self.parameters = schema.arguments
        self.names = [parameter.name for parameter in self.parameters]
        self.is_ours = op.namespace == "firesteel_dense"
        """Such an operator is as pure as ATen's, and gets its derivative as a custom one does."""
        self.is_aten = self.is_ours or op.namespace in ("aten", "prim", "prims")
        self.is_custom = is_custom(op.namespace)
        self.is_attention = family.startswith("aten._scaled_dot_product") or family == "aten._safe_softmax"
        """The last is how the math backend shows."""
        self.is_pointwise = torch.Tag.pointwise in tags
        self.is_foreach = family.startswith(("aten._foreach_", "aten._fused_", "aten._amp_foreach_"))
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.changes_metadata = torch.Tag.inplace_view in tags
        self.reads_data = not self.is_aten or not _DATA_DEPENDENT.isdisjoint(tags) or family == "aten._unique"
        """Whether a number or a size that it returns may depend on the values of its operands."""
        self.written = [at for at, parameter in enumerate(self.parameters) if _is_written(parameter)]
        self.has_results = bool(schema.returns)
        self.fresh_results = [not _is_written(result) for result in schema.returns]
        # ATen moves the versions of what it returns, and `_foreach_` kernels those of what they write.
        self.counts_writes = not (self.is_aten and self.has_results and all(self.fresh_results))
        aliases = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
        self.is_view = aliases or family in _UNDECLARED_VIEWS
        self.is_dual_view = family in _DUAL_VIEWS
        self.hides_writes = family in _UNDECLARED_WRITES
        self.derives_like_twin = family not in _OWN_DERIVATIVES
        self.reuses_factors = family in _REUSE_FACTORS
        self.hides_derivative = not (self.is_aten or op.namespace == "_c10d_functional" or _compat.has_autograd(op))
        """Whether gradients pass through whatever operators its kernel happens to call."""
        self.tolerates_overlap = family.removeprefix("aten.").removesuffix("_") in _TOLERATE_OVERLAP
        self.checks_overlap = self.is_aten and self.name != "aten.fill_.Tensor"
        """Whether it matters that an operand overlaps the target. `fill_` reads its value before it writes."""
        self._is_about_streams = family in _ABOUT_STREAMS or op.namespace == "streams"
        self._may_be_asynchronous = self.is_aten and not {"non_blocking", "pin_memory"}.isdisjoint(self.names)
        self.composite = _compat.composite_kernel(op)
        self._defaults = [_default(parameter) for parameter in self.parameters]
        self._lengths = [(at, parameter.N) for at, parameter in enumerate(self.parameters) if parameter.N]
        self._positional = sum(not parameter.kwarg_only for parameter in self.parameters)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One value for each parameter, in the schema's order."""
        values = [*args, *self._defaults[len(args) :]]
        for name, value in kwargs.items():
            values[self.names.index(name)] = value
        for at, length in self._lengths:
            if isinstance(values[at], (int, torch.SymInt)):
                values[at] = [values[at]] * length
        return values

    def run(self, values: Sequence[Any]) -> Any:
        """Calls the operator on what `bind` gave."""
        keywords = zip(self.names[self._positional :], values[self._positional :], strict=True)
        return self.op(*values[: self._positional], **dict(keywords))

    def written_in(self, values: Sequence[Any]) -> list[int]:
        """The positions of the parameters that this call overwrites."""
        if self.hides_writes and dict(zip(self.names, values, strict=True)).get("training", True):
            return [*(self.names.index(name) for name in ("running_mean", "running_var")), *self.written]
        return self.written

    def draws(self, values: Sequence[Any]) -> bool:
        """Attention is tagged as random whether or not it drops anything."""
        if not self.is_random:
            return False
        rate = dict(zip(self.names, values, strict=True)).get("dropout_p")
        return not (isinstance(rate, float) and rate == 0)

    def is_asynchronous(self, values: Sequence[Any]) -> bool:
        """Whether the call pins memory, or starts a copy between devices that it does not wait for."""
        if not self._may_be_asynchronous:
            return self._is_about_streams
        given = dict(zip(self.names, values, strict=True))
        devices = {tensor.device.type for tensor in tensors_in(list(values))}
        devices |= {value.type for value in values if isinstance(value, torch.device)}
        return bool(given.get("pin_memory") or (given.get("non_blocking") and len(devices) > 1))

    def is_nondeterministic(self, values: Sequence[Any]) -> bool:
        """Whether eager refuses this call when asked to be deterministic. Library calls refuse by themselves."""
        return self.name in ("aten.put.default", "aten.put_.default") and not (values[3] and values[0].is_cpu)

    @functools.cached_property
    def twin(self) -> Operator | None:
        """The overload that returns what this one writes. A draw has none: its numbers follow its target's layout."""
        if self.op.namespace != "aten" or self.is_random or any(self.fresh_results):
            return None
        is_out = all(self.parameters[at].is_out for at in self.written)
        if not is_out and self.written != [0]:
            return None
        name = self.op.overloadpacket.__name__
        if name.startswith("__i"):
            name = "__" + name.removeprefix("__i")
        elif not is_out:
            name = name.removesuffix("_")
        wanted = [_signature(parameter) for parameter in self.parameters if not parameter.is_out]
        packet = getattr(aten, name, None)
        for overload in packet.overloads() if packet else ():
            candidate = getattr(packet, overload)
            schema = _compat.schema(candidate)
            fits = [_signature(parameter) for parameter in schema.arguments] == wanted
            if fits and not schema.is_mutable and len(schema.returns) == len(self.written):
                twin = describe(candidate)
                return None if twin.is_view and not self.changes_metadata else twin
        return None


@functools.cache
def describe(op: OpOverload) -> Operator:
    return Operator(op)


def is_custom(namespace: str) -> bool:
    """Whether its operators have bodies that we know nothing of."""
    return namespace not in ("aten", "prim", "prims", "_c10d_functional", "firesteel", "firesteel_dense")


def _is_written(parameter: Any) -> bool:
    return parameter.alias_info is not None and parameter.alias_info.is_write


def _signature(parameter: Any) -> tuple[str, str]:
    return parameter.name, str(parameter.type)


def _default(parameter: Any) -> Any:
    value = parameter.default_value
    if type(value) is int:
        kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
        return _ENUMS[kind][value] if kind in _ENUMS else value
    return value
