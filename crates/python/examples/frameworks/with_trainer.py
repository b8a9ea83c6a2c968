"""Hugging Face's Trainer, with no word of allfold.

ALLFOLD_REPLACE_GLOO=1 allfold run --ranks 2 -- python with_trainer.py
"""

import tempfile

import tiny_gpt2
from transformers import Trainer, TrainingArguments


def main() -> None:
    model = tiny_gpt2.build()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo",
            max_steps=tiny_gpt2.STEPS,
            per_device_train_batch_size=tiny_gpt2.BATCH,
            learning_rate=tiny_gpt2.LEARNING_RATE,
            report_to="none",
        )
        Trainer(model, arguments, train_dataset=tiny_gpt2.dataset()).train()
    print(tiny_gpt2.summary(model))


if __name__ == "__main__":
    main()
