"""One process group's communicator, and the threads that its calls run on.

A blocking call runs on the caller's thread, and an asynchronous one on the extension's progress thread.
One that needs Python when its turn comes is the blocking function on the group's own thread: it copies
lists or strided tensors, follows a CUDA stream, or waits for a future's callbacks.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

import allfold
from allfold import Communicator, Error, UnsupportedError, _exit
from allfold.torch._calls import NEEDS_NO_COPY, Calls
from allfold.torch._observe import FINISHED, is_profiling, profiled, recorded_groups, span
from allfold.torch._order import CallQueue, pending, wait_for_slots
from allfold.torch._threads import Worker
from allfold.torch._work import NativeCollective, QueuedCollective, Work, attempt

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
        # Not the collectives' callback thread, which waits for each of them in turn.
        self.transfer_callbacks = Worker(overtake_after=1.0)
        self.is_open = True
        self.calls_made = 0
        self._error: Exception | None = None
        self._queue = CallQueue(communicator.abort)
        # The calls of the group's thread. They come after all those of the progress thread.
        self._in_flight: set[Work] = set()
        self._last_native: allfold.Work[Any] | None = None
        self.set_timeout(timeout)
        _open.add(self)

    @property
    def error(self) -> Exception | None:
        """That of the first asynchronous call that failed."""
        last = self._last_native
        return self._error or (last.exception() if last else None)

    def set_timeout(self, timeout: timedelta) -> None:
        self.calls = self._with_timeout(timeout)
        self._queue.timeout = timeout.total_seconds()

    def run(self, opts: Any, outputs: list[Tensor], call: Callable[..., Any], *arguments: Any) -> Work | None:
        """Run `call(calls, *arguments)` as torch's `opts` say. `outputs` is its future's value."""
        timeout = opts.timeout
        calls = self.calls if timeout <= _UNSET else self._with_timeout(timeout)
        if opts.asyncOp:
            return self.run_async(calls, outputs, call, *arguments)
        self.calls_made += 1
        if is_profiling():
            with span(call.__name__):
                self._block(call, calls, arguments)
        else:
            self._block(call, calls, arguments)
        return FINISHED if recorded_groups else None

    def run_async(
        self, calls: Calls, outputs: list[Tensor], call: Callable[..., Any], *arguments: Any
    ) -> Work:
        """`run`, for an asynchronous call with the options of `calls`."""
        self.calls_made += 1
        if is_profiling():
            return profiled(call.__name__, lambda: self._begin(calls, outputs, call, arguments))
        return self._begin(calls, outputs, call, arguments)

    def _begin(
        self, calls: Calls, outputs: list[Tensor], call: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Work:
        needs_no_copy, native = NEEDS_NO_COPY.get(call), None
        try:
            if needs_no_copy and needs_no_copy(*arguments) and not self._must_queue():
                native = call(calls.non_blocking, *arguments)
        except Exception:
            pass  # It was refused, and has no place yet. Below, it is tried again in its turn.
        if native is not None:
            if native.done() and native.exception() is None:
                return Work(outputs)
            self._last_native = native
            return NativeCollective(outputs, self._queue, native, self._note_error)
        return self.start(outputs, _keeping_its_place, call, calls, *arguments)

    def _block(self, call: Callable[..., None], calls: Calls, arguments: tuple[Any, ...]) -> None:
        if self._must_queue():
            self.start([], lambda: None).join()
        elif self._last_native:
            self._join_native()
        call(calls, *arguments)

    def start(self, outputs: list[Tensor], call: Callable[..., None], *arguments: Any) -> Work:
        """Run `call(*arguments)` on the group's thread, after what the caller's CUDA stream holds now."""
        if outputs and outputs[0].is_cuda:
            # The side stream would join the capture, and waiting for it would spoil the graph.
            if torch.cuda.is_current_stream_capturing():
                raise UnsupportedError("a call cannot be captured in a CUDA graph")
            ready = torch.cuda.current_stream(outputs[0].device).record_event()
            call = functools.partial(_on_side_stream, outputs[0].device, ready, call)
        work = QueuedCollective(outputs, self._queue)

        def job() -> None:
            self._join_native()
            self._note_error(error := attempt(call, *arguments))
            self._in_flight.discard(work)
            work.end(error)

        self._in_flight.add(work)
        self._queue.submit(job)
        return work

    def abort(self, reason: str) -> None:
        """Fail the group and leave it. Queued calls run first, so that their errors give `reason`."""
        self.communicator.abort(reason)
        self._queue.stop()
        self.close()

    def close(self, seconds: float | None = None, uncaught: BaseException | None = None) -> None:
        """Leave the group once its collectives have ended, aborting those that take over `seconds`."""
        if not self._drain(seconds):
            # Unlike `abort`, this delivers what earlier calls have sent.
            self.communicator.__exit__(None, uncaught or TimeoutError("a call was in flight at exit"), None)
        self._queue.stop()
        self._queue.callbacks.stop(_EXIT_SECONDS)
        self.transfer_callbacks.stop(_EXIT_SECONDS)
        self.communicator.__exit__(None, uncaught, None)
        self.is_open, self._backend, self._error, self._last_native = False, None, self.error, None
        _open.discard(self)

    def _drain(self, seconds: float | None) -> bool:
        """Wait for the collectives in flight, and tell whether all have ended."""
        if self._must_queue():
            last = self.start([], lambda: None)
            return last.join(seconds) or not (self._in_flight - {last} or self._is_native_busy())
        # Python 3.12 cannot start the group's thread at exit.
        if native := self._last_native:
            with contextlib.suppress(TimeoutError, Error):
                native.wait(seconds)
        return not self._is_native_busy()

    def _must_queue(self) -> bool:
        """Whether this thread's next call comes after a callback, or after a call of the group's thread."""
        # Slots first: one that ends in between has put its calls in flight.
        return bool((pending and self._queue.is_held()) or self._in_flight)

    def _is_native_busy(self) -> bool:
        last = self._last_native
        return last is not None and not last.done()

    def _join_native(self) -> None:
        """Wait for the progress thread's collectives, whose results a copy must see."""
        if last := self._last_native:
            try:
                last.wait()
            except Error as error:
                self._note_error(error)
            self._last_native = None

    def _note_error(self, error: Exception | None) -> None:
        self._error = self._error or error

    def _with_timeout(self, timeout: timedelta) -> Calls:
        return self.communicator.options(timeout=timeout.total_seconds())


def _keeping_its_place(call: Callable[..., None], calls: Calls, *arguments: Any) -> None:
    """Later calls may be queued already, and must not pair with the one that other ranks made here.

    So a call that fails is replaced by one that matches only if it failed on every rank.
    """
    try:
        call(calls, *arguments)
    except Exception:
        with contextlib.suppress(Error):
            calls.options(label="in place of a call that failed").barrier()
        raise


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


def _close_all(uncaught: BaseException | None) -> None:
    """A thread that returned from a call while Python shuts down could crash the process."""
    deadline = time.monotonic() + (_EXIT_SECONDS if uncaught is None else 0)
    wait_for_slots(deadline)
    for group in list(_open):
        group.close(max(deadline - time.monotonic(), 0), uncaught)


_exit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
