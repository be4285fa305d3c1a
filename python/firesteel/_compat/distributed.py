"""Distributed tensors and collectives."""

from __future__ import annotations

import sys

import torch


def is_distributed(value: object) -> bool:
    """Whether it is a `DTensor` or the pending result of a collective. Neither exists until its module is imported."""
    kinds = ("tensor", "DTensor"), ("_functional_collectives", "AsyncCollectiveTensor")
    return any(type(value) is getattr(sys.modules.get(f"torch.distributed.{at}"), name, None) for at, name in kinds)


def is_gather(target: object) -> bool:
    """Whether it is an operator that makes a whole tensor of its shards."""
    return str(target).startswith(("_c10d_functional.all_gather", "_c10d_functional_autograd.all_gather"))


def wait_for_collective(result: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor.default(result)
