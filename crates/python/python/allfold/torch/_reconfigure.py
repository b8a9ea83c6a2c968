"""A process group whose members `torch.distributed._reconfigure` replaces."""

from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroup, Store

from allfold import Communicator, InvalidArgumentError
from allfold.torch._backend import Backend
from allfold.torch._handle import Handle, parse
from allfold.torch._work import Work


class ReconfigurableBackend(Backend):
    """Until it has members, it has a group that has failed, so that calls say why."""

    supports_reconfigure = True

    def __init__(self, rank: int, size: int, timeout: timedelta, store_host: str | None) -> None:
        super().__init__(_failed("the group has no members until `_reconfigure` is called"), timeout, [])
        self._rank, self._size = rank, size
        self._handle = Handle(store_host)

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def get_reconfigure_handle(self) -> str:
        return self._handle.text

    def reconfigure(self, opts: Any) -> Work:
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        self._check(handles)
        rank, timeout = handles.index(self._handle.text), opts.timeout or self._options._timeout
        # Subgroups too: their ranks lose their meaning, and they would hold rank 0's port.
        for group in list(self._family):
            group.close(0, RuntimeError("the group was reconfigured"))
        try:
            communicator = self._handle.join(handles[0], rank, len(handles), timeout)
            self._use(communicator)
            # A rank that is still at another attempt must not pass for a member of this one.
            communicator.options(label=f"reconfigure with uuid {opts.uuid}").barrier()
        except Exception as error:
            self._group.close()
            self._use(_failed(f"`_reconfigure` failed: {error}"))
            raise
        self._rank, self._size = rank, len(handles)
        return Work([])

    def shutdown(self) -> None:
        super().shutdown()
        self._handle.close()

    def _check(self, handles: list[str]) -> None:
        for handle in handles:
            parse(handle)
        if len(set(handles)) != len(handles):
            raise InvalidArgumentError("reconfigure: a handle is listed twice")
        if self._handle.text not in handles:
            raise InvalidArgumentError("reconfigure: this rank's own handle is not listed")


class ReconfigurableGroup(ProcessGroup):
    """Torch's own class reads the rank and size from fields that a backend in Python cannot change."""

    def __init__(self, store: Store, backend: ReconfigurableBackend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        backend.serve(self)

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()


def _failed(reason: str) -> Communicator:
    [communicator] = Communicator.local(1)
    communicator.abort(reason)
    return communicator
