"""Running other programs."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

Command = Sequence[str | Path]

BENCHMARKS = Path(__file__).resolve().parent.parent


class ComparisonError(Exception):
    """A fault that the message explains in full."""


def progress(message: str) -> None:
    print(f"compare: {message}", file=sys.stderr)


def clean_environment() -> dict[str, str]:
    """A setting left in the shell would change what is measured, unseen."""
    return {name: value for name, value in os.environ.items() if not name.startswith("ALLFOLD_")}


def output_of(command: Command, timeout: float | None = None) -> str:
    """Run a command for its standard output. What it started ends with it."""
    words = shlex.join(map(str, command))
    try:
        process = subprocess.Popen(
            command,
            env=clean_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
    except OSError as error:
        raise ComparisonError(f"cannot run {command[0]}: {error.strerror}") from None
    with process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise ComparisonError(f"no end after {timeout} s to {words}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    if process.returncode != 0:
        raise ComparisonError(f"status {process.returncode} from {words}\n{output}".rstrip())
    return output
