"""LightGBM over allfold, against LightGBM over its own sockets and on one machine."""

import contextlib
import signal
import socket
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import log_loss

import allfold
from ranks import on_threads, processes

COMMON = {"num_threads": 1, "verbose": -1, "deterministic": True, "force_row_wise": True, "num_leaves": 15}
VARIANTS: dict[str, dict[str, Any]] = {
    "data": {"tree_learner": "data"},
    "voting": {"tree_learner": "voting", "top_k": 10},
    "quantised": {"tree_learner": "data", "use_quantized_grad": True, "num_grad_quant_bins": 16},
}
# Sums of this many bins no longer fit 16 bits, so LightGBM's other reducer runs too.
WIDE = VARIANTS["quantised"] | {"num_grad_quant_bins": 120}


def train(features: Any, labels: Any, rounds: int, **parameters: Any) -> lightgbm.Booster:
    return lightgbm.train(COMMON | parameters, lightgbm.Dataset(features, labels), rounds)


def trees(model: lightgbm.Booster) -> Any:
    return model.dump_model()["tree_info"]


def free_ports() -> list[int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [first.getsockname()[1], second.getsockname()[1]]


@pytest.mark.filterwarnings("ignore:.*needed 32 bits")
@pytest.mark.parametrize("variant", [*VARIANTS.values(), WIDE], ids=[*VARIANTS, "wide"])
def test_two_ranks_grow_the_trees_that_sockets_do(variant: dict[str, Any]) -> None:
    features, labels = load_breast_cancer(return_X_y=True)
    ports = free_ports()

    def body(world: allfold.Communicator) -> tuple[Any, Any]:
        rows = features[world.rank :: 2], labels[world.rank :: 2]
        with allfold.lightgbm.network(world) as parallel:
            parameters = parallel | variant | {"objective": "binary"}
            ours = train(*rows, 10, **parameters)
        machines = ",".join(f"127.0.0.1:{port}" for port in ports)
        theirs = train(
            *rows, 10, **parameters, machines=machines, local_listen_port=ports[world.rank], time_out=1
        )
        theirs.free_network()
        return trees(ours), trees(theirs)

    for ours, theirs in on_threads(2, body):
        assert ours == theirs
        assert ours[0]["tree_structure"]["internal_count"] == len(labels)
        assert [tree["num_leaves"] > 3 for tree in ours] == [True] * 10


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 3, 5])
@pytest.mark.parametrize("variant", VARIANTS)
def test_more_ranks_are_as_accurate_as_one_machine(variant: str, size: int) -> None:
    features, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(digits))
    labels, training, held_out = digits % 2, order[:1300], order[1300:]

    def loss(rows: Any, **parameters: Any) -> float:
        model = train(features[rows], labels[rows], 30, objective="binary", **parameters)
        return float(log_loss(labels[held_out], model.predict(features[held_out])))

    def body(world: allfold.Communicator) -> float:
        with allfold.lightgbm.network(world) as parallel:
            return loss(training[world.rank :: size], **parallel | VARIANTS[variant])

    (together,) = set(on_threads(size, body))
    assert together < 1.1 * loss(training) < loss(training[::3])


def test_wide_quantised_histograms_are_a_warning() -> None:
    def body(world: allfold.Communicator) -> None:
        features = np.random.default_rng(world.rank).random((8192, 2))
        with allfold.lightgbm.network(world) as parallel:
            train(features, features[:, 0], 1, **parallel, use_quantized_grad=True, num_leaves=2)

    with pytest.warns(RuntimeWarning, match="needed 32 bits"):
        on_threads(2, body)


@pytest.mark.filterwarnings("error")
def test_a_sum_over_many_leaves_is_not_taken_for_a_wide_histogram() -> None:
    def body(world: allfold.Communicator) -> int:
        features = np.random.default_rng(world.rank).random((4096, 2))
        settings = {"objective": "l1", "num_leaves": 1024, "min_data_in_leaf": 1}
        with allfold.lightgbm.network(world) as parallel:
            model = train(features, np.sin(1000 * features.sum(1)), 1, **parallel, **settings)
        return int(trees(model)[0]["num_leaves"])

    assert on_threads(2, body) == [1024] * 2


def test_forgetting_the_parameters_is_a_warning() -> None:
    def body(world: allfold.Communicator) -> None:
        with allfold.lightgbm.network(world):
            train(np.eye(50), np.arange(50), 1)

    with pytest.warns(RuntimeWarning, match="num_machines"):
        on_threads(2, body)


def test_a_rank_that_fails_ends_the_training_and_spares_the_world() -> None:
    features, labels = load_breast_cancer(return_X_y=True)

    def body(world: allfold.Communicator) -> float:
        def fail(progress: Any) -> None:
            if world.rank == 1 and progress.iteration == 2:
                raise OSError("no room")

        kind = OSError if world.rank == 1 else allfold.AbortedError
        # Not even swallowing LightGBM's own error hides the failure.
        with (
            pytest.raises(kind, match="no room"),
            allfold.lightgbm.network(world) as parallel,
            contextlib.suppress(lightgbm.basic.LightGBMError),
        ):
            lightgbm.train(COMMON | parallel, lightgbm.Dataset(features, labels), 10, callbacks=[fail])
            pytest.fail("it gave a model")
        with allfold.lightgbm.network(world) as parallel:
            return train(features, labels, 2, **parallel).num_trees()

    assert on_threads(3, body) == [2, 2, 2]


TRAINING = """
    sys.modules["sklearn"] = None  # LightGBM would take seconds to import it
    import lightgbm, numpy
    world = join()
    features = numpy.random.default_rng(rank).random((500, 8))
    try:
        with allfold.lightgbm.network(world) as parallel:
            parameters = parallel | {{"num_threads": 1, "verbose": -1}}
            stop = lambda progress: progress.iteration == 3 and {stop}
            lightgbm.train(parameters, lightgbm.Dataset(features, features[:, 0]), 10, callbacks=[stop])
            print("it gave a model")
    except allfold.Error as error:
        print(type(error).__name__, error.ranks)
"""


def test_a_killed_rank_ends_the_training(tmp_path: Path) -> None:
    script = TRAINING.format(stop="rank == 1 and os.kill(os.getpid(), signal.SIGKILL)")
    with processes(3, tmp_path, script) as ranks:
        assert [ranks[rank].finish().splitlines()[-1] for rank in (0, 2)] == ["LostError [1]"] * 2


def test_ctrl_c_ends_a_training_that_waits(tmp_path: Path) -> None:
    interrupt = "(signal.signal(signal.SIGALRM, signal.default_int_handler), signal.alarm(1))"
    script = TRAINING.format(stop=f"(time.sleep(100) if rank == 1 else {interrupt})")
    with processes(2, tmp_path, script) as ranks:
        assert ranks[0].finish(-signal.SIGINT).endswith("KeyboardInterrupt")
