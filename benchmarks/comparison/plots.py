"""Results as pictures: time and bus bandwidth against size. Only this module needs matplotlib.

Usage: python -m comparison.plots RESULTS.json PICTURE...
"""

import sys
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .results import Contest, Results
from .units import size_name

OUR_COLOURS = ["#0060c0", "#00a0a0", "#7040c0"]
PEER_COLOURS = ["#e07000", "#707070", "#c03060", "#a09000", "#805030", "#e090b0", "#70a040", "#202020"]
PEER_MARKERS = "s^vDP<>X"
MAX_TICKS = 7


def draw(results: Results) -> Figure:
    figure = Figure(figsize=(10, 0.5 + 3.4 * len(results.contests)), layout="constrained")
    figure.suptitle(results.title, fontweight="bold")
    figure.supxlabel(
        f"Median of {results.rounds} rounds on {results.machine}", fontsize="small", color="#606060"
    )
    rows = figure.subplots(len(results.contests), 2, squeeze=False)
    for contest, (time_axes, bandwidth_axes) in zip(results.contests, rows, strict=True):
        draw_contest(contest, time_axes, bandwidth_axes)
    return figure


def draw_contest(contest: Contest, time_axes: Axes, bandwidth_axes: Axes) -> None:
    ours = zip(contest.ours, cycle(OUR_COLOURS), cycle(["o-"]))
    peers = zip(contest.peers, cycle(PEER_COLOURS), (f"{marker}--" for marker in cycle(PEER_MARKERS)))
    sizes = contest.sizes()
    for width, lines in [(2.2, ours), (1.2, peers)]:
        for series, colour, style in lines:
            times = series.medians()
            bandwidths = [size * contest.bus_factor / time / 1e3 for size, time in times.items()]
            for axes, values in [(time_axes, list(times.values())), (bandwidth_axes, bandwidths)]:
                axes.plot(
                    sizes, values, style, color=colour, label=series.name, linewidth=width, markersize=4
                )
    time_axes.set(title=f"{contest.title}: time (lower is better)", yscale="log")
    lowest, highest = time_axes.get_ylim()
    if highest < 100 * lowest:
        time_axes.yaxis.set_major_locator(LogLocator(subs=[1, 2, 5]))
    time_axes.yaxis.set_major_formatter(FuncFormatter(lambda microseconds, _: duration(microseconds)))
    time_axes.yaxis.set_minor_formatter(NullFormatter())
    time_axes.legend(frameon=False, fontsize="small")
    bandwidth_axes.set(title="bus bandwidth (higher is better)", ylabel="GB/s")
    bandwidth_axes.set_ylim(0, 1.05 * bandwidth_axes.dataLim.ymax)
    ticks = size_ticks(sizes)
    for axes in [time_axes, bandwidth_axes]:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [size_name(tick).replace(" ", "\n") for tick in ticks], fontsize="small")
        axes.set_xticks([], minor=True)
        axes.grid(color="#e4e4e4")
        axes.spines[["top", "right"]].set_visible(False)


def size_ticks(sizes: list[int]) -> list[int]:
    """The sizes themselves if their labels fit, or else evenly spaced powers of two."""
    if len(sizes) <= MAX_TICKS and all(size.bit_count() == 1 for size in sizes):
        return sizes
    powers = range(sizes[0].bit_length() - 1, sizes[-1].bit_length() + 1)
    return [1 << power for power in powers[:: 1 + len(powers) // MAX_TICKS]]


def duration(microseconds: float) -> str:
    unit, factor = ("s", 1e6) if microseconds >= 1e6 else ("ms", 1e3) if microseconds >= 1e3 else ("µs", 1)
    return f"{microseconds / factor:g} {unit}"


def main() -> None:
    source, *pictures = map(Path, sys.argv[1:])
    # The same results then give the same file.
    matplotlib.rcParams.update({"svg.hashsalt": "allfold", "axes.titlesize": "medium"})
    figure = draw(Results.load(source))
    for picture in pictures:
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
