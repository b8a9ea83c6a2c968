"""The arrays in an elastic job's state: torch's, NumPy's, and others with the buffer protocol."""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple


class Layout(NamedTuple):
    """What it takes to make an array like another."""

    dtype: Any
    shape: tuple[int, ...]
    device: str | None
    """The type of a tensor's device; `None` for NumPy."""

    @classmethod
    def of(cls, array: Any) -> "Layout":
        """Return the layout of a tensor or a NumPy array."""
        return cls(array.dtype, tuple(array.shape), array.device.type if _is_tensor(array) else None)

    def reuse_or_make(self, own: Any) -> Any:
        """Return `own` if it can be filled with such an array, and otherwise a new one."""
        if own is not None and Layout.of(own) == self and _can_be_filled(own):
            return own
        if self.device is None:
            return sys.modules["numpy"].empty(self.shape, self.dtype)
        return sys.modules["torch"].empty(self.shape, dtype=self.dtype, device=self.device)


def is_array(value: Any) -> bool:
    """Tell whether `value` is a tensor or a NumPy array that is just its bytes."""
    return _is_tensor(value) or _is_numpy(value)


def check(name: str, array: Any) -> None:
    """Refuse a named array that cannot be filled in place."""
    try:
        is_fit = _can_be_filled(array)
    except (TypeError, ValueError):
        raise TypeError(
            f"state {name!r}, a {type(array).__name__}, must be an array of plain values, or have "
            "`state_dict` and `load_state_dict`"
        ) from None
    if not is_fit:
        raise TypeError(f"state {name!r} cannot be filled in place: it is read-only, or only a view")


def describe(array: Any) -> str:
    """Return the shape and the type, which ranks compare."""
    if not is_array(array):
        view = memoryview(array)
        return f"{view.format}[{view.nbytes // view.itemsize}]"
    return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"


def identity(array: Any) -> object:
    """Return a value that is equal for two views of the same elements."""
    if not _is_tensor(array) or math.prod(array.shape) == 0:
        return id(array)
    return array.data_ptr(), array.stride(), Layout.of(array)


def lend(array: Any, is_receiving: bool) -> Iterator[Any]:
    """Yield the bytes in C order. If they are a copy, a receiver's array is filled from it afterwards."""
    if _is_tensor(array):
        torch, array = sys.modules["torch"], array.detach()
        copy = array.cpu().resolve_conj().contiguous()
        yield copy.as_strided([copy.numel()], [1]).view(torch.uint8)
        if is_receiving and copy is not array:
            array.copy_(copy)
    elif _is_numpy(array):
        copy = array if array.flags.c_contiguous and array.flags.writeable else array.copy()
        yield copy.reshape(-1).view("uint8").data
        if is_receiving and copy is not array:
            array[...] = copy
    else:
        yield memoryview(array).cast("B")


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_quantized


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and not value.dtype.hasobject


def _can_be_filled(array: Any) -> bool:
    if _is_tensor(array):
        return all(
            stride != 0 or length < 2 for length, stride in zip(array.shape, array.stride(), strict=True)
        )
    if _is_numpy(array):
        return bool(array.flags.writeable)
    view = memoryview(array)
    if "O" in view.format:
        raise TypeError
    return view.c_contiguous and not view.readonly
