"""Non-blocking calls, their callbacks, and failures as exceptions."""

import pickle
import queue
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import allfold
from ranks import TIMEOUT, on_threads


def pair() -> list[allfold.Communicator]:
    return allfold.Communicator.local(2, timeout=TIMEOUT)


def test_a_wait_can_give_up_while_the_call_goes_on() -> None:
    first, second = pair()
    array = np.array([1.0])
    work = first.non_blocking.all_reduce(array)
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError, match="still in flight"):
            work.wait(timeout)
    assert (work.done(), work.exception()) == (False, None)
    second.all_reduce(np.array([2.0]))
    assert work.wait(float("inf")) is work.wait()
    assert (work.done(), work.exception(), array[0]) == (True, None, 3)


def test_an_array_is_held_only_while_its_call_lasts() -> None:
    first, second = pair()
    buffer = bytearray(2)
    work = first.non_blocking.receive(buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    second.send(b"hi", 0)
    assert work.wait() == 1
    buffer += b"!"
    assert buffer == b"hi!"


def test_a_dropped_work_completes_and_then_lets_its_array_go() -> None:
    first, second = pair()
    array, freed = np.full(100_000, 1.0), threading.Event()
    weakref.finalize(array, freed.set)
    first.non_blocking.all_reduce(array)
    del array
    assert not freed.is_set()
    other = np.full(100_000, 2.0)
    second.all_reduce(other)
    assert (other == 3).all()
    assert freed.wait(TIMEOUT)


def test_callbacks_may_call_and_fail(monkeypatch: pytest.MonkeyPatch) -> None:
    first, second = pair()
    seen: queue.Queue[object] = queue.Queue()
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.put(report.exc_type))
    array = np.array([1])

    def go_on(work: allfold.Work[Any]) -> None:
        first.non_blocking.all_reduce(array).wait()
        seen.put((work.done(), threading.current_thread() is threading.main_thread(), int(array[0])))

    work = first.non_blocking.all_reduce(array)
    work.add_done_callback(lambda _: 1 / 0)
    work.add_done_callback(go_on)
    for value in (10, 100):
        second.all_reduce(np.array([value]))
    assert [seen.get(timeout=TIMEOUT) for _ in range(2)] == [ZeroDivisionError, (True, False, 111)]
    work.add_done_callback(seen.put)
    assert seen.get_nowait() is work


def test_no_callback_is_lost_to_the_end_of_its_call() -> None:
    def body(world: allfold.Communicator) -> None:
        ended: queue.Queue[object] = queue.Queue()
        for _ in range(1000):
            work = world.non_blocking.barrier()
            work.add_done_callback(ended.put)
            assert ended.get(timeout=TIMEOUT) is work

    on_threads(2, body)


def test_an_abort_ends_calls_and_runs_their_callbacks() -> None:
    first, second = pair()
    errors: queue.Queue[object] = queue.Queue()
    work = first.non_blocking.barrier()
    work.add_done_callback(lambda work: errors.put(work.exception()))
    second.abort("the disk is full")
    assert isinstance(errors.get(timeout=TIMEOUT), allfold.AbortedError)
    for call in (work.wait, work.wait, first.barrier):
        with pytest.raises(allfold.AbortedError, match="rank 1 aborted: the disk is full"):
            call()


def test_a_mismatch_shows_both_calls() -> None:
    def body(world: allfold.Communicator) -> allfold.Error:
        with pytest.raises(
            allfold.MismatchError, match=r"all_reduce\(f32, 4, sum\).*\(f32, 3, sum\)"
        ) as raised:
            world.all_reduce(np.zeros(4 - world.rank, np.float32))
        return raised.value

    for error in on_threads(2, body):
        copy = pickle.loads(pickle.dumps(error))
        assert (sorted(copy.ranks), str(copy)) == ([0, 1], str(error))
        assert "all_reduce" in copy.recent_calls[-1]


