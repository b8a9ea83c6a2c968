"""Fine-tunes a language model with DDP on the CPU, with one of three ways to average the gradients.

Run it under torchrun or `allfold run`. The text is Python's own help topics, and every run sees the same
batches and dropout. It prints one JSON line: the median step of the slowest rank, the median time of a step
for which some bucket was being averaged, and the loss on held-out text before and after.
"""

import argparse
import json
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

HELD_OUT = 16

Hook = Callable[[Any, dist.GradBucket], Future[torch.Tensor]]


def hook_named(name: str) -> tuple[Any, Hook]:
    if name in ("none", "fp16"):
        return None, allreduce_hook if name == "none" else fp16_compress_hook
    from allfold.torch.compression import Compression, compression_hook

    return Compression(name), compression_hook


class TimedHook:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self.intervals: list[tuple[float, float]] = []

    def run(self, state: Any, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        start = time.perf_counter()

        def end(future: Future[torch.Tensor]) -> torch.Tensor:
            self.intervals.append((start, time.perf_counter()))
            return future.value()

        return self.hook(state, bucket).then(end)

    def take_seconds(self) -> float:
        """For how long at least one bucket was under way, since the last time."""
        total = covered_to = 0.0
        for start, end in sorted(self.intervals):
            total += max(end - max(start, covered_to), 0)
            covered_to = max(covered_to, end)
        self.intervals.clear()
        return total


@torch.no_grad()
def loss_on(model: Any, windows: torch.Tensor) -> float:
    return round(float(model.eval()(windows, labels=windows).loss), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", help="such as allfold or gloo")
    parser.add_argument("--hook", choices=["none", "fp16", "int8", "bf16"], default="none")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="for each rank in each step")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    text = AutoTokenizer.from_pretrained(args.model)(
        " ".join(" ".join(topics.values()).split()), verbose=False
    )
    windows = torch.tensor(text["input_ids"]).unfold(0, args.tokens, args.tokens)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out, windows = windows[:HELD_OUT], windows[HELD_OUT:]
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    first_loss = loss_on(model, held_out)

    replica = DistributedDataParallel(model.train())
    state, hook = hook_named(args.hook)
    timed = TimedHook(hook)
    replica.register_comm_hook(state, timed.run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.manual_seed(rank)
    times = []
    for step in range(args.steps):
        batch = windows[(step * size + rank) % len(windows)][None]
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        replica(batch, labels=batch).loss.backward()
        optimizer.step()
        times.append([time.perf_counter() - start, timed.take_seconds()])

    seconds = torch.tensor(times)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    whole, communicating = seconds.median(0).values.tolist()
    if rank == 0:
        row = {
            "bytes": sum(parameter.nbytes for parameter in model.parameters()),
            "time_us": round(whole * 1e6),
            "communication_share": round(communicating / whole, 3),
            "losses": [first_loss, loss_on(model, held_out)],
        }
        print(json.dumps(row), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
