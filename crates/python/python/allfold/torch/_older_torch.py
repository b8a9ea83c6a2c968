"""What torch lacks before 2.16 for a backend written in Python."""

import contextlib
import functools
import threading
from typing import Any, TypeVar

import torch
from torch.futures import Future

_T = TypeVar("_T")

_question = threading.local()


def failable(promise: Future[_T]) -> Future[_T]:
    """A future that follows `promise`, and whose error C++ sees as one. DDP would read it as a result."""
    if hasattr(promise, "_set_exception"):
        return promise
    return promise.then(lambda done: done.value())


def note_asked(work: object) -> bool:
    """Whether `get_future` is only being called to find the `work` behind torch's wrapper."""
    found: list[object] | None = getattr(_question, "found", None)
    if found is not None:
        found.append(work)
    return found is not None


@functools.cache
def forward_work_queries(version: tuple[int, ...]) -> None:
    """Torch wraps a Python `Work` in one that forwards only `wait` and `get_future`.

    Polling would then never end, and a receive from any rank could not tell its source.
    """
    if version < (2, 16):
        _forward("is_completed", "is_completed")
        _forward("_source_rank", "source_rank")
        _forward("source_rank", "source_rank")
        _forward("result", "result")


def _forward(name: str, own_name: str) -> None:
    original = getattr(torch.distributed.Work, name)

    def method(wrapper: torch.distributed.Work) -> Any:
        found = _question.found = []
        try:
            with contextlib.suppress(RuntimeError):  # Other backends' work may have no future.
                wrapper.get_future()
        finally:
            _question.found = None
        return getattr(found[0], own_name)() if found else original(wrapper)

    setattr(torch.distributed.Work, name, method)
