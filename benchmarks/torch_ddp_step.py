"""Times a DDP training step of a language model on any backend, on the CPU.

Run it under torchrun or `allfold run`. It prints one JSON line, with the gradients' bytes and the median
step of the slowest rank. Every other step leaves the all-reduces out, and `communication_share` is the
part of a step that this saves: time spent waiting, and processor time taken from the backward pass.
"""

import argparse
import json
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

# DDP settles its buckets in the second step.
WARM_UP_STEPS = 2


class Trainer:
    def __init__(self, name: str, shape: tuple[int, int]) -> None:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        torch.manual_seed(dist.get_rank())
        self.tokens = torch.randint(model.config.vocab_size, shape)
        self.model = DistributedDataParallel(model.train())
        self.model.register_comm_hook(None, self.reduce_bucket)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        self.communicates = True

    def reduce_bucket(self, state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        return (allreduce_hook if self.communicates else noop_hook)(state, bucket)

    def seconds_for_step(self, communicates: bool) -> float:
        self.communicates = communicates
        dist.barrier()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        self.model(self.tokens, labels=self.tokens).loss.backward()
        self.optimizer.step()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", help="such as allfold or gloo")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--batch", type=int, default=1, help="sequences for each rank")
    parser.add_argument("--tokens", type=int, default=128, help="the length of a sequence")
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each kind")
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    trainer = Trainer(args.model, (args.batch, args.tokens))
    for _ in range(WARM_UP_STEPS):
        trainer.seconds_for_step(True)
    seconds = torch.tensor(
        [[trainer.seconds_for_step(on) for on in (True, False)] for _ in range(args.steps)]
    )
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    whole, alone = seconds.median(0).values.tolist()
    if dist.get_rank() == 0:
        row = {
            "bytes": sum(parameter.nbytes for parameter in trainer.model.parameters()),
            "time_us": round(whole * 1e6),
            "communication_share": round(1 - alone / whole, 3),
        }
        print(json.dumps(row), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
