"""Workbooks and JSON records, as lines of CSV."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxnet.datasets.examples import listed
from jaxnet.datasets.files import open_bytes, suffix, text_pieces
from jaxnet.datasets.tables.delimited import find_header, name_key
from jaxnet.errors import import_extra


def workbook_lines(path: Path, wanted: Sequence[str], notes: list[str]) -> list[str]:
    """Read the first visible sheet that has the wanted columns."""
    calamine = import_extra("python_calamine", "tables")

    def spelled(cell: Any) -> Any:
        if isinstance(cell, calamine.CellError):
            return cell.value
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    sheets: dict[str, list[str]] = {}
    try:
        with open_bytes(path) as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            for sheet in book.sheets_metadata:
                if sheet.visible == calamine.SheetVisibleEnum.Visible:
                    rows = _sheet_rows(book, sheet.name, has_merged=suffix(path) != ".ods")
                    sheets |= {sheet.name: _csv_lines(map(spelled, row) for row in rows)} if rows else {}
    except calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook, and may be truncated: {error}") from error
    if not sheets:
        raise ValueError(f"{path} is empty.")
    keys = set(map(name_key, wanted))
    name = max(sheets, key=lambda name: len(keys & set(map(name_key, find_header(sheets[name], wanted).cells))))
    if others := [other for other in sheets if other != name]:
        notes.append(f"Read the sheet {name!r}, and left out {listed(others)}.")
    return sheets[name]


def _sheet_rows(book: Any, name: str, has_merged: bool) -> list[list[Any]]:
    """Read a sheet. A cell that is merged down several rows holds for each of them."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merged)
    rows = sheet.to_python(preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged and rows else ():
        first, at = top - sheet.start[0], left - sheet.start[1]
        if first >= 0 and 0 <= at < len(rows[0]):
            for row in rows[first + 1 : first + 1 + bottom - top]:
                row[at] = rows[first][at]
    return rows


def json_lines(path: Path) -> list[str]:
    """Read an object per line, or one array of objects. A key that an object lacks is an empty cell."""
    content = "".join(text_pieces(path))
    is_array, records = content.lstrip().startswith("["), list[Any]()
    for number, line in enumerate([content] if is_array else content.split("\n")):
        try:
            records += (json.loads(line) if is_array else [json.loads(line)]) if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Line {number + error.lineno} of {path} is not JSON ({error.msg}). Write one object on each line."
            ) from error
    if not records or not all(isinstance(record, dict) for record in records):
        raise ValueError(f'{path} must hold one object for each row, such as {{"size": 3, "kind": "a"}}.')
    columns = _flat_columns(records, "")
    return _csv_lines([list(columns), *zip(*columns.values(), strict=True)])


def _flat_columns(records: list[Any], prefix: str) -> dict[str, list[Any]]:
    """Give each key a column; within an object it is named like `a.b`, and within a vector like `a[0]`."""
    columns: dict[str, list[Any]] = {}
    for key in dict.fromkeys(key for record in records for key in record):
        name, cells = f"{prefix}{key}".strip(), [record.get(key) for record in records]
        filled = [cell for cell in cells if cell is not None]
        if filled and all(isinstance(cell, dict) for cell in filled):
            columns |= _flat_columns([cell or {} for cell in cells], f"{name}.")
        elif filled and all(_is_vector(cell) and len(cell) == len(filled[0]) for cell in filled):
            columns |= {f"{name}[{at}]": [cell and cell[at] for cell in cells] for at in range(len(filled[0]))}
        else:
            columns[name] = [
                json.dumps(c, ensure_ascii=False) if isinstance(c, bool | list | dict) else c for c in cells
            ]
    return columns


def _is_vector(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(value, int | float | None) for value in cell)


def _csv_lines(rows: Iterable[Iterable[Any]]) -> list[str]:
    csv.writer(out := io.StringIO(newline=None)).writerows(rows)
    out.seek(0)
    return out.readlines()
