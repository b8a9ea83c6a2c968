"""Runs the elastic distilgpt2 example undisturbed, then with ranks killed at random, and plots both."""

import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).resolve().parents[1]
RANKS, STEPS = 3, 60
STEP_LINE = re.compile(r"step (\d+) loss (\S+) ranks (\d+) pid (\d+)")


@dataclass
class Run:
    """Times are seconds from the launcher's start."""

    steps: dict[int, tuple[float, float]] = field(default_factory=dict)
    """When each step first ended, and its loss."""
    deaths: list[tuple[float, int]] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)


def rank_of(pid: int) -> int:
    variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return next(int(variable[5:]) for variable in variables if variable.startswith("RANK="))


def train(victims: list[int], chance: random.Random) -> Run:
    """Kill each of `victims` at a random moment, a few steps after the job is whole again."""
    launcher = [sys.executable, "-m", "allfold", "run", "--restart", "-n", str(RANKS), "--"]
    program = [sys.executable, str(ROOT / "crates/python/examples/elastic_gpt2.py"), str(STEPS)]
    run, start, whole_steps = Run(), time.monotonic(), 0

    def kill(pid: int, rank: int) -> None:
        run.deaths.append((time.monotonic() - start, rank))
        os.kill(pid, signal.SIGKILL)

    with subprocess.Popen([*launcher, *program], stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout or []:
            run.weights += re.findall(r"weights (\w+)", line)
            if not (found := STEP_LINE.search(line)):
                continue
            step, ranks, pid = int(found[1]), int(found[3]), int(found[4])
            if step not in run.steps:
                run.steps[step] = (time.monotonic() - start, float(found[2]))
                whole_steps = whole_steps + 1 if ranks == RANKS else 0
            if victims and whole_steps > 3 and step < STEPS - 10 and rank_of(pid) == victims[0]:
                threading.Timer(chance.uniform(0, 4), kill, (pid, victims.pop(0))).start()
                whole_steps = -3
    if job.returncode != 0 or len(run.weights) != RANKS or len(set(run.weights)) != 1:
        sys.exit(f"the job ended with status {job.returncode} and the weights {run.weights}")
    return run


def main() -> None:
    chance = random.Random(1)
    victims = [0, *chance.sample([1, 2], 2), *chance.choices(range(RANKS), k=2)]
    runs = {"undisturbed": train([], chance), "ranks killed and replaced": train(victims, chance)}
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "allfold"})
    figure, axes = pyplot.subplots(figsize=(8, 3.6), layout="constrained")
    for name, run in runs.items():
        times, losses = zip(*run.steps.values(), strict=True)
        axes.plot(times, losses, marker=".", label=name)
        print(f"{name}: {times[-1]:.0f} s, last loss {losses[-1]}, {len(run.deaths)} deaths, {run.weights}")
        for moment, rank in run.deaths:
            axes.axvline(moment, color="grey", linestyle=":")
            axes.text(moment, 1.01, f"rank {rank}", ha="center", transform=axes.get_xaxis_transform())
    calm, disturbed = (run.steps for run in runs.values())
    print(f"a step's losses differ by at most {max(abs(calm[n][1] - disturbed[n][1]) for n in calm):.4f}")
    axes.set(xlabel="seconds", ylabel="loss")
    axes.legend()
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else ROOT / "benchmarks/results/elastic.svg")


if __name__ == "__main__":
    main()
