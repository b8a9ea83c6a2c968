"""Times torch.distributed.all_reduce (an f32 sum, in place) on any backend.

Run it under torchrun or `allfold run`. It prints one JSON line a size: the median of 7 batches, each
the slowest rank's mean.
"""

import argparse
import json
import time

import torch
import torch.distributed as dist

BATCHES = 7
BATCH_BYTES = 32 << 20
MAX_ITERATIONS = 100


def seconds_for(size: int, async_op: bool) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(size // 4, dtype=torch.int32) % 251).float()
    data = pattern + rank
    dist.all_reduce(data)
    if not torch.equal(data, pattern * ranks + sum(range(ranks))):
        raise SystemExit(f"the sum of {size} bytes is wrong")

    iterations = min(max(BATCH_BYTES // size, 1), MAX_ITERATIONS)
    seconds = torch.zeros(BATCHES, dtype=torch.float64)
    for batch in range(BATCHES):
        data.fill_(1e-30)  # Summing it over and over must not overflow.
        dist.barrier()
        start = time.perf_counter()
        for _ in range(iterations):
            if work := dist.all_reduce(data, async_op=async_op):
                work.wait()
        seconds[batch] = (time.perf_counter() - start) / iterations
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.median().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", help="such as allfold or gloo")
    parser.add_argument("sizes", nargs="+", type=int, metavar="bytes")
    parser.add_argument("--async-op", action="store_true", help="start each call, and then wait for it")
    args = parser.parse_args()
    if any(size < 4 or size % 4 for size in args.sizes):
        parser.error("a size is a positive multiple of 4 bytes")
    dist.init_process_group(args.backend)
    for size in args.sizes:
        seconds = seconds_for(size, args.async_op)
        if dist.get_rank() == 0:
            print(json.dumps({"bytes": size, "time_us": round(seconds * 1e6, 3)}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
