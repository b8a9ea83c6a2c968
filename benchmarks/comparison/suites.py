"""Who is compared with whom, on which calls."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from .contenders import Call, Contender
from .results import Series
from .units import parse_sizes

ALGORITHMS = [
    "direct",
    "ring",
    "pairwise",
    "recursive-doubling",
    "recursive-halving",
    "circulant",
    "tree",
    "hierarchical",
]
SOCKET_LINKS = ["tls", "quic", "tcp"]
MODEL = "distilbert/distilgpt2"


@dataclass
class Lineup:
    """A contest before it is run."""

    title: str
    call: Call
    ours: list[Contender]
    peers: list[Contender]


Lineups = Callable[[Call], Iterator[Lineup]]


@dataclass
class Suite:
    title: str
    sizes: list[int]
    rounds: int
    lineups: Lineups
    """Takes an all-reduce on 2 ranks at the suite's sizes."""


SUITES: dict[str, Suite] = {}


def suite(title: str, sizes: str = "8,1K,64K,1M,16M,128M", rounds: int = 5) -> Callable[[Lineups], None]:
    def register(lineups: Lineups) -> None:
        name = lineups.__name__.replace("_", "-")
        SUITES[name] = Suite(title, parse_sizes(sizes) if sizes else [], rounds, lineups)

    return register


def processors() -> list[int]:
    return sorted(os.sched_getaffinity(0))


@suite("Shared memory", rounds=15)
def shm(call: Call) -> Iterator[Lineup]:
    yield Lineup("all-reduce, 2 ranks", call, [call.allfold()], call.all_mpis())


@suite(
    "Buffers from allocate, against ordinary ones, all written before each call", "1M,4M,16M,128M", rounds=15
)
def shared(call: Call) -> Iterator[Lineup]:
    ours = call.allfold("allocated", "--rewrite", "--shared")
    yield Lineup("all-reduce, 2 ranks", call, [ours], [call.allfold("ordinary", "--rewrite")])


@suite("More ranks than cores", "8,1K,64K,1M,16M")
def oversubscribed(call: Call) -> Iterator[Lineup]:
    call = replace(call, ranks=5, cores=processors()[:2])
    open_mpi = call.mpi(call.tools.open_mpi, "--oversubscribe", "--mca", "mpi_yield_when_idle", "1")
    yield Lineup(f"all-reduce, 5 ranks on {len(call.cores)} cores", call, [call.allfold()], [open_mpi])


@suite("Other collectives over shared memory", rounds=10)
def collectives(call: Call) -> Iterator[Lineup]:
    for collective in ["reduce-scatter", "all-gather", "broadcast", "all-to-all"]:
        call = replace(call, collective=collective)
        yield Lineup(f"{collective}, 2 ranks", call, [call.allfold()], call.all_mpis())


@suite("16-bit types and reproducible mode, against allfold's own f32", rounds=15)
def types(call: Call) -> Iterator[Lineup]:
    ours = [call.allfold(dtype, "-d", dtype) for dtype in ["bf16", "f16"]]
    ours.append(call.allfold("f32, reproducible", "--reproducible"))
    yield Lineup("all-reduce, 2 ranks", call, ours, [call.allfold("f32")])


@suite("Sizes in between, and odd ones", "100,4K,16K,16388,40004,256K,1000004,4M,8388612,48M", rounds=8)
def odd_sizes(call: Call) -> Iterator[Lineup]:
    yield Lineup("all-reduce, 2 ranks", call, [call.allfold()], call.all_mpis())
    one_more_a_rank = [size + extra for size in call.sizes if size.bit_count() == 1 for extra in [0, 2]]
    if one_more_a_rank:
        call = replace(call, collective="all-gather", sizes=one_more_a_rank)
        yield Lineup("all-gather of u8, 2 ranks", call, [call.allfold("allfold", "-d", "u8")], [])


@suite("The planner's choice, against each algorithm forced", "8,1K,16K,128K,1M,4M", rounds=5)
def planner(call: Call) -> Iterator[Lineup]:
    for ranks in range(2, 9):
        call = replace(call, ranks=ranks, cores=processors() if ranks > len(processors()) else ())
        chosen, *forced = call.in_turns(["planner", *ALGORITHMS])
        yield Lineup(f"all-reduce, {ranks} ranks", call, [chosen], forced)


def over_each_socket_link(call: Call, *options: str) -> list[Contender]:
    return [call.allfold(f"allfold, {link}", *options, transport=link) for link in SOCKET_LINKS]


