"""The suite `scale`: what it costs to start many ranks on one host. Its results are not times by size."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import footprint
from .commands import Command, ComparisonError, progress
from .footprint import Footprint
from .results import save_json
from .tables import markdown
from .tools import Tools

NAME = "scale"
TITLE = "Start, one sum and exit, with many ranks on one host"
ROUNDS = 3
RANKS = [16, 64, 256]
MAX_PEER_RANKS = 256
TIME_LIMIT_SECONDS = 300


@dataclass
class Entry:
    """One contender with one number of ranks."""

    name: str
    ranks: int
    rounds: list[Footprint] = field(default_factory=list)
    failure: str | None = None
    """What ended its last round. It takes no more after that."""

    def row(self) -> list[str]:
        if self.failure:
            return [str(self.ranks), self.name, f"round {len(self.rounds) + 1}: {self.failure}"]
        median = sorted(self.rounds, key=lambda round_: round_.set_up_seconds)[len(self.rounds) // 2]
        seconds = (f"{figure:.2f}" for figure in [median.set_up_seconds, median.cpu_seconds])
        counts = (f"{figure:.0f}" for figure in [median.threads, median.descriptors])
        return [str(self.ranks), self.name, *seconds, f"{median.pss_bytes / (1 << 20):.1f}", *counts]


@dataclass
class ScaleResults:
    date: str
    machine: str
    rounds: int
    entries: list[Entry]

    def save(self, path: Path) -> None:
        save_json(asdict(self), path)

    @staticmethod
    def load(path: Path) -> "ScaleResults":
        try:
            fields = json.loads(path.read_text())
            for entry in fields["entries"]:
                entry["rounds"] = [Footprint(**round_) for round_ in entry["rounds"]]
            return ScaleResults(**{**fields, "entries": [Entry(**entry) for entry in fields["entries"]]})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ComparisonError(f"cannot read the results in {path}: {error!r}") from None

    def table(self) -> str:
        heading = ["Ranks", "Library", "Set-up, s", "CPU, s", "Memory, MiB", "Threads", "Descriptors"]
        return markdown(heading, [entry.row() for entry in self.entries], 2)

    def section(self) -> str:
        method = f"The median set-up of {self.rounds} on {self.machine}, {self.date}."
        return f"### {TITLE}\n\n{method} Memory, threads and descriptors are a rank's.\n\n{self.table()}\n"


def contenders(tools: Tools, ranks: int, with_peers: bool) -> Iterator[tuple[str, Command, Path]]:
    """Each one's name, launcher and program."""
    run: Command = [tools.allfold, "run", "--ranks", str(ranks), "--"]
    yield "allfold", run, tools.example("scale_rank")
    for transport in ["tls", "quic", "tcp"]:
        yield (
            f"allfold, {transport}",
            ["env", f"ALLFOLD_TRANSPORT={transport}", *run],
            tools.example("scale_rank"),
        )
    if with_peers:
        yielding = ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
        for mpi, options in [(tools.open_mpi, yielding), (tools.mpich, [])]:
            yield mpi.name, [*mpi.launcher, "-n", str(ranks), "--bind-to", "none", *options], mpi.scale_rank


def measure(
    tools: Tools, counts: Sequence[int], max_peer_ranks: int, rounds: int, time_limit: float
) -> list[Entry]:
    jobs = [
        (Entry(name, ranks), launcher, program)
        for ranks in counts
        for name, launcher, program in contenders(tools, ranks, ranks <= max_peer_ranks)
    ]
    for number in range(1, rounds + 1):
        for entry, launcher, program in jobs:
            if entry.failure is None:
                try:
                    entry.rounds.append(
                        footprint.measure(tools.one_host, launcher, program, entry.ranks, time_limit)
                    )
                except footprint.JobError as error:
                    entry.failure = str(error)
                outcome = entry.failure or entry.rounds[-1]
                progress(f"{NAME}, round {number} of {rounds}: {entry.name}, {entry.ranks} ranks: {outcome}")
    return [entry for entry, *_ in jobs]
