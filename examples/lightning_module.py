"""Trains a new head on a pretrained ResNet with Lightning. Needs lightning and timm."""

import lightning
import timm
import torch
import torch.nn.functional as F
from torch import Tensor


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.network(images), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


def train(backend: str | None = "firesteel", steps: int = 20) -> Classifier:
    torch.manual_seed(0)
    model = Classifier()
    # The task is to tell bright noise from dark.
    labels = torch.arange(4 * steps) % 2
    images = torch.randn(4 * steps, 3, 64, 64) + labels.view(-1, 1, 1, 1)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), batch_size=4)
    trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(torch.compile(model, backend=backend) if backend else model, batches)
    return model


if __name__ == "__main__":
    train()
