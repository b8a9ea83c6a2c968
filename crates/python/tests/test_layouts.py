"""Arrays that are strided, in another order, complex or made of structs, against their plain copies."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

import allfold
from ranks import on_threads
from test_arrays import OnlyDLPack
from test_collectives import SIZE, on_every_rank

VIEWS: list[Callable[[NDArray[Any]], NDArray[Any]]] = [
    lambda grid: grid[:, 1, 0],
    lambda grid: grid[:, 1],
    lambda grid: grid.T,
    lambda grid: grid[::-1, 1:, ::-2],
    lambda grid: grid[1:4, :, 2:3].transpose(1, 0, 2),
    lambda grid: grid[2],
    lambda grid: grid[1, 2, 3, ...],
    lambda grid: grid[:0, ::2],
]
TYPES = ["u1", ">i2", "f4", ">f4", ">f8", "c8", "c16", ">c16"]
PARTICLE = np.dtype([("position", "f8", 3), ("Order", "i4"), ("name", "U3")])


def grid(rank: int, dtype: str) -> NDArray[Any]:
    real, imaginary = np.random.default_rng(rank).integers(0, 80, (2, 6, 3, 4))
    return (real + 1j * imaginary if "c" in dtype else real).astype(dtype)


def particles(rank: int, count: int) -> NDArray[Any]:
    return np.array([((rank, at, 0.5), -at, f"{rank}é{at}") for at in range(count)], PARTICLE)


@on_every_rank
def test_a_sum_changes_just_the_view(calls: Any, rank: int) -> None:
    for dtype in TYPES:
        for view in VIEWS:
            whole, expected = grid(rank, dtype), grid(rank, dtype)
            view(expected)[...] = sum(view(grid(other, dtype)) for other in range(SIZE))
            # The ranks' arrays differ in everything but their values.
            plain = view(whole).astype(whole.dtype.newbyteorder("="), order="C")
            lent = OnlyDLPack(view(whole)) if whole.dtype.isnative else view(whole)
            calls.all_reduce([view(whole), lent, plain][rank])
            assert_array_equal(plain if rank == 2 else whole, view(expected) if rank == 2 else expected)


@on_every_rank
def test_inputs_and_outputs_of_any_layout(calls: Any, rank: int) -> None:
    matrix, out = np.asfortranarray(grid(rank, "f8")[0]), np.zeros((SIZE, 3, 8), ">f8")
    calls.all_gather(matrix, out=out[..., ::2])
    assert_array_equal(out[..., ::2], [grid(other, "f8")[0] for other in range(SIZE)])
    assert not out[..., 1::2].any()
    calls.all_reduce(matrix, "max", out=matrix)
    assert_array_equal(matrix, out[..., ::2].max(axis=0))
    calls.all_reduce(np.broadcast_to(1.5, (3, 4)), out=matrix)
    calls.broadcast(matrix[1], 1)
    assert (matrix == 4.5).all()
    pairs = np.array([[rank % 2, 9], [7, 9]])
    indices, rows = calls.all_reduce_sparse(pairs[:, 0], np.full((4, 2), 1j)[::2])
    assert (np.asarray(indices).tolist(), np.asarray(rows).tolist()) == (
        [0, 1, 7],
        [[2j] * 2, [1j] * 2, [3j] * 2],
    )


@on_every_rank
def test_counts_of_complex_numbers(calls: Any, rank: int) -> None:
    own = np.zeros(rank, complex)
    calls.reduce_scatter(np.array([1, 2j, 3 + 4j]) * rank, "avg", out=own, counts=[0, 1, 2])
    blocks, offsets = calls.all_gather_new(own)
    assert (blocks.dtype, offsets) == ("complex128", [0, 0, 1, 3])
    assert np.asarray(blocks).tolist() == np.from_dlpack(blocks).tolist() == [1, 2j, 3 + 4j]


@on_every_rank
def test_structs_and_strings_are_moved(calls: Any, rank: int) -> None:
    array = particles(rank, 4)
    calls.broadcast(array["name"], 1)
    assert array["name"].tolist() == ["1é0", "1é1", "1é2", "1é3"]
    assert (array["position"][:, 0] == rank).all()
    calls.broadcast(array, 2)
    assert_array_equal(array["position"], particles(2, 4)["position"])
    calls.all_gather(particles(rank, 1), out=array[:3])
    assert_array_equal(array[:3], [particles(other, 1)[0] for other in range(SIZE)])

    blocks, offsets = calls.all_gather_new(particles(rank, rank))
    assert offsets == [0, 0, 1, 3]
    assert_array_equal(np.asarray(blocks), np.concatenate([particles(1, 1), particles(2, 2)]), strict=True)
    assert not np.shares_memory(np.array(blocks), np.asarray(blocks))
    words = calls.broadcast_new(np.array([b"ab", b"cdefg"] if rank == 0 else [], "S5"))
    assert np.asarray(words).tolist() == [b"ab", b"cdefg"]


def test_a_halo_exchange_of_columns() -> None:
    def body(world: allfold.Communicator) -> None:
        left, right = (world.rank - 1) % SIZE, (world.rank + 1) % SIZE
        batched, apart = (np.full((3_000, 4), world.rank) * [1, 10, 100, 1] for _ in range(2))
        world.batch(
            [(batched[:, 1], left, 0), (batched[:, 2], right, 1)],
            [(batched[:, 3], right, 0), (batched[:, 0], left, 1)],
        )
        calls = world.non_blocking
        works = [calls.receive(apart[:, 3], right, 0), calls.receive(apart[:, 0], left, 1)]
        works += [calls.send(apart[:, 1], left, 0), calls.send(apart[:, 2], right, 1)]
        for work in works:
            work.wait()
        for result in (batched, apart):
            assert (result == [100 * left, 10 * world.rank, 100 * world.rank, 10 * right]).all()

    on_threads(SIZE, body)


def test_a_copy_is_not_sent_of_an_array_that_is_still_being_reduced() -> None:
    first, second = allfold.Communicator.local(2, timeout=30)
    matrix = np.ones((2, 3), order="F")
    work = first.non_blocking.all_reduce(matrix)
    with pytest.raises(ValueError, match="overlaps an array of another call in flight"):
        first.non_blocking.send(matrix[1], 1)
    second.all_reduce(np.ones(6))
    work.wait()
    # A call that is dropped still brings its result back.
    first.non_blocking.all_reduce(matrix[1])
    second.all_reduce(other := np.ones(3))
    first.close()
    assert (matrix.tolist(), other.tolist()) == ([[2, 2, 2], [3, 3, 3]], [3, 3, 3])


def test_arrays_with_gaps_clash_wherever_they_meet() -> None:
    first, second = allfold.Communicator.local(2, timeout=30)
    grid = np.ones((4, 4))
    work = first.non_blocking.all_reduce(grid[:, 1])
    for crossing in (grid[::-1, 1], grid[2]):
        with pytest.raises(ValueError, match="overlaps an array of another call in flight"):
            first.non_blocking.send(crossing, 1)
    beside = first.non_blocking.all_reduce(grid[2, 2:])
    for count in (4, 2):
        second.all_reduce(np.ones(count))
    work.wait()
    beside.wait()
    assert grid.tolist() == [[1, 2, 1, 1], [1, 2, 1, 1], [1, 2, 2, 2], [1, 2, 1, 1]]


@on_every_rank
def test_an_input_may_lie_in_an_output_that_has_gaps(calls: Any, rank: int) -> None:
    rows = np.full((SIZE, 5), rank)[:, :3]
    calls.all_gather(rows[rank], out=rows)
    assert rows.tolist() == [[other] * 3 for other in range(SIZE)]


def test_a_view_of_some_fields_is_refused() -> None:
    (world,) = allfold.Communicator.local(1)
    with pytest.raises(TypeError, match="only some fields of a struct"):
        world.broadcast(np.zeros(2, "f8,f8,f8")[["f0", "f2"]])


def test_structs_that_differ_are_warned_of(capfd: pytest.CaptureFixture[str]) -> None:
    fields = [("mass", "f8"), ("count", "u8")]
    on_threads(2, lambda world: world.broadcast(np.zeros(1, fields[::-1] if world.rank else fields)))
    assert "passes [('mass', '<f8'), ('count', '<u8')] where" in capfd.readouterr().err
