"""Corrects the process group that `torch.distributed.shrink_group` builds around our backend."""

import functools
from typing import Any

from torch.distributed import PrefixStore, ProcessGroup, distributed_c10d

from allfold.torch._backend import Backend
from allfold.torch._setup import set_world


class _SharedStore(PrefixStore):
    """A real clone would dial the store's host, which may be a rank that has gone, until its timeout."""

    def clone(self) -> "_SharedStore":
        return self


@functools.cache
def correct_shrunk_groups() -> None:
    c10d: Any = distributed_c10d
    original = c10d._create_shrunk_process_group

    def create(given: Any, ranks: list[int], metadata: Any, is_default: bool) -> Any:
        # `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps backends.
        backend = getattr(given, "wrapped_pg", given)
        if not isinstance(backend, Backend):
            return original(given, ranks, metadata, is_default)
        metadata["store"] = _SharedStore("shrunk", metadata["store"])
        if is_default:
            backend.options.global_ranks_in_group = []
            set_world(backend)
        # Torch goes on to record these, and has taken the excluded ranks for global ones.
        ranks[:] = backend.options.global_ranks_in_group or range(backend.size())
        group: ProcessGroup = original(backend, ranks, metadata, is_default)
        # Torch calls it Gloo's, so DDP would cast it to Gloo's class and crash.
        backend.serve(group)
        return group

    c10d._create_shrunk_process_group = create
