"""What the calls take as arrays, and what they refuse."""

import array
import ctypes
import gc
import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

import allfold
from allfold._native import RawBuffer
from ranks import on_threads


class OnlyDLPack:
    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.array.__dlpack__(**keywords)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream: int | None = None) -> Any:  # type: ignore[override]
        return self.array.__dlpack__()


class DescribedDLPack(OldDLPack):
    """Says only through an array interface whether it may be written."""

    def __init__(self, interface: str, is_read_only: bool) -> None:
        super().__init__(np.ones(2))
        setattr(self, interface, {"data": (self.array.ctypes.data, is_read_only)})


@pytest.fixture
def alone() -> Iterator[allfold.Communicator]:
    with allfold.Communicator.local(1)[0] as world:
        yield world


def misaligned(values: NDArray[Any]) -> NDArray[Any]:
    return np.frombuffer(bytearray(b"\0" + values.tobytes()), values.dtype, offset=1)


def mapped(values: NDArray[Any]) -> memoryview:
    memory = mmap.mmap(-1, values.nbytes)
    memory.write(values.tobytes())
    return memoryview(memory).cast("i")


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: array.array("i", values),
        lambda values: (ctypes.c_int32 * 6)(*values),
        lambda values: values.reshape(1, 2, 3),
        lambda values: bytearray(values.astype(np.uint8)),
        misaligned,
        mapped,
    ],
)
def test_buffers_are_reduced_in_place(convert: Callable[[NDArray[Any]], Any]) -> None:
    def body(world: allfold.Communicator) -> None:
        buffer = convert(np.arange(6, dtype=np.int32) + 10 * world.rank)
        world.all_reduce(buffer)
        assert_array_equal(np.asarray(buffer).ravel(), [10, 12, 14, 16, 18, 20])

    on_threads(2, body)


@pytest.mark.parametrize(
    "wrap",
    [OnlyDLPack, OldDLPack, lambda values: RawBuffer(values.ctypes.data, values.size, "int16", values)],
)
def test_other_arrays_are_reduced_in_place(wrap: Callable[[NDArray[Any]], allfold.ArrayLike]) -> None:
    def body(world: allfold.Communicator) -> None:
        whole = np.arange(8, dtype=np.int16).reshape(4, 2) * (world.rank + 1)
        part = whole[1:3]
        references = sys.getrefcount(part)
        world.all_reduce(wrap(part))
        world.non_blocking.all_reduce(wrap(part), "max").wait()
        assert_array_equal(
            whole.ravel(), [0, world.rank + 1, 6, 9, 12, 15, *np.array([6, 7]) * (world.rank + 1)]
        )
        assert sys.getrefcount(part) == references

    on_threads(2, body)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_an_array_with_no_axes(wrap: Callable[[NDArray[Any]], allfold.ArrayLike]) -> None:
    def body(world: allfold.Communicator) -> float:
        scalar = np.array(world.rank + 0.5)
        world.all_reduce(wrap(scalar))
        return float(scalar)

    assert on_threads(2, body) == [2.0, 2.0]


def test_an_immutable_array_with_unversioned_dlpack_is_only_read(alone: allfold.Communicator) -> None:
    interfaces = ["__array_interface__", "__cuda_array_interface__"]
    arrow = type("DoubleArray", (OldDLPack,), {"__module__": "pyarrow.lib"})(np.ones(2))
    for immutable in [arrow, *(DescribedDLPack(interface, True) for interface in interfaces)]:
        with pytest.raises(ValueError, match="`array` is read-only"):
            alone.all_reduce(immutable, allfold.PremulSum(3))
        alone.all_reduce(immutable, allfold.PremulSum(3), out=(out := np.zeros(2)))
        assert (immutable.array.tolist(), out.tolist()) == ([1, 1], [3, 3])
    for mutable in (DescribedDLPack(interface, False) for interface in interfaces):
        alone.all_reduce(mutable, allfold.PremulSum(3))
        assert mutable.array.tolist() == [3, 3]


