"""Forks pairs of ranks that exit with work in flight and no destroy, and prints their statuses."""

import os
import sys

import torch
import torch.distributed as dist


def be_rank(rank: int, store: str, is_matched: bool) -> None:
    dist.init_process_group("allfold", f"file://{store}", rank=rank, world_size=2)
    if is_matched or rank == 0:
        for tensor in (torch.ones(1 << 18), torch.ones(512, 512).T):
            dist.all_reduce(tensor, async_op=True).get_future().then(lambda done: done.value()[0].sum())


def main() -> None:
    folder, rounds = sys.argv[1:]
    for job in range(int(rounds)):
        children = []
        for rank in range(2):
            if (child := os.fork()) == 0:
                return be_rank(rank, f"{folder}/{job}", is_matched=job % 2 == 0)
            children.append(child)
        print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)


if __name__ == "__main__":
    main()
