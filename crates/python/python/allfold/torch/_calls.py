"""The collectives on tensors. Each blocks, and takes the group's calls with their timeout first."""

import zlib
from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

import allfold
from allfold import MismatchError, OpName, PremulSum
from allfold.torch._tensors import buffer, counts, deliver, join, source, source_beside, spread, target

Calls: TypeAlias = "allfold.Calls[Any, Any, Any, Any]"
Op: TypeAlias = OpName | PremulSum


def all_reduce(calls: Calls, tensor: Tensor, op: Op) -> None:
    plain = source(tensor)
    calls.all_reduce(buffer(plain), op)
    deliver(plain, tensor)


def all_reduce_many(calls: Calls, batches: Sequence[tuple[Sequence[Tensor], Op]]) -> None:
    for tensors, op in batches:
        plain = [source(tensor) for tensor in tensors]
        calls.all_reduce_coalesced([buffer(each) for each in plain], op)
        for filled, tensor in zip(plain, tensors, strict=True):
            deliver(filled, tensor)


def all_reduce_sparse(calls: Calls, tensor: Tensor) -> None:
    """The extension sums rows by one index, so the sparse dimensions are numbered through."""
    _check_same_shape(calls, tensor)
    sparse_shape, row_shape = tensor.shape[: tensor.sparse_dim()], tensor.shape[tensor.sparse_dim() :]
    strides = torch.tensor(
        [prod(sparse_shape[at + 1 :]) for at in range(len(sparse_shape))], dtype=torch.int64
    )
    positions = (tensor._indices().cpu() * strides[:, None]).sum(0)
    rows = source(tensor._values().detach().cpu())
    [row_len] = counts([prod(row_shape)], rows.dtype)
    positions, summed = map(
        torch.from_dlpack, calls.all_reduce_sparse(buffer(positions), buffer(rows), row_len=row_len)
    )
    indices = positions.view(torch.int64) // strides[:, None] % torch.tensor(sparse_shape)[:, None]
    values = summed.view(rows.dtype) if summed.numel() else rows.new_empty(0)
    values = values.reshape(len(positions), *row_shape)
    total = torch.sparse_coo_tensor(indices, values, tensor.shape, is_coalesced=True, check_invariants=False)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)


def _check_same_shape(calls: Calls, tensor: Tensor) -> None:
    shape = f"{list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions"
    digest = zlib.crc32(shape.encode())
    extremes = torch.tensor([digest, -digest])
    calls.all_reduce(buffer(extremes), "max")
    if extremes[0] != -extremes[1]:
        raise MismatchError(f"the ranks' sparse tensors differ in shape: this one is {shape}")


def reduce(calls: Calls, tensor: Tensor, op: Op, root: int, rank: int) -> None:
    plain = source(tensor)
    calls.reduce(buffer(plain), op, root)
    if rank == root:
        deliver(plain, tensor)


def broadcast(calls: Calls, tensor: Tensor, root: int, rank: int) -> None:
    plain = source(tensor) if rank == root else target(tensor)
    calls.broadcast(buffer(plain), root)
    if rank != root:
        deliver(plain, tensor)


def all_gather(calls: Calls, pairs: Sequence[tuple[Tensor, Tensor]], rank: int) -> None:
    for whole, block in pairs:
        plain = target(whole)
        calls.all_gather(buffer(source_beside(block, plain, rank * block.nbytes)), out=buffer(plain))
        deliver(plain, whole)


def all_gather_lists(calls: Calls, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    """`outputs` has a list like `inputs` for each rank."""
    lengths = [sum(tensor.numel() for tensor in tensors) for tensors in outputs]
    block = source(inputs[0]) if len(inputs) == 1 else join(inputs)
    whole = block.new_empty(sum(lengths))
    calls.all_gather(buffer(block), out=buffer(whole), counts=_if_uneven(lengths, block.dtype))
    spread(whole, [tensor for tensors in outputs for tensor in tensors])


def reduce_scatter(calls: Calls, triples: Sequence[tuple[Tensor, Tensor, Op]], rank: int) -> None:
    for block, whole, op in triples:
        plain = target(block)
        calls.reduce_scatter(buffer(source_beside(whole, plain, -rank * block.nbytes)), op, out=buffer(plain))
        deliver(plain, block)


def reduce_scatter_list(calls: Calls, block: Tensor, inputs: Sequence[Tensor], op: Op) -> None:
    plain, uneven = target(block), _if_uneven([tensor.numel() for tensor in inputs], block.dtype)
    calls.reduce_scatter(buffer(join(inputs)), op, out=buffer(plain), counts=uneven)
    deliver(plain, block)


def gather(calls: Calls, whole: Tensor | None, block: Tensor, root: int) -> None:
    if whole is None:
        calls.gather(buffer(source(block)), root)
        return
    plain = target(whole)
    calls.gather(buffer(source_beside(block, plain)), root, out=buffer(plain))
    deliver(plain, whole)


def gather_list(calls: Calls, outputs: Sequence[Tensor], block: Tensor, root: int) -> None:
    whole = block.new_empty(len(outputs) * block.numel())
    gather(calls, whole, block, root)
    spread(whole, outputs)


def scatter(calls: Calls, block: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    plain = target(block)
    calls.scatter(buffer(join(inputs)) if inputs else None, root, out=buffer(plain))
    deliver(plain, block)


def all_to_all(calls: Calls, output: Tensor, tensor: Tensor, receive: list[int], send: list[int]) -> None:
    # Always with counts: one rank's blocks may be equal while another's are not.
    plain = target(output)
    calls.all_to_all(
        buffer(source_beside(tensor, plain)),
        out=buffer(plain),
        send_counts=counts(send, tensor.dtype),
        receive_counts=counts(receive, tensor.dtype),
    )
    deliver(plain, output)


def all_to_all_lists(calls: Calls, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    receive, send = [tensor.numel() for tensor in outputs], [tensor.numel() for tensor in inputs]
    whole = outputs[0].new_empty(sum(receive))
    all_to_all(calls, whole, join(inputs), receive, send)
    spread(whole, outputs)


def barrier(calls: Calls, stream: torch.cuda.Stream | None) -> None:
    if stream is not None:
        stream.synchronize()
    calls.barrier()


def _if_uneven(lengths: list[int], dtype: torch.dtype) -> list[int] | None:
    return counts(lengths, dtype) if len(set(lengths)) > 1 else None
