"""Every call, blocking and not, against NumPy."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

import allfold
from ranks import on_threads

SIZE = 3
COUNTS = [2, 0, 5]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "float32", "float64"]
FOLDS: dict[allfold.OpName, Any] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE: dict[allfold.OpName, Any] = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


def values(rank: int, count: int, dtype: str = "int32") -> NDArray[Any]:
    """Values that differ by rank and position. Floats are small enough for exact products."""
    low, high = (-8, 9) if dtype in FLOATS else (0, 2) if dtype == "bool" else (-(2**62), 2**62)
    return np.random.default_rng(rank).integers(low, high, count).astype(dtype)


def everyone(count: int, dtype: str = "int32") -> list[NDArray[Any]]:
    return [values(rank, count, dtype) for rank in range(SIZE)]


def total(count: int) -> NDArray[Any]:
    return functools.reduce(np.add, everyone(count))


def junk(count: int) -> NDArray[Any]:
    return np.full(count, -7, np.int32)


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


class Waiting:
    """The non-blocking calls, each waited for."""

    def __init__(self, world: allfold.Communicator) -> None:
        self.calls = world.non_blocking

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **keywords: getattr(self.calls, name)(*args, **keywords).wait()


def on_every_rank(body: Callable[[Any, int], None]) -> Callable[[bool], None]:
    @pytest.mark.parametrize("blocks", [True, False], ids=["blocking", "non-blocking"])
    def test(blocks: bool) -> None:
        on_threads(SIZE, lambda world: body(world if blocks else Waiting(world), world.rank))

    return test


@on_every_rank
def test_every_type_and_operation(calls: Any, rank: int) -> None:
    for dtype in [*INTEGERS, *FLOATS, "bool"]:
        for op, fold in (FOLDS if dtype in FLOATS else FOLDS | BITWISE).items():
            array = values(rank, 33, dtype)
            calls.all_reduce(array, op)
            assert_array_equal(array, functools.reduce(fold, everyone(33, dtype)), f"{op} of {dtype}")


@on_every_rank
def test_scaled_sums(calls: Any, rank: int) -> None:
    shares = everyone(9, "float32")
    array = shares[rank] * 3
    calls.all_reduce(array, "avg")
    assert_array_equal(array, sum(shares))
    factors: list[Any] = [
        rank + 1,
        np.float32(rank + 1),
        np.array([rank + 1], np.float32),
        np.array(rank + 1, "f"),
    ]
    for factor in factors:
        array = shares[rank].copy()
        calls.all_reduce(array, allfold.PremulSum(factor))
        assert_array_equal(array, shares[0] + 2 * shares[1] + 3 * shares[2])


@on_every_rank
def test_all_reduce(calls: Any, rank: int) -> None:
    for count in [0, 1, 300_001]:
        array, out = values(rank, count), junk(count)
        calls.all_reduce(frozen(array.copy()), out=out)
        calls.all_reduce(array, out=array[:])
        assert_array_equal(out, total(count))
        assert_array_equal(array, total(count))


@on_every_rank
def test_coalesced(calls: Any, rank: int) -> None:
    whole = values(rank, 50)
    parts = [whole[:7].copy(), whole[7:7], whole[7:20], whole[20:].reshape(5, 6)]
    calls.all_reduce_coalesced(parts)
    assert_array_equal(np.concatenate([part.ravel() for part in parts]), total(50))


@on_every_rank
def test_sparse(calls: Any, rank: int) -> None:
    given = [np.array(indices, np.int64) for indices in ([9, 2, 9], [], [4, 2])]
    rows = [values(other, len(given[other]) * 6).reshape(-1, 2, 3) for other in range(SIZE)]
    dense = np.zeros((10, 2, 3), np.int32)
    np.add.at(dense, np.concatenate(given), np.concatenate(rows))
    indices, sums = calls.all_reduce_sparse(given[rank], rows[rank])
    assert_array_equal(np.asarray(indices), np.array([2, 4, 9]), strict=True)
    assert_array_equal(np.asarray(sums), dense[[2, 4, 9]], strict=True)
    _, flat = calls.all_reduce_sparse(given[rank], rows[rank].ravel(), row_len=6)
    assert_array_equal(np.from_dlpack(flat), dense[[2, 4, 9]].reshape(3, 6), strict=True)


@on_every_rank
def test_reduce(calls: Any, rank: int) -> None:
    array, out = values(rank, 5), junk(5)
    calls.reduce(frozen(array.copy()), "sum", 1, out=out)
    calls.reduce(array, root=1)
    assert_array_equal(out, total(5) if rank == 1 else junk(5))
    assert_array_equal(array, total(5) if rank == 1 else values(rank, 5))


@on_every_rank
def test_reduce_scatter(calls: Any, rank: int) -> None:
    for counts, lens in [(None, [4] * SIZE), (COUNTS, COUNTS)]:
        own, count = slice(sum(lens[:rank]), sum(lens[: rank + 1])), sum(lens)
        expected, out = values(rank, count), junk(lens[rank])
        in_place, nested = expected.copy(), expected.copy()
        calls.reduce_scatter(frozen(expected.copy()), out=out, counts=counts)
        calls.reduce_scatter(in_place, counts=counts)
        calls.reduce_scatter(nested, out=nested[own], counts=counts)
        expected[own] = total(count)[own]
        assert_array_equal(out, expected[own])
        assert_array_equal([in_place, nested], [expected, expected])


@on_every_rank
def test_broadcast(calls: Any, rank: int) -> None:
    array, out = values(rank, 5), junk(5)
    calls.broadcast(frozen(array.copy()), 2, out=out)
    calls.broadcast(array, 2)
    assert_array_equal([array, out], [values(2, 5)] * 2)


@on_every_rank
def test_all_gather(calls: Any, rank: int) -> None:
    for counts, lens in [(None, [4] * SIZE), (COUNTS, COUNTS)]:
        own = slice(sum(lens[:rank]), sum(lens[: rank + 1]))
        expected = np.concatenate([values(other, lens[other]) for other in range(SIZE)])
        out, in_place, nested = (junk(sum(lens)) for _ in range(3))
        in_place[own] = nested[own] = expected[own]
        calls.all_gather(frozen(expected[own]), out=out, counts=counts)
        calls.all_gather(in_place, counts=counts)
        calls.all_gather(nested[own], out=nested, counts=counts)
        assert_array_equal([out, in_place, nested], [expected] * 3)
    blocks, offsets = calls.all_gather_new(values(rank, COUNTS[rank]))
    assert_array_equal(np.asarray(blocks), expected, strict=True)
    assert offsets == [0, 2, 2, 7]


@on_every_rank
def test_gather(calls: Any, rank: int) -> None:
    out, nested = junk(12).reshape(SIZE, 4), junk(12).reshape(SIZE, 4)
    nested[rank] = values(rank, 4)
    calls.gather(frozen(values(rank, 4)), 1, out=out if rank == 1 else None)
    calls.gather(nested[rank], 1, out=nested)
    if rank == 1:
        assert_array_equal([out, nested], [everyone(4)] * 2)


@on_every_rank
def test_scatter(calls: Any, rank: int) -> None:
    blocks, out = values(9, 12).reshape(SIZE, 4), junk(4)
    calls.scatter(frozen(blocks.copy()) if rank == 1 else None, 1, out=out)
    in_place = blocks.copy() if rank == 1 else junk(4)
    calls.scatter(in_place, 1)
    assert_array_equal(out, blocks[rank])
    assert_array_equal(in_place, blocks if rank == 1 else blocks[rank])


@on_every_rank
def test_all_to_all(calls: Any, rank: int) -> None:
    array, out = values(rank, 12), junk(12)
    calls.all_to_all(frozen(array.copy()), out=out)
    calls.all_to_all(array)
    assert_array_equal([array, out], [np.reshape(everyone(12), (SIZE, SIZE, 4))[:, rank].ravel()] * 2)

    own, out = slice(sum(COUNTS[:rank]), sum(COUNTS[: rank + 1])), junk(SIZE * COUNTS[rank])
    expected = np.concatenate([theirs[own] for theirs in everyone(7)])
    calls.all_to_all(values(rank, 7), out=out, send_counts=COUNTS, receive_counts=[COUNTS[rank]] * SIZE)
    blocks, offsets = calls.all_to_all_new(values(rank, 7), COUNTS)
    assert_array_equal([out, np.asarray(blocks)], [expected] * 2)
    assert offsets == [COUNTS[rank] * sender for sender in range(SIZE + 1)]


@on_every_rank
def test_messages(calls: Any, rank: int) -> None:
    array = junk(4)
    if rank == 0:
        for tag, source, sender in [(7, 2, 2), (5, None, 1), (5 << 40, None, 2)]:
            assert calls.receive(array, source, tag) == sender
            assert_array_equal(array, values(tag, 4))
    for tag in [[], [5], [5 << 40, 7]][rank]:
        calls.send(frozen(values(tag, 4)), 0, tag)

    array, before = junk(100_000), (rank - 1) % SIZE
    calls.batch([(values(rank, 100_000), (rank + 1) % SIZE, 1)], [(array, before, 1)])
    calls.barrier()
    assert_array_equal(array, values(before, 100_000))


def test_options_reach_the_call() -> None:
    def body(world: allfold.Communicator) -> None:
        stats = world.options(algorithm="ring").options(timeout=60).all_reduce(np.zeros(300, np.float32))
        assert (stats.algorithm, stats.steps, stats.bytes_sent, stats.bytes_received) == (
            "ring",
            4,
            1600,
            1600,
        )

        array = np.full(100_000, [1e8, 1, -1e8][world.rank], np.float32)
        world.options(reproducible=True).all_reduce(array)
        assert not array.any()

        # bfloat16 is the upper half of float32.
        bits = np.array([[256, 1, 1][world.rank]], np.float32).view(np.uint32) >> 16
        bits = bits.astype(np.uint16)
        world.options(dtype="bfloat16", reproducible=True).all_reduce(bits)
        assert (bits.astype(np.uint32) << 16).view(np.float32) == 258

    on_threads(SIZE, body)


def test_groups() -> None:
    def body(world: allfold.Communicator) -> tuple[object, ...] | None:
        array = np.array([2**world.rank])
        if world.rank in (0, 3):
            world.group("ends", [3, 0]).broadcast(array, 0)
        part = world.split("part", None if world.rank == 1 else 0, key=10 - world.rank)
        if part is None:
            return None
        part.all_reduce(array)
        return part.name, part.rank, part.world_size, part.global_ranks, array[0]

    part = [("part", rank, 3, [3, 2, 0], 20) for rank in range(3)]
    assert on_threads(4, body) == [part[2], None, part[1], part[0]]


@on_every_rank
def test_scans(calls: Any, rank: int) -> None:
    for count in [0, 5, 100_001]:
        prefixes = np.cumsum(everyone(count), axis=0, dtype=np.int32)
        array, before, out = values(rank, count), values(rank, count), junk(count)
        calls.scan(frozen(array.copy()), exclusive=True, out=out)
        calls.scan(before, exclusive=True)
        calls.scan(array)
        assert_array_equal(array, prefixes[rank])
        assert_array_equal(out, prefixes[rank - 1] if rank else junk(count))
        assert_array_equal(before, prefixes[max(rank - 1, 0)])
        calls.scan(values(rank, count), "max", out=out)
        assert_array_equal(out, np.maximum.accumulate(everyone(count))[rank])


@on_every_rank
def test_gather_and_scatter_with_counts(calls: Any, rank: int) -> None:
    blocks = [values(other, count) for other, count in enumerate(COUNTS)]
    whole, own = junk(sum(COUNTS)), junk(COUNTS[rank])
    calls.gather(blocks[rank], 2, out=whole, counts=COUNTS)
    assert_array_equal(whole, np.concatenate(blocks) if rank == 2 else junk(sum(COUNTS)))
    calls.scatter(whole if rank == 2 else None, 2, out=own, counts=COUNTS)
    assert_array_equal(own, blocks[rank])

    array = np.concatenate([own, junk(5)]) if rank == 0 else own
    calls.gather(array, counts=COUNTS)
    assert_array_equal(array, np.concatenate(blocks) if rank == 0 else blocks[rank])
    array[:] = -array if rank == 0 else 0
    calls.scatter(array, counts=COUNTS)
    assert_array_equal(array[: COUNTS[rank]], -blocks[rank])


@on_every_rank
def test_lengths_that_only_the_sender_knows(calls: Any, rank: int) -> None:
    for count in [0, 3, 50_000]:
        result = calls.broadcast_new([np.empty(0, "int32"), frozen(values(1, count)), "int32"][rank], 1)
        assert_array_equal(np.asarray(result), values(1, count), strict=True)
        if rank == 2:
            for like, source in [("int32", 1), (junk(1), None)]:
                result, sender = calls.receive_new(like, source, count)
                assert sender == (source or 0)
                assert_array_equal(np.asarray(result), values(sender, count + sender), strict=True)
        else:
            calls.send(values(rank, count + rank), 2, count)
    blocks, offsets = calls.gather_new(values(rank, COUNTS[rank]), 1)
    assert offsets == ([0, 2, 2, 7] if rank == 1 else [0] * 4)
    assert_array_equal(np.asarray(blocks), [*values(0, 2), *values(2, 5)] if rank == 1 else [])


@on_every_rank
def test_extremes_with_their_locations(calls: Any, rank: int) -> None:
    shares = np.stack(everyone(200, "float32"))
    for op, find in [("min", np.argmin), ("max", np.argmax)]:
        array, owners = shares[rank].copy(), np.full(200, rank)
        calls.all_reduce_loc(array, owners, op)
        assert_array_equal(owners, find(shares, axis=0))
        assert_array_equal(array, shares[owners, np.arange(200)])
    calls.all_reduce_loc(array[:0], owners[:0], "min")
    assert calls.all_reduce_value([0.5, 2.5, 2.5][rank], "max", location=np.int64(70 - rank)) == (2.5, 68)


@on_every_rank
def test_a_number_goes_in_and_one_of_its_type_comes_out(calls: Any, rank: int) -> None:
    for number in [1.5, -(2**40), 1 + 2j, np.float64(1.5), np.float16(1.5), np.uint8(5), np.complex64(2j)]:
        total = calls.all_reduce_value(number)
        assert (total, isinstance(total, type(number))) == (3 * number, True)
    assert calls.all_reduce_value(rank == 1, "bor") is True
    assert calls.all_reduce_value(rank == 1, "min") is False
    assert [calls.all_reduce_value(float(rank), op) for op in ["SUM", "mean", "Max"]] == [3, 1, 2]
    assert calls.scan_value(rank + 2, "product") == [2, 6, 24][rank]
    assert calls.scan_value(rank + 2, exclusive=True) == [None, 2, 5][rank]


@on_every_rank
def test_objects(calls: Any, rank: int) -> None:
    objects = [None, {"rate": 0.1, "files": ["a", "b"]}, ("x" * 100_000, range(3))]
    for root in range(SIZE):
        assert calls.broadcast_object(objects[rank], root) == objects[root]
        assert calls.gather_object(objects[rank], root) == (objects if rank == root else None)
    assert calls.all_gather_object(objects[rank]) == objects
    grid = calls.broadcast_object(np.eye(2)) if rank == 0 else calls.broadcast_object()
    grid += 1
    assert grid.tolist() == [[2, 1], [1, 2]]


def test_values_are_not_read_as_another_type() -> None:
    def body(world: allfold.Communicator) -> tuple[float, list[str]]:
        calls = world.options(dtype="int16")
        return calls.all_reduce_value(1.5), calls.all_gather_object("odd")

    assert on_threads(2, body) == [(3.0, ["odd", "odd"])] * 2


def test_an_object_that_cannot_be_unpickled_raises_and_the_group_goes_on() -> None:
    class Broken:
        def __reduce__(self) -> tuple[Any, ...]:
            return int, ("no number",)

    def body(world: allfold.Communicator) -> None:
        for call in (world.broadcast_object, Waiting(world).broadcast_object):
            with pytest.raises(ValueError, match="no number"):
                call(Broken())
        world.barrier()

    on_threads(2, body)


def test_the_profile_keyword_names_the_rules_to_plan_by(tmp_path: Path) -> None:
    profile = tmp_path / "mine.profile"
    with pytest.raises(allfold.ConfigError, match=profile.name):
        allfold.Communicator(rank=0, world_size=1, profile=profile)
    profile.write_text("version = 1\n[all-reduce]\nfrom 0 = circulant\n[end]\n")
    with allfold.Communicator(rank=0, world_size=1, profile=profile) as world:
        assert world.all_reduce(np.ones(1)).algorithm == "circulant"
