"""What the calls accept."""

from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

DType: TypeAlias = Literal[
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "bool",
]  # fmt: skip

OpName: TypeAlias = Literal[
    "sum", "avg", "mean", "prod", "product", "min", "max", "band", "bor", "bxor",
    "SUM", "AVG", "MEAN", "PROD", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR",
]  # fmt: skip


class Store(Protocol):
    """A key-value store that every rank can reach. Whoever can read it can join, unless a secret is set."""

    def set(self, key: str, value: bytes, /) -> object:
        """Set `key`, replacing its value."""

    def get(self, key: str, /) -> bytes | None:
        """Return the value of `key` now, without waiting for it to be set."""


class SupportsBuffer(Protocol):
    """An object with the buffer protocol."""

    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    """An object with the DLPack protocol."""

    def __dlpack_device__(self) -> Any: ...


if TYPE_CHECKING:
    from allfold._native import RawBuffer

    ArrayLike: TypeAlias = SupportsBuffer | SupportsDLPack | RawBuffer
else:
    ArrayLike = SupportsBuffer | SupportsDLPack
