#!/usr/bin/env python3
"""Runs PyTorch's own DistributedTest, from the installed torch, on Gloo and on allfold.

Prints the counts and the differences, and fails if a test that passes on Gloo fails on allfold.
Tests that run only on a backend called "gloo" are then tried with allfold under that name.
"""

import argparse
import collections
import json
import multiprocessing
import os
import subprocess
import sys
import unittest
from pathlib import Path
from typing import Any

AS_GLOO = "allfold-as-gloo"
RANKS, MANY_RANKS = 3, 8
EXPECTED_FAILURES = {"test_ddp_logging_data_cpu": "DDP's log calls every backend from outside torch 'custom'"}

# For each test, whether it "passed", "failed" or was "skipped", and why.
Outcomes = dict[str, list[str]]


def load_suite(backend: str) -> Any:
    """The suite reads its backend as it is imported, so a process can run only one."""
    import torch.distributed as dist
    from torch.testing._internal.common_distributed import DistTestCases

    if backend != "gloo":
        import allfold.torch

        allfold.torch.register()
        for feature in ("ddp", "subgroup", "plugin"):
            DistTestCases.backend_feature[feature].add("allfold")
    if backend == AS_GLOO:
        create = dist.Backend._plugins["ALLFOLD"].creator_fn
        dist.Backend.register_backend("gloo", create, extended_api=True, devices=["cpu", "cuda"])
    os.environ["BACKEND"] = "allfold" if backend == "allfold" else "gloo"

    from torch.testing._internal.distributed import distributed_test as tests

    if backend == AS_GLOO:
        tests.PROFILING_SUPPORTED_BACKENDS.clear()  # These tests would look for Gloo's own events.

    class Suite(tests.TestDistBackend, tests.DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()  # type: ignore[no-untyped-call]
            # The stock runner spawns its ranks, and spends nearly all its time importing torch.
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Suite


def run_suite(backend: str, names: list[str], results: Path) -> None:
    suite = load_suite(backend)
    outcomes: Outcomes = {}
    for name in names or unittest.defaultTestLoader.getTestCaseNames(suite):
        print(f"== {name}", flush=True)
        result = unittest.TestResult()
        suite(name).run(result)
        if faults := result.errors + result.failures:
            print(faults[0][1], flush=True)
            lines = [line for line in faults[0][1].splitlines() if "Error" in line and line[0] != " "]
            outcomes[name] = ["failed", lines[-1][:200] if lines else "see the log"]
        else:
            outcomes[name] = ["skipped", result.skipped[0][1]] if result.skipped else ["passed", ""]
        results.write_text(json.dumps(outcomes, indent=0))


def launch(backend: str, ranks: int, names: list[str], logs: Path) -> Outcomes:
    """Run the suite in a process of its own, on loopback."""
    results, log = logs / f"{backend}.json", logs / f"{backend}-{ranks}.log"
    settings = {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, __file__, "--only", backend, "--logs", str(logs), *names]
    print(f"{backend}: running on {ranks} ranks, with output in {log}", flush=True)
    with log.open("w") as output:
        subprocess.run(command, env=os.environ | settings, stdout=output, stderr=output, check=True)
    outcomes: Outcomes = json.loads(results.read_text())
    return outcomes


def outcomes_on(backend: str, names: list[str], logs: Path) -> Outcomes:
    """Run each test on as many ranks as it needs, and print the counts."""
    outcomes = launch(backend, RANKS, names, logs)
    if larger := [name for name, (_, reason) in outcomes.items() if "small world size" in reason]:
        outcomes |= launch(backend, MANY_RANKS, larger, logs)
    counts = collections.Counter(verdict for verdict, _ in outcomes.values())
    print(f"{backend}: " + ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", help="names such as test_all_reduce_sum (default: all)")
    parser.add_argument("--logs", type=Path, default=Path("target/torch-distributed-test"))
    parser.add_argument("--only", choices=["gloo", "allfold", AS_GLOO], help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    if args.only:
        run_suite(args.only, args.tests, args.logs / f"{args.only}.json")
        return 0

    gloo, allfold = outcomes_on("gloo", args.tests, args.logs), outcomes_on("allfold", args.tests, args.logs)
    tied = [name for name in gloo if (gloo[name][0], allfold[name][0]) == ("passed", "skipped")]
    as_gloo = outcomes_on(AS_GLOO, tied, args.logs) if tied else {}
    for name, (verdict, _) in gloo.items():
        if verdict != allfold[name][0] or verdict == "failed":
            print(f"{name}: {verdict} on Gloo; on allfold", *allfold[name])
        if name in EXPECTED_FAILURES and allfold[name][0] == "failed":
            print("    as expected:", EXPECTED_FAILURES[name])
        if name in as_gloo:
            print("    under Gloo's name", *as_gloo[name])
    worse = {name for name in gloo if (gloo[name][0], allfold[name][0]) == ("passed", "failed")}
    return 1 if worse - EXPECTED_FAILURES.keys() else 0


if __name__ == "__main__":
    sys.exit(main())
