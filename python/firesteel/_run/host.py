"""What the extension asks of torch once: how this version lays out its tensors, and how operators are called."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from firesteel import _compat
from firesteel._record.operators import is_custom
from firesteel._run.stand_ins import stand_in


class Schema(NamedTuple):
    function: Callable[..., Any]
    keywords: list[str | None]
    returns_operand: list[bool]


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """The extension may ask from anywhere, such as inside a mode or a transform."""
    with (
        _compat.without_functions(),
        _compat.without_transforms(),
        _compat.without_modes(),
        torch.inference_mode(False),
    ):
        yield


def probe() -> tuple[torch.Tensor, int, int, int, int, int, int]:
    """A tensor, with the facts that the extension must be able to read from its memory: a `Probe`."""
    with plain_torch():
        tensor = torch.empty(7, dtype=torch.float64, device="cpu")
        torch.autograd.graph.increment_version([tensor] * 3)
        keys, version = _compat.keys_and_version(tensor)
        # `untyped_storage()` would leave a second owner of the storage behind.
        storage = _compat.storage_address(tensor)
        return tensor, _compat.address_of(tensor), keys, storage, tensor.nbytes, tensor.data_ptr(), version


def bernoulli_trial() -> tuple[int, float, torch.Generator, torch.Generator, list[bool]]:
    """Flips coins with a private generator, and lists them in the order of memory."""
    seed, probability = 0x1234_5678_9ABC, 0.3
    with plain_torch():
        fresh, used = (torch.Generator("cpu").manual_seed(seed) for _ in range(2))
        flips = torch.empty(60, 50, dtype=torch.float32, device="cpu")
        flips.t().bernoulli_(probability, generator=used)
        return seed, probability, fresh, used, flips.flatten().bool().tolist()


def cuda_generator(device: int) -> tuple[int, int]:
    """The address of a GPU's default generator, and the most threads that eager's dropout launches there."""
    gpu = torch.cuda.get_device_properties(device)
    threads = gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // 256 * 256)
    return _compat.address_of(torch.cuda.default_generators[device]), threads


def dispatch_keys() -> tuple[int, int, int, int, int, int, int, list[int]]:
    def bits(*names: str) -> int:
        return functools.reduce(operator.or_, map(_compat.dispatch_bits, names))

    cpu, cuda = bits("CPU"), bits("CUDA")
    conjugate, negative, zero = bits("Conjugate"), bits("Negative"), bits("ZeroTensor")
    autograd = bits("AutogradCPU", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView") & ~cpu
    autocast = bits("AutocastCPU", "AutocastCUDA")
    ordinary = cpu | cuda | conjugate | negative | zero | autograd | autocast
    transforms = [_compat.dispatch_key(f"FuncTorchDynamicLayer{end}Mode") for end in ("Front", "Back")]
    return cpu & cuda, ordinary, conjugate, negative, zero, autograd, autocast, transforms


@functools.cache
def parameters(name: str) -> tuple[str, str, list[tuple[Any, int | None, Any]]]:
    """The dispatcher's two names for an overload, and each parameter's type, fixed length and default."""
    schema = _compat.schema(operator.attrgetter(name)(torch.ops))
    return schema.name, schema.overload_name, [(arg.real_type, arg.N, arg.default_value) for arg in schema.arguments]


def resolve(name: str, is_number: list[bool]) -> Schema:
    """How to call the overload `name`, such as `aten.add.Tensor`, with numbers for the marked arguments."""
    if name == "firesteel.call":
        return Schema(lambda function, *args: function(*args), [None] * len(is_number), [False])
    if name.startswith("firesteel.stand_in."):
        return Schema(stand_in(*name.split(".")[2:]), [None] * len(is_number), [False])
    overload = functools.reduce(getattr, name.split("."), torch.ops)
    assert isinstance(overload, _compat.OpOverload)
    schema = _compat.schema(overload)
    function = _compat.binding(overload)
    if name in _TENSOR_METHODS:
        function = getattr(torch.Tensor, name.split(".")[1])
    if overload.namespace == "_c10d_functional" and name.split(".")[1] in ("isend", "irecv", "batch_p2p_ops"):
        from firesteel import _core

        raise _core.Unsupported(f"{name} is not compiled, because waiting for it within its graph could deadlock")
    arguments = zip(schema.arguments, is_number, strict=False)
    wrapped = {at for at, (argument, number) in enumerate(arguments) if number and argument.type == _TENSOR}
    if wrapped and not _compat.takes_numbers_as_tensors(schema.name.partition("::")[2]):
        function = functools.partial(_call_with_tensors, function, wrapped)
    keywords = [argument.name if argument.kwarg_only else None for argument in schema.arguments]
    return Schema(function, keywords, [bool(r.alias_info and r.alias_info.is_write) for r in schema.returns])


# The views that rebuild a call's outputs most often. As methods they take a third of the time.
_TENSOR_METHODS = {
    *(f"aten.{name}.default" for name in ("as_strided", "detach", "expand", "permute", "t", "unsqueeze", "view")),
    *("aten.select.int", "aten.squeeze.dim", "aten.transpose.int"),
}
_TENSOR = torch.TensorType.get()
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def beneath_autograd(name: str, function: Callable[..., Any], grad_enabled: bool) -> Callable[..., Any]:
    """`function` for a program to call. The body of a custom operator may use autograd itself, so it gets it back."""
    if not is_custom(name.partition(".")[0]):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        with _compat.with_autograd(), torch.set_grad_enabled(grad_enabled):
            # The call plan gives the results their history, and moves the versions of what is written.
            args = tuple(map(_without_history, args))
            return _without_history(function(*args, **{key: _without_history(arg) for key, arg in kwargs.items()}))

    return call


def _without_history(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_without_history, value))
    return value.data if isinstance(value, torch.Tensor) else value


def _call_with_tensors(function: Callable[..., Any], wrapped: set[int], *args: Any, **kwargs: Any) -> Any:
    """For an operator that C++ gave a number as a tensor, which Python cannot do."""
    tensors = [
        torch.scalar_tensor(arg, dtype=_WIDEST[type(arg)], device="cpu") if at in wrapped else arg
        for at, arg in enumerate(args)
    ]
    return function(*tensors, **kwargs)
