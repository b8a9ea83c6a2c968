"""DDP with torch's PowerSGD hook, whose callbacks make calls: torchrun --nproc-per-node 2 powersgd.py

It fails unless all replicas end with the same bits.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

STEPS, WIDTH = 30, 600


def main() -> int:
    dist.init_process_group("allfold")
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    model = DistributedDataParallel(layers, bucket_cap_mb=1)
    model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for _ in range(STEPS):
        inputs = torch.randn(32, WIDTH)
        optimizer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()

    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    replicas = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(replicas, own)
    drift = max((replica - own).abs().max().item() for replica in replicas)
    if dist.get_rank() == 0:
        print(f"after {STEPS} steps the replicas differ by {drift:g}")
    dist.destroy_process_group()
    return 0 if drift == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
