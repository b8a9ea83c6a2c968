"""One suite's results in full, as `compare` prints them."""

import statistics
from collections.abc import Sequence

from .results import Contest, Results, Series
from .units import size_name, time_name

MAX_PEERS_LISTED = 3


def section(results: Results) -> str:
    method = (
        f"Median of {results.rounds} rounds on {results.machine}, {results.date}, "
        "with the range of the middle half. A ratio is the median of the rounds' ratios; above 1 is a win."
    )
    return "\n\n".join([f"### {results.title}", method, *map(table, results.contests)]) + "\n"


def times(series: Series) -> dict[int, str]:
    """Each size's median, with the middle half of the rounds."""
    medians = series.medians()
    return {
        size: time_name(medians[size]) + (f" ({time_name(low)}-{time_name(high)})" if low < high else "")
        for size, (low, high) in series.spreads().items()
    }


def table(contest: Contest) -> str:
    sizes, peers = contest.sizes(), contest.peers
    listed = peers if len(peers) <= MAX_PEERS_LISTED else []
    rows = [[f"{each.name}, µs", *times(each).values()] for each in [*contest.ours, *listed]]
    for each in [*contest.ours, *listed]:
        shares = [row.get("communication_share") for row in each.median_rows().values()]
        if None not in shares:
            rows.append([f"{each.name}, share spent communicating", *(f"{share:.0%}" for share in shares)])
    reference = peers[0].name if len(peers) == 1 else "Fastest other"
    if len(peers) > len(listed):
        fastest = {size: contest.fastest_peer(size) for size in sizes}
        rows += [
            [f"{reference}, µs", *(time_name(peer.medians()[size]) for size, peer in fastest.items())],
            ["Chosen", *(row["algorithm"] for row in contest.ours[0].median_rows().values())],
            [reference, *(peer.name for peer in fastest.values())],
        ]
    for ours in contest.ours if peers else []:
        ratios = contest.ratios(ours)
        figures = [*ratios, *([statistics.geometric_mean(ratios)] if len(ratios) > 1 else [])]
        rows.append([f"**{reference} / {ours.name}**", *(f"**{ratio:.2f}**" for ratio in figures)])
    heading = [contest.title, *map(size_name, sizes), "Geometric mean"]
    return markdown(heading[: max(map(len, rows))], rows)


def markdown(heading: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    rule = [*["---"] * text_columns, *["---:"] * (len(heading) - text_columns)]
    padded = ([*row, *[""] * (len(heading) - len(row))] for row in [heading, rule, *rows])
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
