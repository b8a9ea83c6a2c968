"""LightGBM's data- and voting-parallel training over allfold."""

import contextlib
import ctypes
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

from allfold._errors import SetupError, UnsupportedError
from allfold._native import Communicator, LightGbmHooks

__all__ = ["network"]

# `std::__throw_runtime_error(const char*)`, in GNU's C++ library and in LLVM's.
_THROW_SYMBOLS = ("_ZSt21__throw_runtime_errorPKc", "_ZNSt3__121__throw_runtime_errorEPKc")

_TRAINED_ALONE = (
    "LightGBM exchanged no histograms. Unless its parameters have the `num_machines` and `tree_learner` "
    "that `network` gives, each rank trains on its own rows alone."
)

_WIDE_QUANTISED_SIZE = 4
_WIDE_QUANTISED = (
    "LightGBM's quantised histograms needed 32 bits. LightGBM 4.7 then trains a wrong model on several "
    "ranks, over its own sockets too. Turn `use_quantized_grad` off, or check this model's loss."
)


@contextlib.contextmanager
def network(world: Communicator) -> Iterator[dict[str, Any]]:
    """Make LightGBM on this thread communicate over `world`, and give the parameters that it needs.

    Every rank enters it, and then builds its own rows' `Dataset` and trains inside it::

        with allfold.lightgbm.network(world) as parallel:
            model = lightgbm.train({**parallel, "objective": "binary"}, lightgbm.Dataset(X, y))

    If a rank is lost or fails, training ends on every rank with an `allfold.Error` that names it.
    """
    library: ctypes.CDLL = importlib.import_module("lightgbm.basic")._LIB

    # A group of its own lets a failed training leave `world` usable.
    with world.group("lightgbm", range(world.world_size)) as group:
        hooks = LightGbmHooks(group, _find_throw(library))
        try:
            functions = map(ctypes.c_void_p, hooks.addresses)
            if library.LGBM_NetworkInitWithFunctions(world.world_size, world.rank, *functions) != 0:
                raise SetupError(f"LightGBM refused the network: {library.LGBM_GetLastError().decode()}")
            yield {"num_machines": world.world_size, "tree_learner": "data", "pre_partition": True}
        except BaseException as error:
            group.abort(f"LightGBM's training ended with {error!r}")
            raise
        finally:
            library.LGBM_NetworkFree()
            type_sizes = hooks.close()
    if world.world_size > 1 and not type_sizes:
        warnings.warn(_TRAINED_ALONE, RuntimeWarning, stacklevel=3)
    if _WIDE_QUANTISED_SIZE in type_sizes:
        warnings.warn(_WIDE_QUANTISED, RuntimeWarning, stacklevel=3)


def _find_throw(library: ctypes.CDLL) -> int:
    """The address of the C++ function by which a failed call ends the training."""
    for symbol in _THROW_SYMBOLS:
        if hasattr(library, symbol):
            return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
    raise UnsupportedError(
        "this LightGBM does not use a shared C++ library, so a lost rank could not end its training"
    )
