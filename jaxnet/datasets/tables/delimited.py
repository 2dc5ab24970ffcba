"""Lines of text as rows of cells: which separator they use, and which of them names the columns."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

HEADER_WITHIN = 50  # lines
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r' *"([^"]|"")*" *')


class Row(NamedTuple):
    separator: str
    end: int  # the number of its last line
    cells: list[str]


def name_key(name: str) -> str:
    """Reduce a column's name to what identifies it."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_header(lines: list[str], wanted: Sequence[str]) -> Row:
    """Return the row that names the most wanted columns, or else the one that looks most like a header.

    DuckDB's own guess cannot serve: where every number has a decimal comma it splits at the commas and skips the
    header as a title, and one ragged row makes it return a single column.
    """
    keys = set(map(name_key, wanted))

    def fit(row: Row) -> tuple[int, int]:
        cells = set(row.cells)
        return len(keys & set(map(name_key, cells))), sum(any(map(str.isalpha, cell)) for cell in cells)

    def shape(row: Row) -> tuple[str, int, int]:
        return row.separator, fit(row)[0], len(row.cells)

    def filled(row: Row) -> int:
        return sum(map(bool, row.cells[1:]))  # pandas leaves the first column unnamed

    candidates = [row for separator in _SEPARATORS for row in _rows(lines, separator)]
    if not any(fit(row)[0] for row in candidates):
        first = _first_row(lines)
        candidates = [row for row in _rows(lines, first.separator) if len(row.cells) == len(first.cells)] or [first]
    best = max(candidates, key=fit)
    # Under columns named 0, 1, 2 a row of data has more words than the header, which is the first row that full.
    return next(row for row in candidates if shape(row) == shape(best) and filled(row) >= filled(best))


def numbered(lines: list[str], separator: str | None) -> Row:
    """Make up a header of numbers from 1 for lines that have none."""
    first = _first_row(lines, separator)
    return Row(first.separator, 0, [str(at + 1) for at in range(len(first.cells))])


def _first_row(lines: list[str], known: str | None = None) -> Row:
    """Return the first row of the usual width, under the separator that gives the most rows one width."""
    marks = known or "\t;|,"  # in a tie the comma comes last, since numbers and sentences hold commas too
    (share, width), separator = max(((_evenness(lines, mark), mark) for mark in marks), key=lambda pair: pair[0][0])
    if share <= 0.5:
        separator, width = known or "\t", 1
    return next((row for row in _rows(lines, separator) if len(row.cells) == width), Row(separator, 0, []))


def is_spaced(lines: list[str], wanted: Sequence[str], even_beside_tabs: bool) -> bool:
    """Tell whether cells are parted by runs of spaces."""
    head, others = lines[:HEADER_WITHIN], ",;|" if even_beside_tabs else _SEPARATORS
    if any(_evenness(head, separator)[0] > 0.5 for separator in others) or _evenness(tabbed(head), "\t")[0] <= 0.8:
        return False
    return not (wanted and set(map(name_key, wanted)) <= set(map(name_key, find_header(head, wanted).cells)))


def tabbed(lines: list[str]) -> list[str]:
    """Put a tab in place of each run of spaces outside quotes."""
    return ["\t".join(re.findall(r'(?:"[^"]*")+|\S+', line)) + "\n" for line in lines]


def with_stray_quotes_escaped(lines: list[str], width: int) -> list[str]:
    """Where each tab-separated line is a whole row, take a quote that encloses no whole cell for a character."""

    def escaped(line: str) -> str:
        cells = line.removesuffix("\n").split("\t")
        return "\t".join(c if _QUOTED.fullmatch(c) or '"' not in c else '"' + c.replace('"', '""') + '"' for c in cells)

    if any(line.count("\t") != width - 1 and not line.isspace() for line in lines):
        return lines
    return [escaped(line) + "\n" if '"' in line else line for line in lines]


def _evenness(lines: list[str], separator: str) -> tuple[float, int]:
    """Return the commonest width above one cell, after the share of the rows that have it."""
    widths = [len(row.cells) for row in _rows(lines, separator) if any(row.cells)]
    ((width, count),) = Counter(width for width in widths if width > 1).most_common(1) or [(1, 0)]
    return count / max(len(widths), 1), width


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    head = lines[:HEADER_WITHIN]
    if separator == "\t" and head and "\t" in head[0]:
        head = with_stray_quotes_escaped(head, head[0].count("\t") + 1)
    rows = csv.reader(head, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):  # a wrong separator can make one enormous cell
        for row in rows:
            yield Row(separator, rows.line_num, [unicodedata.normalize("NFC", cell).strip() for cell in row])
