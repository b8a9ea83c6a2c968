"""The handles of calls in flight, and their futures."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from threading import Lock, RLock
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.futures import Future

import allfold
from allfold.torch._futures import Origin, failable, note_origin, on_their_gpu, settle
from allfold.torch._observe import SUCCEEDED, report_end
from allfold.torch._order import CallQueue, Slot, current
from allfold.torch._tensors import deliver
from allfold.torch._threads import Worker, is_callback_thread
from allfold.torch._work_queries import note_asked

_NO_TIMEOUT = timedelta(0)


class Work(torch.distributed.Work):
    """A call that has succeeded. Its subclasses are calls that some thread will `end`."""

    # Defaults, as most of a short call's time is in Python.
    _error: Exception | None = None
    _future: Future[list[Tensor]] | None = None
    # What completes the future, until some thread takes it to do so.
    _promise: Future[list[Tensor]] | None = None
    _slot: Slot | None = None
    _result: Future[int] | None = None

    def __init__(self, outputs: list[Tensor], ended: bool = True) -> None:
        super().__init__()
        self._outputs, self._ended = outputs, ended
        self._state = RLock()

    def end(self, error: Exception | None) -> None:
        """Callbacks run elsewhere, as they may make calls and wait for them."""
        with self._state:
            if self._ended:
                return
            self._error, self._ended = error, True
            result = self._result
        if result is not None:
            report_end(result, error)

    def join(self, seconds: float | None = None) -> bool:
        """Wait for the end, good or bad, and tell whether it came."""
        return True

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        if not self._ended:
            seconds = timeout.total_seconds() if timeout and timeout > _NO_TIMEOUT else None
            if not self.join(seconds):
                raise torch.distributed.DistBackendError(
                    f"timed out after waiting {seconds} s; the call goes on"
                )
        if self._future is not None:
            self._complete_future()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._ended

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def get_future(self) -> Future[list[Tensor]]:
        if note_asked(self):
            return Future()
        # A callback that waits for this future would hold up the very thread that completes it.
        if current.slot is not None or is_callback_thread():
            self.join()
        # Outside the lock, as it may end the call, which runs callbacks.
        self.is_completed()
        with self._state:
            if self._future is None:
                self._promise = Future(devices=self._gpus())
                self._future = failable(self._promise)
                if not self._ended:
                    self._complete_future_at_end()
            future, ended = self._future, self._ended
        if ended:
            self._complete_future()
        elif self._slot is not None:
            note_origin(future, Origin(self._slot, self._gpus()))
        return future

    def get_future_result(self) -> Future[int]:
        """A future of the call's success. The flight recorder asks every call for it."""
        if self._ended and self._error is None:
            return SUCCEEDED
        with self._state:
            if self._result is None:
                self._result = Future()
                if self._ended:
                    report_end(self._result, self._error)
            return self._result

    def _gpus(self) -> list[Any]:
        return list({tensor.device for tensor in self._outputs if tensor.is_cuda})

    def _complete_future_at_end(self) -> None:
        raise NotImplementedError

    def _complete_future(self) -> None:
        if self._future is not None:
            if self._slot is None:
                self._set_promise()
            else:
                self._slot.run()
            # Another thread may have been first, and be about to complete it.
            settle(self._future)

    def _set_promise(self) -> None:
        with self._state:
            promise, self._promise = self._promise, None
        if promise is None:
            return
        with on_their_gpu(self._gpus()):
            if self._error is None:
                promise.set_result(self._outputs)
            else:
                promise.set_exception(self._error)  # type: ignore[arg-type]


class _Collective(Work):
    """Later calls of its group wait for its future to be completed."""

    _queue: CallQueue

    def _complete_future_at_end(self) -> None:
        # Completing it runs the callbacks that took no slot of their own, such as those attached in C++.
        slot = self._slot = Slot(self._queue, self._set_promise, holds_other_groups=False)

        def complete() -> None:
            self.join()
            slot.run()

        self._queue.callbacks.submit(complete)


class QueuedCollective(_Collective):
    """A collective on its group's own thread."""

    def __init__(self, outputs: list[Tensor], queue: CallQueue) -> None:
        super().__init__(outputs, ended=False)
        self._queue = queue
        # A bare lock wakes a waiter several times faster than an event does.
        self._running = Lock()
        self._running.acquire()

    def end(self, error: Exception | None) -> None:
        try:
            # First, so that the profiler and the flight recorder know of the end before a waiter does.
            super().end(error)
        finally:
            self._running.release()

    def join(self, seconds: float | None = None) -> bool:
        if not self._ended and self._running.acquire(timeout=-1 if seconds is None else seconds):
            self._running.release()
        return self._ended


class NativeCollective(_Collective):
    """A collective on the progress thread. The first thread to see that it is done ends it."""

    def __init__(
        self,
        outputs: list[Tensor],
        queue: CallQueue,
        native: "allfold.Work[Any]",
        on_error: Callable[[Exception], None],
    ) -> None:
        super().__init__(outputs, ended=False)
        self._queue, self._native, self._on_error = queue, native, on_error

    def join(self, seconds: float | None = None) -> bool:
        try:
            # This withdraws our callback, as this thread will end the call unless it stops waiting.
            self._native._join(seconds)
        except TimeoutError:
            if seconds is None:
                raise  # It is from a signal's handler.
        finally:
            if not self.is_completed() and self._result is not None:
                self._native.add_done_callback(self.is_completed)
        return self._ended

    def is_completed(self, _: object = None) -> bool:
        if not self._ended and self._native.done():
            # Waiting also lets go of the tensors.
            if error := attempt(self._native.wait):
                self._on_error(error)
            self.end(error)
        return self._ended

    def get_future_result(self) -> Future[int]:
        has_ended, result = self.is_completed(), super().get_future_result()
        if not has_ended:
            self._native.add_done_callback(self.is_completed)
        return result


class Transfer(Work):
    """A send or a receive, which the extension advances. `plain` may stand in for a strided output."""

    def __init__(self, native: "allfold.Work[Any]", tensor: Tensor, plain: Tensor, callbacks: Worker) -> None:
        super().__init__([tensor], ended=False)
        self._callbacks = callbacks
        self._native = native
        self._plain = plain
        if plain is not tensor:
            native.add_done_callback(lambda _: self.is_completed())

    def join(self, seconds: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError, allfold.Error):
            self._native.wait(seconds)
        return self.is_completed()

    def is_completed(self) -> bool:
        with self._state:
            if not self._ended and self._native.done():
                self.end(self._native.exception() or attempt(self._deliver))
            return self._ended

    def get_future_result(self) -> Future[int]:
        self._native.add_done_callback(lambda _: self.is_completed())
        return super().get_future_result()

    def source_rank(self) -> int:
        self.wait()
        return int(self._native.wait())

    _source_rank = source_rank

    def _complete_future_at_end(self) -> None:
        self._native.add_done_callback(lambda _: self._callbacks.submit(self._end_with_future))

    def _end_with_future(self) -> None:
        self.is_completed()
        self._set_promise()

    def _deliver(self) -> None:
        [tensor] = self._outputs
        deliver(self._plain, tensor)
        if tensor.is_cuda and self._plain is not tensor:
            torch.cuda.current_stream(tensor.device).synchronize()


def attempt(call: Callable[..., object], *arguments: object) -> Exception | None:
    """Run `call`, and return its error for whoever waits."""
    try:
        call(*arguments)
    except Exception as error:
        return error
    return None
