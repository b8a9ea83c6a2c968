"""The methods of `torch.distributed.Work` that torch does not pass on to a backend written in Python."""

import contextlib
import functools
import threading
from typing import Any

import torch


class _Question(threading.local):
    found: list[object] | None = None


_question = _Question()


def note_asked(work: object) -> bool:
    """Whether `get_future` is only being called to find the `work` behind torch's wrapper."""
    found = _question.found
    if found is not None:
        found.append(work)
    return found is not None


@functools.cache
def forward_work_queries(version: tuple[int, ...]) -> None:
    """Torch wraps a Python `Work` in one that says that every call has succeeded.

    Before 2.16, polling would also never end, and a receive from any rank could not tell its source.
    """
    _forward("is_success", "is_success")
    _forward("exception", "exception")
    if version < (2, 16):
        _forward("is_completed", "is_completed")
        _forward("_source_rank", "source_rank")
        _forward("source_rank", "source_rank")
        _forward("result", "result")
        _forward("get_future_result", "get_future_result")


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
