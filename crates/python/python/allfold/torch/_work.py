"""The handles of calls in flight, and their futures."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.futures import Future

import allfold
from allfold.torch._futures import Origin, failable, note_origin, on_their_gpu, settle
from allfold.torch._observe import report_end
from allfold.torch._order import CallQueue, Slot, current
from allfold.torch._tensors import deliver
from allfold.torch._threads import Worker, is_callback_thread
from allfold.torch._work_queries import note_asked

_NO_TIMEOUT = timedelta(0)


class Work(torch.distributed.Work):
    """A call that some other thread will `end`."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._ended = False
        self._error: Exception | None = None
        # A bare lock wakes a waiter several times faster than an event does.
        self._running = threading.Lock()
        self._running.acquire()
        self._state = threading.RLock()
        self._future: Future[list[Tensor]] | None = None
        # What completes the future, until some thread takes it to do so.
        self._promise: Future[list[Tensor]] | None = None
        self._slot: Slot | None = None
        self._result: Future[int] | None = None

    def end(self, error: Exception | None) -> None:
        """Wake those who wait. Callbacks run elsewhere, as they may make calls and wait for them."""
        with self._state:
            self._error, self._ended = error, True
            result = self._result
        try:
            # First, so that the profiler and the flight recorder know of the end before a waiter does.
            if result is not None:
                report_end(result, error)
        finally:
            self._running.release()

    def join(self, seconds: float | None = None) -> bool:
        """Wait for the end, good or bad, and tell whether it came."""
        if not self._ended and self._running.acquire(timeout=-1 if seconds is None else seconds):
            self._running.release()
        return self._ended

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        seconds = timeout.total_seconds() if timeout and timeout > _NO_TIMEOUT else None
        if not self.join(seconds):
            raise torch.distributed.DistBackendError(f"timed out after waiting {seconds} s; the call goes on")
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


class Collective(Work):
    """A call that its group's thread runs. Later calls wait for its future to be completed."""

    def __init__(self, outputs: list[Tensor], queue: CallQueue) -> None:
        super().__init__(outputs)
        self._queue = queue

    def _complete_future_at_end(self) -> None:
        # Completing it runs the callbacks that took no slot of their own, such as those attached in C++.
        slot = self._slot = Slot(self._queue, self._set_promise, holds_other_groups=False)

        def complete() -> None:
            self.join()
            slot.run()

        self._queue.callbacks.submit(complete)


class Transfer(Work):
    """A send or a receive, which the extension advances. `plain` may stand in for a strided output."""

    def __init__(self, native: "allfold.Work[Any]", tensor: Tensor, plain: Tensor, callbacks: Worker) -> None:
        super().__init__([tensor])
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
