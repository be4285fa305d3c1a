"""Generates text with a compiled model. A static cache keeps every shape fixed, so two graphs serve the whole text."""

import torch
import transformers

MODEL = "distilbert/distilgpt2"


def generate(model: transformers.PreTrainedModel, prompts: list[str], cache: str, tokens: int = 30) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>", padding_side="left")
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    # On a GPU, `generate` would otherwise compile a model with a static cache itself, with Inductor.
    ids = model.generate(**inputs, max_new_tokens=tokens, cache_implementation=cache, disable_compile=True)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model.forward = torch.compile(model.forward, backend="firesteel")
    print(*generate(model, ["The lighthouse keeper", "Every night at ten, the lamp"], cache="static"), sep="\n")
