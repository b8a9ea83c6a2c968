"""Every collective in every form, against plain tensor arithmetic."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager
from torch_ranks import on_ranks, same, values

RANKS = range(3)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]

# Each gives a tensor with the same values, laid out differently in memory.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": torch.clone,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "gapped": lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
}


class Form:
    """One way to make a call: a layout and a type for its tensors, and whether it blocks."""

    def __init__(self, layout: str, dtype: torch.dtype, async_op: bool) -> None:
        self.lay, self.dtype, self.async_op = LAYOUTS[layout], dtype, async_op

    def of(self, rank: int, rows: int = 2) -> Tensor:
        return self.lay(values(rank, rows, 3, dtype=self.dtype))

    def blank(self, rows: int = 2) -> Tensor:
        return self.lay(torch.full((rows, 3), -1, dtype=self.dtype))

    def total(self, rows: int = 2) -> Tensor:
        return self.of(0, rows) + self.of(1, rows) + self.of(2, rows)

    def __call__(self, call: Callable[..., Any], *arguments: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            work = call(*arguments, async_op=self.async_op)
        if self.async_op:
            work.wait()


def forms() -> list[Form]:
    types = [torch.float32, torch.int64, torch.complex64]
    return list(itertools.starmap(Form, itertools.product(LAYOUTS, types, [False, True])))


@on_ranks(3)
def test_every_operation_on_every_type() -> None:
    arithmetic = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    bitwise = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    rank = dist.get_rank()
    for dtype in [*FLOATS, *INTEGERS, torch.bool]:
        shares = [values(other, 33, dtype=dtype) for other in RANKS]
        ops: dict[Any, Any] = arithmetic if dtype in FLOATS else arithmetic | bitwise
        cases: list[Any] = [(op, functools.reduce(fold, shares)) for op, fold in ops.items()]
        if dtype in FLOATS:
            scaled = sum(share * (other + 0.5) for other, share in enumerate(shares))
            cases.append((ReduceOp.AVG, torch.stack(shares).double().mean(0).to(dtype)))
            cases.append((dist._make_nccl_premul_sum(rank + 0.5), scaled))
            cases.append((dist._make_nccl_premul_sum(torch.tensor([rank + 0.5])), scaled))
        for op, expected in cases:
            everywhere, at_root, block = shares[rank].clone(), shares[rank].clone(), expected.new_zeros(11)
            dist.all_reduce(everywhere, op)
            dist.reduce(at_root, 1, op)
            dist.reduce_scatter_single(block, shares[rank], op)
            wanted = [expected, expected if rank == 1 else shares[rank], expected.chunk(3)[rank]]
            torch.testing.assert_close([everywhere, at_root, block], wanted)


@on_ranks(3)
def test_reductions() -> None:
    rank = dist.get_rank()
    for form in forms():
        form(dist.all_reduce, tensor := form.of(rank))
        same(tensor, form.total())
        form(dist.all_reduce_coalesced, tensors := [form.of(rank, rows) for rows in (2, 0, 5)])
        same(tensors, [form.total(rows) for rows in (2, 0, 5)])
        form(dist.reduce, tensor := form.of(rank), 2)
        same(tensor, form.total() if rank == 2 else form.of(rank))
        form(dist.reduce_scatter_single, block := form.blank(), whole := form.of(rank, 6))
        same([block, whole], [form.total(6).chunk(3)[rank], form.of(rank, 6)])
        for rows in ([2, 2, 2], [4, 0, 2]):
            form(dist.reduce_scatter, block := form.blank(rows[rank]), list(form.of(rank, 6).split(rows)))
            same(block, form.total(6).split(rows)[rank])


@on_ranks(3)
def test_moves() -> None:
    rank = dist.get_rank()
    for form in forms():
        everyone = [form.of(other) for other in RANKS]
        form(dist.broadcast, tensor := form.of(rank), 1)
        same(tensor, everyone[1])
        form(dist.all_gather_single, whole := form.blank(6), form.of(rank))
        same(whole, torch.cat(everyone))
        for rows in ([2, 2, 2], [0, 3, 1]):
            form(dist.all_gather, blocks := [form.blank(n) for n in rows], form.of(rank, rows[rank]))
            same(blocks, [form.of(other, rows[other]) for other in RANKS])
        lists = [[form.blank(2), form.blank(1)] for _ in RANKS]
        form(dist.all_gather_coalesced, lists, [form.of(rank, 2), form.of(rank + 3, 1)])
        same(lists, [[form.of(other, 2), form.of(other + 3, 1)] for other in RANKS])
        form(dist.gather, form.of(rank), gathered := [form.blank() for _ in RANKS] if rank == 2 else None, 2)
        same(gathered, everyone if rank == 2 else None)
        form(dist.scatter, block := form.blank(), everyone if rank == 1 else None, 1)
        same(block, everyone[rank])
        form(dist.barrier)


@pytest.mark.torch_since("2.16")
@on_ranks(3)
def test_gather_into_one_tensor() -> None:
    rank = dist.get_rank()
    for form in forms():
        form(dist.gather_single, form.of(rank), whole := form.blank(6) if rank == 1 else None, 1)
        same(whole, torch.cat([form.of(other) for other in RANKS]) if rank == 1 else None)


@on_ranks(3)
def test_all_to_all() -> None:
    rank = dist.get_rank()
    # Rank 0's blocks are equal, so it alone may leave its splits out.
    send = [[2, 2, 2], [2, 0, 1], [2, 4, 3]]
    receive = [row[rank] for row in send]
    for form in forms():
        form(dist.all_to_all_single, whole := form.blank(6), form.of(rank, 6))
        same(whole, torch.cat([form.of(other, 6).chunk(3)[rank] for other in RANKS]))
        blocks = [form.of(other, sum(send[other])).split(send[other]) for other in RANKS]
        splits = (receive, send[rank]) if rank else (None, None)
        form(dist.all_to_all_single, whole := form.blank(sum(receive)), torch.cat(blocks[rank]), *splits)
        same(whole, torch.cat([row[rank] for row in blocks]))
        form(dist.all_to_all, outputs := [form.blank(rows) for rows in receive], list(blocks[rank]))
        same(outputs, [row[rank] for row in blocks])


@on_ranks(3)
def test_coalescing_manager() -> None:
    rank, plain, other = (
        dist.get_rank(),
        Form("plain", torch.float32, False),
        Form("gapped", torch.int64, False),
    )
    pair = (plain, other)
    for device, async_ops in itertools.product([None, torch.device("cpu")], [False, True]):
        sums, wholes, blocks = (
            [f.of(rank) for f in pair],
            [f.blank(6) for f in pair],
            [f.blank() for f in pair],
        )
        calls: list[tuple[Any, Any]] = [
            (dist.all_reduce, zip(sums)),
            (dist.all_gather_single, zip(wholes, [f.of(rank) for f in pair], strict=True)),
            (dist.reduce_scatter_single, zip(blocks, [f.of(rank, 6) for f in pair], strict=True)),
        ]
        for call, arguments in calls:
            with _coalescing_manager(device=device, async_ops=async_ops) as manager:
                for each in arguments:
                    call(*each)
            manager.wait()
        same(sums, [f.total() for f in pair])
        same(wholes, [torch.cat([f.of(r) for r in RANKS]) for f in pair])
        same(blocks, [f.total(6).chunk(3)[rank] for f in pair])


@on_ranks(3)
def test_outputs_that_overlap_inputs() -> None:
    rank, count = dist.get_rank(), 50_000
    for start in (rank * count, 7):
        whole = values(rank, 3 * count)
        dist.all_gather_single(whole, whole[start : start + count])
        starts = [7 if start == 7 else other * count for other in RANKS]
        same(whole, torch.cat([values(r, 3 * count)[at : at + count] for r, at in enumerate(starts)]))
        whole = values(rank, 3 * count)
        dist.reduce_scatter_single(block := whole[start : start + count], whole)
        same(block, sum(values(other, 3 * count).chunk(3)[rank] for other in RANKS))
    dist.all_to_all_single(whole := values(rank, 3 * count), whole)
    same(whole, torch.cat([values(other, 3 * count).chunk(3)[rank] for other in RANKS]))


@on_ranks(3)
def test_unusual_tensors() -> None:
    rank, total = dist.get_rank(), values(0, 2, 3) + values(1, 2, 3) + values(2, 2, 3)
    with torch.inference_mode():
        for_inference = LAYOUTS["gapped"](values(rank, 2, 3))
    parameter = torch.nn.Parameter(LAYOUTS["transposed"](values(rank, 2, 3)))
    for tensor in (for_inference, parameter):
        dist.all_reduce(tensor, async_op=True).wait()
        same(tensor.detach(), total)

    grid = values(rank, 2, 6)
    dist.all_reduce(grid[:, ::2])
    same(
        [grid[:, ::2], grid[:, 1::2]],
        [sum(values(r, 2, 6)[:, ::2] for r in RANKS), values(rank, 2, 6)[:, 1::2]],
    )

    dist.all_reduce(scalar := torch.tensor(rank + 1))
    dist.all_reduce(torch.empty(0, 4))
    dist.all_gather_single(repeated := torch.zeros(6), torch.tensor(float(rank)).expand(2))
    dist.all_gather_single(
        tiny := torch.zeros(6).to(torch.float8_e5m2), values(rank, 2, dtype=torch.float8_e5m2)
    )
    same([scalar, repeated], [torch.tensor(6), torch.tensor([0.0, 0, 1, 1, 2, 2])])
    same(tiny.float(), torch.cat([values(other, 2) for other in RANKS]))

    objects: list[Any] = [None] * 3
    dist.all_gather_object(objects, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * other} for other in RANKS]


@on_ranks(3)
def test_sparse_sum() -> None:
    def sparse(rank: int, count: int, sparse_dim: int, dtype: torch.dtype) -> Tensor:
        shape, indices = (6, 7, 2), values(rank, sparse_dim, count, dtype=torch.int64)
        rows = values(rank, count, *shape[sparse_dim:], dtype=dtype)
        return torch.sparse_coo_tensor(indices, rows, shape, check_invariants=True)

    cases = itertools.product([(9, 0, 4), (0, 0, 0)], [1, 2], [torch.float32, torch.bfloat16], [False, True])
    for counts, sparse_dim, dtype, async_op in cases:
        shares = [sparse(rank, count, sparse_dim, dtype) for rank, count in enumerate(counts)]
        tensor = shares[dist.get_rank()].clone()
        if work := dist.all_reduce(tensor, async_op=async_op):
            assert work.get_future().wait()[0] is tensor
        same(tensor, (shares[0] + shares[1] + shares[2]).coalesce())
    with pytest.raises(RuntimeError, match="differ in shape"):
        dist.all_reduce(torch.ones(2, 2 + dist.get_rank()).to_sparse())


@on_ranks(3)
def test_bad_arguments_leave_the_group_usable() -> None:
    four, six = torch.ones(4), torch.ones(6)
    refusals: list[tuple[str, Callable[[], object]]] = [
        ("4 elements are not 3 blocks of 6", lambda: dist.all_gather_single(four, six, async_op=True)),
        ("6 elements are not 3 blocks of 4", lambda: dist.reduce_scatter_single(four, six)),
        ("2 entries for 3 ranks", lambda: dist.all_gather([four, four], four)),
        ("their place has", lambda: dist.all_gather([six, six, six], four)),
        ("one tensor is torch.float64", lambda: dist.all_gather_single(six.double(), six[:2])),
        ("cannot split 4 rows", lambda: dist.all_to_all_single(four, four.clone())),
        ("not in a group of 3", lambda: dist.broadcast(four, 3)),
        ("avg", lambda: dist.all_reduce(four.int(), ReduceOp.AVG)),
        ("band", lambda: dist.all_reduce(four, ReduceOp.BAND)),
        ("cannot reduce", lambda: dist.all_reduce(four.to(torch.float8_e5m2))),
        ("only be summed", lambda: dist.all_reduce(four.to_sparse(), ReduceOp.MAX)),
    ]
    for message, call in refusals:
        with pytest.raises(RuntimeError, match=message):
            call()
    dist.all_reduce(four)
    same(four, torch.full((4,), 3.0))
