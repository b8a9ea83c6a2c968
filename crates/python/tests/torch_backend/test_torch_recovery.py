"""Going on with other members: `shrink_group` and `_reconfigure`."""

import os
import signal
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT, SHRINK_DEFAULT, _get_default_store
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import TIMEOUT, meet, on_ranks, values

import allfold

LONG = timedelta(seconds=TIMEOUT / 2)


def members(name: int, group: dist.ProcessGroup | None = None) -> list[int]:
    """Each rank's `name`, in the order of the ranks."""
    names = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_single(names, torch.tensor([name]), group)
    assert names[dist.get_rank(group)] == name
    return names.tolist()


def check_ddp() -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    for _ in range(2):
        model.zero_grad()
        model(values(dist.get_rank(), 4)).backward()
    mean = torch.stack([values(rank, 1, 4) for rank in range(dist.get_world_size())]).mean(0)
    torch.testing.assert_close(model.module.weight.grad, mean)


def start_again(size: int, **options: bool) -> dist.Store:
    """Makes the default group anew, on a store that rank 0 hosts. The store returned outlives any rank."""
    rank, lasting = dist.get_rank(), _get_default_store()
    dist.destroy_process_group()
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        lasting.set("port", str(port))
    else:
        store = dist.TCPStore("127.0.0.1", int(lasting.get("port")), timeout=LONG)
    dist.init_process_group("allfold", None, LONG, size, rank % size, store, **options)
    return lasting


def exchange_handles(store: dist.Store, name: int, count: int) -> list[str]:
    store.set(f"handle {name}", dist._get_reconfigure_handle())
    return [store.get(f"handle {each}").decode() for each in range(count)]


def lose_rank_0(store: dist.Store) -> None:
    store.set(f"ready {dist.get_rank()}", "")
    if dist.get_rank() == 0:
        store.wait([f"ready {rank}" for rank in range(dist.get_world_size())])
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(allfold.LostError) as raised:
        dist.barrier()
    assert list(raised.value.ranks) == [0]


@pytest.mark.parametrize("flags", [SHRINK_DEFAULT, SHRINK_ABORT])
@on_ranks(4, killed=0)
def test_shrinking_outlives_rank_0_and_its_store(flags: int) -> None:
    name = dist.get_rank()
    lose_rank_0(start_again(4))
    assert dist.shrink_group([0], shrink_flags=flags) is dist.group.WORLD
    assert members(name) == [1, 2, 3]
    assert dist.group.WORLD.name() != "gloo"
    check_ddp()
    pair = dist.new_group([0, 2])
    if name != 2:
        assert members(name, pair) == [1, 3]


@on_ranks(4)
def test_shrinking_twice_leaves_out_ranks_that_are_alive() -> None:
    name, store = dist.get_rank(), _get_default_store()
    for leaver, left in [(0, [1, 2, 3]), (2, [1, 3])]:
        everyone = dist.new_group()
        position = members(name, everyone).index(leaver)
        meet(f"before {leaver} leaves")
        if name == leaver:
            store.wait(["done"])
            return
        dist.shrink_group([position])
        assert members(name) == left
    check_ddp()
    store.set("done", "")


@on_ranks(3)
def test_shrinking_with_abort_ends_the_calls_in_flight() -> None:
    name, store = dist.get_rank(), _get_default_store()
    if name == 2:
        store.wait(["done"])
        return
    stuck = dist.all_reduce(torch.ones(4), async_op=True)
    dist.shrink_group([2], shrink_flags=SHRINK_ABORT)
    with pytest.raises(allfold.AbortedError):
        stuck.wait()
    assert members(name) == [0, 1]
    store.set("done", "")


