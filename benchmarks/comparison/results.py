"""What a suite measured, and its JSON file. Tables and plots need nothing else."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from itertools import cycle, groupby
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

    def rounds(self) -> dict[int, list[Row]]:
        """The rows of each size in bytes, the fastest first."""
        rows = sorted(self.rows, key=lambda row: (row["bytes"], row["time_us"]))
        return {size: list(same) for size, same in groupby(rows, key=lambda row: row["bytes"])}

    def median_rows(self) -> dict[int, Row]:
        """Of two in the middle, the slower."""
        return {size: rows[len(rows) // 2] for size, rows in self.rounds().items()}

    def medians(self) -> dict[int, float]:
        """Microseconds a call, by size."""
        return {size: row["time_us"] for size, row in self.median_rows().items()}

    def ratio_to(self, other: "Series", size: int) -> float:
        """The median of the rounds' ratios. The machine changes less within a round than between rounds."""
        ours, theirs = (
            [row["time_us"] for row in each.rows if row["bytes"] == size] for each in [self, other]
        )
        return float(statistics.median(a / b for a, b in zip(cycle(ours), theirs)))

    def spreads(self) -> dict[int, tuple[float, float]]:
        """The range of the middle half of the rounds, by size."""
        middles = {
            size: rows[len(rows) // 4 : len(rows) - len(rows) // 4] for size, rows in self.rounds().items()
        }
        return {size: (rows[0]["time_us"], rows[-1]["time_us"]) for size, rows in middles.items()}


@dataclass
class Contest:
    """One call, timed for each of `ours` and measured against the fastest of `peers`."""

    title: str
    bus_factor: float
    ours: list[Series]
    peers: list[Series]

    def sizes(self) -> list[int]:
        return list(self.ours[0].medians())

    def fastest_peer(self, size: int) -> Series:
        return min(self.peers, key=lambda peer: peer.ratio_to(self.ours[0], size))

    def ratios(self, ours: Series) -> list[float]:
        return [self.fastest_peer(size).ratio_to(ours, size) for size in ours.medians()]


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
