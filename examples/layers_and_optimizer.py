"""The quickest start for a deep model: equal layers share one compile, and the optimizer's step is compiled too."""

import torch
import torch.nn.functional as F
from torch import nn


def train(backend: str | None = "firesteel", layers: int = 12, steps: int = 20) -> list[float]:
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=True) for _ in range(layers)]
    model = nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 8))
    # A rate that is a tensor changes in place. A float would cost one more compile when it first changes.
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(1e-3))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    update = optimizer.step
    if backend:
        for block in blocks:
            block.compile(backend=backend)
        update = torch.compile(optimizer.step, backend=backend)

    losses = []
    for _ in range(steps):
        signal = torch.randn(4, 16, 8)
        loss = F.mse_loss(model(signal), signal.flip(-1))
        optimizer.zero_grad()
        loss.backward()
        update()
        schedule.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(train())
