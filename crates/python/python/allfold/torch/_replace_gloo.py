"""`ALLFOLD_REPLACE_GLOO`: allfold serves the process groups that ask for Gloo."""

import functools
import os
import sys
from typing import Any

from torch.distributed import distributed_c10d

from allfold import ConfigError
from allfold.torch import _REPLACE_GLOO, register

_FLAGS = {**dict.fromkeys(["1", "true", "yes", "on"], True), **dict.fromkeys(["", "0", "false", "no", "off"])}


@functools.cache
def replace_gloo() -> None:
    """Wrap the function that makes every group. Older torches would ignore a backend registered as "gloo"."""
    c10d: Any = distributed_c10d
    original = c10d._new_process_group_helper

    def new_group(
        size: int, rank: int | None, ranks: list[int], backend: str, *rest: Any, **named: Any
    ) -> Any:
        replaced = _replaced(backend) if _is_wanted() else None
        group, store = original(size, rank, ranks, replaced or backend, *rest, **named)
        if replaced and group in c10d._world.pg_map:
            # `get_backend` gives this name, and scripts check it.
            c10d._world.pg_map[group] = (backend, store)
            if (ranks[rank] if ranks and rank is not None else rank) == 0:
                _announce()
        return group, store

    c10d._new_process_group_helper = new_group


def _is_wanted() -> bool:
    """A bad value is reported here, as it must not fail `import torch`."""
    text = os.environ.get(_REPLACE_GLOO, "").strip()
    if text.lower() not in _FLAGS:
        raise ConfigError(f'{_REPLACE_GLOO} is "{text}": expected 1 or 0')
    return bool(_FLAGS[text.lower()])


def _replaced(backend: str) -> str | None:
    """Torch's string for the same backends with allfold in Gloo's place, if Gloo is among them."""
    names = distributed_c10d.BackendConfig(distributed_c10d.Backend(backend)).get_device_backend_map()
    if "gloo" not in names.values():
        return None
    register()
    if set(names.values()) == {"gloo"} and ":" not in backend:
        return "allfold"
    return ",".join(f"{device}:{'allfold' if name == 'gloo' else name}" for device, name in names.items())


@functools.cache
def _announce() -> None:
    sys.stderr.write(f"allfold: serving the process groups that ask for Gloo, as {_REPLACE_GLOO} says\n")
