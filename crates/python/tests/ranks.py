"""Worlds for tests: of threads in this process, or of processes on loopback."""

import contextlib
import os
import select
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import allfold

T = TypeVar("T")

TIMEOUT = 60
"""Seconds after which a test has hung, however loaded the machine is."""


def on_threads(size: int, body: Callable[[allfold.Communicator], T]) -> list[T]:
    """Run `body` as each rank of a world, and return the results in rank order."""

    def run(world: allfold.Communicator) -> T:
        with world:
            return body(world)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, world) for world in allfold.Communicator.local(size, timeout=TIMEOUT)]
    # A rank's own failure says more than the others' news of it.
    errors = [error for future in futures if (error := future.exception())]
    for error in sorted(errors, key=lambda error: isinstance(error, allfold.Error)):
        raise error
    return [future.result() for future in futures]


class Rank:
    """A process that runs a script, in which `join()` gives its communicator."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def read_line(self) -> str:
        assert self.process.stdout
        assert select.select([self.process.stdout], [], [], TIMEOUT)[0], "the rank printed nothing"
        return self.process.stdout.readline().decode().strip()

    def finish(self, status: int = 0) -> str:
        """Wait for it to end with `status`, and return the rest of what it printed."""
        output = self.process.communicate(timeout=TIMEOUT)[0].decode()
        assert self.process.returncode == status, output
        return output.strip()


_PRELUDE = """
import array, os, signal, sys, time
import allfold

signal.signal(signal.SIGINT, signal.default_int_handler)
rank = int(os.environ["RANK"])

def join(**settings):
    return allfold.Communicator(store=sys.argv[1], interface="lo", **settings)
"""


@contextlib.contextmanager
def processes(size: int, folder: Path, script: str, *, started: int | None = None) -> Iterator[list[Rank]]:
    """Start the ranks of a world that meets in `folder`, and end those that outlive the block."""
    command = [sys.executable, "-u", "-c", _PRELUDE + textwrap.dedent(script), str(folder / "store")]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(started or size):
            variables = {"RANK": str(rank), "WORLD_SIZE": str(size), "ALLFOLD_TIMEOUT": str(TIMEOUT)}
            process = subprocess.Popen(
                command,
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append(Rank(process))
        yield ranks
