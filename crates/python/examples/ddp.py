"""Data-parallel training over allfold: torchrun --nproc-per-node 2 ddp.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("allfold")  # The one word that differs from a program for Gloo.
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for step in range(101):
        inputs = torch.randn(64, 8)
        loss = (model(inputs) - inputs.abs().sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % 20 == 0:
            mean_loss = loss.detach()
            dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step:3}: loss {mean_loss:.4f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
