"""Calls in flight, messages, groups and failures."""

import _thread
import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group, _get_default_store
from torch_ranks import IS_OLD_TORCH, TIMEOUT, meet, on_ranks, same, set_timeout, until, values

import allfold

SOON = timedelta(milliseconds=200)


@on_ranks(2)
def test_a_call_ends_while_its_caller_does_something_else() -> None:
    rank, count = dist.get_rank(), 1 << 22
    tensor = values(rank, count, 2)[:, 0]
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        called_back = threading.Event()
        work.get_future().add_done_callback(lambda _: called_back.set())
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(SOON)
        meet("started")
        meet("ended")
        assert called_back.wait(TIMEOUT / 4)
        assert work.is_completed()
    else:
        meet("started")
        dist.all_reduce(tensor)
        meet("ended")
    same(tensor, (values(0, count, 2) + values(1, count, 2))[:, 0])


@on_ranks(2)
def test_calls_see_the_results_of_earlier_ones_without_waiting() -> None:
    tensor = values(dist.get_rank(), 1000, 2)
    for view in (tensor, tensor.T) * 4:
        dist.all_reduce(view, async_op=True)
    dist.barrier()
    same(tensor, (values(0, 1000, 2) + values(1, 1000, 2)) * 2**7)


@on_ranks(2)
def test_calls_on_plain_tensors_need_no_python_thread() -> None:
    rank, count = dist.get_rank(), 1 << 18
    total, whole, block, swapped = values(rank, count), *(torch.zeros(n * count // 2) for n in (4, 1, 2))
    if rank == 1:
        meet("started")
    works = [
        dist.all_reduce(total, async_op=True),
        dist.all_gather_single(whole, total, async_op=True),
        dist.reduce_scatter_single(block, total, async_op=True),
        dist.all_to_all_single(swapped, total, async_op=True),
        dist.reduce(total, 0, async_op=True),
        dist.broadcast(total, 0, async_op=True),
        dist.barrier(async_op=True),
    ]
    if rank == 0:
        meet("started")
    for work in works:
        work.wait()
    assert [it.name for it in threading.enumerate() if it.name.startswith("allfold-torch")] == []
    first = values(0, count) + values(1, count)
    own = first.chunk(2)[rank]
    same([total, whole, block, swapped], [2 * first, first.repeat(2), 2 * own, own.repeat(2)])


@on_ranks(2)
def test_a_blocking_call_copies_a_tensor_after_the_calls_in_flight() -> None:
    tensor, count = values(dist.get_rank(), 1 << 16, 2), 1 << 16
    time.sleep(0.1 * dist.get_rank())
    dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor.T)
    same(tensor, 2 * (values(0, count, 2) + values(1, count, 2)))


@on_ranks(2)
def test_an_all_reduce_with_options() -> None:
    from allfold.torch._backend import backend_of

    tensor = values(dist.get_rank(), 3)
    backend = backend_of(None, tensor.device)
    future = backend.start_all_reduce(tensor, "max", label="first").get_future()
    same(future.wait(), [torch.maximum(values(0, 3), values(1, 3))])
    with pytest.raises(allfold.MismatchError, match="label"):
        backend.start_all_reduce(tensor, "sum", label=f"of rank {dist.get_rank()}").wait()
    with pytest.raises(allfold.UnsupportedError, match='is not "allfold"'):
        backend_of(dist.new_group(backend="gloo"), tensor.device)


@on_ranks(2)
def test_the_future_of_a_calls_result() -> None:
    rank, tensor = dist.get_rank(), torch.ones(4, 2)
    for case, view in enumerate([tensor, tensor.T, tensor, tensor.T]):
        if rank == 1:
            meet(f"asked {case}")
        work = dist.all_reduce(view, async_op=True)
        result = work.get_future_result()
        if rank == 0:
            assert not result.done()
            if case >= 2:
                with pytest.raises(RuntimeError, match="timed out"):
                    work.wait(timedelta(milliseconds=10))
            meet(f"asked {case}")
        # Nobody waits for the work itself.
        until(result.done)
        assert (result.value(), work.get_future_result().value()) == (0, 0)
    same(tensor, torch.full((4, 2), 16.0))

    received = dist.irecv(torch.ones(1), 1 - rank).get_future_result()
    assert dist.isend(torch.ones(1), 1 - rank).get_future_result().wait() == received.wait() == 0
    dist.barrier()
    with pytest.raises(Exception, match=r"all_reduce\(f32, 3, sum\)"):
        dist.all_reduce(torch.ones(4 - rank), async_op=True).get_future_result().wait()


@on_ranks(2)
def test_a_callback_may_wait_for_another_call() -> None:
    def again(done: Any) -> Any:
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    # Rank 0's callback runs on the backend's thread, as rank 1 comes later.
    if dist.get_rank() == 1:
        meet("attached")
    future = dist.all_reduce(torch.ones(3), async_op=True).get_future().then(again)
    if dist.get_rank() == 0:
        meet("attached")
    same(future.wait(), torch.full((3,), 4.0))


@on_ranks(3)
def test_messages() -> None:
    rank = dist.get_rank()
    before, after = (rank - 1) % 3, (rank + 1) % 3
    large, strided = torch.zeros(1 << 20), torch.zeros(3, 2).T
    works: list[Any] = [
        dist.isend(values(rank, 1 << 20), after, tag=1),
        dist.isend(values(rank, 4, 3)[::2], after, tag=2),
    ]
    dist.recv(strided, before, tag=2)
    polled: Any = dist.irecv(large, before, tag=1)
    until(polled.is_completed)
    same([large, strided], [values(before, 1 << 20), values(before, 4, 3)[::2]])
    for work in works:
        work.get_future().wait()

    ring = [dist.P2POp(dist.isend, values(rank, 1 << 20), before), dist.P2POp(dist.irecv, large, after)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(large, values(after, 1 << 20))

    if rank == 0:
        senders = set()
        for _ in range(2):
            senders.add(sender := dist.recv(strided, tag=5))
            same(strided, values(sender, 2, 3))
        assert senders == {1, 2}
    else:
        dist.send(values(rank, 2, 3), 0, tag=5)


@on_ranks(3)
def test_subgroups() -> None:
    rank = dist.get_rank()
    made: list[tuple[list[int], Any]] = [
        ([0, 2], dist.new_group([0, 2])),
        ([0, 2], dist.new_group([0, 2])),
        ([1], dist.new_group([1])),
    ]
    if rank > 0:
        made.append(([1, 2], dist.new_group([1, 2], use_local_synchronization=True)))
    for ranks, group in made:
        if rank in ranks:
            dist.all_gather_single(whole := torch.zeros(2 * len(ranks)), values(rank, 2), group)
            same(whole, torch.cat([values(member, 2) for member in ranks]))
            dist.broadcast(tensor := values(rank, 2), ranks[-1], group)
            same(tensor, values(ranks[-1], 2))
    if rank == 0:
        assert dist.recv(torch.zeros(1), group=made[0][1]) == 2
    elif rank == 2:
        dist.send(torch.ones(1), 0, made[0][1])
    dist.destroy_process_group(made[0][1])
    dist.barrier()


@on_ranks(3)
def test_groups_that_only_their_members_make() -> None:
    rank, store = dist.get_rank(), _get_default_store()
    for default in ("allfold", "gloo"):
        dist.destroy_process_group()
        dist.init_process_group(default, store=store, rank=rank, world_size=3)
        own = [ranks for ranks in ([0, 1], [0, 2], [0, 2]) if rank in ranks]
        groups = [dist.new_group(ranks, backend="allfold", use_local_synchronization=True) for ranks in own]
        # By now torch has counted a different number of groups on each rank.
        own.append([0, 1, 2])
        groups.append(dist.new_group(backend="allfold"))
        for ranks, group in zip(own, groups, strict=True):
            dist.all_reduce(tensor := torch.tensor(2**rank), group=group)
            same(tensor, torch.tensor(sum(2**member for member in ranks)))


@pytest.mark.torch_since("2.16")
@on_ranks(3)
def test_split_group() -> None:
    group: Any = dist.split_group(split_ranks=[[0, 2], [1]])
    dist.all_reduce(tensor := torch.tensor(2 ** dist.get_rank()), group=group)
    same(tensor, torch.tensor([5, 2, 5][dist.get_rank()]))


@on_ranks(3)
def test_starting_again_and_beside_gloo() -> None:
    rank, store = dist.get_rank(), _get_default_store()
    for backend in ("allfold", "cpu:allfold", "gloo"):
        dist.destroy_process_group()
        dist.init_process_group(backend, store=store, rank=rank, world_size=3)
        pair: Any = dist.new_group([1, 2], backend="allfold")
        dist.all_reduce(tensor := torch.tensor(2**rank))
        if rank > 0:
            dist.all_reduce(tensor, group=pair)
        same(tensor, torch.tensor(14 if rank > 0 else 7))


@on_ranks(2)
def test_under_torchs_debugging_wrapper() -> None:
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    wrapped: Any = dist.new_group()
    dist.all_reduce(tensor := values(dist.get_rank(), 3), group=wrapped)
    same(tensor, values(0, 3) + values(1, 3))


@on_ranks(2)
def test_timeouts_name_the_absent_rank() -> None:
    groups: list[Any] = [dist.new_group(timeout=SOON), dist.new_group(), dist.new_group(), dist.new_group()]
    set_timeout(SOON, groups[1])
    calls: list[Callable[[], object]] = [
        lambda: dist.all_reduce(torch.ones(1), group=groups[0]),
        lambda: dist.all_reduce(torch.ones(1), group=groups[1], async_op=True).get_future().wait(),
        lambda: (
            groups[2].monitored_barrier(SOON) if IS_OLD_TORCH else dist.monitored_barrier(groups[2], SOON)
        ),
    ]
    if not IS_OLD_TORCH:
        calls.append(lambda: dist.barrier(groups[3], timeout=SOON))
    for call in calls if dist.get_rank() == 0 else []:
        with pytest.raises(RuntimeError, match=r"timed out.*rank 1"):
            call()
    dist.barrier()


@on_ranks(2)
def test_ranks_that_disagree_are_told_how() -> None:
    with pytest.raises(RuntimeError, match=r"all_reduce\(f32, 4, sum\).*all_reduce\(f32, 3, sum\)"):
        dist.all_reduce(torch.ones(4 - dist.get_rank()), async_op=True).wait()


@on_ranks(2)
def test_a_call_that_fails_on_one_rank_keeps_its_place() -> None:
    def without_memory() -> torch.Tensor:
        tensor = torch.ones(4)
        tensor.untyped_storage().resize_(0)
        return tensor

    with pytest.raises(RuntimeError, match="freed"):
        dist.all_reduce(without_memory(), async_op=True).wait()
    dist.barrier()
    tensors = [torch.ones(4) if dist.get_rank() else without_memory(), torch.ones(4)]
    first, second = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    with pytest.raises(RuntimeError, match="a call that failed" if dist.get_rank() else "freed"):
        first.wait()
    with pytest.raises(RuntimeError, match="a call that failed"):
        second.wait()


@on_ranks(2)
def test_a_receives_callback_may_wait_for_a_later_receive() -> None:
    if dist.get_rank() == 0:
        first, second = [dist.irecv(torch.zeros(1), 1, tag=tag).get_future() for tag in range(2)]
        running = threading.Event()
        chained = first.then(lambda _: (running.set(), int(second.wait()[0]))[1])
        meet("attached")
        assert running.wait(60)
        meet("running")
        until(chained.done)
        assert chained.value() == 7
    else:
        for tag, point in enumerate(["attached", "running"]):
            meet(point)
            dist.send(torch.full([1], 7.0), 0, tag=tag)


@on_ranks(2)
def test_work_tells_whether_it_failed() -> None:
    good = dist.all_reduce(torch.ones(1), async_op=True)
    receive = dist.irecv(torch.ones(1), 1 - dist.get_rank())
    good.wait()
    dist.barrier()
    bad = dist.all_reduce(torch.ones(4 - dist.get_rank()), async_op=True)
    for work in (bad, receive):
        until(work.is_completed)
        assert not work.is_success()
        assert isinstance(work.exception(), allfold.MismatchError)
    assert (good.is_success(), good.exception()) == (True, None)


@on_ranks(2)
def test_other_backends_work_and_futures_are_as_they_were() -> None:
    class Bare(dist.Work):
        pass

    work = dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"), async_op=True)
    assert work.get_future().then(lambda done: int(done.value()[0])).wait() == 2
    assert work.is_success()
    assert Bare().is_success()
    with pytest.raises(RuntimeError, match="not implemented"):
        Bare().get_future()
    promise: Any = torch.futures.Future()
    chained = promise.then(lambda done: done.value() + 1)
    promise.set_result(1)
    assert chained.value() == 2


@on_ranks(3)
def test_abort_ends_the_calls_of_every_rank() -> None:
    rank = dist.get_rank()
    works: list[Any] = [dist.irecv(torch.ones(1), (rank + 1) % 3)]
    if rank < 2:
        works += [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(200)]
    meet("waiting")
    if rank == 0:
        dist.group.WORLD.abort() if IS_OLD_TORCH else _abort_process_group()
    for work in works:
        with pytest.raises(RuntimeError, match="rank 0 aborted"):
            work.wait()


@on_ranks(3, killed=2)
def test_a_rank_that_dies_during_ddp_is_named() -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    with pytest.raises(RuntimeError, match=r"rank 2\b"):
        for step in range(4):
            loss = model(torch.ones(8)).sum()
            if step == 3 and dist.get_rank() == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
    assert step == 3


@on_ranks(2)
def test_a_groups_own_methods_have_their_short_forms() -> None:
    group, rank = dist.group.WORLD, dist.get_rank()
    first, second, third, gathered = *(values(rank, 3) for _ in range(3)), [torch.ones(3), torch.ones(3)]
    works = [
        group.allreduce([first]),
        group.allreduce(second, op=dist.ReduceOp.MAX),
        group.broadcast(third, 1),
        group.allgather(gathered, values(rank, 3)),
        group.barrier(),
    ]
    for work in works:
        work.wait()
    shares = [values(0, 3), values(1, 3)]
    same([first, second, third, gathered], [sum(shares), torch.maximum(*shares), shares[1], shares])


@on_ranks(2)
def test_a_work_that_only_torch_holds_can_be_waited_for_late() -> None:
    from torch.distributed import _functional_collectives as functional

    total = functional.all_reduce(values(dist.get_rank(), 3), "sum", dist.group.WORLD)
    dist.barrier()
    gc.collect()
    same(total.wait(), values(0, 3) + values(1, 3))


@on_ranks(2)
def test_a_group_is_shared_with_another_backend_or_says_why_not() -> None:
    if IS_OLD_TORCH:
        with pytest.raises(allfold.UnsupportedError, match=r"needs torch 2\.14 to share a group"):
            dist.new_group(backend="cpu:allfold,cuda:gloo")
    else:
        group = dist.new_group(backend="cpu:allfold,cuda:gloo")
        assert [group._get_backend(torch.device(it)).name() for it in ("cpu", "cuda")] == ["allfold", "gloo"]
        dist.barrier(group)


@on_ranks(2)
def test_a_call_can_come_from_a_thread_with_no_python_frames() -> None:
    # As DDP's do, from autograd's thread for a GPU.
    tensor, group = torch.ones(4), dist.group.WORLD
    _thread.start_new_thread(group.allreduce, ([tensor], dist.AllreduceOptions()))
    until(lambda: tensor[0] == 2)
