"""Joining the process groups that torch describes."""

import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore
from torch.distributed.distributed_c10d import _get_default_store

from allfold._native import join_for_torch
from allfold.torch._backend import Backend
from allfold.torch._names import GroupNames
from allfold.torch._reconfigure import ReconfigurableBackend, ReconfigurableGroup

# The default process group, whose links the others share.
_world: Backend | None = None
# For each default group of another backend, the names of the groups made within it.
_names: weakref.WeakKeyDictionary[Any, GroupNames] = weakref.WeakKeyDictionary()


def create(group: Any) -> Backend | ReconfigurableGroup:
    global _world
    if getattr(group, "enable_reconfigure", False):
        _world = ReconfigurableBackend(
            group.group_rank, group.group_size, group.timeout, host_of(group.store)
        )
        return ReconfigurableGroup(group.store, _world)
    ranks = list(group.global_ranks_in_group)
    if ranks and _world is not None and _world.is_open:
        return _world.subgroup(ranks, group.timeout)
    store = group.store
    if ranks and dist.is_initialized():
        # The group's own store is prefixed by torch's name for it.
        name = _names.setdefault(dist.group.WORLD, GroupNames()).next(ranks)
        store = PrefixStore(f"allfold {name}/", _get_default_store())
    seconds = group.timeout.total_seconds()
    communicator = join_for_torch(group.group_rank, group.group_size, _Store(store), host_of(store), seconds)
    backend = Backend(communicator, group.timeout, ranks)
    # Some programs make a further world by hand, which has no ranks in the default group either.
    if not ranks and not dist.is_initialized():
        _world = backend
    return backend


def set_world(backend: Backend) -> None:
    global _world
    _world = backend


class _Store:
    """Torch's store, whose own `get` would wait."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def set(self, key: str, value: bytes, /) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str, /) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None


def host_of(store: Store) -> str | None:
    """Where the store is. If that is loopback, the ranks need listen nowhere else."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None
