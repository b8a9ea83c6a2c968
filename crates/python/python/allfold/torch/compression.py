"""Compressed gradients for DDP: `model.register_comm_hook(Compression("int8"), compression_hook)`."""

import torch
from torch.distributed import GradBucket, ProcessGroup
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from allfold import ErrorFeedback
from allfold.torch._backend import backend_of

__all__ = ["Compression", "compression_hook"]


class Compression:
    """The state of `compression_hook` for one model, whose DDP uses `process_group`, or else the default one.

    With `feedback`, what a step's rounding loses is added to the next step's gradients. That takes 4 bytes of
    host memory for each parameter.
    """

    def __init__(
        self, codec: str = "int8", *, feedback: bool = True, process_group: ProcessGroup | None = None
    ) -> None:
        self.codec, self.feedback, self.process_group = codec, feedback, process_group
        self._buckets: dict[int, tuple[list[int], ErrorFeedback]] = {}

    def reset(self) -> None:
        """Drop what has been lost so far, as after a step whose gradients were huge."""
        self._buckets.clear()

    def __getstate__(self) -> dict[str, object]:
        """DDP is copied with its hook. Like DDP's own, the copy is for the default group."""
        return {**vars(self), "process_group": None, "_buckets": {}}

    def _feedback_of(self, bucket: GradBucket) -> ErrorFeedback | None:
        if not self.feedback:
            return None
        # DDP fills its buckets anew after the first step, and an error belongs to its parameter.
        index, contents = bucket.index(), [id(parameter) for parameter in bucket.parameters()]
        if index not in self._buckets or self._buckets[index][0] != contents:
            self._buckets[index] = contents, ErrorFeedback()
        return self._buckets[index][1]


def compression_hook(state: Compression, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients, compressed between hosts. Sparse ones are sent as they are."""
    gradients = bucket.buffer()
    if gradients.is_sparse:
        return allreduce_hook(state.process_group, bucket)  # type: ignore[arg-type]
    backend = backend_of(state.process_group, gradients.device)
    work = backend.start_all_reduce(
        gradients, "avg", compress=state.codec, feedback=state._feedback_of(bucket)
    )
    return work.get_future().then(lambda future: future.value()[0])
