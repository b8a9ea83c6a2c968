"""The manual's tables and plots agree with the kept results, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from comparison.commands import ComparisonError
from comparison.pages import BEGIN, END, RESULTS, ROOT, TABLES, pages, shown_plots, with_tables

each_page = pytest.mark.parametrize("page", pages(), ids=lambda page: str(page.relative_to(ROOT)))


def without_code_blocks(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    """Those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_generated_tables_are_what_the_results_give(page: Path) -> None:
    text = page.read_text("utf-8")
    assert text == with_tables(text), "run benchmarks/compare --redraw"


def test_a_table_is_replaced_and_the_text_around_it_is_kept() -> None:
    new_text = with_tables(f"before\n{BEGIN}headline -->\n| stale |\n{END}\nafter\n")
    assert new_text == f"before\n{BEGIN}headline -->\n\n{TABLES['headline']()}\n\n{END}\nafter\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{BEGIN}nothing -->\n{END}", "no table 'nothing'"),
        (f"{BEGIN}headline -->\nprose\n{BEGIN}sockets -->\n{END}", "needs a line"),
        (f"| a table |\n{END}", "needs a line"),
    ],
)
def test_a_wrong_marker_is_an_error(text: str, message: str) -> None:
    with pytest.raises(ComparisonError, match=message):
        with_tables(text)


def test_every_table_and_every_plot_is_shown() -> None:
    manual = "".join(page.read_text("utf-8") for page in pages())
    assert [name for name in TABLES if f"{BEGIN}{name} -->" not in manual] == []
    assert {plot.stem for plot in RESULTS.glob("*.svg")} == shown_plots()


@each_page
def test_links_lead_to_files_and_headings(page: Path) -> None:
    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(page))
    broken = []
    for link in re.findall(r"]\((?!\w+:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
