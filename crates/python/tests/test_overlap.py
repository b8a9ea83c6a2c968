"""Calls in flight that share memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allfold
from ranks import TIMEOUT, on_threads

LARGE = 100_000
REFUSAL = "overlaps an array of another call in flight"


def test_a_groups_collectives_on_one_array_run_in_turn():
    first, second = allfold.Communicator.local(2, timeout=TIMEOUT)

    def queue(world, array, out):
        calls = world.non_blocking
        return [
            calls.all_reduce(array),
            calls.all_reduce(array[10:], "max"),
            calls.all_reduce(array[:-10], out=out),
            calls.broadcast(array[5:50], 0),
            calls.all_reduce_coalesced([array[:7], array[7:]]),
            calls.all_gather_new(array[:3]),
        ]

    ramp = np.arange(LARGE)
    arrays, outs = [ramp.copy(), 2 * ramp], [np.zeros(LARGE - 10, int) for _ in range(2)]
    works = [queue(world, *buffers) for world, *buffers in zip((first, second), arrays, outs, strict=True)]
    last = second.non_blocking.all_reduce(arrays[1])
    first.all_reduce(arrays[0])
    last.wait()
    for array, out, queued in zip(arrays, outs, works, strict=True):
        assert_array_equal(out, 6 * ramp[:-10])
        assert_array_equal(queued[-1].wait()[0], [0, 6, 12] * 2)
        assert_array_equal(array, 12 * ramp)


@pytest.mark.parametrize("rows", [4, LARGE])
@pytest.mark.parametrize("leader", [0, 1])
def test_collectives_on_copied_arrays_run_in_turn_too(rows, leader):
    worlds = allfold.Communicator.local(2, timeout=TIMEOUT)
    ramp = np.arange(3 * rows).reshape(rows, 3)

    def queue(world, grid):
        calls, column = world.non_blocking, grid[:, 1]
        return [
            calls.all_reduce(column),
            calls.all_reduce(column),
            calls.all_reduce(grid),
            calls.barrier(),
            calls.all_reduce(grid[:, 0], out=grid[:, 2]),
            calls.broadcast(grid.T, 1),
            calls.all_reduce_sparse(np.arange(2), column[:2]),
            calls.all_gather_new(column[:2]),
            calls.all_reduce(column),
        ]

    expected = ramp * [3, 48, 0] + ramp[:, :1] * [0, 0, 6]
    for _ in range(10):
        # The leader's calls cannot end until the other has queued its own.
        grids, order = [ramp.copy(), 2 * ramp], [leader, 1 - leader]
        works = [queue(worlds[rank], grids[rank]) for rank in order]
        last = worlds[1].non_blocking.all_reduce(grids[1][:, 1])
        worlds[0].all_reduce(grids[0][:, 1])
        last.wait()
        for grid, queued in zip(grids, works, strict=True):
            assert_array_equal(grid, expected)
            assert_array_equal(queued[-3].wait()[1], [24, 96])
            assert_array_equal(queued[-2].wait()[0], [12, 48] * 2)


def test_a_queued_call_that_touches_nothing_leaves_a_copied_array_as_it_was():
    [world], grid = allfold.Communicator.local(1), np.arange(6).reshape(3, 2)
    world.non_blocking.all_reduce(grid[:, 1]).wait()
    assert_array_equal(grid[:, 1], [1, 3, 5])


def test_calls_that_only_read_share_an_array():
    def body(world):
        other, array = world.group("other", [0, 1]), np.arange(LARGE)
        if world.rank == 0:
            works = [world.non_blocking.send(array, 1), other.non_blocking.broadcast(array)]
            world.broadcast(array)
            return [work.wait() for work in works]
        for receive in (world.broadcast, other.broadcast, world.receive):
            receive(received := np.zeros(LARGE, int))
            assert_array_equal(received, array)

    on_threads(2, body)


def test_a_reply_may_come_into_the_array_that_was_sent():
    def body(world):
        array = np.zeros(LARGE, int)
        for _ in range(20):
            if world.rank == 0:
                world.non_blocking.send(array, 1)
                world.receive(array)
            else:
                world.receive(array)
                array += 1
                world.send(array, 0)
        assert (array == 20).all()

    on_threads(2, body)


def test_calls_that_would_race_on_an_array_are_refused():
    first, second = allfold.Communicator.local(2, timeout=TIMEOUT)
    others = [world.group("other", [0, 1]) for world in (first, second)]
    received, reduced, sent, blocked = np.zeros((4, LARGE), int)
    calls = first.non_blocking
    works = [calls.receive(received[:-1]), calls.all_reduce(reduced), calls.send(sent, 1)]
    racing = [
        lambda: calls.receive(received[:-1], tag=1),
        lambda: first.send(received[-2:], 1),
        lambda: calls.all_reduce(received[:1]),
        lambda: first.all_reduce_sparse(received[:1], np.zeros(1)),
        lambda: others[0].non_blocking.all_reduce(reduced[500:501]),
        lambda: calls.send(memoryview(reduced), 1),
        lambda: first.all_reduce(np.zeros(2, int), out=sent[7:9]),
        lambda: calls.batch(receives=[(blocked[:5], 1, 2)]),
    ]

    def block():
        # The send goes out only once the batch holds `blocked`.
        others[0].batch([(np.zeros(1, int), 1, 0)], [(blocked, 1, 0)])

    with ThreadPoolExecutor(1 + len(racing)) as pool:
        blocking = pool.submit(block)
        others[1].receive(np.zeros(1, int))
        refusals = [future.exception() for future in [pool.submit(call) for call in racing]]
        others[1].send(np.ones(LARGE, int), 0)
        blocking.result()
    for refusal in refusals:
        assert isinstance(refusal, allfold.InvalidArgumentError)
        assert REFUSAL in str(refusal)

    # The element next to a receive is free, and the refusals have changed nothing.
    first.send(received[-1:], 1, tag=3)
    second.send(np.full(LARGE - 1, 5), 0)
    second.all_reduce(np.ones(LARGE, int))
    second.receive(np.zeros(LARGE, int))
    for work in works:
        work.wait()
    assert (received[0], reduced[500], blocked[0]) == (5, 1, 1)


def test_a_failed_call_gives_up_its_array():
    first, second = allfold.Communicator.local(2, timeout=TIMEOUT)
    alone, array = first.group("alone", [0]), np.ones(4)
    work = first.non_blocking.all_reduce(array)
    second.abort()
    with pytest.raises(allfold.AbortedError):
        work.wait()
    alone.all_reduce(array, allfold.PremulSum(3))
    assert_array_equal(array, [3] * 4)
