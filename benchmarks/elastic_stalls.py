"""How long an elastic job's survivors stall, beside torchft on Gloo, and what a step costs.

torchft listens everywhere, so run it as `RUST_LOG=error unshare -rnu python benchmarks/elastic_stalls.py`.
"""

import ctypes
import itertools
import logging
import multiprocessing
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection, wait

import torch
import torch._dynamo  # Each rank's optimiser would import it.
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

import allfold

RANKS, ROUNDS = 3, 7
TURN = 64
"""The steps that each kind of loop takes at a time."""
NEAR, FAR = "192.0.2.1", "192.0.2.2"
SECRET = "the secret of a benchmark, long enough"
SILENCE = 2.0
"""Seconds after which both give up on a host that has vanished."""
NEW_NETWORK_AND_NAME = 0x44000000
CONTEXT = multiprocessing.get_context("fork")


class Model:
    """About 10 ms a step, for three ranks on two cores."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
        self.sgd = torch.optim.SGD(self.layers.parameters(), lr=1e-3, momentum=0.9)
        self.inputs, self.gradient = torch.randn(208, 256), torch.zeros(4 * 257 * 256)
        parts = self.gradient.split([parameter.numel() for parameter in self.layers.parameters()])
        for parameter, part in zip(self.layers.parameters(), parts, strict=True):
            parameter.grad = part.view_as(parameter)

    def backward(self) -> torch.Tensor:
        self.gradient.zero_()
        self.layers(self.inputs).square().mean().backward()
        return self.gradient

    def step_over(self, world: allfold.Communicator) -> None:
        world.all_reduce(self.backward(), "avg")
        self.sgd.step()

    def join(self, rank: int, port: int) -> allfold.Elastic:
        place = {"rank": rank, "world_size": RANKS, "master_addr": NEAR, "master_port": port}
        return allfold.Elastic(
            {"layers": self.layers, "sgd": self.sgd}, 2, secret=SECRET, liveness=SILENCE, **place
        )


def over_allfold(rank: int, port: int) -> Iterator[int]:
    """Yield the number of ranks after each step that counts."""
    model = Model()
    for step in model.join(rank, port).steps(2**62):
        with step as world:
            model.step_over(world)
            yield world.world_size


def over_torchft(rank: int, port: int) -> Iterator[int]:
    model, store = Model(), dist.TCPStore(socket.gethostname(), 0, is_master=True)

    def load(state: list[dict[str, object]]) -> None:
        model.layers.load_state_dict(state[0])
        model.sgd.load_state_dict(state[1])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=SILENCE)),
        load_state_dict=load,
        state_dict=lambda: [model.layers.state_dict(), model.sgd.state_dict()],
        min_replica_size=2,
        replica_id=f"replica_{rank}",
        rank=0,
        world_size=1,
        store_addr=socket.gethostname(),
        store_port=store.port,
        hostname=socket.gethostname(),
        lighthouse_addr=f"http://{NEAR}:{port}",
    )
    while True:
        manager.start_quorum()
        manager.allreduce(model.backward()).wait()
        if manager.should_commit():
            model.sgd.step()
            yield manager.num_participants()


def lighthouse(port: int) -> None:
    # Its defaults would look a tenth as often, and wait five times as long for a heartbeat.
    _server = LighthouseServer(
        f"{NEAR}:{port}", 2, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=1000
    )
    signal.pause()


def shell(script: str) -> None:
    subprocess.run(script, shell=True, check=True)


class Job:
    """Ranks that are forked, so that a newcomer's imports take no time from the others."""

    def __init__(self, contender: Callable[[int, int], Iterator[int]], port: int) -> None:
        self.contender, self.port = contender, port
        self.ranks: dict[int, tuple[multiprocessing.process.BaseProcess, Connection]] = {}

    def start(self, rank: int, is_far: bool = False) -> None:
        own, theirs = CONTEXT.Pipe()

        def run() -> None:
            if is_far:
                ctypes.CDLL(None).unshare(NEW_NETWORK_AND_NAME)
                socket.sethostname(FAR)
                shell(f"ip link add far up type veth peer name near netns {os.getppid()}; ip link set lo up")
                shell(f"ip address add {FAR}/24 dev far")
                shell(f"nsenter -n -t {os.getppid()} ip link set near up master switch")
            for size in self.contender(rank, self.port):
                theirs.send((time.monotonic(), size))

        process = CONTEXT.Process(target=run, daemon=True)
        process.start()
        self.ranks[rank] = (process, own)

    def kill(self, rank: int) -> None:
        process, _ = self.ranks.pop(rank)
        process.kill()

    def stall(self, watched: int, size: int) -> float:
        """Wait for 60 steps of `size` ranks, and return how much longer than usual the longest step took."""
        times, count = [], 0
        while count < 60:
            ready = wait([pipe for _, pipe in self.ranks.values()], 120) or sys.exit("the job hangs")
            for rank, (_, pipe) in self.ranks.items():
                if pipe in ready and (step := pipe.recv()) and rank == watched:
                    times.append(step[0])
                    count = count + 1 if step[1] == size else 0
        gaps = [later - earlier for earlier, later in itertools.pairwise([self.last, *times])]
        self.last = times[-1]
        return float(max(gaps) - statistics.median(gaps))

    last = 0.0
    """When the watched rank's last step ended."""


