"""Run under torchrun: trains a small transformer on allfold and on Gloo, and compares the losses."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS, WORDS, WIDTH = 20, 23, 16


def transformer(sparse: bool) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH, sparse=sparse), *layers, nn.Linear(WIDTH, WORDS))


def ddp(group: Any) -> nn.Module:
    return DistributedDataParallel(transformer(sparse=True), process_group=group, bucket_cap_mb=0.004)


def fsdp2(group: Any) -> nn.Module:
    model, mesh = transformer(sparse=False), DeviceMesh.from_group(group, "cpu")
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module) -> Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    generator = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(STEPS):
        words = torch.randint(WORDS, (4, 8), generator=generator)
        loss = nn.functional.cross_entropy(model(words).transpose(1, 2), (words + 1) % WORDS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    dist.init_process_group("allfold")
    gloo: Any = dist.new_group(backend="gloo")
    for parallel in [{"ddp": ddp, "fsdp2": fsdp2}[name] for name in sys.argv[1:]]:
        losses = train(parallel(dist.group.WORLD))
        torch.testing.assert_close(losses, train(parallel(gloo)), rtol=1e-5, atol=0)
        assert losses[-1] < losses[0] / 2, losses
        print(f"{parallel.__name__} follows Gloo\n", end="")
    dist.barrier(gloo)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
