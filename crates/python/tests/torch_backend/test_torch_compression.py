"""The DDP hook that compresses. Ranks use sockets, since within shared memory nothing is compressed."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import on_ranks, same

STEPS = 40


def join_over_sockets() -> None:
    rank, size, store = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    os.environ["ALLFOLD_TRANSPORT"] = "tls"
    dist.init_process_group("allfold", store=dist.PrefixStore("sockets", store), rank=rank, world_size=size)


def hooked(model, *arguments, **options):
    from allfold.torch.compression import Compression, compression_hook

    replica = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=0.01)
    replica.register_comm_hook(Compression(*arguments, **options), compression_hook)
    return replica


def total_gradient(replica):
    """Over steps that all have the same gradients, after DDP has settled its buckets."""
    inputs = torch.randn(4, 50, generator=torch.Generator().manual_seed(dist.get_rank()))
    steps = []
    for _ in range(1 + STEPS):
        replica.zero_grad()
        replica(inputs).square().mean().backward()
        steps.append(torch.cat([parameter.grad.flatten() for parameter in replica.parameters()]))
    return torch.stack(steps[1:]).double().sum(0)


@pytest.mark.parametrize("codec", ["int8", "bf16"])
@on_ranks(3)
def test_replicas_agree_and_feedback_keeps_errors_from_piling_up(codec: str) -> None:
    join_over_sockets()
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(50, 50) for _ in range(4)))
    exact = total_gradient(DistributedDataParallel(copy.deepcopy(model)))
    errors = {}
    for feedback in [True, False]:
        total = total_gradient(hooked(model, codec, feedback=feedback))
        errors[feedback] = (total - exact).norm() / exact.norm()
        first = total.clone()
        dist.broadcast(first, 0)
        same(total, first)
    assert 0 < 10 * errors[True] < errors[False] < 0.02


@on_ranks(2)
def test_an_overflow_shows_on_every_rank_and_sparse_gradients_pass() -> None:
    join_over_sockets()
    replica = hooked(torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1)))
    for scale in [1.0, float("inf") if dist.get_rank() == 1 else 1.0, 1.0]:
        replica.zero_grad()
        (replica(torch.tensor([dist.get_rank()])).sum() * scale).backward()
        largest = torch.tensor(scale)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        assert replica.module[1].bias.grad.item() == pytest.approx(largest.item(), rel=0.01)
    assert copy.deepcopy(replica).module[1].bias.item() == replica.module[1].bias.item()
    rows = replica.module[0].weight.grad.to_dense()
    same(rows[:2], replica.module[1].weight.detach().expand(2, 4) / 2)


@on_ranks(2)
def test_another_backend_or_an_unknown_codec_is_an_error() -> None:
    from allfold.torch.compression import Compression, compression_hook

    gloo = dist.new_group(backend="gloo")
    for state, words in [
        (Compression(process_group=gloo), "allfold"),
        (Compression("int4"), "bf16 and int8"),
    ]:
        replica = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=state.process_group)
        replica.register_comm_hook(state, compression_hook)
        with pytest.raises(Exception, match=words):
            replica(torch.ones(2)).sum().backward()
