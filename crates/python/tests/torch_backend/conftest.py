"""Leaves out the tests of what the installed torch does not have."""

import pytest
import torch

collect_ignore = ["test_torch_recovery.py", "test_torchft.py"] if torch.__version__ < "2.14" else []


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def applies(item: pytest.Item) -> bool:
        return all(torch.__version__ >= mark.args[0] for mark in item.iter_markers("torch_since"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
