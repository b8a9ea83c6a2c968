"""For each way out of a process: a sender that takes it, and a receiver that prints what arrived."""

import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta

import allfold

os.environ.update(ALLFOLD_TRANSPORT="quic", ALLFOLD_INTERFACE="lo", ALLFOLD_LIVENESS="30")
DATA = bytes(range(256)) * 2048
MESSAGE = 8192  # Short enough for a send not to wait for its receive.

world = None  # A global, which nothing drops.


def join(rank, store):
    global world
    world = allfold.Communicator(rank=rank, world_size=2, store=store, timeout=60)


def broadcast(rank, store):
    join(rank, store)
    world.broadcast(data := bytearray(DATA if rank == 0 else len(DATA)))
    return data


def messages(rank, store):
    join(rank, store)
    data = memoryview(bytearray(DATA if rank == 0 else len(DATA)))[: 4 * MESSAGE]
    time.sleep(0.5 * rank)  # The sender ends first.
    for start in range(0, len(data), MESSAGE):
        (world.receive if rank else world.send)(data[start : start + MESSAGE], 1 - rank)
    return bytes(data) + DATA[len(data) :]


def torch_broadcast(rank, store):
    import torch
    import torch.distributed as dist

    dist.init_process_group("allfold", f"file://{store}", timedelta(seconds=60), 2, rank)
    data = bytearray(DATA if rank == 0 else len(DATA))
    dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, dist.new_group(), async_op=True).wait()
    return data


def returns(call, store):
    call(0, store)


def exits(call, store):
    call(0, store)
    sys.exit(3)


def raises(call, store):
    call(0, store)
    raise LookupError


def raises_during_a_call(call, store):
    call(0, store)
    if call is torch_broadcast:
        sys.modules["torch.distributed"].barrier(async_op=True)
    else:
        world.non_blocking.barrier()
    raise LookupError


def raises_during_a_receive(call, store):
    call(0, store)
    world.non_blocking.receive(bytearray(1))
    raise LookupError


def leaves_a_daemon_in_a_call(call, store):
    call(0, store)
    side = world.group("side", [0, 1])
    threading.Thread(target=side.barrier, daemon=True).start()
    while not side.recent_calls():
        pass


def closes_with_a_daemon_in_a_call(call, store):
    call(0, store)
    with world:
        threading.Thread(target=world.barrier, daemon=True).start()
        while len(world.recent_calls()) < 2:
            pass


def changes_its_start_method(call, store):
    multiprocessing.set_start_method("spawn", force=True)
    call(0, store)


def sends_from_a_thread_that_outlives_it(call, store):
    threading.Thread(target=lambda: (threading.main_thread().join(), call(0, store))).start()


def leaves_a_thread_pool(call, store):
    global pool
    pool = ThreadPoolExecutor(1)
    pool.submit(call, 0, store)


def in_child(method, way):
    def start(call, store):
        child = multiprocessing.get_context(method).Process(target=way, args=(call, store))
        child.start()
        child.join()

    return start


def in_executor(method):
    def start(call, store):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as executor:
            executor.submit(returns, call, store).result()

    return start


def cases(library):
    call = torch_broadcast if library == "torch" else broadcast
    # Torch takes seconds to shut down, so it gets only the ways that differ for it.
    for way in (
        (returns, raises_during_a_call)
        if library == "torch"
        else (returns, exits, raises, raises_during_a_call)
    ):
        yield way.__name__, call, way
        yield f"a forked child {way.__name__}", call, in_child("fork", way)
    if library == "allfold":
        yield "a forked executor", call, in_executor("fork")
        yield "raises_during_a_receive", messages, raises_during_a_receive
        yield "leaves_a_daemon_in_a_call", call, leaves_a_daemon_in_a_call
        yield "closes_with_a_daemon_in_a_call", call, closes_with_a_daemon_in_a_call
        for way in (sends_from_a_thread_that_outlives_it, leaves_a_thread_pool, changes_its_start_method):
            yield f"a forked child {way.__name__}", call, in_child("fork", way)
        for method in ("forkserver", "spawn"):
            yield f"a child by {method}", call, in_child(method, returns)
            yield f"an executor by {method}", call, in_executor(method)


def receive(name, call, store):
    try:
        outcome = "arrived" if call(1, store) == DATA else "garbled"
    except allfold.Error as error:
        outcome = str(error).splitlines()[0]
    print(f"{name}: {outcome}", flush=True)
    # Leaving first would end the sender's calls in flight.
    os.wait()


def main():
    library, folder = sys.argv[1:]
    if library == "torch":
        import allfold.torch

        allfold.torch.register()
    # Forking from one warm interpreter keeps this quick. Each child ends as a script does.
    for number, (name, call, way) in enumerate(cases(library)):
        if os.fork() == 0:
            store = f"{folder}/{number}"
            return way(call, store) if os.fork() == 0 else receive(name, call, store)
        assert os.wait()[1] == 0, name


if __name__ == "__main__":
    main()
