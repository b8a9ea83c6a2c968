"""`ALLFOLD_REPLACE_GLOO`, on scripts that never mention allfold."""

from pathlib import Path

import pytest
from torch_ranks import python, torchrun

SCRIPT = Path(__file__).parent / "asks_for_gloo.py"


def test_each_way_to_ask_for_gloo_gets_allfold(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ALLFOLD_REPLACE_GLOO", " Yes ")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    backends = ["gloo", "GLOO", "none", "cpu:gloo", "cpu:gloo,cuda:gloo"]
    assert torchrun(2, SCRIPT, tmp_path, *backends).splitlines() == ["allfold"] * len(backends)


def test_only_a_true_value_replaces_it_and_says_so(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ALLFOLD_REPLACE_GLOO", "0")
    program = """
import os, sys, torch.distributed as dist
sys.stderr = sys.stdout
for value in ["0", "OFF", "", "maybe", "1", "1"]:
    os.environ["ALLFOLD_REPLACE_GLOO"] = value
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name(), dist.get_backend_config().split(",")[0])
        dist.destroy_process_group()
    except RuntimeError as error:
        print(error)
"""
    lines = python("-W", "ignore", "-c", program).splitlines()
    assert lines[:5] == [
        *["gloo cpu:gloo"] * 3,
        'ALLFOLD_REPLACE_GLOO is "maybe": expected 1 or 0',
        "allfold: serving the process groups that ask for Gloo, as ALLFOLD_REPLACE_GLOO says",
    ]
    assert [line.split()[1] for line in lines[5:]] == ["cpu:allfold"] * 2


def test_gloo_is_left_alone_by_default() -> None:
    program = """
import sys, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name(), "allfold._native" in sys.modules)
"""
    assert python("-c", program) == "gloo False\n"
