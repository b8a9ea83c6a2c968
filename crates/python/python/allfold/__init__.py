"""All-reduce and its family, across processes and machines.

>>> import allfold, numpy
>>> world = allfold.Communicator.from_env()  # with no launcher, a world of one
>>> gradients = numpy.ones(1024, numpy.float32)
>>> stats = world.all_reduce(gradients, "sum")
"""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from allfold import _exit  # noqa: F401
from allfold._errors import (
    AbortedError,
    CancelledError,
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
from allfold._types import ArrayLike, DType, OpName, Store

__all__ = [
    "AbortedError",
    "Array",
    "ArrayLike",
    "Calls",
    "CancelledError",
    "CollectiveStats",
    "Communicator",
    "ConfigError",
    "DType",
    "DeadlineError",
    "DeviceError",
    "Elastic",
    "Error",
    "ErrorFeedback",
    "InvalidArgumentError",
    "LeftError",
    "LinkError",
    "LostError",
    "MismatchError",
    "OpName",
    "PremulSum",
    "SetupError",
    "Step",
    "Store",
    "UnsupportedError",
    "Work",
    "__version__",
    "lightgbm",
]

if _TYPE_CHECKING:
    from allfold import lightgbm
    from allfold._elastic import Elastic, Step
    from allfold._native import (
        Array,
        Calls,
        CollectiveStats,
        Communicator,
        ErrorFeedback,
        PremulSum,
        Work,
        __version__,
    )
else:
    # Every `import torch` imports this package, so the extension is loaded only when it is first used.
    def __getattr__(name: str) -> object:
        if name in ("lightgbm", "_native"):
            return _importlib.import_module(f"allfold.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'allfold' has no attribute {name!r}")
        module = "allfold._elastic" if name in ("Elastic", "Step") else "allfold._native"
        value = globals()[name] = getattr(_importlib.import_module(module), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
