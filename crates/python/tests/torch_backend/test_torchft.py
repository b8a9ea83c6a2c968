"""torchft, with a real lighthouse."""

from pathlib import Path

from torch_ranks import python

# torchft listens on every interface, and gives its peers the host's name.
ALONE = ["unshare", "--net", "--uts", "--map-root-user", "sh", "-c"]
SET_UP = 'ip link set lo up && hostname localhost && exec "$@"'


def test_a_restarted_replica_catches_up_and_errors_are_reported() -> None:
    output = python(Path(__file__).with_name("torchft_replicas.py"), within=[*ALONE, SET_UP, "sh"])
    assert output.endswith("passed\n")
