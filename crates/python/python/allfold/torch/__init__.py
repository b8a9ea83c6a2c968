"""The `torch.distributed` backend "allfold".

PyTorch finds it by entry point, so `torch.distributed.init_process_group("allfold")` needs no import.
"""

# Every `import torch` loads this module, so it imports nothing that could fail until it is asked to.
import contextlib
import os
from typing import Any

__all__ = ["register"]

REPLACE_GLOO = "ALLFOLD_REPLACE_GLOO"
_OLDEST_TORCH = (2, 14)


def register() -> None:
    """Make the name "allfold" known to PyTorch. Only an application without entry points calls this."""
    import torch.distributed

    # Code such as `ShardedTensor.gather` takes any listed accelerator to be there.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    torch.distributed.Backend.register_backend("allfold", _create, extended_api=True, devices=devices)


def _on_torch_import() -> None:
    if os.environ.get(REPLACE_GLOO):
        from allfold.torch._replace_gloo import replace_gloo

        replace_gloo()
    # An old torch does not look for backends, and would only call this one unknown.
    # This only improves a message, and an error here would fail `import torch`.
    with contextlib.suppress(Exception):
        if _torch_version() < _OLDEST_TORCH:
            import torch.distributed

            torch.distributed.Backend.register_backend("allfold", _create, extended_api=True, devices=["cpu"])


def _torch_version() -> tuple[int, ...]:
    import torch

    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _create(group: object, options: object) -> Any:
    _prepare_torch()
    from allfold.torch._setup import create

    return create(group)


def _prepare_torch() -> None:
    import torch

    if _torch_version() < _OLDEST_TORCH:
        needed = ".".join(map(str, _OLDEST_TORCH))
        raise RuntimeError(
            f"the allfold backend needs torch {needed} or later, but this is {torch.__version__}"
        )

    from allfold.torch._futures import order_callbacks
    from allfold.torch._work_queries import forward_work_queries

    order_callbacks()
    forward_work_queries(_torch_version())