def test_ranks_compare_labels() -> None:
    def body(world: allfold.Communicator) -> None:
        alike = world.options(label="loss").options(timeout=TIMEOUT)
        alike.all_reduce(array := np.ones(1), timeout=TIMEOUT)
        alike.non_blocking.all_reduce(array).wait()
        assert array[0] == 4
        with pytest.raises(allfold.MismatchError, match=f"layer {world.rank}"):
            alike.options(label=f"layer {world.rank}").non_blocking.all_reduce(array).wait()

    on_threads(2, body)


def test_a_cancelled_receive_leaves_its_message_to_the_next() -> None:
    first, second = pair()
    array, ended = np.zeros(1, int), queue.Queue[object]()
    work = first.non_blocking.receive(array, 1)
    work.add_done_callback(ended.put)
    with pytest.raises(TimeoutError):
        work.wait(0.01)
    assert (work.cancel(), work.done(), work.cancel()) == (True, True, True)
    with pytest.raises(allfold.CancelledError):
        work.wait()
    assert ended.get(timeout=TIMEOUT) is work
    for value in (111, 222):
        second.send(np.array([value]), 0)
    work = first.non_blocking.receive(array)
    assert (work.wait(), work.cancel(), array[0]) == (1, False, 111)

    barrier = first.non_blocking.barrier()
    assert not barrier.cancel()
    second.barrier()
    barrier.wait()


def test_sizes_past_a_limit_are_refused() -> None:
    with pytest.raises(allfold.ConfigError, match=rf"at most \d+ ranks, not {2**40}"):
        allfold.Communicator.local(2**40)
    with pytest.raises(allfold.InvalidArgumentError, match="min_ranks"):
        pair()[0].shrink(3)


def test_a_deadline_names_the_absent_rank() -> None:
    first, _second = pair()
    with pytest.raises(allfold.DeadlineError, match="rank 1") as raised:
        first.barrier(timeout=0.05)
    assert raised.value.ranks == [1]


def test_a_closed_communicator_is_an_error_on_both_sides() -> None:
    first, second = pair()
    calls = second.non_blocking
    second.close()
    second.close()
    with pytest.raises(allfold.LeftError, match="rank 1 left"):
        first.barrier()
    with pytest.raises(allfold.InvalidArgumentError, match='group "world" is closed'):
        calls.barrier()


class DictStore(dict[str, bytes]):
    def set(self, key: str, value: bytes) -> None:
        self[key] = value


@pytest.mark.parametrize("transport", ["shm", "tls", "quic"])
def test_ranks_meet_through_a_python_store(transport: str) -> None:
    store = DictStore()

    def body(local: allfold.Communicator) -> tuple[int, str | None]:
        with allfold.Communicator(
            rank=local.rank, world_size=2, store=store, transport=transport, interface="lo", timeout=TIMEOUT
        ) as world:
            array = np.array([world.rank + 1])
            world.all_reduce(array)
            return array[0], world.link_to(1 - world.rank)

    assert on_threads(2, body) == [(3, transport)] * 2


@pytest.mark.parametrize(("raised", "seen"), [(OSError, allfold.SetupError), (KeyboardInterrupt,) * 2])
def test_a_failing_store_fails_set_up(raised: type[BaseException], seen: type[BaseException]) -> None:
    class Broken(DictStore):
        def set(self, key: str, value: bytes) -> None:
            raise raised("no room")

    with pytest.raises(seen, match="no room") as caught:
        allfold.Communicator(rank=0, world_size=2, store=Broken(), interface="lo", timeout=TIMEOUT)
    assert isinstance(caught.value.__cause__ or caught.value, raised)


def test_bad_settings_are_named(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    with pytest.raises(allfold.ConfigError, match="`transport`: the transports are auto"):
        allfold.Communicator(transport="pigeon")
    with pytest.raises(TypeError, match="`set` and `get`"):
        allfold.Communicator(store={})  # type: ignore[arg-type]
    with pytest.raises(allfold.SetupError, match=r"(?s)rank 1.*`timeout` argument of Communicator"):
        allfold.Communicator(rank=0, world_size=2, store=tmp_path, interface="lo", timeout=0.2)
    monkeypatch.setenv("ALLFOLD_TIMEOUT", "soon")
    with pytest.raises(allfold.ConfigError, match="ALLFOLD_TIMEOUT"):
        allfold.Communicator.from_env()