@suite("Sockets on loopback", rounds=10)
def loopback(call: Call) -> Iterator[Lineup]:
    over_tcp = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
    open_mpi = call.mpi(call.tools.open_mpi, *over_tcp, suffix=", TCP")
    yield Lineup("all-reduce, 2 ranks", call, over_each_socket_link(call), [open_mpi])


def against_rate(name: str, megabits: int, call: Call) -> Lineup:
    rows = [{"bytes": size, "time_us": size * 8 / megabits} for size in call.sizes]
    return Lineup(
        "all-reduce, 2 ranks",
        call,
        over_each_socket_link(call, "--iters", "1"),
        [Contender(Series(name, rows))],
    )


@suite("Two hosts at MTU 1500, shaped to 1 Gbit/s", "1M,4M,16M", rounds=3)
def shaped(call: Call) -> Iterator[Lineup]:
    yield against_rate("Line rate", 1000, replace(call, link="shaped"))


@suite("Two hosts whose every flow is capped at 200 Mbit/s", "32M", rounds=2)
def capped(call: Call) -> Iterator[Lineup]:
    yield against_rate("One flow's cap", 200, replace(call, link="capped"))


@suite("Two hosts at 1 Gbit/s, with a round trip of 50 ms", "256M", rounds=2)
def distant(call: Call) -> Iterator[Lineup]:
    yield against_rate("Line rate", 1000, replace(call, link="distant"))


@suite("Compressed calls between two hosts, against uncompressed ones", "1M,16M", rounds=5)
def compress(call: Call) -> Iterator[Lineup]:
    networks = {"shaped": "1 Gbit/s", "10gbit": "10 Gbit/s", "plain": "No limit"}
    for link, network in networks.items():
        for transport in ["tls", "quic"] if link == "shaped" else ["tls", "tcp"]:
            call = replace(call, link=link)
            # One short call would pass within the shaper's burst.
            bench = partial(call.allfold, transport=transport)
            ours = [bench(codec, "--iters", "3", "--compress", codec) for codec in ["int8", "bf16"]]
            yield Lineup(f"{network}, {transport}", call, ours, [bench("uncompressed", "--iters", "3")])


def against_gloo(title: str, call: Call, transports: Sequence[str], script: Sequence[str] = ()) -> Lineup:
    script = script or ["torch_allreduce.py", *map(str, call.sizes)]
    ours = [call.torch(script, transport) for transport in transports]
    return Lineup(title, call, ours, [call.torch(script, None)])


@suite("PyTorch on one host")
def torch(call: Call) -> Iterator[Lineup]:
    yield against_gloo("all_reduce, 2 ranks", call, ["shm"])


@suite("PyTorch between two hosts at MTU 1500, unshaped", rounds=8)
def torch_hosts(call: Call) -> Iterator[Lineup]:
    call = replace(call, link="plain")
    yield against_gloo("all_reduce, 2 ranks", call, ["auto", "quic", "tcp"])


@suite("PyTorch between two hosts that lose 1% of packets", "1K,1M,16M", rounds=2)
def torch_loss(call: Call) -> Iterator[Lineup]:
    call = replace(call, link="lossy")
    yield against_gloo("all_reduce, 2 ranks", call, ["auto", "quic", "tcp"])


@suite("PyTorch on two hosts of two ranks, at 1 Gbit/s", "16M", rounds=2)
def torch_nodes(call: Call) -> Iterator[Lineup]:
    yield against_gloo("all_reduce, 4 ranks", replace(call, link="shaped", ranks=4), ["auto"])


@suite("A DDP training step on one host", sizes="", rounds=2)
def ddp(call: Call) -> Iterator[Lineup]:
    call.tools.fetch_model(MODEL)
    yield against_gloo("distilgpt2, 2 ranks", call, ["shm"], ["torch_ddp_step.py", "--model", MODEL])


@suite("Fine-tuning with DDP between two hosts, at 1 Gbit/s", sizes="", rounds=1)
def fine_tune(call: Call) -> Iterator[Lineup]:
    call.tools.fetch_model(MODEL)

    def contender(transport: str | None, hook: str) -> Contender:
        script = ["torch_fine_tune.py", "--model", MODEL, "--hook", hook]
        return replace(call, link="shaped").torch(
            script, transport, "" if hook == "none" else f", {hook} hook"
        )

    ours = [contender("tls", "none"), contender("tls", "int8")]
    yield Lineup("distilgpt2, 2 ranks", call, ours, [contender(None, "none"), contender(None, "fp16")])
