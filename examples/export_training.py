"""Exports a training step and the model that it trains, for `crates/firesteel/examples/fine_tune.rs` to fine-tune.

python examples/export_training.py FOLDER
cargo run --release -p firesteel --example fine_tune -- FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import firesteel

VOCABULARY, WIDTH, HEADS, CLASSES = 12, 8, 2, 3


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(VOCABULARY, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.recurrence, self.projection = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, 3 * WIDTH)
        self.norm, self.dropout, self.head = nn.LayerNorm(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        x = self.embedding(tokens)
        x = x + self.recurrence(self.convolution(x.transpose(1, 2)).transpose(1, 2).relu())[0]
        heads = self.projection(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        logits = self.head(self.dropout(self.norm(x)).mean(1))
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model, tokens, labels = Classifier(), torch.randint(VOCABULARY, (4, 5)), torch.randint(CLASSES, (4,))
    batch, length = torch.export.Dim("batch", min=1, max=256), torch.export.Dim("length", min=1, max=64)
    # A learning rate that is a tensor stays a weight of the file, which Rust can change.
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01))
    shapes = {"tokens": {0: batch, 1: length}}
    step = firesteel.export(
        model.train(), (tokens, labels), dynamic_shapes=shapes | {"labels": {0: batch}}, optimizer=optimizer
    )
    step.save(folder / "step.firesteel")
    firesteel.export(model.eval(), (tokens,), dynamic_shapes=shapes).save(folder / "classifier.firesteel")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
