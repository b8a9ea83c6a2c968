"""Numbers and objects as arrays, for the calls that take and return those.

Each function returns the call's arrays, and what turns the result of a call on them into its own.
"""

import array
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

Finish = Callable[[Any], Any]


def number(value: Any, has_result: bool = True) -> tuple[Any, Finish]:
    """For a reduction in place. The result has the type of `value`."""
    cell: Any
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, complex | numpy.number | numpy.bool_):
        cell = numpy.array([value])
    elif isinstance(value, float):
        cell = array.array("d", [value])
    elif isinstance(value, bool):
        cell = memoryview(bytearray([value])).cast("?")
    elif isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise OverflowError(f"`value` is reduced as an int64, which cannot hold {value}")
        cell = array.array("q", [value])
    else:
        raise TypeError(
            f"`value` must be a bool, an int, a float or one of NumPy's numbers, not {type(value).__name__}"
        )
    return cell, lambda _: cell[0] if has_result else None


def located(value: Any, location: int) -> tuple[tuple[Any, Any], Finish]:
    """For `all_reduce_loc`."""
    (cell, finish), place = number(value), array.array("Q", [location])
    return (cell, place), lambda stats: (finish(stats), place[0])


def broadcast(value: object, is_root: bool) -> tuple[bytes, Finish]:
    """For `broadcast_new`."""
    return _dumps(value) if is_root else b"", pickle.loads


def gather(value: object, has_result: bool) -> tuple[bytes, Finish]:
    """For `gather_new` and `all_gather_new`."""
    return _dumps(value), _load_each if has_result else lambda _: None


def _dumps(value: object) -> bytes:
    return pickle.dumps(value, protocol=5)


def _load_each(gathered: tuple[Any, list[int]]) -> list[Any]:
    blocks, offsets = memoryview(gathered[0]), gathered[1]
    return [pickle.loads(blocks[start:end]) for start, end in itertools.pairwise(offsets)]
