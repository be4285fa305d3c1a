"""A training loop under Accelerate, with checkpointed layers, accumulated gradients and clipping."""

from pathlib import Path

import accelerate
import torch
import transformers

MODEL = "distilbert/distilgpt2"


def train(model: transformers.PreTrainedModel, backend: str = "firesteel", steps: int = 20) -> list[float]:
    text = Path(__file__).with_name("lighthouse.txt").read_text()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    batches = torch.utils.data.DataLoader(tokens.unfold(0, 16, 8)[: 2 * steps], batch_size=2)
    model.train().gradient_checkpointing_enable()
    torch.manual_seed(0)

    accelerator = accelerate.Accelerator(dynamo_backend=backend, gradient_accumulation_steps=2)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05), batches)
    losses = []
    for batch in batches:
        with accelerator.accumulate(model):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(train(transformers.AutoModelForCausalLM.from_pretrained(MODEL)))
