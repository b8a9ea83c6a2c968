"""The threads that run a group's asynchronous collectives, and their callbacks."""

import queue
import threading
from collections.abc import Callable

CALLBACKS = "allfold-torch-callbacks"
COLLECTIVES = "allfold-torch-collectives"


class Worker:
    """Runs jobs in order, on a thread that the first one starts.

    The standard executor would join its thread at exit before a stuck call could be aborted.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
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

    def stop(self, seconds: float | None = None) -> bool:
        """Let the queued jobs end, and tell whether they did in time."""
        with self._state:
            self._stopped = True
            self._jobs.put(None)
        if self._thread.ident is None or self._thread is threading.current_thread():
            return True
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It holds tensors.


def is_callback_thread() -> bool:
    """Whether this thread runs the callbacks of some group's futures."""
    return threading.current_thread().name == CALLBACKS
