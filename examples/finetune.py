"""Fine-tunes the pretrained distilgpt2 on this repository's docs, through the Transformers Trainer.

gradwatch run -- python examples/finetune.py
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradwatch

MODEL, LENGTH = "distilbert/distilgpt2", 64


def main(output: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    files = sorted((Path(__file__).resolve().parents[1] / "docs").rglob("*.md"))
    lines = [line for file in files for line in file.read_text().splitlines(keepends=True)]
    tokens = torch.tensor([token for line in tokenizer(lines)["input_ids"] for token in line])
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)

    arguments = TrainingArguments(
        output,
        max_steps=20,
        per_device_train_batch_size=2,
        logging_steps=5,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(MODEL), arguments, train_dataset=data)
    gradwatch.transformers.attach(trainer, job="distilgpt2")
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
