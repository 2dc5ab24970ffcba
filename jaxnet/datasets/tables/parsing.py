"""Files of tables, read into DuckDB with every column's type left open."""

import csv
import glob
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxnet.datasets.examples import VERSION, listed
from jaxnet.datasets.files import check_size, open_bytes, suffix, text_pieces
from jaxnet.datasets.tables import dates, delimited, records
from jaxnet.datasets.tables.cells import MISSING, Cells, is_number
from jaxnet.datasets.tables.delimited import name_key
from jaxnet.errors import import_extra

_PARQUET, _JSON = {".parquet", ".pq"}, {".jsonl", ".ndjson", ".json"}
_WORKBOOKS, _SPACED = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}, {".data", ".dat"}
SUFFIXES = {".csv", ".tsv", ".tab"} | _PARQUET | _JSON | _WORKBOOKS | _SPACED
MAX_COLUMNS = 20_000
_NUMERIC = r"(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d, ]*\))"


def read_cells(
    path: Path, wanted: Sequence[str], header: bool | None = None, version: int = VERSION, separator: str | None = None
) -> Cells:
    """Read a table, and find its header by the columns `wanted`. Without a `header`, columns are numbered from 1.

    If `header` is None, a file whose first row looks like data is refused. A `separator` is that of a text file
    without a header.
    """
    duckdb = import_extra("duckdb", "tables")
    # Left to itself, DuckDB fetches extensions from the network and spills into the working folder.
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
    database, kind, notes = duckdb.connect(config=settings), suffix(path), list[str]()
    database.execute("set enable_progress_bar = false")
    if header is False and kind in _PARQUET | _JSON:
        raise ValueError(f"{path} names its columns, as every such file does. Leave out --no-header.")
    try:
        if kind in _PARQUET:
            database.execute("set timezone = 'UTC'")  # or the hours would depend on the machine
            names = _load_parquet(database, path, vectors=version > 1)
        elif kind in _JSON:
            lines = records.json_lines(path)
            names = _load_lines(database, path, lines, delimited.Row(",", 1, next(csv.reader(lines))))
        elif kind in _WORKBOOKS:
            lines = records.workbook_lines(path, wanted, notes)
            row = delimited.numbered(lines, ",") if header is False else delimited.find_header(lines, wanted)
            names = _load_lines(database, path, lines, row)
        else:
            lines = _text_lines(path)
            if separator == " " or (not separator and delimited.is_spaced(lines, wanted, kind in _SPACED)):
                lines, separator = delimited.tabbed(lines), " "
            known = "\t" if separator == " " else separator
            row = delimited.numbered(lines, known) if header is False else delimited.find_header(lines, wanted)
            names, separator = _load_lines(database, path, lines, row), separator or row.separator
    except duckdb.Error as error:
        if ragged := re.search(r"Line: (\d+).*Expected Number of Columns: (\d+) Found: (\d+)", str(error), re.S):
            line, expected, found = ragged.groups()
            raise ValueError(
                f"Line {line} of {path} has {found} cells, but {'others have' if header is False else 'the header has'}"
                f" {expected}. Mend or remove that line; a cell that holds the separator needs quotes."
            ) from error
        reason = " ".join(str(error).partition("Possible")[0].split())[:300]
        raise ValueError(f"{path} cannot be read as a table, and may be truncated: {reason}") from error
    cells = Cells(database, path, names, notes, version)
    cells.separator = separator
    cells.usual_mark = "." if kind in _PARQUET | _JSON | _WORKBOOKS else None
    if header is None and kind not in _PARQUET | _JSON and _names_are_data(cells):
        raise ValueError(
            f"{path} seems to have no header: the row {listed(names, 5)} looks like the rows below it. Add --no-header "
            f"(header=False in Python), and name a column by its number from 1, such as --target {len(names)} for "
            "the last. If that row does name the columns, add --header."
        )
    return cells


