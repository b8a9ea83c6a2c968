"""Fine-tune distilgpt2 while ranks die and return: allfold run --restart -n 3 -- python elastic_gpt2.py

It needs `transformers`. The text is Python's own help topics.
"""

import hashlib
import os
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import allfold

MODEL = "distilbert/distilgpt2"
SEQUENCES, TOKENS = 6, 32


def main(steps: int) -> None:
    torch.set_num_threads(1)
    text = AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split()), verbose=False)
    windows = torch.tensor(text["input_ids"]).unfold(0, TOKENS, TOKENS)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    job = allfold.Elastic({"model": model, "optimizer": optimizer}, min_ranks=2)
    for step in job.steps(steps):
        with step as world:
            # The step's number fixes the batch, which the members share out however many they are.
            order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(step.number))
            share = windows[order[world.rank : SEQUENCES : world.world_size]]
            optimizer.zero_grad()
            loss = model(share, labels=share).loss * len(share) / SEQUENCES
            loss.backward()
            for tensor in [loss.detach(), *(parameter.grad for parameter in model.parameters())]:
                world.all_reduce(tensor, "sum")
            optimizer.step()  # The state changes only after the step's last call.
            print(f"step {step.number} loss {loss.item():.4f} ranks {world.world_size} pid {os.getpid()}")

    weights = hashlib.sha256()
    for parameter in model.parameters():
        weights.update(parameter.detach().numpy())
    print(f"weights {weights.hexdigest()[:16]}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 60)