@on_ranks(4)
def test_shrinking_a_subgroup_spares_the_default_group() -> None:
    name, group = dist.get_rank(), dist.new_group([1, 2, 3])
    if name in (1, 3):
        options = torch._C._distributed_c10d.Backend.Options("allfold", LONG / 2)
        shrunk = dist.shrink_group([1], group, pg_options=options)
        assert members(name, shrunk) == dist.get_process_group_ranks(shrunk) == [1, 3]
        assert shrunk._get_backend(torch.device("cpu")).options._timeout == LONG / 2
    assert members(name, dist.new_group()) == members(name) == [0, 1, 2, 3]


@on_ranks(4, killed=0)
def test_a_dead_rank_that_was_not_excluded_fails_the_first_call() -> None:
    name = dist.get_rank()
    lose_rank_0(_get_default_store())
    if name != 3:
        dist.shrink_group([3])
        with pytest.raises(allfold.LostError, match="rank 0"):
            dist.barrier()
        dist.shrink_group([0])
        assert members(name) == [1, 2]


@on_ranks(4, killed=0)
def test_reconfiguring_replaces_rank_0_and_needs_no_store() -> None:
    name = dist.get_rank()
    store = start_again(3, enable_reconfigure=True)
    assert dist._supports_reconfigure()
    handles = exchange_handles(store, name, 4)
    if name != 3:
        dist._reconfigure(1, handles[:3]).wait()
        assert members(name) == [0, 1, 2]
        lose_rank_0(store)
        dist._reconfigure(2, handles[1:3]).wait()
        assert members(name) == [1, 2]
    dist._reconfigure(3, handles[:0:-1]).wait()
    assert members(name) == [3, 2, 1]
    check_ddp()
    dist._reconfigure(4, set(handles[1:])).wait()
    assert sorted(members(name, dist.new_group())) == [1, 2, 3]


@pytest.mark.parametrize("transport", ["auto", "quic"])
@on_ranks(2)
def test_reconfiguring_ends_calls_and_subgroups(transport: str) -> None:
    os.environ["ALLFOLD_TRANSPORT"] = transport
    name = dist.get_rank()
    handles = exchange_handles(start_again(2, enable_reconfigure=True), name, 2)
    dist._reconfigure(1, handles).wait()
    subgroup = dist.new_group()
    if name == 0:
        stuck = dist.all_reduce(torch.ones(4), async_op=True)
        time.sleep(1)  # Rank 1 then finds the old world at the port.
    dist._reconfigure(2, handles).wait()
    assert members(name) == [0, 1]
    with pytest.raises(allfold.Error, match="closed"):
        dist.barrier(subgroup)
    if name == 0:
        with pytest.raises(allfold.Error):
            stuck.wait()


@on_ranks(2)
def test_reconfiguring_names_what_is_wrong() -> None:
    name = dist.get_rank()
    assert not dist._supports_reconfigure()
    with pytest.raises(RuntimeError, match="enable_reconfigure=True"):
        dist._get_reconfigure_handle()
    handles = exchange_handles(start_again(2, enable_reconfigure=True), name, 2)
    with pytest.raises(allfold.Error, match="until `_reconfigure` is called"):
        dist.barrier()
    with pytest.raises(allfold.MismatchError, match=r"uuid 1.*uuid 2"):
        dist._reconfigure(1 + name, handles)
    with pytest.raises(allfold.Error, match=r"`_reconfigure` failed.*uuid 1"):
        dist.barrier()
    dist._reconfigure(3, handles).wait()
    own, other = handles[name], handles[1 - name]
    for wrong, message in [([other], "own handle"), ([own, own], "twice"), ([own, "gloo:1"], "gloo:1")]:
        with pytest.raises(allfold.InvalidArgumentError, match=message):
            dist._reconfigure(4, wrong)
    assert members(name) == [0, 1]
    if name == 0:
        with pytest.raises(allfold.SetupError, match="rank 1"):
            dist._reconfigure(5, handles, timeout=timedelta(seconds=0.2))
        dist._reconfigure(6, [own]).wait()
        assert members(name) == [0]
