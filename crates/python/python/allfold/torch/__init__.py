"""The `torch.distributed` backend "allfold".

PyTorch finds it by entry point, so `torch.distributed.init_process_group("allfold")` needs no import.
"""

# Every `import torch` loads this module, so it imports nothing that could fail until it is asked to.
import contextlib
import os
from typing import Any

__all__ = ["register"]

_REPLACE_GLOO = "ALLFOLD_REPLACE_GLOO"
_OLDEST_TORCH = (2, 6)


def register() -> None:
    """Make the name "allfold" known to PyTorch. Only an application without entry points calls this."""
    from torch.distributed import Backend

    if not _is_old_torch():
        Backend.register_backend("allfold", _create, extended_api=True, devices=_devices())
    elif "allfold" not in Backend.backend_list:
        from allfold.torch._old_torch import adapt_torch

        # The GPUs are counted when a group is made, and not by every `import torch`.
        Backend.register_backend("allfold", _create, extended_api=True, devices=["cpu"])
        adapt_torch()


def _on_torch_import() -> None:
    # An old torch does not look for backends. An error here would fail `import torch`.
    with contextlib.suppress(Exception):
        if _is_old_torch():
            register()
    if os.environ.get(_REPLACE_GLOO):
        import torch.distributed

        if torch.distributed.is_available():
            from allfold.torch._replace_gloo import replace_gloo

            replace_gloo()


def _torch_version() -> tuple[int, ...]:
    import torch

    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _is_old_torch() -> bool:
    """Whether it needs `_old_torch`."""
    return _torch_version() < (2, 14)


def _devices() -> list[str]:
    """Code such as `ShardedTensor.gather` takes any listed accelerator to be there."""
    import torch

    return ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]


def _create(group: Any, options: object) -> Any:
    _prepare_torch()
    from allfold.torch._setup import create

    backend: Any = create(group)
    if _is_old_torch():
        from allfold.torch._old_torch import WholeGroup

        return WholeGroup(group.group_rank, group.group_size, backend)
    return backend


def _prepare_torch(user: str = "the allfold backend", oldest: tuple[int, int] = _OLDEST_TORCH) -> None:
    import torch

    if _torch_version() < oldest:
        raise RuntimeError(
            f"{user} needs torch {oldest[0]}.{oldest[1]} or later, but this is {torch.__version__}"
        )

    from allfold.torch._futures import order_callbacks
    from allfold.torch._work_queries import forward_work_queries

    order_callbacks()
    if not _is_old_torch():
        forward_work_queries(_torch_version())