def find_columns(path: Path, names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Return the positions of some columns, forgiving letter case, spaces and underscores."""
    by_key = defaultdict(list)
    for at, name in enumerate(names):
        by_key[name_key(name)].append(at)
    positions = []
    for name in wanted:
        alike = by_key[name_key(name)]
        matches = [at for at in alike if names[at] == name] or alike
        if not matches and len(names) < 2:
            raise ValueError(
                f"{path} has a single column, and no {name!r}. Separate its cells with commas, semicolons or tabs."
            )
        if not matches:
            raise ValueError(f"{path} has no column {name!r}. Its columns are {listed(names)}.")
        if len(matches) > 1:
            raise ValueError(f"{path} has {len(matches)} columns named {name!r}. Give each a name of its own.")
        positions += matches
    return positions


def _names_are_data(cells: Cells) -> bool:
    """Tell whether the names could be one more row: none is a word above numbers, and most are usual values."""
    usual, repeats = [], []
    for at, name in enumerate(cells.names):
        if not name or name.lower() in MISSING:
            continue
        if cells.plain(at) is not None and cells.filled(at).any() and not _is_value(name):
            return False  # as below, but without spelling out the numbers
        text = cells.text(at)
        below = set(text[:1000]) - {"", name}
        if below and sum(map(_is_value, below)) > 0.9 * len(below) and not _is_value(name):
            return False
        repeats.append(text == name)
        if is_number(name) and (numbers := [float(cell) for cell in below if is_number(cell)]):
            spread = max(np.ptp(numbers), 1)
            usual.append(min(numbers) - spread <= float(name) <= max(numbers) + spread)
        elif _is_value(name):
            usual.append(any(map(_is_value, below)))
    counted = sorted(float(name) for name in cells.names if is_number(name))
    if len(counted) > 2 and (np.diff(counted) == 1).all() and not np.any(repeats, axis=1).all():
        return False  # as pandas numbers columns, or years
    if usual and sum(usual) >= len(usual) / 2:
        return True
    # A name among its own values, other than in a whole repeat of the header.
    return bool(repeats) and bool((np.any(repeats, axis=0) & ~np.all(repeats, axis=0)).any())


def _is_value(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+−$€£¥ ]*[.,]?\d[\d.,' ]*([eE][-+]?\d+)?[ %$€£¥]*", cell)) or dates.is_date(cell)


def _check_width(path: Path, width: int) -> None:
    if width == 0:
        raise ValueError(f"{path} is empty.")
    if width > MAX_COLUMNS:
        raise ValueError(f"{path} has {width:,} columns, over the limit of {MAX_COLUMNS:,}. Save it as .npz.")


def _load_parquet(database: Any, path: Path, vectors: bool) -> list[str]:
    with open_bytes(path):  # for its errors
        table = database.read_parquet(glob.escape(str(path.resolve())), hive_partitioning=False)
    columns = []
    for at, (name, kind) in enumerate(zip(table.columns, map(str, table.types), strict=True), 1):
        lengths: list[int] = []
        if vectors and re.fullmatch(_NUMERIC + r"\[\d*\]", kind):
            lengths = [length for (length,) in table.project(f"len(#{at})").distinct().fetchall() if length]
        if len(lengths) == 1:
            columns += [(f"{name.strip()}[{place}]", f"(#{at})[{place + 1}]") for place in range(lengths[0])]
        else:
            columns.append((name.strip(), f"#{at}" if re.fullmatch(_NUMERIC, kind) else f"#{at}::varchar"))
    _check_width(path, len(columns))
    check_size(path, 8 * len(columns) * len(table))
    table.project(", ".join(f"{value} as c{at}" for at, (_, value) in enumerate(columns))).create("cells")
    return [name for name, _ in columns]


def _text_lines(path: Path) -> list[str]:
    lines = re.findall(".*\n|.+", "".join(text_pieces(path)))
    if lines and "\0" in lines[0]:
        raise ValueError(f"{path} is not text: it holds zero bytes. Save it again as UTF-8.")
    return lines


def _load_lines(database: Any, path: Path, lines: list[str], header: delimited.Row) -> list[str]:
    separator, end, names = header
    _check_width(path, len(names))
    rows, columns = lines[end:], {f"c{at}": "varchar" for at in range(len(names))}
    if separator == "\t":
        rows = delimited.with_stray_quotes_escaped(rows, len(names))
    with tempfile.TemporaryDirectory() as folder:
        # DuckDB refuses mixed line ends and lines of spaces, and reads patterns into a path, so it gets a copy.
        # Lines that hold no data are left blank, so that its messages count lines as the user's file does.
        copy = Path(folder, "cells.csv")
        with copy.open("w", encoding="utf-8", errors="replace", newline="") as out:
            out.write("\n" * end)
            out.writelines("\n" if line.isspace() else line for line in rows)
        database.execute(
            """create table cells as from read_csv($path, columns = $columns, delim = $separator, quote = '"',
            escape = '"', header = false, skip = $end, auto_detect = false, hive_partitioning = false)""",
            {"path": str(copy), "separator": separator, "end": end, "columns": columns},
        )
    return names
