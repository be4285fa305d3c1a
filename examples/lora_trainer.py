"""Fine-tunes distilgpt2 with LoRA in Hugging Face's Trainer. Needs transformers, accelerate and peft."""

from pathlib import Path

import peft
import transformers
from torch import nn

MODEL = "distilbert/distilgpt2"


def train(model: nn.Module, output: Path, backend: str | None = "firesteel", steps: int = 20) -> list[float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    sentences = Path(__file__).with_name("lighthouse.txt").read_text().split(". ")
    transformers.set_seed(0)
    trainer = transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, lora_dropout=0.1)),
        transformers.TrainingArguments(
            output_dir=str(output),
            torch_compile_backend=backend,
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=0.5,
            learning_rate=2e-3,
            logging_steps=1,
            dataloader_pin_memory=False,
        ),
        train_dataset=[tokenizer(sentence, truncation=True, max_length=24) for sentence in sentences],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    train(transformers.AutoModelForCausalLM.from_pretrained(MODEL), Path("lora-output"))
