"""What a suite measured, and its JSON file. Tables and plots need nothing else."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .commands import ComparisonError

Row = dict[str, Any]
"""One JSON line of a benchmark: `bytes`, `time_us` and whatever else it tells."""


@dataclass
class Series:
    """One contender's rows, of all rounds."""

    name: str
    rows: list[Row] = field(default_factory=list)

    def best_rows(self) -> dict[int, Row]:
        slowest_first = sorted(self.rows, key=lambda row: (row["bytes"], -row["time_us"]))
        return {row["bytes"]: row for row in slowest_first}

    def best(self) -> dict[int, float]:
        """Microseconds a call, by size in bytes."""
        return {size: row["time_us"] for size, row in self.best_rows().items()}


@dataclass
class Contest:
    """One call, timed for each of `ours` and measured against the fastest of `peers`."""

    title: str
    bus_factor: float
    ours: list[Series]
    peers: list[Series]

    def sizes(self) -> list[int]:
        return list(self.ours[0].best())

    def fastest_peer(self, size: int) -> Series:
        return min(self.peers, key=lambda peer: peer.best()[size])

    def ratios(self, ours: Series) -> list[float]:
        return [self.fastest_peer(size).best()[size] / time for size, time in ours.best().items()]


@dataclass
class Results:
    suite: str
    title: str
    date: str
    machine: str
    rounds: int
    contests: list[Contest]

    def save(self, path: Path) -> None:
        save_json(asdict(self), path)

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            fields = json.loads(path.read_text())
            for contest in fields["contests"]:
                for side in ["ours", "peers"]:
                    contest[side] = [Series(**series) for series in contest[side]]
            return Results(**{**fields, "contests": [Contest(**contest) for contest in fields["contests"]]})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ComparisonError(f"cannot read the results in {path}: {error!r}") from None


def save_json(fields: dict[str, Any], path: Path) -> None:
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_text(json.dumps(fields, separators=(",", ":")) + "\n")
    unfinished.replace(path)
