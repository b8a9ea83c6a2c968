"""Elastic jobs, between real processes and in a world of one."""

import array
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import allfold
from ranks import TIMEOUT

TRAINER = """
import hashlib, os, pathlib, signal, sys, time
import allfold, numpy

folder, rank = pathlib.Path(sys.argv[1]), os.environ["RANK"]
is_first = not (folder / rank).exists()
(folder / rank).touch()
weights, state = numpy.full(100_000, os.getpid() * 1.0), numpy.zeros(2)
job = allfold.Elastic({"weights": weights, "state": state}, min_ranks=3)
for step in job.steps(40):
    with step as world:
        assert world.world_size == 3 and state[0] == step.number
        if is_first and step.number == 10 * int(rank) + 5:
            END
        gradient = numpy.full(100_000, world.rank + 1.0)
        world.all_reduce(gradient, "avg")
        state += [1, weights[0] if step.number == 0 else 0]
        weights += gradient
print(set((weights - state[1]).tolist()), state[0], is_first, hashlib.sha1(weights).hexdigest())
"""


@pytest.mark.parametrize(
    "end",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        "raise ValueError('a fault of this rank alone')",
        "world.non_blocking.receive(bytearray(1), (world.rank + 1) % 3); sys.exit(3)",
    ],
)
def test_every_rank_ends_once_and_is_restarted(tmp_path, end):
    script = TRAINER.replace("END", end)
    command = [sys.executable, "-m", "allfold", "run", "--restart", "-n", "3", "--", sys.executable]
    done = subprocess.run([*command, "-c", script, tmp_path], capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    results = [line[line.index("{") :] for line in done.stdout.splitlines()]
    assert len(results) == 3 and len(set(results)) == 1, done.stdout
    assert results[0].startswith("{80.0} 40.0 False")


class DictStore(dict):
    set = dict.__setitem__


def join_late(make_state, train, first_steps=3):
    """Train alone, then with a newcomer, and return both states."""
    settings = {"store": DictStore(), "interface": "lo", "world_size": 1, "timeout": TIMEOUT}
    states, has_trained = [make_state(0), make_state(1)], threading.Event()

    def run(number):
        assert number == 0 or has_trained.wait(TIMEOUT)
        job = allfold.Elastic(states[number], 1, **settings)
        try:
            for step in job.steps(2**62):
                with step as world:
                    if step.number < first_steps:
                        train(states[number])
                    else:
                        has_trained.set()
                    world.barrier()
                if job.world.world_size == 2 or failed.is_set():
                    break
        except allfold.Error:
            failed.set()
            raise
        finally:
            job.close()

    failed = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    return states


def test_a_newcomer_gets_a_module_an_optimiser_and_a_scheduler():
    addresses = []

    def make_state(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(
            torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300)
        ).to(torch.bfloat16)
        model[2].weight = model[0].weight
        adam = torch.optim.NAdam(model.parameters(), lr=0.1)
        addresses.append(model[0].weight.data_ptr())
        return {"model": model, "adam": adam, "schedule": torch.optim.lr_scheduler.StepLR(adam, 1, 0.5)}

    def train(state):
        inputs = torch.linspace(-1, 1, 1200).reshape(4, 300).to(torch.bfloat16)
        state["adam"].zero_grad()
        state["model"](inputs).square().mean().backward()
        state["adam"].step()
        state["schedule"].step()

    first, late = join_late(make_state, train)
    assert late["adam"].param_groups[0]["lr"] == 0.1 / 8
    assert late["model"][2].weight.data_ptr() == addresses[1]
    train(first)
    train(late)
    torch.testing.assert_close(late["model"].state_dict(), first["model"].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(late["adam"].state_dict()["state"], first["adam"].state_dict()["state"])


class Loader:
    def __init__(self):
        self.seen = {"batches": [], "sizes": numpy.zeros(0)}

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_arrays_of_any_layout_are_filled_in_place():
    def make_state(seed):
        grid = numpy.arange(12.0).reshape(3, 4) + seed
        return {
            "column": grid[:, 1],
            "fortran": numpy.asfortranarray(grid) if seed else grid.copy(),
            "complex": grid * 1j,
            "scalar": numpy.array(seed + 5),
            "empty": numpy.zeros((0, 3)),
            "transposed": torch.tensor(grid).T,
            "parameter": torch.nn.Parameter(torch.tensor(grid)),
            "flag": torch.tensor(seed == 0),
            "plain": array.array("i", [seed, 7]),
            "bytes": bytearray([seed, 7]),
            "loader": Loader(),
        }

    def train(state):
        state["loader"].seen["batches"].append("a batch")
        state["loader"].seen["sizes"] = numpy.ones(5)

    _, late = join_late(make_state, train)
    seen, expected = late.pop("loader").seen, make_state(0)
    assert seen["batches"] == ["a batch"] * 3 and seen["sizes"].tolist() == [1] * 5
    for name, part in late.items():
        assert part == expected[name] if name == "bytes" else part.tolist() == expected[name].tolist(), name


class Average(Loader):
    def __init__(self, weights):
        self.seen = weights


def test_an_object_that_starts_with_another_parts_array_gets_its_own():
    def make_state(seed):
        weights = numpy.full(3, seed + 1.0)
        return {"average": Average(weights), "weights": weights}

    def train(state):
        state["average"].seen = state["average"].seen / 2

    _, late = join_late(make_state, train)
    assert (late["average"].seen.tolist(), late["weights"].tolist()) == ([1 / 8] * 3, [1] * 3)


def test_a_newcomer_with_other_state_is_told_the_difference():
    def make_state(seed):
        return {
            "model": torch.nn.Linear(2, 3 + seed),
            "ab"[seed]: numpy.zeros(1),
            "c": numpy.zeros(1, "fd"[seed]),
        }

    with pytest.raises(allfold.MismatchError) as raised:
        join_late(make_state, lambda _: None)
    for difference in [
        '"a" is missing here',
        'the job has no "b"',
        '"c" is float64[1] here but float32[1] in the job',
        '"model.weight" is float32[4, 2] here but float32[3, 2] in the job',
    ]:
        assert difference in str(raised.value)


def test_with_no_launcher_the_steps_just_run_and_a_later_loop_goes_on():
    job, numbers = allfold.Elastic({"weights": numpy.ones(2)}), []
    for count in [2, 2, 5]:
        for step in job.steps(count):
            with step as world:
                world.barrier()
                numbers.append(step.number)
    assert numbers == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("error", [ValueError("mine"), allfold.LostError("of another communicator")])
def test_only_this_jobs_losses_are_swallowed(error):
    with pytest.raises(type(error)):
        for step in allfold.Elastic({}).steps(2):
            with step:
                raise error


def test_misuse_is_named():
    with pytest.raises(allfold.InvalidArgumentError, match="with step as world"):
        list(allfold.Elastic({}).steps(2))
    with pytest.raises(allfold.ConfigError, match="nobody can join"):
        allfold.Elastic({}, min_ranks=2)
    with pytest.raises(allfold.InvalidArgumentError, match="at least 1"):
        allfold.Elastic({}, min_ranks=0)
    for part, words in [(3, "a int, must be an array"), (b"a", "read-only"), (numpy.array([{}]), "plain")]:
        with pytest.raises(TypeError, match=f"state 'step'.*{words}"):
            allfold.Elastic({"step": part})


def test_a_newcomers_memory_does_not_grow_with_the_state():
    script = textwrap.dedent("""
        import resource, allfold, numpy
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        weights = numpy.random.default_rng().random(32 << 20)
        before, job = peak(), allfold.Elastic({"weights": weights})
        list(job.steps(0))
        print(peak() - before < 48, weights[::1000].sum())
    """)
    command = [sys.executable, "-m", "allfold", "run", "-n", "3", "--", sys.executable, "-c", script]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=True).stdout
    results = [line.split()[-2:] for line in lines.splitlines()]
    assert results == [["True", results[0][1]]] * 3
