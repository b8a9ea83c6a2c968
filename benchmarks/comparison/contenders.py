"""The command line of each contender, and its turns."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field

from .commands import BENCHMARKS, Command, ComparisonError, output_of
from .results import Series
from .tools import Mpi, Tools

TURN_SECONDS = 600
KEPT_KEYS = {"bytes", "time_us", "algorithm", "route", "communication_share", "losses"}


@dataclass
class Contender:
    """Commands that between them print one JSON object a size, and the rows that they have given."""

    series: Series
    commands: list[Command] = field(default_factory=list)
    others: dict[str, Series] = field(default_factory=dict)
    """The series that its commands also print rows for, by the name in those rows."""

    def take_turn(self) -> None:
        for command in self.commands:
            lines = output_of(command, TURN_SECONDS).splitlines()
            rows = [json.loads(line) for line in lines if line.startswith("{")]
            if not rows:
                raise ComparisonError(f"{self.series.name} printed no results")
            for row in rows:
                series = self.others.get(row.get("series"), self.series)
                series.rows.append({key: row[key] for key in row if key in KEPT_KEYS})


@dataclass
class Call:
    """What all the contenders of a contest do, and where."""

    tools: Tools
    sizes: Sequence[int]
    collective: str = "all-reduce"
    ranks: int = 2
    cores: Sequence[int] = ()
    """Processors that the ranks share. With none, each rank is bound to its own."""
    link: str | None = None
    """The link between two hosts, as `two_hosts` names it. With none, all ranks are on one."""

    def bus_factor(self) -> float:
        others = (self.ranks - 1) / self.ranks
        return {"all-reduce": 2 * others, "broadcast": 1.0}.get(self.collective, others)

    def place(self) -> Command:
        network = [BENCHMARKS / "two_hosts", self.link] if self.link else self.tools.one_host
        return [*network, *(["taskset", "-c", ",".join(map(str, self.cores))] if self.cores else [])]

    def bench(self, *options: str, transport: str = "shm") -> Command:
        launch = [] if self.link else ["--ranks", str(self.ranks), *([] if self.cores else ["--bind"])]
        sizes = ",".join(map(str, self.sizes))
        flags = [*launch, "--transport", transport, "--sizes", sizes, "--json", *options]
        return [*self.place(), self.tools.allfold, "bench", self.collective, *flags]

    def allfold(self, name: str = "allfold", *options: str, transport: str = "shm") -> Contender:
        return Contender(Series(name), [self.bench(*options, transport=transport)])

    def in_turns(self, algorithms: Sequence[str]) -> list[Contender]:
        """A contender for each algorithm. The first runs them all, in one job."""
        launch = ["run", "--ranks", str(self.ranks), *([] if self.cores else ["--bind"]), "--"]
        program: Command = [
            self.tools.example("algorithm_turns"),
            ",".join(algorithms),
            ",".join(map(str, self.sizes)),
        ]
        first, *others = map(Series, algorithms)
        command = [*self.place(), self.tools.allfold, *launch, *program]
        return [Contender(first, [command], {each.name: each for each in others}), *map(Contender, others)]

    def mpi(self, mpi: Mpi, *options: str, suffix: str = "") -> Contender:
        launch = [*mpi.launcher, "-n", str(self.ranks), *(mpi.unbound if self.cores else mpi.bound)]
        program: Command = [mpi.program, self.collective, *map(str, self.sizes)]
        return Contender(Series(mpi.name + suffix), [[*self.place(), *launch, *options, *program]])

    def all_mpis(self) -> list[Contender]:
        intel = [self.tools.intel_mpi] if platform.machine() == "x86_64" else []
        return [self.mpi(mpi) for mpi in [self.tools.open_mpi, self.tools.mpich, *intel]]

    def torch(self, script: Sequence[str], transport: str | None, suffix: str = "") -> Contender:
        """A script of this folder with its arguments, over a transport of allfold or else over Gloo."""
        # One thread a rank is what torchrun sets. Ranks are not bound, as Gloo has threads of its own.
        variables = [
            "env",
            "OMP_NUM_THREADS=1",
            "HF_HUB_OFFLINE=1",
            "HF_HUB_DISABLE_PROGRESS_BARS=1",
            "TORCH_CPP_LOG_LEVEL=ERROR",
            f"ALLFOLD_TRANSPORT={transport or 'auto'}",
        ]
        launch: Command = []
        if not self.link:
            launch = ["GLOO_SOCKET_IFNAME=lo", self.tools.allfold, "run", "--ranks", str(self.ranks), "--"]
        elif self.ranks > 2:
            place = '--nodes 2 --node-rank "$RANK" --master "$MASTER_ADDR:$MASTER_PORT"'
            launch = [
                "sh",
                "-c",
                f'exec "$0" run --ranks {self.ranks // 2} {place} -- "$@"',
                self.tools.allfold,
            ]
        program: Command = [
            self.tools.torch_python,
            BENCHMARKS / script[0],
            "allfold" if transport else "gloo",
        ]
        name = f"allfold, {transport}" if transport else self.tools.gloo_name
        return Contender(Series(name + suffix), [[*self.place(), *variables, *launch, *program, *script[1:]]])
