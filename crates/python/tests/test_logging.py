"""The library's log, in Python's `logging`."""

import subprocess
import sys

PROGRAM = """
import logging, sys
import allfold
logging.basicConfig(level=sys.argv[1], stream=sys.stdout)
world = allfold.Communicator.from_env()
world.barrier()
world.abort("enough")
"""


def logged(level: str) -> list[str]:
    """The program exits at once, so this also shows that exit delivers the last lines."""
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, level], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_the_logger_gets_the_lines_of_its_level() -> None:
    joined, call, failure = logged("DEBUG")
    assert joined.startswith("INFO:allfold:rank 0: joined a world of 1 on ")
    assert call.startswith('DEBUG:allfold:call{rank=0 group="world" number=0 call=barrier()} took ')
    assert failure == 'WARNING:allfold:rank 0: group "world": rank 0 aborted: enough'
    assert logged("WARNING") == [failure]
    assert logged("ERROR") == []
