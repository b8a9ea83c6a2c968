"""The collectives on tensors. Each takes the group's calls with their timeout first.

Those block, unless `NEEDS_NO_COPY` holds for the arguments. The function then makes just one call, and
returns what that does, so it can be given calls that do not block.
"""

import zlib
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor

import allfold
from allfold import MismatchError, OpName, PremulSum
from allfold.torch._tensors import (
    buffer,
    counts,
    deliver,
    is_ready,
    is_ready_beside,
    join,
    source,
    source_beside,
    spread,
    target,
)

Calls: TypeAlias = "allfold.Calls[Any, Any, Any, Any]"
Op: TypeAlias = OpName | PremulSum


def all_reduce(calls: Calls, tensor: Tensor, op: Op) -> Any:
    plain = source(tensor)
    made = calls.all_reduce(buffer(plain), op)
    deliver(plain, tensor)
    return made


def all_reduce_many(calls: Calls, batches: Sequence[tuple[Sequence[Tensor], Op]]) -> Any:
    made = None
    for tensors, op in batches:
        plain = [source(tensor) for tensor in tensors]
        made = calls.all_reduce_coalesced([buffer(each) for each in plain], op)
        for filled, tensor in zip(plain, tensors, strict=True):
            deliver(filled, tensor)
    return made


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


def reduce(calls: Calls, tensor: Tensor, op: Op, root: int, rank: int) -> Any:
    plain = source(tensor)
    made = calls.reduce(buffer(plain), op, root)
    if rank == root:
        deliver(plain, tensor)
    return made


def broadcast(calls: Calls, tensor: Tensor, root: int, rank: int) -> Any:
    plain = source(tensor) if rank == root else target(tensor)
    made = calls.broadcast(buffer(plain), root)
    if rank != root:
        deliver(plain, tensor)
    return made


def all_gather(calls: Calls, pairs: Sequence[tuple[Tensor, Tensor]], rank: int) -> Any:
    made = None
    for whole, block in pairs:
        plain = target(whole)
        made = calls.all_gather(buffer(source_beside(block, plain, rank * block.nbytes)), out=buffer(plain))
        deliver(plain, whole)
    return made


def all_gather_lists(calls: Calls, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    """`outputs` has a list like `inputs` for each rank."""
    lengths = [sum(tensor.numel() for tensor in tensors) for tensors in outputs]
    block = source(inputs[0]) if len(inputs) == 1 else join(inputs)
    whole = block.new_empty(sum(lengths))
    calls.all_gather(buffer(block), out=buffer(whole), counts=_if_uneven(lengths, block.dtype))
    spread(whole, [tensor for tensors in outputs for tensor in tensors])


def reduce_scatter(calls: Calls, triples: Sequence[tuple[Tensor, Tensor, Op]], rank: int) -> Any:
    made = None
    for block, whole, op in triples:
        plain = target(block)
        given = source_beside(whole, plain, -rank * block.nbytes)
        made = calls.reduce_scatter(buffer(given), op, out=buffer(plain))
        deliver(plain, block)
    return made


def reduce_scatter_list(calls: Calls, block: Tensor, inputs: Sequence[Tensor], op: Op) -> None:
    plain, uneven = target(block), _if_uneven([tensor.numel() for tensor in inputs], block.dtype)
    calls.reduce_scatter(buffer(join(inputs)), op, out=buffer(plain), counts=uneven)
    deliver(plain, block)


def gather(calls: Calls, whole: Tensor | None, block: Tensor, root: int) -> Any:
    if whole is None:
        return calls.gather(buffer(source(block)), root)
    plain = target(whole)
    made = calls.gather(buffer(source_beside(block, plain)), root, out=buffer(plain))
    deliver(plain, whole)
    return made


def gather_list(calls: Calls, outputs: Sequence[Tensor], block: Tensor, root: int) -> None:
    whole = block.new_empty(len(outputs) * block.numel())
    gather(calls, whole, block, root)
    spread(whole, outputs)


def scatter(calls: Calls, block: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    plain = target(block)
    calls.scatter(buffer(join(inputs)) if inputs else None, root, out=buffer(plain))
    deliver(plain, block)


def all_to_all(calls: Calls, output: Tensor, tensor: Tensor, receive: list[int], send: list[int]) -> Any:
    # Always with counts: one rank's blocks may be equal while another's are not.
    plain = target(output)
    made = calls.all_to_all(
        buffer(source_beside(tensor, plain)),
        out=buffer(plain),
        send_counts=counts(send, tensor.dtype),
        receive_counts=counts(receive, tensor.dtype),
    )
    deliver(plain, output)
    return made


def all_to_all_lists(calls: Calls, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    receive, send = [tensor.numel() for tensor in outputs], [tensor.numel() for tensor in inputs]
    whole = outputs[0].new_empty(sum(receive))
    all_to_all(calls, whole, join(inputs), receive, send)
    spread(whole, outputs)


def barrier(calls: Calls, stream: torch.cuda.Stream | None) -> Any:
    if stream is not None:
        stream.synchronize()
    return calls.barrier()


NEEDS_NO_COPY: dict[Callable[..., Any], Callable[..., bool]] = {
    all_reduce: lambda tensor, op: is_ready(tensor),
    all_reduce_many: lambda batches: len(batches) == 1 and all(map(is_ready, batches[0][0])),
    reduce: lambda tensor, *_: is_ready(tensor),
    broadcast: lambda tensor, *_: is_ready(tensor),
    all_gather: lambda pairs, rank: (
        len(pairs) == 1 and all(is_ready_beside(block, whole, rank * block.nbytes) for whole, block in pairs)
    ),
    reduce_scatter: lambda triples, rank: (
        len(triples) == 1
        and all(is_ready_beside(whole, block, -rank * block.nbytes) for block, whole, _ in triples)
    ),
    gather: lambda whole, block, root: is_ready(block) if whole is None else is_ready_beside(block, whole),
    all_to_all: lambda output, tensor, *_: is_ready_beside(tensor, output),
    barrier: lambda stream: stream is None,
}


def _if_uneven(lengths: list[int], dtype: torch.dtype) -> list[int] | None:
    return counts(lengths, dtype) if len(set(lengths)) > 1 else None
