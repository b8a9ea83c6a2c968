"""Accelerate: allfold run --ranks 2 -- python with_accelerate.py allfold"""

import sys

import tiny_gpt2
import torch
from accelerate import Accelerator


def main(backend: str) -> None:
    torch.distributed.init_process_group(backend)  # Accelerate keeps a group that it finds.
    accelerator = Accelerator(cpu=True)
    model = tiny_gpt2.build()
    batches = torch.utils.data.DataLoader(tiny_gpt2.dataset(), tiny_gpt2.BATCH)
    replica, optimizer, batches = accelerator.prepare(model, tiny_gpt2.optimizer(model), batches)
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(replica(**batch).loss)
        optimizer.step()
    print(tiny_gpt2.summary(model))
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
