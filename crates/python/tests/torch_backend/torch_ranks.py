"""Starts ranks for the tests. Importing torch takes seconds, so most are forked from one process."""

import atexit
import functools
import importlib
import importlib.metadata
import inspect
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it.

IS_OLD_TORCH = torch.__version__ < "2.14"
# The tests use today's names.
if not hasattr(dist, "all_gather_single"):
    dist.all_gather_single, dist.reduce_scatter_single = (
        dist.all_gather_into_tensor,
        dist.reduce_scatter_tensor,
    )

ROOT = Path(__file__).parents[4]
TIMEOUT = 300
# With what torch imports on first use.
PRELOADED = ["pytest", "torch.testing", "torch.distributed.tensor", "torch._dynamo"]
SETTINGS = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@functools.cache
def _entry_point_folders() -> list[str]:
    """A source tree on `PYTHONPATH` has no metadata, so it gets that of `pyproject.toml`."""
    if importlib.metadata.entry_points(group="torch.distributed.backends", name="allfold"):
        return []
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    info = Path(folder, "allfold-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: allfold\nVersion: 0\n")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    sections = [f"[{group}]\nallfold = {entries['allfold']}\n" for group, entries in groups.items()]
    (info / "entry_points.txt").write_text("".join(sections))
    return [folder]


def on_ranks(size: int, killed: int | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a test run on each rank of a new world, where only the rank `killed` may die.

    No rank may print a warning of allfold's.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(body)
        def test(**parameters: object) -> None:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(PRELOADED)
            with tempfile.TemporaryDirectory() as folder:
                job = (body.__module__, body.__name__, parameters, size, folder, _entry_point_folders())
                ranks = [context.Process(target=_be_rank, args=(rank, *job)) for rank in range(size)]
                for process in ranks:
                    process.start()
                deadline = time.monotonic() + TIMEOUT
                for process in ranks:
                    wait([process.sentinel], max(deadline - time.monotonic(), 0))
                    if process.exitcode is None:
                        process.kill()
                    process.join()
                logs = [Path(folder, f"{rank}.log").read_text() for rank in range(size)]
            wanted = [-signal.SIGKILL if rank == killed else 0 for rank in range(size)]
            assert [process.exitcode for process in ranks] == wanted, "\n".join(logs)
            assert [line for log in logs for line in log.splitlines() if line.startswith("allfold")] == []

        return test

    return decorate


def _be_rank(
    rank: int, module: str, name: str, parameters: dict[str, object], size: int, folder: str, path: list[str]
) -> None:
    os.dup2(os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    os.environ.update(SETTINGS)
    sys.path += path
    if IS_OLD_TORCH:
        # It looks for entry points only as it is imported, and the fork server has done that.
        importlib.import_module("allfold.torch").register()
    torch.set_num_threads(1)
    body = inspect.unwrap(getattr(importlib.import_module(module), name))
    timeout = timedelta(seconds=TIMEOUT / 2)
    dist.init_process_group("allfold", f"file://{folder}/store", timeout, world_size=size, rank=rank)
    body(**parameters)
    if dist.is_initialized():
        dist.destroy_process_group()


def python(*arguments: object, within: Sequence[str] = ()) -> str:
    """Runs a new interpreter, which must succeed, and returns what it printed. `within` starts it."""
    path = os.pathsep.join([*_entry_point_folders(), *filter(None, [os.environ.get("PYTHONPATH")])])
    with subprocess.Popen(
        [*within, sys.executable, *map(str, arguments)],
        env=os.environ | SETTINGS | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            pytest.fail(f"still running after {TIMEOUT} s")
    assert process.returncode == 0, errors
    # Gloo says this in some versions of torch.
    return re.sub(r"(?m)^\[Gloo\].*\n", "", output)


def torchrun(size: int, script: Path, *arguments: object) -> str:
    """Runs `script` under torchrun, on a free port of loopback."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", f"--nproc-per-node={size}", *rendezvous, script, *arguments)


def values(rank: int, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small whole numbers that differ by rank and position, so that every result is exact."""
    generator = torch.Generator().manual_seed(rank)
    numbers = torch.randint(
        0 if dtype == torch.bool else 1, 2 if dtype == torch.bool else 6, shape, generator=generator
    )
    return (numbers + 1j * (numbers + rank) if dtype.is_complex else numbers).to(dtype)


def same(actual: object, expected: object) -> None:
    """Tensors, or lists of them, are equal in type, shape and every value."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def set_timeout(timeout: timedelta, group: dist.ProcessGroup) -> None:
    if IS_OLD_TORCH:  # It has no function that would ask allfold.
        group._get_backend(torch.device("cpu")).set_timeout(timeout)
    else:
        dist.set_timeout(timeout, group)


def meet(name: str) -> None:
    """A barrier that does not use the backend."""
    store = _get_default_store()
    store.set(f"{name} {dist.get_rank()}", "")
    store.wait([f"{name} {rank}" for rank in range(dist.get_world_size())])


def until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT / 4
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
