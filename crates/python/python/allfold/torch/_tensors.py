"""Tensors as the extension's buffers, by way of a copy where their memory will not do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from allfold import DType, InvalidArgumentError, OpName, PremulSum, UnsupportedError
from allfold._native import RawBuffer

# For each of torch's types, allfold's and how many of those make one element.
_ELEMENTS: dict[torch.dtype, tuple[DType, int]] = {
    torch.bool: ("bool", 1),
    torch.int8: ("int8", 1),
    torch.int16: ("int16", 1),
    torch.int32: ("int32", 1),
    torch.int64: ("int64", 1),
    torch.uint8: ("uint8", 1),
    torch.uint16: ("uint16", 1),
    torch.uint32: ("uint32", 1),
    torch.uint64: ("uint64", 1),
    torch.float16: ("float16", 1),
    torch.bfloat16: ("bfloat16", 1),
    torch.float32: ("float32", 1),
    torch.float64: ("float64", 1),
    torch.complex32: ("float16", 2),
    torch.complex64: ("float32", 2),
    torch.complex128: ("float64", 2),
}

_OP_NAMES: dict[Any, OpName] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "band",
    ReduceOp.BOR: "bor",
    ReduceOp.BXOR: "bxor",
}
# Comparing torch's own values would take a microsecond.
_OPS = {op.value: name for op, name in _OP_NAMES.items()}


def _element(dtype: torch.dtype) -> tuple[DType, int]:
    """Types that cannot be reduced, such as the 8-bit floats, still travel as bytes."""
    return _ELEMENTS.get(dtype) or ("uint8", dtype.itemsize)


def reduction(op: Any, dtype: torch.dtype) -> OpName | PremulSum:
    """The extension's form of a `ReduceOp` on tensors of `dtype`."""
    if dtype not in _ELEMENTS:
        raise UnsupportedError(f"allfold cannot reduce tensors of {dtype}")
    name = _OPS.get(op.op.value)
    if name is None:
        factor = op.__getstate__()[1]  # Only later torches have `op.factor`.
        return PremulSum(buffer(source(factor.to(dtype.to_real()))) if torch.is_tensor(factor) else factor)
    if name != "sum" and name != "avg" and dtype.is_complex:
        raise InvalidArgumentError(f"complex tensors have no {name}")
    return name


def only(tensors: Sequence[Any]) -> Any:
    """The one entry of a list that dates from when a rank could have several GPUs."""
    if len(tensors) != 1:
        raise InvalidArgumentError(f"allfold takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def check_alike(call: str, tensors: Sequence[Tensor]) -> None:
    """Copying between them would otherwise convert, with no error."""
    first = tensors[0]
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise UnsupportedError(f"{call} takes only dense tensors")
        if tensor.dtype != first.dtype or tensor.device != first.device:
            raise InvalidArgumentError(
                f"{call}: one tensor is {first.dtype} on {first.device}, "
                f"but another is {tensor.dtype} on {tensor.device}"
            )


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds just its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def is_ready(tensor: Tensor) -> bool:
    """Whether a call can use it as it lies, with no copy and no CUDA stream to follow."""
    return tensor.is_cpu and is_plain(tensor)


def buffer(tensor: Tensor) -> RawBuffer:
    """The memory of a plain tensor. A CUDA tensor's call follows the current stream."""
    name, parts = _element(tensor.dtype)
    address, count = tensor.data_ptr(), tensor.numel() * parts
    if not address and count:
        raise InvalidArgumentError("the tensor's storage has been freed")
    if tensor.is_cpu:
        return RawBuffer(address, count, name, tensor)
    if not tensor.is_cuda:
        raise UnsupportedError(f"allfold takes CPU and CUDA tensors, not one on {tensor.device}")
    stream = torch.cuda.current_stream(tensor.device)
    return RawBuffer(address, count, name, tensor, stream.device.index, stream.cuda_stream)


def counts(lengths: Sequence[int], dtype: torch.dtype) -> list[int]:
    """Numbers of torch's elements as numbers of allfold's."""
    parts = _element(dtype)[1]
    return [length * parts for length in lengths]


def source(tensor: Tensor) -> Tensor:
    """A plain tensor with the same values: itself, if it can be."""
    return tensor if is_plain(tensor) else _copy(tensor)


def source_beside(tensor: Tensor, other: Tensor, allowed_offset: int | None = None) -> Tensor:
    """`source`, which overlaps `other` only if it starts `allowed_offset` bytes into it."""
    return _copy(tensor) if _overlaps(tensor, other, allowed_offset) else source(tensor)


def is_ready_beside(tensor: Tensor, other: Tensor, allowed_offset: int | None = None) -> bool:
    """Whether both are ready, and `source_beside` would make no copy."""
    return is_ready(tensor) and is_ready(other) and not _overlaps(tensor, other, allowed_offset)


def _overlaps(tensor: Tensor, other: Tensor, allowed_offset: int | None) -> bool:
    offset = tensor.data_ptr() - other.data_ptr()
    return offset != allowed_offset and -tensor.nbytes < offset < other.nbytes


def target(tensor: Tensor) -> Tensor:
    """A plain tensor to fill in its stead, for `deliver`: itself, if it can be."""
    return tensor if is_plain(tensor) else tensor.new_empty(tensor.shape)


def deliver(filled: Tensor, tensor: Tensor) -> None:
    """Bring the values of a `source` or `target` to the tensor that it stood for."""
    if filled is not tensor:
        # This mode alone may write both to parameters and to tensors made for inference.
        with torch.inference_mode():
            tensor.copy_(filled)


def join(tensors: Sequence[Tensor]) -> Tensor:
    """A new flat tensor with their values, end to end."""
    return torch.cat([source(tensor).detach().view(-1) for tensor in tensors])


def spread(joined: Tensor, tensors: Sequence[Tensor]) -> None:
    """The reverse of `join`."""
    with torch.inference_mode():
        for tensor, part in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())
