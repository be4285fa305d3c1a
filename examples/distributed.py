"""Trains one model in several processes: `torchrun --standalone --nproc-per-node 2 examples/distributed.py fsdp`.

`ddp` copies the model to each process, `fsdp` gives each a share of every parameter, and `tensor` splits each layer.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def spread(model: nn.Sequential, how: str, mesh: DeviceMesh) -> nn.Module:
    if how == "ddp":
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="firesteel")
    for block in model:
        if how == "tensor":
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        block.compile(backend="firesteel")
        if how == "fsdp":
            fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh) if how == "fsdp" else model


def train(how: str | None, mesh: DeviceMesh, steps: int = 20) -> list[float]:
    """The loss over the whole batch at each step. With no `how`, this process trains alone, in eager."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(32) for _ in range(3))).to(mesh.device_type)
    model = spread(model, how, mesh) if how else model
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    for _ in range(steps):
        batch = torch.randn(8 * mesh.size(), 32).to(mesh.device_type)
        if how in ("ddp", "fsdp"):
            batch = batch.chunk(mesh.size())[mesh.get_rank()]
        loss = F.mse_loss(model(batch), batch.roll(1, dims=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / mesh.size())
    return losses


if __name__ == "__main__":
    dist.init_process_group()
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (dist.get_world_size(),))
    losses = train(sys.argv[1] if sys.argv[1:] else "ddp", mesh)
    if dist.get_rank() == 0:
        print(losses)
    dist.destroy_process_group()