def stalls(contender: Callable[[int, int], Iterator[int]], port: int) -> dict[str, list[float]]:
    job, found = Job(contender, port), {"nothing": list[float](), "kill": [], "join": [], "vanish": []}
    server = CONTEXT.Process(
        target=lighthouse if contender is over_torchft else int, args=(port,), daemon=True
    )
    server.start()
    for rank in range(RANKS):
        job.start(rank)
    job.stall(1, RANKS)
    for victim in [0, 2] * (ROUNDS // 2) + [2]:
        found["nothing"].append(job.stall(1, RANKS))
        job.kill(victim)
        found["kill"].append(job.stall(1, RANKS - 1))
        job.start(victim)
        found["join"].append(job.stall(1, RANKS))
    for _ in range(3):
        job.kill(2)
        job.stall(1, RANKS - 1)
        job.start(2, is_far=True)
        job.stall(1, RANKS)
        shell("ip link set near nomaster")
        found["vanish"].append(job.stall(1, RANKS - 1))
        shell("ip link delete near")
    for rank in range(RANKS):
        job.kill(rank)
    server.kill()
    return found


def step_cost(rank: int) -> None:
    """Take turns between the elastic loop and a plain one."""
    model, pairs = Model(), []
    job = model.join(rank, 29400)
    world = allfold.Communicator(
        rank=rank, world_size=RANKS, master_addr=NEAR, master_port=29401, secret=SECRET
    )
    for turn in range(1, 82):
        start = time.monotonic()
        for step in job.steps(TURN * turn):
            with step as members:
                model.step_over(members)
        middle = time.monotonic()
        for _ in range(TURN):
            model.step_over(world)
        world.barrier()
        pairs.append(((middle - start) / TURN, (time.monotonic() - middle) / TURN))
    low, median, high = statistics.quantiles(100 * (elastic / plain - 1) for elastic, plain in pairs[1:])
    if rank == 0:
        plain = 1000 * statistics.median(plain for _, plain in pairs)
        print(f"a step of {plain:.1f} ms takes {median:+.1f}% (quartiles {low:+.1f} and {high:+.1f})")


def main() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(__doc__)
    logging.disable()
    socket.sethostname(NEAR)
    shell(f"ip link set lo up; ip link add switch up type bridge; ip address add {NEAR}/24 dev switch")
    for port, contender in enumerate([over_allfold, over_torchft], 29500):
        for event, times in stalls(contender, port).items():
            spread = f"{min(times):.3f} to {max(times):.3f}"
            print(
                f"{contender.__name__[5:]}, {event}: {statistics.median(times):.3f} s ({spread})", flush=True
            )
    ranks = [CONTEXT.Process(target=step_cost, args=(rank,)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    main()
