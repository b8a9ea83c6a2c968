"""A script that knows nothing of allfold. Its arguments are backends, and it prints who served each."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def use(group: dist.ProcessGroup) -> str:
    total = torch.ones(3)
    dist.all_reduce(total, group=group)
    assert total.tolist() == [dist.get_world_size(group)] * 3
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))["cpu"]


for index, backend in enumerate(sys.argv[2:]):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    named = None if backend == "none" else backend
    dist.init_process_group(named, f"file://{sys.argv[1]}/{index}", rank=rank, world_size=size)
    assert named is None or dist.get_backend() == named.lower()
    gloo, inherited, first = (
        dist.new_group(backend="gloo"),
        dist.new_group(),
        dist.new_group([0], backend="gloo"),
    )
    servers = {use(group) for group in [dist.group.WORLD, gloo, inherited, *[first] * (rank == 0)]}
    dist.monitored_barrier(gloo, timedelta(seconds=60), wait_all_ranks=True)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([2.0 * rank])).backward()
    assert model.module.weight.grad.item() == size - 1
    if rank == 0:
        print(*servers)
    dist.barrier()
    del model
    dist.destroy_process_group()
