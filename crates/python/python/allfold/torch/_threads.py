"""The threads that run futures' callbacks."""

import queue
import threading
from collections.abc import Callable

_NAME = "allfold-torch-callbacks"


class Worker:
    """Runs jobs in order, on a thread that the first one starts.

    The standard executor would join its thread at exit before a stuck call could be aborted.
    """

    def __init__(self) -> None:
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
        if self._thread.ident is not None and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It holds tensors.


def is_callback_thread() -> bool:
    """Whether this thread runs the callbacks of some group's futures."""
    return threading.current_thread().name == _NAME
