"""All-reduce and its family, across processes and machines.

>>> import allfold, numpy
>>> world = allfold.Communicator.from_env()  # with no launcher, a world of one
>>> gradients = numpy.ones(1024, numpy.float32)
>>> stats = world.all_reduce(gradients, "sum")
"""

from allfold import lightgbm
from allfold._errors import (
    AbortedError,
    ConfigError,
    DeadlineError,
    DeviceError,
    Error,
    InvalidArgumentError,
    LeftError,
    LinkError,
    LostError,
    MismatchError,
    SetupError,
    UnsupportedError,
)
from allfold._native import Array, Calls, CollectiveStats, Communicator, PremulSum, Work, __version__
from allfold._types import ArrayLike, DType, OpName, Store

__all__ = [
    "AbortedError",
    "Array",
    "ArrayLike",
    "Calls",
    "CollectiveStats",
    "Communicator",
    "ConfigError",
    "DType",
    "DeadlineError",
    "DeviceError",
    "Error",
    "InvalidArgumentError",
    "LeftError",
    "LinkError",
    "LostError",
    "MismatchError",
    "OpName",
    "PremulSum",
    "SetupError",
    "Store",
    "UnsupportedError",
    "Work",
    "__version__",
    "lightgbm",
]
