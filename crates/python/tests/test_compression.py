"""`options(compress=...)`. The Rust suites hold it to its bound."""

import numpy as np
import pytest

import allfold
from ranks import on_threads, processes

SCRIPT = """
import numpy as np

world = join(transport="tls")
shares = [np.random.default_rng(each).standard_normal(3 * 1280, np.float32) for each in range(3)]
exact = np.sum(shares, 0, np.float64)
for codec, ratio in [(" INT8", 132 / 512), ("bf16", 1 / 2)]:
    calls, total = world.options(compress=codec), shares[rank].copy()
    assert calls.all_reduce(total).bytes_sent == total.nbytes * 4 / 3 * ratio
    assert 1e-4 < abs(total - exact).max() < 0.1
    assert len(set(world.all_gather_object(total.tobytes()))) == 1

    own = np.empty(1280, np.float32)
    calls.non_blocking.reduce_scatter(shares[rank], "avg", out=own).wait()
    assert 1e-5 < abs(own - exact.reshape(3, -1)[rank] / 3).max() < 0.03

    # Options that are set later keep the feedback.
    calls = calls.options(feedback=allfold.ErrorFeedback()).options(label="gradients")
    totals = np.tile(shares[rank], (100, 1))
    for total in totals:
        calls.all_reduce(total)
    assert abs(totals.sum(0, np.float64) - 100 * exact).max() < 0.1
print("right")
"""


def test_sums_are_close_and_alike_and_send_fewer_bytes(tmp_path):
    with processes(3, tmp_path, SCRIPT) as ranks:
        assert [rank.finish() for rank in ranks] == ["right"] * 3


def test_what_cannot_be_compressed_is_refused():
    def body(world):
        calls, values = world.options(compress="int8"), np.ones(4, np.float32)
        for words, call in [
            ("bf16 and int8", lambda: world.options(compress="fp8")),
            ("needs `compress`", lambda: world.options(feedback=allfold.ErrorFeedback())),
            ("not i64", lambda: calls.all_reduce(np.ones(4, np.int64))),
            ("not max", lambda: calls.all_reduce(values, "max")),
            ("not this call", lambda: calls.broadcast(values, 0)),
            ("reproducible mode", lambda: calls.options(reproducible=True).all_reduce(values)),
        ]:
            with pytest.raises(allfold.InvalidArgumentError, match=words):
                call()
        calls.all_reduce(values)
        return values.tolist()

    assert on_threads(2, body) == [[2.0] * 4] * 2