def test_torch_tensors() -> None:
    torch = pytest.importorskip("torch")

    def body(world: allfold.Communicator) -> None:
        tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3) + world.rank
        world.all_reduce(tensor[1])
        assert tensor.tolist() == [[world.rank, world.rank + 1, world.rank + 2], [7, 9, 11]]
        gathered = world.all_gather_new(tensor[:, 0][:1])[0]
        assert torch.equal(torch.from_dlpack(gathered), torch.tensor([0, 1], dtype=torch.bfloat16))
        with pytest.raises(BufferError, match="bfloat16 in host memory needs `from_dlpack`"):
            np.asarray(gathered)
        world.all_reduce(tensor[:, 2])
        assert tensor.tolist() == [[world.rank, world.rank + 1, 5], [7, 9, 22]]
        waves = torch.tensor([1 + 2j, 3j])
        world.all_reduce(waves)
        assert torch.from_dlpack(world.all_gather_new(waves)[0]).tolist() == [2 + 4j, 6j] * 2
        with pytest.raises(TypeError, match="conjugate bit"):
            world.all_reduce(waves.conj())
        with pytest.raises(TypeError, match="negative bit"):
            world.all_reduce(waves.conj().imag)
        with pytest.raises(ValueError, match="the elements of `array` share memory"):
            world.all_reduce(torch.ones(1).expand(3))
        with pytest.raises(TypeError, match="layout"):
            world.all_reduce(torch.ones(2).to_sparse())
        with pytest.raises(TypeError, match=r"a Tensor, cannot lend its memory: .*detach"):
            world.all_reduce(torch.ones(2, requires_grad=True))

    on_threads(2, body)


def test_cuda_tensors() -> None:
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")

    def body(world: allfold.Communicator) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.arange(1 << 20, device="cuda") * (world.rank + 1)
            world.all_reduce(tensor)
            world.non_blocking.all_reduce(tensor).wait()
            assert torch.equal(tensor, torch.arange(1 << 20, device="cuda") * 6)
            gathered = torch.from_dlpack(world.all_gather_new(tensor[1 : 2 + world.rank])[0])
            assert gathered.is_cuda
            assert gathered.tolist() == [6, 6, 12]

    on_threads(2, body)


def test_a_gpu_that_is_not_there_is_an_error(alone: allfold.Communicator) -> None:
    with pytest.raises(allfold.Error, match="CUDA"):
        alone.all_reduce(RawBuffer(0, 0, "float32", None, 999))
    alone.barrier()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64", "float16", "float64", "bool"])
def test_a_result_is_shared_and_outlives_its_array(alone: allfold.Communicator, dtype: str) -> None:
    values = np.arange(5).astype(dtype)
    result, _ = alone.all_gather_new(values)
    assert (result.shape, result.dtype) == ((5,), dtype)
    views = [np.asarray(result), np.from_dlpack(result), np.from_dlpack(OldDLPack(result))]
    result.__dlpack__()
    del result
    gc.collect()
    for view in views:
        assert_array_equal(view, values, strict=True)
        assert np.shares_memory(view, views[0])
    assert np.asarray(alone.all_gather_new(values[:0])[0]).shape == (0,)


def read_only() -> NDArray[Any]:
    return np.frombuffer(bytes(32))


