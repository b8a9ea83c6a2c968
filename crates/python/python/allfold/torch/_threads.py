"""The threads that run futures' callbacks."""

import queue
import threading
import time
from collections.abc import Callable

_NAME = "allfold-torch-callbacks"


class Worker:
    """Runs jobs in order, on a thread that the first one starts.

    With `overtake_after`, a job that takes more seconds no longer holds up the next, which it may wait for.
    The standard executor would join its thread at exit before a stuck call could be aborted.
    """

    def __init__(self, overtake_after: float | None = None) -> None:
        self._overtake_after = overtake_after
        self._overtaken: list[threading.Thread] = []
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=_NAME, daemon=True)
        self._state = threading.Lock()
        self._stopped = False

    def submit(self, job: Callable[[], None]) -> None:
        """Queue `job`, or run it here if the thread has been stopped."""
        with self._state:
            if not self._stopped:
                if self._thread.ident is None:
                    self._thread.start()
                self._jobs.put(job)
                return
        job()

    def stop(self, seconds: float) -> None:
        """Give the queued jobs `seconds` to end."""
        with self._state:
            self._stopped = True
            self._jobs.put(None)
        deadline = time.monotonic() + seconds
        _join([self._thread], deadline)
        _join(self._overtaken, deadline)

    def _serve(self) -> None:
        while job := self._jobs.get():
            if self._overtake_after is None:
                job()
            else:
                thread = threading.Thread(target=job, name=_NAME, daemon=True)
                thread.start()
                thread.join(self._overtake_after)
                self._overtaken = [it for it in [*self._overtaken, thread] if it.is_alive()]
            del job  # It holds tensors.


def _join(threads: list[threading.Thread], deadline: float) -> None:
    for thread in threads:
        if thread.ident is not None and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


def is_callback_thread() -> bool:
    """Whether this thread runs the callbacks of some group's futures."""
    return threading.current_thread().name == _NAME
