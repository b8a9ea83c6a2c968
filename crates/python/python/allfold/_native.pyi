import os
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Generic, SupportsFloat, SupportsIndex, TypeAlias, final

from typing_extensions import Self, TypeVar, disjoint_base

from allfold._errors import Error
from allfold._types import ArrayLike, DType, OpName, Store

__version__: str

_Op: TypeAlias = OpName | PremulSum
_Number: TypeAlias = SupportsFloat | complex
_T_co = TypeVar("_T_co", covariant=True)
_Stats_co = TypeVar("_Stats_co", covariant=True)
_Rank_co = TypeVar("_Rank_co", covariant=True)
_Sparse_co = TypeVar("_Sparse_co", covariant=True)
_Blocks_co = TypeVar("_Blocks_co", covariant=True)
_Array_co = TypeVar("_Array_co", covariant=True, default=Any)
_Received_co = TypeVar("_Received_co", covariant=True, default=Any)

@final
class ErrorFeedback:
    """What compression has lost of one array, which the next call with `options(feedback=...)` adds back."""

    def __new__(cls) -> Self: ...

@final
class PremulSum:
    """The sum of each rank's values times its own factor: a number, or a one-element array."""

    def __new__(cls, factor: float | ArrayLike) -> Self: ...

@final
class CollectiveStats:
    """What one rank did in one call."""

    @property
    def algorithm(self) -> str: ...
    @property
    def steps(self) -> int: ...
    @property
    def bytes_sent(self) -> int: ...
    @property
    def bytes_received(self) -> int: ...
    @property
    def kernel_launches(self) -> int: ...
    @property
    def route(self) -> str: ...

@final
class Array:
    """A result in new memory. `numpy.asarray` and any `from_dlpack` take it without a copy."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType | Any:
        """The name of the elements' type: a `DType`, or NumPy's for a complex number, struct or string."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class RawBuffer:
    """Private and unchecked: `count` contiguous elements at `address`, which `owner` keeps alive.

    `device` is a CUDA device's number, or -1 for host memory. `stream` is a `cudaStream_t`.
    """

    def __new__(
        cls, address: int, count: int, dtype: DType, owner: object, device: int = -1, stream: int = 0, /
    ) -> Self: ...

