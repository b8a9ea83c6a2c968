"""One process group's communicator, and the order of its calls.

A blocking call runs on the caller's thread. An asynchronous one is the same function on the group's
own thread, so that the copies for lists and strided tensors overlap with compute too, and see the
results of the calls before them.
"""

import atexit
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from allfold import Communicator
from allfold.torch._calls import Calls
from allfold.torch._threads import CALLBACKS, COLLECTIVES, Worker
from allfold.torch._work import Work, attempt

# How long calls that are in flight at exit get to end.
_EXIT_SECONDS = 10.0
_UNSET = timedelta(0)

_open: set["Group"] = set()


class Group:
    """Runs the functions of `_calls` in the order in which they were asked for."""

    def __init__(self, communicator: Communicator, timeout: timedelta, backend: object) -> None:
        self.communicator = communicator
        # The debugging wrapper of torch 2.14 keeps only the C++ half of a backend alive.
        self._backend = backend
        self.callbacks = Worker(CALLBACKS)
        self.is_open = True
        self.calls_made = 0
        self._collectives = Worker(COLLECTIVES)
        self._in_flight: deque[Work] = deque()
        self._submitting = threading.RLock()
        self.set_timeout(timeout)
        _open.add(self)

    def set_timeout(self, timeout: timedelta) -> None:
        self.calls = self._with_timeout(timeout)

    def run(
        self, opts: Any, outputs: list[Tensor], call: Callable[..., None], *arguments: Any
    ) -> Work | None:
        """Run `call(calls, *arguments)` as torch's `opts` say. `outputs` is its future's value."""
        self.calls_made += 1
        timeout = opts.timeout
        calls = self.calls if timeout <= _UNSET else self._with_timeout(timeout)
        if opts.asyncOp:
            return self.start(outputs, call, calls, *arguments)
        if self._in_flight:
            self.drain()
        call(calls, *arguments)
        return None

    def start(self, outputs: list[Tensor], call: Callable[..., None], *arguments: Any) -> Work:
        """Run `call(*arguments)` on the group's thread, after what the caller's CUDA stream holds now."""
        if outputs and outputs[0].is_cuda:
            ready = torch.cuda.current_stream(outputs[0].device).record_event()
            call = functools.partial(_on_side_stream, outputs[0].device, ready, call)
        work = Work(outputs, self.callbacks)

        def job() -> None:
            error = attempt(call, *arguments)
            self._in_flight.popleft()
            work.end(error)

        with self._submitting:
            self._in_flight.append(work)
            self._collectives.submit(job)
        return work

    def drain(self) -> None:
        """Wait for the collectives in flight."""
        for work in self._in_flight.copy():
            work.join()

    def close(self, seconds: float | None = None) -> None:
        """Leave the group once its collectives have ended, aborting those that take over `seconds`."""
        if not self._collectives.stop(seconds) and self._in_flight:
            self.communicator.abort("the process exited during a call")
        self._collectives.stop()
        self.callbacks.stop(_EXIT_SECONDS)
        self.communicator.close()
        self.is_open, self._backend = False, None
        _open.discard(self)

    def _with_timeout(self, timeout: timedelta) -> Calls:
        return self.communicator.options(timeout=timeout.total_seconds())


@functools.cache
def _side_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _on_side_stream(device: torch.device, ready: Any, call: Callable[..., None], *arguments: Any) -> None:
    """Ends only when the GPU has, so the result is ready for every stream, and the tensors may be freed."""
    stream = _side_stream(device, threading.get_ident())
    with torch.cuda.device(device), torch.cuda.stream(stream):
        stream.wait_event(ready)
        try:
            call(*arguments)
        finally:
            stream.synchronize()


@atexit.register
def _close_all() -> None:
    """A thread that returned from a call while Python shuts down could crash the process."""
    has_crashed = hasattr(sys, "last_value")
    deadline = time.monotonic() + (0 if has_crashed else _EXIT_SECONDS)
    for group in list(_open):
        group.close(max(deadline - time.monotonic(), 0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
