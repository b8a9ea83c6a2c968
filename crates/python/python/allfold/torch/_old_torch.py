"""Torch 2.6 to 2.13, in which Python cannot be a `Backend`, and must be the whole `ProcessGroup`.

`import torch` loads this module there, so it must not load the extension.
"""

import sys
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import ProcessGroup, distributed_c10d

from allfold import UnsupportedError
from allfold.torch import _devices

if TYPE_CHECKING:
    from allfold.torch._backend import Backend

_c10d: Any = distributed_c10d
_native: Any = torch._C._distributed_c10d

# For each of the group's collectives, the backend's method and the start of its options' name.
_COLLECTIVES = {
    "_allgather_base": ("all_gather_single", "Allgather"),
    "_reduce_scatter_base": ("reduce_scatter_single", "ReduceScatter"),
    "allgather": ("allgather", "Allgather"),
    "allgather_coalesced": ("allgather_coalesced", "Allgather"),
    "allgather_into_tensor_coalesced": ("all_gather_single_coalesced", "Allgather"),
    "allreduce": ("allreduce", "Allreduce"),
    "allreduce_coalesced": ("allreduce_coalesced", "AllreduceCoalesced"),
    "alltoall": ("alltoall", "AllToAll"),
    "alltoall_base": ("all_to_all_single", "AllToAll"),
    "barrier": ("barrier", "Barrier"),
    "broadcast": ("broadcast", "Broadcast"),
    "gather": ("gather", "Gather"),
    "reduce": ("reduce", "Reduce"),
    "reduce_scatter": ("reduce_scatter", "ReduceScatter"),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter_single_coalesced", "ReduceScatter"),
    "scatter": ("scatter", "Scatter"),
}
# Torch expands their short forms, such as `allreduce(tensor, op)`, and then calls ours again.
_EXPANDED = {"allgather", "allreduce", "alltoall_base", "broadcast", "reduce_scatter"}


class BackendBase:
    """Stands in for torch's `Backend`."""

    def __init__(self, rank: int, size: int) -> None:
        pass

    class Options:
        def __init__(self, backend: str, timeout: timedelta) -> None:
            self.backend, self._timeout = backend, timeout


class WholeGroup(ProcessGroup):
    """Hands each call to `backend`. Torch's own group would look for one in C++."""

    group_name: Any = ""
    group_desc = ""

    def __init__(self, rank: int, size: int, backend: "Backend") -> None:
        super().__init__(rank, size)
        self._backend = backend

    def getBackendName(self) -> str:
        return "allfold"

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in _devices()]

    def _get_backend(self, device: torch.device) -> "Backend":
        return self._backend

    def _set_group_name(self, name: Any) -> None:
        self.group_name = name

    def _set_group_desc(self, description: str) -> None:
        self.group_desc = description

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def shutdown(self) -> None:
        self._backend.shutdown()

    def abort(self) -> None:
        self._backend.abort()

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._backend.monitored_barrier(SimpleNamespace(timeout=timeout or timedelta(0)), wait_all_ranks)

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> Any:
        return _for_caller(self._backend.send(tensors, dstRank, tag))

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int) -> Any:
        return _for_caller(self._backend.recv(tensors, srcRank, tag))

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> Any:
        return self._backend.recv_anysource(tensors, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._backend.end_coalescing()


def _forwarding(name: str, own_name: str, kind: str) -> Callable[..., Any]:
    def forward(group: WholeGroup, *arguments: Any, opts: Any = None, **named: Any) -> Any:
        options = getattr(_native, f"{kind}Options")
        if arguments and isinstance(arguments[-1], options):
            arguments, opts = arguments[:-1], arguments[-1]
        if opts is None and name in _EXPANDED and not (name == "allgather" and type(arguments[1]) is list):
            return getattr(ProcessGroup, name)(group, *arguments, **named)
        opts = opts or options(**named)
        # Torch waits for a call whose options cannot say that it blocks.
        copy = SimpleNamespace(timeout=opts.timeout, asyncOp=getattr(opts, "asyncOp", True))
        copy.reduceOp, copy.rootRank = getattr(opts, "reduceOp", None), getattr(opts, "rootRank", None)
        work = getattr(group._backend, own_name)(*arguments, copy)
        return _for_caller(work) if work else _ended()

    return forward


for _name, (_own_name, _kind) in _COLLECTIVES.items():
    # Torch 2.13 has the backend's names too.
    for _alias in (_name, _own_name):
        setattr(WholeGroup, _alias, _forwarding(_name, _own_name, _kind))


def _for_caller(work: Any) -> Any:
    """C++ may keep only its own half of a `Work`, whose `wait` would hang. So it gets one with no other half.

    It calls the same methods as Python does, so only `torch.distributed`'s functions are known not to be C++.
    """
    # Autograd's threads for GPUs have no Python below the group's method.
    caller = sys._getframe(1).f_back
    if caller and caller.f_globals is vars(_c10d):
        return work
    return _native._create_work_from_future(work.get_future())


def _ended() -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    return _native._create_work_from_future(future)


def adapt_torch() -> None:
    """Wrap the functions that make and end groups. Those of other backends pass straight through."""
    make, shut_down = _c10d._new_process_group_helper, getattr(_c10d, "_shutdown_backend", None)

    def new_group(
        size: int, rank: int | None, ranks: list[int], backend: str, *rest: Any, **named: Any
    ) -> Any:
        if "allfold" in backend.lower():
            _c10d.Backend.backend_capability["allfold"] = _devices()
            # Ours would take the other backends' devices too, without a word.
            if set(_c10d.BackendConfig(backend).get_device_backend_map().values()) != {"allfold"}:
                raise UnsupportedError(
                    f'allfold needs torch 2.14 to share a group with another backend, as in "{backend}", '
                    f"but this is {torch.__version__}; give each backend a group of its own"
                )
        return make(size, rank, ranks, backend, *rest, **named)

    _c10d._new_process_group_helper = new_group
    # Torch 2.6 shuts down only NCCL.
    if shut_down:
        _c10d._shutdown_backend = lambda group: (
            group.shutdown() if isinstance(group, WholeGroup) else shut_down(group)
        )
