"""The state of an elastic job, as the runs of bytes that travel.

An object travels as a pickle of its `state_dict` without the arrays, and then each array. A module
or an optimiser fills the arrays that it has already, so that no second copy is made.
"""

import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from allfold import _state_arrays as arrays

Path = tuple[Any, ...]
Parts = Iterator[Any]


class State:
    """Named arrays and objects, in the order of their names."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        if not isinstance(parts, Mapping) or not all(isinstance(name, str) for name in parts):
            raise TypeError('`state` must give a name to each part, as in {"weights": weights}')
        self._parts = dict(sorted(parts.items()))
        for name, part in self._parts.items():
            if not _is_object(part):
                arrays.check(name, part)

    def describe(self) -> list[tuple[str, str]]:
        """Return what ranks compare. An optimiser's nested arrays appear only with its first step."""
        described = []
        for name, part in self._parts.items():
            if _is_object(part):
                described.append((name, f"a {type(part).__name__}"))
                found = _find_arrays(part.state_dict())
                described += [(f"{name}.{at[0]}", arrays.describe(it)) for at, it in found if len(at) == 1]
            else:
                described.append((name, arrays.describe(part)))
        return described

    def parts(self, is_receiving: bool) -> Parts:
        """Yield each run to be sent, or filled before the next is asked for. Only a `bytearray` may grow."""
        for part in self._parts.values():
            if not _is_object(part):
                yield from arrays.lend(part, is_receiving)
            else:
                yield from _receive(part) if is_receiving else _send(part)


def _is_object(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def _find_arrays(tree: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if arrays.is_array(tree):
        yield path, tree
    elif isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _find_arrays(branch, (*path, key))


def _distinct_arrays(tree: object) -> dict[Path, Any]:
    """Each array by its first path, and tied weights once."""
    first: dict[object, tuple[Path, Any]] = {}
    # Senders share the work, and their dictionaries need not be in one order.
    for path, array in sorted(_find_arrays(tree), key=lambda found: repr(found[0])):
        first.setdefault(arrays.identity(array), (path, array))
    return dict(first.values())


def _send(part: Any) -> Parts:
    tree, stream = part.state_dict(), io.BytesIO()
    found = _distinct_arrays(tree)
    numbers = {arrays.identity(array): number for number, array in enumerate(found.values())}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return numbers.get(arrays.identity(value)) if arrays.is_array(value) else None

    pickle.dump([(path, arrays.Layout.of(array)) for path, array in found.items()], stream)
    Pickler(stream).dump(tree)
    yield bytearray(stream.getbuffer())
    for array in found.values():
        yield from arrays.lend(array, is_receiving=False)


def _receive(part: Any) -> Parts:
    torch = sys.modules.get("torch")
    is_optimiser = torch is not None and isinstance(part, torch.optim.Optimizer)
    # Another object's arrays may be some other part's too, at least until its first step.
    owns_arrays = is_optimiser or (torch is not None and isinstance(part, torch.nn.Module))
    pickled, own = bytearray(), _distinct_arrays(part.state_dict()) if owns_arrays else {}
    yield pickled
    stream = io.BytesIO(pickled)
    received = [layout.reuse_or_make(own.get(path)) for path, layout in pickle.load(stream)]
    for array in received:
        yield from arrays.lend(array, is_receiving=True)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return received[number]

    tree = Unpickler(stream).load()
    part.load_state_dict(tree)
    if is_optimiser:
        _restore_types(part, tree)


def _restore_types(optimiser: Any, tree: Any) -> None:
    """Undo torch's cast of a loaded state to its parameter's type, which the senders never had."""
    for group, loaded in zip(optimiser.param_groups, tree.get("param_groups", []), strict=False):
        for parameter, key in zip(group["params"], loaded["params"], strict=True):
            for name, value in tree["state"].get(key, {}).items():
                cast = optimiser.state[parameter].get(name)
                if arrays.is_array(value) and arrays.is_array(cast) and cast.dtype != value.dtype:
                    optimiser.state[parameter][name] = value
