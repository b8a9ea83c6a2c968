"""What a successful call has sent arrives, however the sender's process ends.

The ranks share a network namespace whose loopback is slow, so the sender's call returns well before its
data has left.
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import TIMEOUT

SENDERS = Path(__file__).with_name("exit_senders.py")
SLOW_LOOPBACK = (
    "ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf rate 20mbit burst 32kb latency 20ms"
)


@pytest.mark.parametrize("library", ["allfold", "torch"])
def test_what_was_sent_arrives_on_every_way_out(library, tmp_path):
    namespace = ["unshare", "--net", "--map-root-user", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*namespace, SLOW_LOOPBACK]).returncode:
        pytest.skip("needs a network namespace and `tc`")
    command = [*namespace, f'{SLOW_LOOPBACK} && exec "$@"', "sh", sys.executable, SENDERS, library, tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=5 * TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, errors
    outcomes = dict(line.split(": ", 1) for line in output.splitlines())
    assert len(outcomes) >= 4
    assert outcomes == dict.fromkeys(outcomes, "arrived"), errors
    assert "Exception in thread" not in errors
