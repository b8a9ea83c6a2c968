"""Whole programs: training, DTensor, exits, and a torch that is too old."""

from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch_ranks import ROOT, on_ranks, python, same, torchrun, values

HERE = Path(__file__).parent


@pytest.mark.parametrize("size", [2, 3])
def test_training_follows_gloo(size: int) -> None:
    # FSDP2 needs this method to run on the CPU, whatever the backend.
    ways = ["ddp", "fsdp2"] if hasattr(torch.cpu.Stream, "record_event") else ["ddp"]
    output = torchrun(size, HERE / "follow_gloo.py", *ways)
    assert [output.count(f"{way} follows Gloo") for way in ways] == [size] * len(ways)


def test_the_example_learns() -> None:
    lines = torchrun(2, ROOT / "crates/python/examples/ddp.py").splitlines()
    losses = [float(line.split()[-1]) for line in lines]
    assert losses[-1] < losses[0] / 10


def test_powersgd_keeps_replicas_equal() -> None:
    assert torchrun(2, ROOT / "crates/python/examples/powersgd.py").endswith("differ by 0\n")


@on_ranks(2)
def test_a_sharded_tensor_is_gathered() -> None:
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    rank = dist.get_rank()
    sharded = sharded_tensor.empty(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 3)
    sharded.local_tensor().copy_(values(rank, 2, 3))
    whole = torch.zeros(4, 3) if rank == 0 else None
    sharded.gather(0, whole)
    if rank == 0:
        same(whole, torch.cat([values(0, 2, 3), values(1, 2, 3)]))


@on_ranks(4)
def test_dtensor_on_a_mesh() -> None:
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_tensor,
    )

    mesh = init_device_mesh("cpu", (2, 2))
    left, right = values(0, 5, 6), values(1, 6, 7)
    rows = distribute_tensor(left, mesh, [Shard(0), Shard(1)])
    product = rows @ distribute_tensor(right, mesh, [Replicate(), Shard(0)])
    assert isinstance(product, DTensor)
    for placements in ([Replicate(), Replicate()], [Shard(1), Shard(0)], [Shard(0), Shard(0)]):
        same(product.redistribute(mesh, placements).full_tensor(), left @ right)
    partial = DTensor.from_local(values(dist.get_rank(), 4), mesh, [Partial("avg"), Partial("avg")])
    same(partial.full_tensor(), torch.stack([values(rank, 4) for rank in range(4)]).mean(0))


def test_exit_with_work_in_flight(tmp_path: Path) -> None:
    assert python(HERE / "exit_in_flight.py", tmp_path, 10).split() == ["0"] * 20


def test_an_old_torch_is_told_the_version_needed() -> None:
    # This torch passes for an old one, from before it loads its extensions.
    program = """
import sys
class Older:
    def find_spec(self, name, *_):
        if name == "allfold.torch":
            sys.modules["torch"].__version__ = "2.5.1"
sys.meta_path.insert(0, Older())
import torch.distributed as dist
assert "allfold" in dist.Backend.backend_list
try:
    dist.init_process_group("allfold", store=dist.HashStore(), rank=0, world_size=1)
except RuntimeError as error:
    print(error)
"""
    assert "needs torch 2.6 or later, but this is 2.5.1" in python("-c", program)


def test_a_broken_extension_spares_torch() -> None:
    program = """
import sys
sys.modules["allfold._native"] = None
import torch.distributed as dist
assert "allfold.torch" in sys.modules
try:
    dist.init_process_group("allfold", store=dist.HashStore(), rank=0, world_size=1)
except ImportError as error:
    print(error)
"""
    assert "allfold._native" in python("-c", program)


@on_ranks(1)
def test_a_set_up_timeout_names_torchs_argument() -> None:
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="`timeout` argument of torch's init_process_group") as raised:
        dist.init_process_group("allfold", None, timedelta(seconds=0.2), 2, 0, dist.HashStore())
    assert "ALLFOLD_TIMEOUT" not in str(raised.value)


def test_exit_starts_no_thread_as_python_3_12_could_not(tmp_path: Path) -> None:
    program = """
import atexit, os, sys, threading
import torch, torch.distributed as dist

rank = int(os.fork() == 0)
dist.init_process_group("allfold", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
if rank == 1:
    try:
        dist.recv(torch.ones(1), 0)
    finally:
        os._exit(0)
dist.all_reduce(torch.ones(4), async_op=True)
atexit.register(setattr, threading.Thread, "start", lambda _: os._exit(3))
# An uncaught exception gives the call no time. Status 1 would fail the test.
sys.last_value = sys.last_exc = RuntimeError("the program failed")
"""
    assert python("-c", program, tmp_path) == ""
