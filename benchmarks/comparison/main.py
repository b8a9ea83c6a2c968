"""Compare allfold with Open MPI, MPICH, Intel MPI and Gloo, installing them if they are absent.

Contenders take turns, because times drift between runs, and each one's median counts. Each suite prints its
tables and leaves NAME.json in the results folder. The manual's tables and plots are then made again.
"""

import argparse
import datetime
import platform
import re
import signal
import sys
from pathlib import Path

from . import pages, scale, tables
from .commands import BENCHMARKS, ComparisonError, output_of, progress
from .contenders import Call
from .results import Contest, Results
from .suites import SUITES, processors
from .tools import Tools
from .units import parse_counts, parse_sizes

TITLES = {**{name: suite.title for name, suite in SUITES.items()}, scale.NAME: scale.TITLE}


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:16}{title}" for name, title in TITLES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="the suites to run (default: all)")
    add("--rounds", type=int, metavar="N", help="turns for each contender (default: 2 to 15, by suite)")
    add("--sizes", type=parse_sizes, help="bytes of the array, such as 8,64K,1M (default: by suite)")
    add(
        "--results",
        type=Path,
        default=pages.RESULTS,
        metavar="DIR",
        help="keep results there, and edit no page",
    )
    add("--redraw", action="store_true", help="measure nothing, and use the results that are kept")
    add("--png", action="store_true", help="draw PNG beside SVG")
    add("--allfold", type=Path, metavar="PATH", help="use this binary, and build none")
    add(
        "--python", type=Path, metavar="PATH", help="use this interpreter as it is, and install nothing in it"
    )
    add("--host-network", action="store_true", help="use no network namespace for suites on one host")
    add = parser.add_argument_group("the suite scale").add_argument
    add("--ranks", type=parse_counts, default=scale.RANKS, metavar="LIST", help="(default: 16,64,256)")
    add(
        "--max-peer-ranks",
        type=int,
        default=scale.MAX_PEER_RANKS,
        metavar="N",
        help="with more ranks, allfold runs alone (default: %(default)s)",
    )
    add(
        "--time-limit",
        type=float,
        default=scale.TIME_LIMIT_SECONDS,
        metavar="SECONDS",
        help="for each job (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if not arguments.time_limit > 0:
        parser.error("--time-limit must be above 0")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    for name in arguments.suites:
        if name not in TITLES:
            parser.error(f"there is no suite {name!r}; the suites are {', '.join(TITLES)}")
    return arguments


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(processors())} cores of {model[1] if model else platform.machine()}"


def measure(name: str, tools: Tools, sizes: list[int] | None, rounds: int | None) -> Results:
    suite = SUITES[name]
    rounds = rounds or suite.rounds
    lineups = list(suite.lineups(Call(tools, sizes or suite.sizes)))
    for number in range(1, rounds + 1):
        for lineup in lineups:
            progress(f"{name}, round {number} of {rounds}: {lineup.title}")
            for contender in [*lineup.ours, *lineup.peers]:
                contender.take_turn()
    contests = [
        Contest(
            lineup.title,
            lineup.call.bus_factor(),
            [contender.series for contender in lineup.ours],
            [contender.series for contender in lineup.peers],
        )
        for lineup in lineups
    ]
    return Results(name, suite.title, datetime.date.today().isoformat(), machine(), rounds, contests)


def measure_scale(tools: Tools, arguments: argparse.Namespace) -> scale.ScaleResults:
    rounds = arguments.rounds or scale.ROUNDS
    entries = scale.measure(tools, arguments.ranks, arguments.max_peer_ranks, rounds, arguments.time_limit)
    return scale.ScaleResults(datetime.date.today().isoformat(), machine(), rounds, entries)


def section(path: Path) -> str:
    if path.stem == scale.NAME:
        return scale.ScaleResults.load(path).section()
    return tables.section(Results.load(path))


def show(path: Path, tools: Tools, png: bool) -> None:
    print(section(path), flush=True)
    if path.stem in pages.shown_plots() and len(Results.load(path).contests[0].sizes()) > 1:
        pictures = [path.with_suffix(suffix) for suffix in ([".svg", ".png"] if png else [".svg"])]
        python = tools.python_with("matplotlib")
        output_of(["env", f"PYTHONPATH={BENCHMARKS}", python, "-m", "comparison.plots", path, *pictures])


def run(arguments: argparse.Namespace) -> None:
    allfold, python = (path and path.absolute() for path in [arguments.allfold, arguments.python])
    tools = Tools(allfold, python, arguments.host_network)
    paths = {name: arguments.results / f"{name}.json" for name in arguments.suites or TITLES}
    if not arguments.redraw:
        arguments.results.mkdir(parents=True, exist_ok=True)
    elif not arguments.suites:
        paths = {name: path for name, path in paths.items() if path.exists()}
        if not paths:
            raise ComparisonError(f"there are no results in {arguments.results}")
    failed = []
    for name, path in paths.items():
        try:
            if not arguments.redraw:
                output_of([*tools.one_host, "true"])  # Fail now, and not after the builds.
                if name == scale.NAME:
                    measure_scale(tools, arguments).save(path)
                else:
                    measure(name, tools, arguments.sizes, arguments.rounds).save(path)
            show(path, tools, arguments.png)
        except ComparisonError as error:
            progress(f"{name}: {error}")
            failed.append(name)
    if arguments.results.resolve() == pages.RESULTS:
        pages.update_pages()
    if failed:
        raise ComparisonError(f"failed: {', '.join(failed)}")


def main() -> None:
    # As an exception, the signal also ends the contender whose turn it is.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run(parse_arguments())
    except (ComparisonError, OSError) as error:
        sys.exit(f"compare: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
