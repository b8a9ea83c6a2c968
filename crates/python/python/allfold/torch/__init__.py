"""The `torch.distributed` backend "allfold".

PyTorch finds it by entry point, so `torch.distributed.init_process_group("allfold")` needs no import.
"""

# Every `import torch` loads this module, so it imports little until it is asked to.
from typing import Any

__all__ = ["register"]

_OLDEST_TORCH = (2, 14)


def register() -> None:
    """Make the name "allfold" known to PyTorch. Only an application without entry points calls this."""
    import torch.distributed

    torch.distributed.Backend.register_backend("allfold", _create, extended_api=True, devices=["cpu", "cuda"])


def _on_torch_import() -> None:
    """An old torch does not look for backends, and would only call this one unknown."""
    import torch

    if _torch_version() < _OLDEST_TORCH:
        import torch.distributed

        if torch.distributed.is_available():
            register()


def _torch_version() -> tuple[int, ...]:
    import torch

    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _create(group: object, options: object) -> Any:
    import torch

    if _torch_version() < _OLDEST_TORCH:
        needed = ".".join(map(str, _OLDEST_TORCH))
        raise RuntimeError(
            f"the allfold backend needs torch {needed} or later, but this is {torch.__version__}"
        )

    from allfold.torch._backend import create
    from allfold.torch._older_torch import forward_work_queries

    forward_work_queries(_torch_version())
    return create(group)
