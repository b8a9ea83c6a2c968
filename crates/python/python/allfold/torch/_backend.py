"""Torch's `Backend` interface: each method checks its tensors, and hands a call to the group.

Torch fixes the methods' names, and passes their arguments by position.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from math import prod
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Store

from allfold import Communicator, Error, InvalidArgumentError, UnsupportedError
from allfold.torch import _calls, _devices, _is_old_torch
from allfold.torch._group import Group
from allfold.torch._names import GroupNames
from allfold.torch._observe import is_profiling, profiled
from allfold.torch._tensors import buffer, check_alike, only, reduction, source, target
from allfold.torch._work import Transfer, Work

if TYPE_CHECKING or not _is_old_torch():
    from torch._C._distributed_c10d import Backend as TorchBackend
else:
    from allfold.torch._old_torch import BackendBase as TorchBackend

_Started = TypeVar("_Started", bound=Work | None)


class Backend(TorchBackend):
    """One rank's membership of a process group."""

    supports_splitting = supports_shrinking = not _is_old_torch()
    # Torch 2.14 recurses without end on any of these that is left out.
    supports_coalescing = supports_reconfigure = supports_window = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(
        self,
        communicator: Communicator,
        timeout: timedelta,
        global_ranks: list[int],
        parent: "Backend | None" = None,
    ) -> None:
        super().__init__(communicator.rank, communicator.world_size)
        self._rank, self._size = communicator.rank, communicator.world_size
        self._options = TorchBackend.Options("allfold", timeout)
        self._options.global_ranks_in_group = global_ranks
        # The groups that share this one's links.
        self._family: WeakSet[Group] = parent._family if parent else WeakSet()
        self._use(communicator)

    def _use(self, communicator: Communicator) -> None:
        self._group = Group(communicator, self._options._timeout, self)
        self._family.add(self._group)
        self._run = self._group.run
        self._coalesced: list[Work] | None = None
        self._subgroup_names = GroupNames()

    @property
    def is_open(self) -> bool:
        return self._group.is_open

    @property
    def error(self) -> Exception | None:
        return self._group.error

    def subgroup(self, ranks: list[int], timeout: timedelta) -> "Backend":
        """A group of these ranks, on the same links. It sends nothing, so this group may have failed."""
        communicator = self._group.communicator.group(self._subgroup_names.next(ranks), ranks)
        parents = self._options.global_ranks_in_group or range(self._size)
        return Backend(communicator, timeout, [parents[rank] for rank in ranks], self)

    def serve(self, group: ProcessGroup) -> None:
        """Become `group`'s backend, for every type of device."""
        group._set_default_backend(ProcessGroup.BackendType.CUSTOM)
        for device in _devices():
            group._register_backend(torch.device(device), ProcessGroup.BackendType.CUSTOM, self)

    def getBackendName(self) -> str:
        return "allfold"

    @property
    def options(self) -> TorchBackend.Options:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)
        self._options._timeout = timeout

    def _get_sequence_number_for_group(self) -> int:
        """`TORCH_DISTRIBUTED_DEBUG=DETAIL` compares it between ranks."""
        return self._group.calls_made

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def abort(self) -> None:
        if self._group.is_open:
            self._group.abort("the process group was aborted")

    def shutdown(self) -> None:
        self._group.close()

    def split(self, store: Store, ranks: list[int], options: TorchBackend.Options) -> "Backend | None":
        return self.subgroup(ranks, options._timeout) if self._rank in ranks else None

    def shrink(
        self, excluded: list[int], flags: int = 0, options: TorchBackend.Options | None = None
    ) -> "Backend":
        """The caller says who is left, so there is nothing to agree on. Torch then ends this group."""
        from allfold.torch._shrink import correct_shrunk_groups  # It imports this module.

        correct_shrunk_groups()
        ranks = sorted(set(range(self._size)) - set(excluded))
        shrunk = self.subgroup(ranks, (options or self._options)._timeout)
        if flags == torch.distributed.distributed_c10d.SHRINK_ABORT:
            # Torch 2.14 would only destroy this group, which waits for the calls in flight.
            self._group.communicator.abort("the process group was aborted")
        else:
            # Torch is about to abort subgroups, whose last calls may not have ended on every rank.
            # An error is left for the first call, or only some survivors might move to the new group.
            with contextlib.suppress(Error):
                shrunk._group.calls.options(label="shrink_group").barrier()
        return shrunk

    def get_reconfigure_handle(self) -> str:
        raise UnsupportedError("reconfiguring needs init_process_group(..., enable_reconfigure=True)")

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have no part in making it."""

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        tensor = only(tensors)
        op = reduction(opts.reduceOp, tensor.dtype)
        if not tensor.is_sparse:
            return self._run(opts, tensors, _calls.all_reduce, tensor, op)
        if op != "sum":
            raise UnsupportedError("sparse tensors can only be summed")
        if tensor.is_cuda and opts.asyncOp:
            # The sum is new memory, which has to belong to the caller's stream.
            opts.asyncOp = False
            self._run(opts, tensors, _calls.all_reduce_sparse, tensor)
            return self._group.start(tensors, lambda: None)
        return self._run(opts, tensors, _calls.all_reduce_sparse, tensor)

    allreduce_sparse = allreduce

    def start_all_reduce(self, tensor: Tensor, op: _calls.Op, **options: Any) -> Work:
        """An asynchronous all-reduce of a dense tensor, with the extension's `options`."""
        check_alike("all_reduce", [tensor])
        calls = self._group.calls.options(**options)
        return self._group.run_async(calls, [tensor], _calls.all_reduce, tensor, op)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work | None:
        by_type = defaultdict(list)
        for tensor in tensors:
            by_type[tensor.dtype].append(tensor)
        for alike in by_type.values():
            check_alike("all_reduce_coalesced", alike)
        batches = [(alike, reduction(opts.reduceOp, dtype)) for dtype, alike in by_type.items()]
        return self._run(opts, tensors, _calls.all_reduce_many, batches)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        tensor = only(tensors)
        check_alike("reduce", tensors)
        op = reduction(opts.reduceOp, tensor.dtype)
        return self._run(opts, tensors, _calls.reduce, tensor, op, self._root(opts), self._rank)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        check_alike("broadcast", tensors)
        return self._run(opts, tensors, _calls.broadcast, only(tensors), self._root(opts), self._rank)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        return self.allgather_coalesced([[block] for block in only(outputs)], [only(inputs)], opts)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        self._check_one_each("all_gather", outputs)
        own = [tensor.numel() for tensor in outputs[self._rank]]
        if own != (given := [tensor.numel() for tensor in inputs]):
            raise InvalidArgumentError(f"all_gather: {given} elements are given, but their place has {own}")
        flat = [tensor for tensors in outputs for tensor in tensors]
        check_alike("all_gather", inputs + flat)
        return self._run(opts, flat, _calls.all_gather_lists, outputs, inputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        pairs = list(zip(outputs, inputs, strict=True))
        for whole, block in pairs:
            self._check_whole("all_gather", whole, block)
        return self._run(opts, outputs, _calls.all_gather, pairs, self._rank)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        output, blocks = only(outputs), only(inputs)
        self._check_one_each("reduce_scatter", blocks)
        _check_blocks("reduce_scatter", [blocks[self._rank]], output)
        check_alike("reduce_scatter", blocks)
        op = reduction(opts.reduceOp, output.dtype)
        return self._run(opts, outputs, _calls.reduce_scatter_list, output, blocks, op)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        triples = []
        for block, whole in zip(outputs, inputs, strict=True):
            self._check_whole("reduce_scatter", whole, block)
            triples.append((block, whole, reduction(opts.reduceOp, block.dtype)))
        return self._run(opts, outputs, _calls.reduce_scatter, triples, self._rank)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        tensor, root = only(inputs), self._root(opts)
        if root != self._rank:
            return self.gather_single(tensor, tensor, opts)
        blocks = only(outputs)
        self._check_one_each("gather", blocks)
        _check_blocks("gather", blocks, tensor)
        return self._run(opts, blocks, _calls.gather_list, blocks, tensor, root)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        root = self._root(opts)
        if root != self._rank:
            check_alike("gather", [tensor])
            return self._run(opts, [tensor], _calls.gather, None, tensor, root)
        self._check_whole("gather", output, tensor)
        return self._run(opts, [output], _calls.gather, output, tensor, root)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        output, root = only(outputs), self._root(opts)
        blocks = only(inputs) if root == self._rank else []
        if root == self._rank:
            self._check_one_each("scatter", blocks)
        _check_blocks("scatter", blocks, output)
        return self._run(opts, outputs, _calls.scatter, output, blocks, root)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int], opts: Any
    ) -> Work | None:
        check_alike("all_to_all", [tensor, output])
        receive, send = self._lengths(output, output_splits), self._lengths(tensor, input_splits)
        return self._run(opts, [output], _calls.all_to_all, output, tensor, receive, send)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        self._check_one_each("all_to_all", outputs)
        self._check_one_each("all_to_all", inputs)
        check_alike("all_to_all", inputs + outputs)
        return self._run(opts, outputs, _calls.all_to_all_lists, outputs, inputs)

    def barrier(self, opts: Any) -> Work | None:
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        return self._run(opts, [], _calls.barrier, stream)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Any call that times out names all the ranks that never came."""
        opts.asyncOp = False
        self.barrier(opts)

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        tensor = only(tensors)
        check_alike("send", tensors)
        send = self._group.calls.non_blocking.send
        return self._transfer("send", lambda: send(buffer(source(tensor)), to, tag), tensor, tensor)

    def recv(self, tensors: list[Tensor], sender: int | None, tag: int) -> Work:
        tensor = only(tensors)
        check_alike("recv", tensors)
        plain, receive = target(tensor), self._group.calls.non_blocking.receive
        return self._transfer("recv", lambda: receive(buffer(plain), sender, tag), tensor, plain)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def start_coalescing(self) -> None:
        """Calls still start at once. They are only noted, to give one `Work` for all."""
        self._coalesced = []
        self._run = lambda *arguments: self._noted(self._group.run(*arguments))

    def end_coalescing(self) -> Work:
        works, self._coalesced, self._run = self._coalesced or [], None, self._group.run
        return self._group.start([], _wait_all, works)

    def _transfer(self, name: str, begin: Callable[[], Any], tensor: Tensor, plain: Tensor) -> Work:
        def start() -> Work:
            return Transfer(begin(), tensor, plain, self._group.transfer_callbacks)

        return self._noted(profiled(name, start) if is_profiling() else start())

    def _noted(self, work: _Started) -> _Started:
        if self._coalesced is not None and isinstance(work, Work):
            self._coalesced.append(work)
        return work

    def _root(self, opts: Any) -> int:
        root: int = opts.rootRank
        if not 0 <= root < self._size:
            raise InvalidArgumentError(f"the root is rank {root}, which is not in a group of {self._size}")
        return root

    def _check_one_each(self, call: str, blocks: Sequence[object]) -> None:
        if len(blocks) != self._size:
            raise InvalidArgumentError(f"{call}: the list has {len(blocks)} entries for {self._size} ranks")

    def _check_whole(self, call: str, whole: Tensor, block: Tensor) -> None:
        check_alike(call, [whole, block])
        if whole.numel() != block.numel() * self._size:
            raise InvalidArgumentError(
                f"{call}: {whole.numel()} elements are not {self._size} blocks of {block.numel()}"
            )

    def _lengths(self, tensor: Tensor, splits: list[int]) -> list[int]:
        """The elements for each rank, where `splits` counts rows and is empty if they are equal."""
        rows = len(tensor)
        shares = splits or [rows // self._size] * self._size
        if len(shares) != self._size or sum(shares) != rows or min(shares) < 0:
            how = f"as {splits}" if splits else "equally"
            raise InvalidArgumentError(f"all_to_all: cannot split {rows} rows {how} for {self._size} ranks")
        return [share * prod(tensor.shape[1:]) for share in shares]


def backend_of(group: ProcessGroup | None, device: torch.device) -> Backend:
    """What serves `device` in `group`, or in the default group."""
    found = (group or torch.distributed.distributed_c10d._get_default_group())._get_backend(device)
    # `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps backends.
    backend = getattr(found, "wrapped_pg", found)
    if not isinstance(backend, Backend):
        raise UnsupportedError(f'the process group\'s backend for {device.type} tensors is not "allfold"')
    return backend


def _check_blocks(call: str, blocks: Sequence[Tensor], like: Tensor) -> None:
    check_alike(call, [like, *blocks])
    for block in blocks:
        if block.numel() != like.numel():
            raise InvalidArgumentError(f"{call}: one block has {block.numel()} elements, not {like.numel()}")


def _wait_all(works: Sequence[Work]) -> None:
    """Not `wait`, which could run callbacks on the thread that their calls need."""
    for work in works:
        work.join()
        if (error := work.exception()) is not None:
            raise error
