"""The `allfold` command, as the package carries it."""

import json
import subprocess
import sys

import allfold
from ranks import TIMEOUT


def command(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "allfold", *arguments], capture_output=True, text=True, timeout=TIMEOUT
    )


def test_run_starts_python_ranks() -> None:
    script = """
import allfold, array
world = allfold.Communicator.from_env()
values = array.array("i", [2**world.rank])
world.all_reduce(values, "sum")
print(world.rank, world.local_rank, values[0])
"""
    ended = command("run", "--ranks", "3", "--", sys.executable, "-c", script)
    assert (ended.returncode, sorted(ended.stdout.splitlines())) == (0, ["0 0 7", "1 1 7", "2 2 7"]), (
        ended.stderr
    )


def test_run_passes_on_a_ranks_status() -> None:
    assert command("run", "--ranks", "1", "--", sys.executable, "-c", "raise SystemExit(42)").returncode == 42


def test_bench_starts_itself_again() -> None:
    ended = command("bench", "all-reduce", "--ranks", "2", "--sizes", "8", "--iters", "5", "--json")
    assert ended.returncode == 0, ended.stderr
    row = json.loads(ended.stdout)
    assert (row["ranks"], row["bytes"], row["wrong"]) == (2, 8, 0)


def test_it_has_the_packages_version_and_its_own_name() -> None:
    assert command("--version").stdout.split() == ["allfold", allfold.__version__]
    ended = command("fly")
    assert ended.returncode == 2
    assert "Usage: allfold " in ended.stderr
