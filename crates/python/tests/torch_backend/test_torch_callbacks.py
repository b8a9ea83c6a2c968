"""The order of the calls that futures' callbacks make, and DDP's stock hooks, which rely on it."""

import itertools
import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    optimizer_overlap_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
)
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import TIMEOUT, meet, on_ranks, same, set_timeout, until


def start(value, group=None):
    """Sums `value` from every rank. All such calls look alike, so only the sum shows a wrong pairing."""
    return dist.all_reduce(torch.tensor([value]), group=group, async_op=True)


def total(value, group=None):
    return int(start(value, group).get_future().wait()[0])


def blocking_total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return int(tensor)


def let_one_rank_lead(name, leader, steps):
    """Runs `steps(ripe)`: on the leader while no call can end, on the others with each call ended in turn."""
    if dist.get_rank() == leader:
        result = steps(lambda future: future)
        meet(name)
        return result
    meet(name)
    return steps(lambda future: (future.wait(), future)[1])


@on_ranks(2)
def test_a_callback_has_one_place_whether_or_not_its_future_was_complete():
    other = dist.new_group()

    def chained(ripe):
        first = ripe(start(1).get_future()).then(lambda _: total(2))
        second = ripe(first).then(lambda done: (done.value(), blocking_total(3), total(4)))
        return [second, start(5).get_future().then(lambda done: int(done.value()[0]))]

    def attached_late(ripe):
        first, second = start(1).get_future(), start(2).get_future()
        late = ripe(second).then(lambda done: (int(done.value()[0]), total(3)))
        return [late, ripe(first).then(lambda _: total(4)), start(5).get_future().then(lambda _: total(6))]

    def nested(ripe):
        def outer(_):
            return start(2).get_future().then(lambda _: total(3)).wait(), total(4)

        return [ripe(start(1).get_future()).then(outer), start(5).get_future().then(lambda _: total(6))]

    def not_waited_for(ripe):
        works = []
        ripe(start(1).get_future()).add_done_callback(lambda _: works.append(start(2)))
        return [start(3).get_future().then(lambda done: (int(works[0].result()[0]), int(done.value()[0])))]

    def in_another_group(ripe):
        first = ripe(start(1).get_future()).then(lambda _: total(2, other))
        return [first, start(3, other).get_future().then(lambda done: (int(done.value()[0]), total(4)))]

    def collected(ripe):
        both = torch.futures.collect_all([start(1).get_future(), start(2, other).get_future()])
        third = start(3).get_future()
        return [ripe(both).then(lambda _: (total(4), total(5, other))), third.then(lambda _: total(6, other))]

    cases = {
        chained: [(4, 6, 8), 10],
        attached_late: [(4, 6), 8, 12],
        nested: [(6, 8), 12],
        not_waited_for: [(4, 6)],
        in_another_group: [4, (6, 8)],
        collected: [(8, 10), 12],
    }
    for (steps, expected), leader in itertools.product(cases.items(), range(2)):
        futures = let_one_rank_lead(f"{steps.__name__} {leader}", leader, steps)
        assert blocking_total(100) == 200
        assert [future.wait() for future in futures] == expected, steps.__name__


@on_ranks(3)
def test_random_delays_keep_the_order_in_overlapping_groups():
    rank, delays, choices = dist.get_rank(), random.Random(dist.get_rank()), random.Random(0)
    groups = [([0, 1, 2], dist.group.WORLD), *((pair, dist.new_group(pair)) for pair in ([0, 1], [1, 2]))]
    sums = []

    def call(value, ranks, group):
        time.sleep(delays.choice([0, 0, 0.002]))
        if rank in ranks:
            sums.append((start(value, group), value * len(ranks)))
            return sums[-1][0].get_future()

    futures = []
    for value in range(0, 400, 2):
        future, then = call(value, *choices.choice(groups)), (value + 1, *choices.choice(groups))
        time.sleep(delays.choice([0, 0, 0.002]))
        if future is None:
            call(*then)  # A rank outside the first group makes the callback's call itself.
        else:
            futures.append(future.then(lambda _, then=then: call(*then) and None))
    torch.futures.wait_all(futures)
    assert [int(work.result()[0]) for work, _ in sums] == [expected for _, expected in sums]


