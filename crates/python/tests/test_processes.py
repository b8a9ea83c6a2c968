"""Signals, the interpreter lock, forks and exits, between real processes."""

import signal
import time
from pathlib import Path

import pytest

from ranks import processes

PROMPT = 10
"""Seconds within which an ending was not a timeout's doing. It takes milliseconds on an idle machine."""


@pytest.mark.parametrize("wait", ["world.barrier()", "world.non_blocking.barrier().wait()"])
def test_ctrl_c_ends_a_wait_and_tells_the_others(tmp_path: Path, wait: str) -> None:
    script = f"""
        world = join(liveness=60)
        if rank == 0:
            print("waiting")
            {wait}
        try:
            world.receive(bytearray(1), 0)
        except allfold.AbortedError as error:
            print(error)
    """
    with processes(2, tmp_path, script) as (first, second):
        assert first.read_line() == "waiting"
        time.sleep(0.5)
        start = time.monotonic()
        first.process.send_signal(signal.SIGINT)
        assert first.finish(-signal.SIGINT).endswith("KeyboardInterrupt")
        assert time.monotonic() - start < PROMPT
        assert "rank 0 aborted" in second.finish()


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_set_up(tmp_path: Path, rank: int) -> None:
    with processes(2, tmp_path, f"print('joining'); join(rank={rank})", started=1) as (only,):
        assert only.read_line() == "joining"
        time.sleep(0.3)
        start = time.monotonic()
        only.process.send_signal(signal.SIGINT)
        assert only.finish(-signal.SIGINT).endswith("KeyboardInterrupt")
        assert time.monotonic() - start < PROMPT


def test_a_signal_handler_that_returns_lets_the_call_go_on(tmp_path: Path) -> None:
    script = """
        world = join()
        side = world.group("side", [0, 1])
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: side.send(b"!", 1))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            side.receive(bytearray(1))
        values = array.array("i", [rank + 1])
        world.all_reduce(values)
        print(values[0])
    """
    with processes(2, tmp_path, script) as ranks:
        assert [rank.finish() for rank in ranks] == ["3", "3"]


@pytest.mark.parametrize("transport", ["shm", "tls", "quic"])
def test_a_rank_that_keeps_the_interpreter_lock_stays_alive(tmp_path: Path, transport: str) -> None:
    script = f"""
        import ctypes
        world = join(liveness=2, transport="{transport}")
        values = array.array("i", [rank + 1]) * 1_000_000
        work = world.non_blocking.all_reduce(values)
        work.add_done_callback(lambda _: None)
        if rank == 0:
            ctypes.PyDLL(None).sleep(3)  # PyDLL keeps the lock
        world.barrier()
        print(work.done(), set(values))
    """
    with processes(2, tmp_path, script) as ranks:
        assert [rank.finish() for rank in ranks] == ["True {3}"] * 2


def test_a_killed_rank_is_named_and_the_others_go_on(tmp_path: Path) -> None:
    script = """
        world = join()
        world.barrier()
        print("running")
        try:
            while True:
                world.all_reduce(bytearray(100))
        except allfold.LostError as error:
            world, values = world.shrink(2), array.array("i", [rank + 1])
            world.all_reduce(values)
            print(error.ranks, world.global_ranks, values[0])
    """
    with processes(3, tmp_path, script) as ranks:
        assert [rank.read_line() for rank in ranks] == ["running"] * 3
        ranks.pop(1).process.kill()
        assert [rank.finish() for rank in ranks] == ["[1] [0, 2] 4"] * 2


def test_a_forked_child_leaves_its_parents_group_alone(tmp_path: Path) -> None:
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        world = join()
        values = array.array("i", [rank + 1])
        if rank == 0:
            work = world.non_blocking.receive(bytearray(1))
            work.add_done_callback(lambda _: None)
            if os.fork() == 0:
                for call in (world.barrier, work.wait):
                    try:
                        call()
                    except allfold.InvalidArgumentError as error:
                        print(error)
                sys.exit()
            assert os.wait()[1] == 0
        world.all_reduce(values)
        work.wait() if rank == 0 else world.send(b"!", 0)
        print(values[0])
    """
    refusal = 'a forked child cannot use its parent\'s group "world"\n'
    with processes(2, tmp_path, script) as ranks:
        assert [rank.finish() for rank in ranks] == [refusal * 2 + "3", "3"]


def test_a_script_may_end_with_work_in_flight(tmp_path: Path) -> None:
    # Forking from one warm interpreter keeps 100 exits quick. Each child ends as a script does.
    script = """
        for attempt in range(100):
            if os.fork() == 0:
                break
            assert os.wait()[1] == 0, attempt
        else:
            sys.exit()
        sys.argv[1] += str(attempt)
        world = join()
        values = array.array("f", [1]) * 250_000
        dropped = world.non_blocking.all_reduce(array.array("f", values))
        del dropped
        kept = world.non_blocking.all_reduce(values)
        kept.add_done_callback(lambda work: print(work.exception() or values[-1]))
    """
    with processes(2, tmp_path, script) as ranks:
        assert [rank.finish().split("\n") for rank in ranks] == [["2.0"] * 100] * 2


def test_a_script_may_end_with_calls_that_can_never_end(tmp_path: Path) -> None:
    script = """
        import threading
        world = join(liveness=2)
        side = world.group("side", [0, 1])
        world.barrier()
        work = world.non_blocking.receive(bytearray(1))
        work.add_done_callback(lambda work: print(type(work.exception()).__base__.__name__))

        def wait_for_ever():
            try:
                side.receive(bytearray(1))
            except allfold.Error:
                pass

        threading.Thread(target=wait_for_ever, daemon=True).start()
    """
    with processes(2, tmp_path, script) as ranks:
        assert [rank.finish() for rank in ranks] == ["Error", "Error"]


def test_warnings_reach_standard_error_once(tmp_path: Path) -> None:
    script = """
        import threading
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.environ["ALLFOLD_REPRODUCABLE"] = "1"
        for _ in range(2):
            alone = allfold.Communicator.from_env()
            first, second = allfold.Communicator.local(2)
            threads = [threading.Thread(target=first.barrier) for _ in range(3)]
            for thread in threads:
                thread.start()
            while len(first.recent_calls()) < 3:
                time.sleep(0.001)
            for thread in threads:
                second.barrier()
            for thread in threads:
                thread.join()
    """
    with processes(1, tmp_path, script) as (only,):
        misspelt, race = only.finish().splitlines()
    assert "ALLFOLD_REPRODUCABLE" in misspelt and "ALLFOLD_REPRODUCIBLE" in misspelt
    assert 'two threads called collectives of group "world"' in race


@pytest.mark.parametrize(("group", "warnings"), [("first", 1), ("own", 0), ("first.options(label='sum')", 0)])
def test_a_callback_that_races_with_its_caller_is_a_warning(
    tmp_path: Path, group: str, warnings: int
) -> None:
    script = f"""
        import queue
        first, second = allfold.Communicator.local(2)
        own, _peer = first.group("own", [0, 1]), second.group("own", [0, 1])
        started = queue.Queue()
        for _ in range(2):
            work = first.non_blocking.receive(bytearray(1))
            work.add_done_callback(lambda _: started.put({group}.non_blocking.barrier()))
            first.non_blocking.barrier()
            second.send(b"!", 0)
            started.get()
        first.abort(), own.abort()
    """
    with processes(1, tmp_path, script) as (only,):
        lines = only.finish().splitlines()
    assert ['a callback called a collective of group "world"' in line for line in lines] == [True] * warnings
