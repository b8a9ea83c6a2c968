"""What one job takes to start, sum 8 bytes and exit.

After its sum each rank adds a byte to a file, and sleeps until that file is unlocked. Meanwhile the
ranks are measured from here, so measuring adds nothing to their CPU time.
"""

import contextlib
import fcntl
import os
import re
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .commands import Command, clean_environment

POLL_SECONDS = 0.02
# Killing `unshare` ends every process of the job, and frees the shared memory that it leaves. The shell
# stays as process 1, which gets no signals, so that the launcher does not have to be it.
CONTAINED = [
    *["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"],
    *["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && "$@"; exit', "sh"],
]


class JobError(Exception):
    """The job failed, or passed its time limit."""


@dataclass
class Footprint:
    set_up_seconds: float
    """From the launcher's start until the last rank has its sum."""
    cpu_seconds: float
    """Of the launcher and all ranks, to their exit."""
    pss_bytes: float
    """The mean over the ranks, as are the threads and descriptors."""
    threads: float
    descriptors: float


def measure(network: Command, launcher: Command, program: Path, ranks: int, time_limit: float) -> Footprint:
    with tempfile.NamedTemporaryFile() as ready:
        fcntl.flock(ready, fcntl.LOCK_EX)
        start, deadline, cpu_before = time.time(), time.monotonic() + time_limit, children_cpu_seconds()
        command = [*network, *CONTAINED, *launcher, program, ready.name]
        with subprocess.Popen(command, env=clean_environment(), stdin=subprocess.DEVNULL, stdout=2) as job:
            try:
                while (written := os.stat(ready.name)).st_size < ranks:
                    if job.poll() is not None:
                        raise JobError(f"failed in set-up, with status {job.returncode}")
                    if time.monotonic() > deadline:
                        raise JobError(f"not set up after {time_limit:g} s")
                    time.sleep(POLL_SECONDS)
                usages = list(rank_usages(job.pid, program))
                if len(usages) != ranks:
                    raise JobError(f"{len(usages)} ranks were running after set-up")
                fcntl.flock(ready, fcntl.LOCK_UN)
                if job.wait(deadline - time.monotonic()) != 0:
                    raise JobError(f"failed at exit, with status {job.returncode}")
            except subprocess.TimeoutExpired:
                raise JobError(f"set up, but no exit after {time_limit:g} s") from None
            finally:
                job.kill()
    means = map(statistics.fmean, zip(*usages, strict=True))
    return Footprint(written.st_mtime - start, children_cpu_seconds() - cpu_before, *means)


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def rank_usages(unshare: int, program: Path) -> Iterator[tuple[int, int, int]]:
    """The PSS in bytes, threads and descriptors of each process of `program` in the job's namespace."""
    namespace = Path(f"/proc/{unshare}/ns/pid_for_children")
    for process in Path("/proc").glob("[0-9]*"):
        # Other processes may end meanwhile, or be another user's.
        with contextlib.suppress(OSError):
            if (process / "ns/pid").samefile(namespace) and (process / "exe").samefile(program):
                for pss in re.findall(
                    r"^Pss: +(\d+) kB", (process / "smaps_rollup").read_text(), re.MULTILINE
                ):
                    yield int(pss) << 10, len(os.listdir(process / "task")), len(os.listdir(process / "fd"))