@final
class Work(Generic[_T_co]):
    """A call in flight. It keeps its arrays alive, and goes on if it is dropped."""

    def wait(self, timeout: float | None = None) -> _T_co:
        """Return the call's result or raise its error, any number of times. A GPU's part is done too.

        After `timeout` seconds it raises the built-in `TimeoutError`, and the call goes on.
        """

    def done(self) -> bool:
        """Whether the call has ended."""

    def exception(self) -> Error | None:
        """The call's error, if it has ended with one. It does not wait."""

    def cancel(self) -> bool:
        """Withdraw a receive that no message has matched, and tell whether it was.

        After `True` it has ended with `CancelledError`, and a later receive gets the message. After
        `False` the call goes on. Other calls cannot be cancelled.
        """

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(self)` at the end: now if the call has ended, else on the callback thread.

        That one thread runs callbacks in turn. They may make calls and wait for them, but must not
        wait for another callback.
        """

    def _join(self, timeout: float | None) -> None: ...
    def __class_getitem__(cls, item: object, /) -> Any: ...

@disjoint_base
class Calls(Generic[_Stats_co, _Rank_co, _Sparse_co, _Blocks_co, _Array_co, _Received_co]):
    """A group's calls, with some options.

    A call works in place unless it is given `out`, which may be the very place that the in-place
    form uses (the whole array, or this rank's block) but must not overlap it otherwise. Counts are in
    elements, and `timeout` is in seconds. Wrong arguments raise at once, blocking or not.
    """

    @property
    def non_blocking(
        self,
    ) -> Calls[
        Work[CollectiveStats],
        Work[int],
        Work[tuple[Array, Array]],
        Work[tuple[Array, list[int]]],
        Work[Array],
        Work[tuple[Array, int]],
    ]:
        """The same calls, each returning its `Work` at once."""

    def options(
        self,
        *,
        timeout: float | None = None,
        algorithm: str | None = None,
        reproducible: bool | None = None,
        channels: int | None = None,
        dtype: DType | None = None,
        stream: int | None = None,
        label: str | None = None,
        compress: str | None = None,
        feedback: ErrorFeedback | None = None,
    ) -> Calls[_Stats_co, _Rank_co, _Sparse_co, _Blocks_co, _Array_co, _Received_co]:
        """The same calls, with these options."""

    def all_reduce(
        self, array: ArrayLike, op: _Op = "sum", *, out: ArrayLike | None = None, timeout: float | None = None
    ) -> _Stats_co:
        """Reduce all ranks' arrays. Every rank gets the same bits."""

    def all_reduce_value(
        self,
        value: _Number,
        op: _Op = "sum",
        *,
        location: SupportsIndex | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Return the reduction of all ranks' numbers, in the type of `value`.

        With `location`, `op` is `"min"` or `"max"`, and it returns `(value, location)` of the rank that won.
        """

    def all_reduce_loc(
        self, array: ArrayLike, locations: ArrayLike, op: OpName, *, timeout: float | None = None
    ) -> _Stats_co:
        """`all_reduce` by `"min"` or `"max"`, which also fills `locations` from the ranks whose values won.

        `locations` are 64-bit and not negative. Among equal values, the least location wins.
        """

    def all_reduce_coalesced(
        self, arrays: Sequence[ArrayLike], op: _Op = "sum", *, timeout: float | None = None
    ) -> _Stats_co:
        """All-reduce arrays of one type and device as one, without copying them together."""

    def all_reduce_sparse(
        self, indices: ArrayLike, rows: ArrayLike, *, row_len: int | None = None, timeout: float | None = None
    ) -> _Sparse_co:
        """Sum sparse arrays, and return their `(indices, rows)`, ascending and without repeats.

        `indices` are 64-bit, not negative, and in host memory. `row_len` is only for flat `rows`,
        and makes the result's shape `(len(indices), row_len)`.
        """

    def reduce(
        self,
        array: ArrayLike,
        op: _Op = "sum",
        root: int = 0,
        *,
        out: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> _Stats_co:
        """Reduce all ranks' arrays to the root. The others' arrays stay, and they need no `out`."""

    def reduce_scatter(
        self,
        array: ArrayLike,
        op: _Op = "sum",
        *,
        out: ArrayLike | None = None,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> _Stats_co:
        """Reduce block `r` of all ranks' arrays to rank `r`. Blocks are equal, or have `counts`."""

    def scan(
        self,
        array: ArrayLike,
        op: _Op = "sum",
        *,
        exclusive: bool = False,
        out: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> _Stats_co:
        """Reduce the arrays of the ranks up to this one, or with `exclusive` those before it.

        An exclusive scan leaves rank 0's array, or its `out`, as it is.
        """

    def scan_value(
        self, value: _Number, op: _Op = "sum", *, exclusive: bool = False, timeout: float | None = None
    ) -> Any:
        """Return the `scan` of the ranks' numbers. An exclusive one is `None` on rank 0."""

    def broadcast(
        self, array: ArrayLike, root: int = 0, *, out: ArrayLike | None = None, timeout: float | None = None
    ) -> _Stats_co:
        """Copy the root's array to every rank."""

    def broadcast_new(
        self, array: ArrayLike | DType, root: int = 0, *, timeout: float | None = None
    ) -> _Array_co:
        """Return the elements of the root's array, however many they are.

        The others' `array` only gives the type and the device, and may be the name of a type.
        """

    def broadcast_object(self, value: object = None, root: int = 0, *, timeout: float | None = None) -> Any:
        """Return a copy of the root's `value`. It is unpickled, so the root can run any code here."""

    def all_gather(
        self,
        array: ArrayLike,
        *,
        out: ArrayLike | None = None,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> _Stats_co:
        """Fill `out` with all ranks' arrays; in place, fill each block of `array` from its rank."""

    def all_gather_new(self, array: ArrayLike, *, timeout: float | None = None) -> _Blocks_co:
        """Return `(blocks, offsets)`: all ranks' arrays, of any lengths, and where each starts."""

    def all_gather_object(self, value: object, *, timeout: float | None = None) -> Any:
        """Return a list of all ranks' values. They are unpickled, so any rank can run any code here."""

    def gather(
        self,
        array: ArrayLike,
        root: int = 0,
        *,
        out: ArrayLike | None = None,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> _Stats_co:
        """`all_gather` to the root alone. The others give their one block, and need no `out`."""

    def gather_new(self, array: ArrayLike, root: int = 0, *, timeout: float | None = None) -> _Blocks_co:
        """`all_gather_new` to the root alone. The others get empty blocks."""

    def gather_object(self, value: object, root: int = 0, *, timeout: float | None = None) -> Any:
        """`all_gather_object` to the root alone. The others get `None`."""

    def scatter(
        self,
        array: ArrayLike | None,
        root: int = 0,
        *,
        out: ArrayLike | None = None,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> _Stats_co:
        """Send block `r` of the root's array to rank `r`'s `out`, or else to its `array`."""

    def all_to_all(
        self,
        array: ArrayLike,
        *,
        out: ArrayLike | None = None,
        send_counts: Sequence[int] | None = None,
        receive_counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> _Stats_co:
        """Send block `r` to rank `r`, and fill block `r` from it. Counts come together, with `out`."""

    def all_to_all_new(
        self, array: ArrayLike, send_counts: Sequence[int], *, timeout: float | None = None
    ) -> _Blocks_co:
        """Send `send_counts[r]` elements to rank `r`, and return the `(blocks, offsets)` sent here."""

    def barrier(self, *, timeout: float | None = None) -> _Stats_co:
        """Wait until every rank has called it."""

    def send(self, array: ArrayLike, to: int, tag: int = 0, *, timeout: float | None = None) -> _Stats_co:
        """Send to one rank. Over 16 KiB, it waits for its receive."""

    def receive(
        self, array: ArrayLike, source: int | None = None, tag: int = 0, *, timeout: float | None = None
    ) -> _Rank_co:
        """Fill `array` from `source`, or from any rank, and return the sender."""

    def receive_new(
        self,
        like: ArrayLike | DType,
        source: int | None = None,
        tag: int = 0,
        *,
        timeout: float | None = None,
    ) -> _Received_co:
        """Return `(array, sender)` of a message of any length. `like` is a type's name, or an array of it."""

    def batch(
        self,
        sends: Sequence[tuple[ArrayLike, int, int]] = (),
        receives: Sequence[tuple[ArrayLike, int, int]] = (),
        *,
        timeout: float | None = None,
    ) -> _Stats_co:
        """Run sends and receives of one type and device, each `(array, rank, tag)`, all at once."""

@final
class Communicator(
    Calls[CollectiveStats, int, tuple[Array, Array], tuple[Array, list[int]], Array, tuple[Array, int]]
):
    """One rank's membership of a group. Making one joins a job; the environment gives what is not set."""

    def __new__(
        cls,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        local_rank: int | None = None,
        store: Store | str | os.PathLike[str] | None = None,
        master_addr: str | None = None,
        master_port: int | None = None,
        secret: str | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        liveness: float | None = None,
        port: int | None = None,
        advertise: str | None = None,
        interface: str | None = None,
        reproducible: bool | None = None,
        algorithm: str | None = None,
        profile: str | os.PathLike[str] | None = None,
        growable: bool = False,
    ) -> Self: ...
    @staticmethod
    def from_env() -> Communicator:
        """Join the job that launched this process. With no launcher, it is a world of one."""

    @staticmethod
    def local(size: int, *, timeout: float | None = None) -> list[Communicator]:
        """A whole world in this process, for tests. Give each rank a thread."""

    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def global_ranks(self) -> list[int]: ...
    def link_to(self, rank: int) -> str | None:
        """The kind of link to `rank`, such as `shm` or `tls`."""

    def allocate(self, count: int, dtype: object) -> Array:
        """`count` zeros in memory that this host's ranks read where it lies, so that long calls copy less."""

    def recent_calls(self) -> list[str]:
        """This rank's last collectives in the group, oldest first."""

    def split(self, name: str, colour: int | None, key: int = 0) -> Communicator | None:
        """Make a group of the ranks that give each `colour`, ordered by `key`. Every rank calls it."""

    def group(self, name: str, ranks: Sequence[int]) -> Communicator:
        """Make a group of these ranks, with no messages. Only they call it."""

    def shrink(self, min_ranks: int) -> Communicator:
        """After a failure, return a group of the ranks that are left. Each of them calls it.

        It raises `LostError` if they are fewer than `min_ranks`. Ask for more than half of the job, or
        both sides of a split network may carry on.
        """

    def grow(self, min_ranks: int) -> Communicator:
        """Like `shrink`, but it needs no failure, and also admits those who wait, as the last ranks."""

    @property
    def newcomers(self) -> int:
        """How many of the group's last ranks were admitted by the call that made it."""

    def abort(self, reason: str = "no reason given") -> None:
        """Fail the group on every rank, from any thread."""

    def close(self) -> None:
        """Let calls in flight end, and leave the group. Its subgroups stay open. Exit does it too."""

    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None, /
    ) -> None: ...

@final
class Steps:
    """Private: what the members of an elastic job do between steps."""

    def __new__(cls, world: Communicator, min_ranks: int | None) -> Self: ...
    @staticmethod
    def check(min_ranks: int | None) -> None: ...
    def next(self, world: Communicator, state: object, count: int) -> int | Communicator | None: ...
    def end(self, world: Communicator, lost: list[int] | None) -> bool: ...

@final
class LightGbmHooks:
    """Private: this thread's hooks, from when it is made until `close`."""

    def __new__(cls, world: Communicator, throw: int) -> Self: ...
    @property
    def addresses(self) -> tuple[int, int]: ...
    def close(self) -> set[int]: ...

def run_command(program: str, prefix: Sequence[str], arguments: Sequence[str]) -> int: ...
def join_for_torch(
    rank: int, world_size: int, store: Store, host: str | None, timeout: float
) -> Communicator: ...
