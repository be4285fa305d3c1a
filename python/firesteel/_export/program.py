"""An `ExportedProgram` as a function of fake CPU tensors. Its device is forgotten, so that a file runs on any."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from firesteel import _compat, _core
from firesteel._compat import aten
from firesteel._compile.compilation import check_plain
from firesteel._core import Unsupported
from firesteel._record.block import IS_REGION, Block
from firesteel._record.nodes import bodies, higher_order_name
from firesteel._record.recurrent import stack_of_layers
from firesteel._record.recurrent_operators import GATES
from firesteel._record.regions import RECORDED

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_CPU = torch.device("cpu")
RECURRENT_LAYERS = {getattr(aten, cell).input: functools.partial(stack_of_layers, cell) for cell in GATES}
_STAND_INS: dict[object, Any] = {aten.detach_.default: aten.detach.default, **RECURRENT_LAYERS}


def _autocast(device: str, dtype: torch.dtype | None = None, enabled: bool = True, *more: Any) -> torch.autocast:
    if enabled and device != "cpu":
        # Each device's autocast has its own lists of operators, and only the CPU's acts on the fakes.
        raise Unsupported(f"the model cannot be exported: it turns on autocast for {device}. Cast its weights instead")
    return torch.autocast("cpu", dtype, enabled, *more)


_SETTINGS: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": torch.set_grad_enabled,
    "wrap_with_autocast": _autocast,
}


class Program:
    def __init__(self, exported: ExportedProgram) -> None:
        self._exported, self._module = exported, copy.deepcopy(exported.graph_module)
        for module in reversed(list(self._module.modules())):
            for node in module.graph.nodes if isinstance(module, GraphModule) else ():
                _adapt(node)
        examples = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
        self.mode = _compat.fake_mode_of(examples)
        self.weights: dict[str, Tensor] = {}
        self.tied: dict[str, str] = {}
        self._stored: dict[Hashable, tuple[str, Tensor]] = {}
        self._placeholders: dict[str, Any] = {}
        state, given = exported.state_dict | exported.constants, []
        for spec, example in zip(exported.graph_signature.input_specs, examples, strict=True):
            name = spec.target or spec.arg.name
            if spec.kind.name == "USER_INPUT" and not isinstance(example, torch.SymInt):
                value = self._fake(example, name) if isinstance(example, Tensor) else getattr(spec.arg, "value", None)
                given.append(value)
            elif spec.kind.name != "USER_INPUT" and isinstance(state.get(name), Tensor):
                value = self.weight(name, state[name])
            else:
                raise Unsupported(f"the model cannot be exported: {name} is neither a tensor nor a constant")
            self._placeholders[name] = value
        self._name_arguments(*exported.call_spec.in_spec.unflatten(given))

    def _fake(self, like: Tensor, name: str) -> Tensor:
        check_plain([] if isinstance(like, _compat.FakeTensor) else [like], {id(like): name})
        return _compat.empty_fake(self.mode, like.dtype, _CPU, like.shape, like.stride())

    def weight(self, name: str, real: Tensor) -> Tensor:
        """Its fake. One that is there already becomes tied to the first."""
        if _place(real) not in self._stored:
            self._stored[_place(real)], self.weights[name] = (name, self._fake(real, name)), real
        first, fake = self._stored[_place(real)]
        if first != name:
            self.tied[name] = first
        return fake

    def find(self, real: Tensor) -> tuple[str, Tensor] | None:
        """The name and the fake of a weight."""
        return self._stored.get(_place(real))

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = getattr(self._exported.module_call_graph[0].signature, "forward_arg_names", None)
        named = dict(zip(names or (f"arg{at}" for at in range(len(args))), args, strict=False)) | kwargs
        described = {name: _core.structure_of(value) for name, value in named.items()}
        self.arguments = [(name, name not in kwargs, structure) for name, (structure, _) in described.items()]
        self._inputs = [leaf for _, leaves in described.values() for leaf in leaves]
        sizes = [(at, dim, size) for at, input in enumerate(self._inputs) for dim, size in enumerate(input.shape)]
        self._sizes = [size for *_, size in sizes if isinstance(size, torch.SymInt)]
        ranges = ((at, dim, _compat.range_of(self._exported, size)) for at, dim, size in sizes)
        self.ranges = [(at, dim, *bounds) for at, dim, bounds in ranges if bounds]

    def fakes(self) -> list[Any]:
        """The arguments of the recording. A size such as `2 * s0` gives it no `s0`, so the symbols come too."""
        return [*(fake for _, fake in self._stored.values()), *self._inputs, *_compat.symbols_in(self._sizes)]

    def run(self) -> Any:
        outputs, results = Block.of(self._module)(*self._placeholders.values()), []
        for spec, output in zip(self._exported.graph_signature.output_specs, outputs, strict=True):
            if spec.kind.name.endswith("_MUTATION"):
                self._placeholders[str(spec.target)].detach().copy_(output.detach())
            else:
                results.append(output)
        return self._exported.call_spec.out_spec.unflatten(results)


def _place(real: Tensor) -> Hashable:
    if type(real) not in (Tensor, torch.nn.Parameter) or real.layout is not torch.strided or not real.numel():
        return id(real)
    return real.device, real.data_ptr(), real.dtype, real.shape, real.stride(), real.requires_grad


def _adapt(node: Node) -> None:
    """Makes it a node as Dynamo would have given it for the CPU."""
    if node.target is _compat.ASSERT_METADATA:  # The types of the inputs decide it, and those are checked.
        return node.graph.erase_node(node)
    moved: Any = map_aggregate((node.args, node.kwargs), lambda arg: _CPU if isinstance(arg, torch.device) else arg)
    node.args, node.kwargs = moved
    node.meta |= {"example_value": node.meta.get("val"), IS_REGION: higher_order_name(node) in RECORDED}
    node.target = _STAND_INS.get(node.target, node.target)
    if setting := _SETTINGS.get(higher_order_name(node)):
        at = next(at for at, arg in enumerate(node.args) if isinstance(arg, Node))
        enter = functools.partial(setting, *node.args[:at])
        body: Any = functools.partial(_under, enter, Block.of(next(bodies(node))))
        node.target, node.args = torch.ops.higher_order.wrap, (body, *node.args[at + 1 :])


def _under(setting: Callable[[], Any], body: Block, *args: Any) -> Any:
    with setting():
        return body(*args)
