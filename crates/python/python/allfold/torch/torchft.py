"""A process group for torchft: `torchft.Manager(pg=ProcessGroupAllfold(), ...)`."""

import contextlib
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, Store, Work
from torch.futures import Future
from torchft.process_group import ProcessGroupWrapper

from allfold import AbortedError, Error
from allfold.torch import _prepare_torch
from allfold.torch._backend import Backend
from allfold.torch._handle import Handle
from allfold.torch._setup import host_of

__all__ = ["ProcessGroupAllfold"]

# Torch's error shows the key, if it never comes.
_KEY = "the handle of allfold's rank 0"


class ProcessGroupAllfold(ProcessGroupWrapper):  # type: ignore[misc]
    """Forms a new world for each quorum. `timeout` limits that, and each call."""

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        _prepare_torch("ProcessGroupAllfold", (2, 14))
        super().__init__(timeout)
        self._backend: Backend | None = None
        self._error: Exception | None = None

    def getBackendName(self) -> str:
        return "torchft-allfold"

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ProcessGroup:
        try:
            with contextlib.closing(Handle(host_of(store))) as handle:
                if rank == 0:
                    store.set(_KEY, handle.text)
                communicator = handle.join(store.get(_KEY).decode(), rank, world_size, self._timeout)
        except Exception as error:
            self._error = error
            raise
        self._backend, self._error = Backend(communicator, self._timeout, []), None
        group = ProcessGroup(store, rank, world_size)
        self._backend.serve(group)
        return group

    @property
    def parent(self) -> ProcessGroup:
        group: ProcessGroup | None = self._pg
        if group is None:
            raise self._error or AbortedError("the process group has not been configured")
        return group

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        work = super().allreduce(tensors, opts)
        return None if work is None else _QuietWork(work)

    def errored(self) -> Exception | None:
        """Why the group must be configured again, even if nobody waited for the collective that failed."""
        return self._error or (self._backend.error if self._backend else None)

    def abort(self, errored: bool = True) -> None:
        # First, so that whoever the abort wakes finds it.
        self._error = self.errored() or AbortedError("the process group was aborted")
        super().abort(errored)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._backend and self._backend.is_open:
            self._backend.set_timeout(timeout)

    def shutdown(self) -> None:
        if self._backend:
            self._backend.shutdown()
        super().shutdown()


class _QuietWork(Work):
    """Leaves a failure to the future and to `errored`: torchft's DDP ends the process if `wait` raises."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return self._work.wait(timeout or timedelta(0))
        except Error:
            return False

    def block_current_stream(self) -> None:
        self.wait()

    synchronize = block_current_stream

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def result(self) -> list[Tensor]:
        return self._work.result()

    def get_future(self) -> Future[Any]:
        return self._work.get_future()