@on_ranks(2)
def test_no_callback_holds_calls_for_ever():
    from allfold.torch import _order

    _order.OTHER_GROUP_SECONDS = 0.2
    rank, signals, late = dist.get_rank(), dist.new_group(), dist.new_group()

    # Rank 1 joins the first call only after the second, which rank 0 would hold behind the callback.
    signalled = start(1, signals).get_future().then(lambda _: "seen") if rank == 0 else None
    assert blocking_total(2) == 4
    assert signalled.wait() == "seen" if signalled else total(1, signals) == 2

    # A callback that has been overtaken in that way cannot know its place.
    overtaken = start(1, signals).get_future().then(lambda _: total(3, late)) if rank == 0 else None
    assert blocking_total(2, late) == 4
    if overtaken is None:
        total(1, signals)
    else:
        with pytest.raises(RuntimeError, match="after the caller's later calls had begun"):
            overtaken.wait()

    # A receive's callback holds nothing.
    received = dist.irecv(torch.zeros(1), 1 - rank).get_future().then(lambda done: int(done.value()[0]))
    dist.barrier()
    dist.send(torch.full([1], 7.0), 1 - rank)
    assert received.wait() == 7

    # Nor does one that raises.
    failing = let_one_rank_lead("failing", 0, lambda ripe: ripe(start(1).get_future()).then(lambda _: 1 / 0))
    assert total(2) == 4
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        failing.wait()

    # One that waits for its caller's later call is stopped by the group's timeout.
    stuck, released = dist.new_group(), threading.Event()
    if rank == 0:
        future = start(1, stuck).get_future()
        future.then(lambda _: released.wait(TIMEOUT))
        meet("stuck")
        until(future.done)
        set_timeout(timedelta(seconds=0.2), stuck)
        with pytest.raises(RuntimeError, match="for an earlier future's callback to return"):
            blocking_total(2, stuck)
        released.set()
    else:
        meet("stuck")
        start(1, stuck).wait()
    dist.barrier()


def stock_hooks():
    """Each registers a hook on a model. It returns False if the hook does the optimizer's step."""
    from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.optim.functional_sgd import _FunctionalSGD

    power, plain = powerSGD_hook.powerSGD_hook, default_hooks.allreduce_hook

    def power_state(**settings):
        return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, **settings)

    def hook(function, state=None):
        return lambda model: model.register_comm_hook(state, function) or True

    def with_optimizer(model):
        sgd = optimizer_overlap_hooks._OptimizerHookState(
            _FunctionalSGD([], 0.05, _allow_empty_param_list=True)
        )
        model.register_comm_hook(power_state(), optimizer_overlap_hooks._hook_then_optimizer(power, sgd))
        return False

    def with_zero(wrap):
        def register(model):
            zero = ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.05
            )
            model.register_comm_hook(None, wrap(plain, model, zero))
            return False

        return register

    local_sgd = post_localSGD_hook.PostLocalSGDState(None, dist.new_group(), 2)
    return {
        "none": lambda model: True,
        "allreduce": hook(plain),
        "fp16": hook(default_hooks.fp16_compress_hook),
        "bf16": hook(default_hooks.bf16_compress_hook),
        "PowerSGD": hook(power, power_state()),
        "PowerSGD of rank 4": hook(power, power_state(matrix_approximation_rank=4)),
        "PowerSGD by shape": hook(power, power_state(batch_tensors_with_same_shape=True)),
        "PowerSGD in bf16": hook(default_hooks.bf16_compress_wrapper(power), power_state()),
        "allreduce in fp16": hook(default_hooks.fp16_compress_wrapper(plain)),
        "quantised by tensor": hook(quantization_hooks.quantization_pertensor_hook),
        "quantised by channel": hook(quantization_hooks.quantization_perchannel_hook),
        "local SGD": hook(post_localSGD_hook.post_localSGD_hook, local_sgd),
        "PowerSGD with its optimizer": with_optimizer,
        "ZeRO": with_zero(ddp_zero_hook.hook_with_zero_step),
        "ZeRO interleaved": with_zero(ddp_zero_hook.hook_with_zero_step_interleaved),
    }


def train(name, widths, delays):
    """The parameters before and after a few steps, in each of which ranks fall behind at random."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.002)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    needs_step = stock_hooks()[name](model)
    for layer in layers:
        layer.weight.register_hook(lambda _: time.sleep(delays.choice([0, 0, 0, 0.002])))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.randn(8, widths[0], generator=generator)).square().mean().backward()
        if needs_step:
            optimizer.step()
    assert len(model._get_ddp_logging_data()["rebuilt_bucket_sizes"].split(",")) > 2
    return before, nn.utils.parameters_to_vector(model.parameters()).detach()


def check_stock_hooks():
    delays = random.Random(dist.get_rank())
    for name, widths in itertools.product(stock_hooks(), ([32] * 6, [40, 24, 56, 32, 48, 16])):
        if torch.__version__ < "2.16" and name.startswith(("quantised", "ZeRO")):
            continue  # The first fail on Gloo too, and in 2.6 the others ask for NCCL by name.
        before, after = train(name, widths, delays)
        replicas = [torch.empty_like(after) for _ in range(dist.get_world_size())]
        dist.all_gather(replicas, after)
        assert all(torch.equal(replica, after) for replica in replicas), name
        assert not torch.equal(before, after), name
    # With two ranks a sum has one order, so a run in which each future is complete at once has these bits.
    if dist.get_world_size() == 2:
        overlapped = train("PowerSGD", [32] * 6, delays)[1]
        kind = type(start(0))
        get_future = kind.get_future
        kind.get_future = lambda work: (work.wait(), get_future(work))[1]
        same(overlapped, train("PowerSGD", [32] * 6, delays)[1])


@on_ranks(2)
def test_stock_hooks_keep_two_replicas_equal():
    check_stock_hooks()


@on_ranks(3)
def test_stock_hooks_keep_three_replicas_equal():
    check_stock_hooks()