shared = np.zeros(8)
REFUSALS: list[tuple[Callable[[Any], object], type[Exception], str]] = [
    (lambda on: on.all_reduce(read_only()), ValueError, "all_reduce: `array` is read-only"),
    (lambda on: on.all_reduce(OnlyDLPack(read_only())), ValueError, "`array` is read-only"),
    (lambda on: on.all_reduce(np.float32(1)), ValueError, "`array` is read-only"),
    (lambda on: on.all_gather(shared[:2], out=read_only()), ValueError, "`out` is read-only"),
    (lambda on: on.receive(b"abc"), ValueError, "receive: `array` is read-only"),
    (lambda on: on.all_reduce(read_only()[::2]), ValueError, "`array` is read-only"),
    (lambda on: on.all_reduce_coalesced([shared[::2], shared[::2]]), ValueError, "overlaps"),
    (lambda on: on.all_reduce_coalesced([shared[::-1], shared[2:3]]), ValueError, "overlaps"),
    (lambda on: on.all_reduce([1.0]), TypeError, "buffer protocol or DLPack, not list"),
    (lambda on: on.all_reduce(np.array([None])), TypeError, "holds Python objects"),
    (lambda on: on.options(dtype="uint8").broadcast(np.array([None])), TypeError, "holds Python objects"),
    (lambda on: on.broadcast(np.zeros(1, [("a", "i4"), ("b", "O")])), TypeError, "holds Python objects"),
    (lambda on: on.all_reduce(np.zeros(2, complex), "max"), ValueError, "complex numbers have no max"),
    (lambda on: on.all_reduce(OnlyDLPack(np.zeros(2, complex)), "prod"), ValueError, "have no prod"),
    (lambda on: on.reduce_scatter(np.zeros(3, complex)), ValueError, "3 elements, which is no multiple"),
    (lambda on: on.all_reduce(np.array(["a"])), TypeError, "<U1 can be moved but not reduced"),
    (lambda on: on.broadcast(np.zeros(1, "S20000")), ValueError, "an element has 1 to 16384 bytes"),
    (lambda on: on.all_reduce_value("1"), TypeError, "a float or one of NumPy's numbers, not str"),
    (lambda on: on.all_reduce_value(2**63), OverflowError, "int64"),
    (lambda on: on.all_reduce_value(1.0, location=3), ValueError, "min or max, not sum"),
    (lambda on: on.all_reduce_loc(shared, np.zeros(8), "min"), TypeError, "must hold int64"),
    (lambda on: on.all_reduce_loc(shared, np.zeros(7, int), "min"), ValueError, "7 locations for 8"),
    (lambda on: on.all_reduce_loc(shared, misaligned(np.zeros(8, int)), "min"), ValueError, "aligned"),
    (lambda on: on.all_reduce_loc(shared, shared.view(int), "min"), ValueError, "overlaps"),
    (lambda on: on.scan(shared, "avg"), ValueError, "a scan has no avg"),
    (lambda on: on.receive_new("real"), ValueError, 'unknown dtype "real"'),
    (lambda on: on.broadcast_object(sys), TypeError, "cannot pickle"),
    (lambda on: on.all_reduce(np.zeros(2, "datetime64[s]")), TypeError, "cannot lend its memory"),
    (lambda on: on.all_reduce(shared, out=np.zeros(8, int)), TypeError, "int64, but `array` holds float64"),
    (lambda on: on.all_reduce_coalesced([shared, bytearray(1)]), TypeError, r"`arrays\[1\]` holds uint8"),
    (lambda on: on.all_reduce(shared, out=np.zeros(7)), ValueError, "has 7 elements but needs 8"),
    (lambda on: on.all_gather(shared, out=np.zeros(8)), ValueError, "has 8 elements but needs 16"),
    (lambda on: on.reduce_scatter(shared[:7]), ValueError, "no multiple of the 2 ranks"),
    (lambda on: on.all_gather(shared, counts=[8]), ValueError, "1 counts for 2 ranks"),
    (lambda on: on.all_to_all(shared, send_counts=[4, 4]), ValueError, "`receive_counts` and `out`"),
    (lambda on: on.all_reduce(shared[:4], out=shared[1:5]), ValueError, "`out` overlaps `array`"),
    (lambda on: on.all_reduce(shared[1:5], out=shared[:4]), ValueError, "`array` overlaps `out`"),
    (lambda on: on.all_gather(shared[4:], out=shared), ValueError, "overlaps"),
    (lambda on: on.all_gather(shared[:3], out=shared), ValueError, "overlaps"),
    (lambda on: on.reduce_scatter(shared, out=shared[2:6]), ValueError, "overlaps"),
    (lambda on: on.all_reduce_coalesced([shared[:3], np.zeros(1), shared[2:]]), ValueError, "overlaps"),
    (
        lambda on: on.batch([(shared, 1, 0), (shared[1:2], 1, 0)], [(shared[7:], 1, 0)]),
        ValueError,
        "overlaps",
    ),
    (lambda on: on.all_reduce(shared, allfold.PremulSum(shared[7:])), ValueError, "`factor` overlaps"),
    (lambda on: on.all_reduce(shared, "median"), ValueError, 'unknown operation "median"'),
    (lambda on: on.all_reduce(shared, sum), TypeError, "`op` must be a name"),
    (lambda on: on.all_reduce(shared, "bor"), ValueError, "bor needs an integer type"),
    (lambda on: on.all_reduce(np.zeros(1, int), "avg"), ValueError, "avg needs a float type"),
    (lambda on: on.broadcast(shared, 2), ValueError, "root 2 is not in a group of 2"),
    (lambda on: on.scatter(None), ValueError, "the root needs `array`"),
    (lambda on: on.send(shared, 2), ValueError, "rank 2 is not in a group of 2"),
    (lambda on: on.barrier(timeout=-1), ValueError, "`timeout` is a number of seconds"),
    (lambda on: on.options(algorithm="quick"), ValueError, "quick"),
    (lambda on: on.options(algorithm="bruck").all_reduce(shared), allfold.UnsupportedError, "bruck"),
    (lambda on: on.all_reduce_sparse(np.array([-1]), shared[:1]), ValueError, "none may be negative"),
    (lambda on: on.all_reduce_sparse(shared, shared), TypeError, "must hold int64"),
    (lambda on: on.all_reduce_sparse(np.array([1]), shared.reshape(2, 4)), ValueError, "not 1 rows of 4"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS)
def test_a_refusal_names_its_cause_and_leaves_the_group_whole(
    call: Callable[[Any], object], kind: type[Exception], message: str
) -> None:
    first, second = allfold.Communicator.local(2, timeout=10)
    for calls in (first, first.non_blocking):
        with pytest.raises(kind, match=message):
            call(calls)
    arrays = [np.array([1]), np.array([2])]
    work = first.non_blocking.all_reduce(arrays[0])
    second.all_reduce(arrays[1])
    work.wait()
    assert arrays == [3, 3]
