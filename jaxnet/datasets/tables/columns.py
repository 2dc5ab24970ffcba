"""Which columns of a table become features, and of what kind. This is decided from all the rows."""

import re
from collections.abc import Sequence

import numpy as np

from jaxnet.datasets.examples import listed
from jaxnet.datasets.tables import dates, words
from jaxnet.datasets.tables.cells import Cells, categories_of
from jaxnet.datasets.tables.delimited import name_key
from jaxnet.datasets.tables.features import Column, comparable, kind_of, placed
from jaxnet.datasets.tables.parsing import find_columns

_PANDAS_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")
_ROW_NUMBER = re.compile(
    r"(?i:(.*[\W_])?id|index|idx|#|((row|s|sl|sr|serial)[\W_]*)?(id|no|nr|number)\.?|row ?(names?)?)|.*[a-z]I[dD]"
)


def choose_columns(cells: Cells, left_out: Sequence[str], notes: list[str]) -> list[Column]:
    """List the columns to learn from. A name in `left_out` may stand for a whole vector."""
    stems = [name_key(re.sub(r"\[\d+\]$", "", name)) for name in cells.names]
    skipped: set[int] = set()
    for name in left_out:
        vector = [at for at, stem in enumerate(stems) if stem == name_key(name) != name_key(cells.names[at])]
        skipped.update(vector or find_columns(cells.path, cells.names, [name]))
    columns: list[Column] = []
    empty, identifiers, counters = [], [], []
    for at, name in enumerate(cells.names):
        if at in skipped:
            continue
        if not cells.filled(at).any():
            empty += [name] if name else []
        elif order := dates.find_order(cells, at):
            columns.append({"name": name, "order": order, "calendar": []})
        elif (numbers := cells.numbers(at)) is None:
            values = categories_of(cells.text(at))
            is_distinct = len(values) > max(cells.filled(at).sum() / 2, 5)
            if (is_distinct or len(values) > 50) and words.is_prose(values):
                columns.append({"name": name, "terms": []})
            elif is_distinct:
                identifiers.append(name)
            else:
                columns.append({"name": name, "categories": []})
        elif _numbers_rows(name, numbers[~np.isnan(numbers)]):
            identifiers.append(name or "(unnamed)")  # in a file sorted by class, it would give the answer away
        elif _counts_rows(numbers):
            counters.append(name)
        else:
            columns.append({"name": name})
    if counters and not columns:
        columns = [{"name": name} for name in counters]
        notes.append(f"Kept {listed(counters)}, which may only count the rows, as there is nothing else to learn from.")
    elif counters:
        notes.append(f"Dropped columns that only count the rows: {listed(counters)}.")
    if identifiers:
        notes.append(f"Dropped columns that look like identifiers: {listed(identifiers)}.")
    if empty:
        notes.append(f"Dropped empty columns: {listed(empty)}.")
    if not columns:
        raise ValueError(f"{cells.path} has no column to predict {left_out[0]!r} from. {' '.join(notes)}")
    return columns


def are_years(values: np.ndarray) -> bool:
    """Tell whether numbers are all years of recent times."""
    return bool(((values % 1 == 0) & (values >= 1800) & (values <= 2100)).all())


def _numbers_rows(name: str, values: np.ndarray) -> bool:
    """Tell row numbers by their name. They may have gaps or repeat, as after pandas has joined or resampled frames."""
    is_id = _ROW_NUMBER.fullmatch(name) and len(np.unique(values)) > len(values) / 2
    rises = name.lower().endswith("id") and len(values) >= 10 and (np.diff(values) > 0).all()  # unlike "paid"
    return bool((is_id or rises or _PANDAS_INDEX.fullmatch(name)) and (values % 1 == 0).all())


def _counts_rows(values: np.ndarray) -> bool:
    """Tell row numbers by their values: no measurement takes so many of the whole numbers in its range just once."""
    if len(values) < 10 or (values % 1 != 0).any() or are_years(values):
        return False
    in_order = len(values) >= 50 and ((np.diff(values) > 0).all() or (np.diff(values) < 0).all())  # as after a filter
    return np.ptp(values) <= (5 if in_order else 1.25) * len(values) and len(np.unique(values)) >= 0.95 * len(values)


def giveaways(cells: Cells, columns: list[Column], y: np.ndarray, rows: np.ndarray, regression: bool) -> list[str]:
    """Name the columns in whose order neighbouring rows differ in their target a twentieth as much as by chance."""
    rows = np.random.default_rng(0).permutation(rows)[:5000]  # so that the file's own order counts for nothing
    y = y[rows] if regression else np.unique(y[rows], return_inverse=True)[1]

    def changes(y: np.ndarray) -> float:
        return np.square(np.diff(y)).sum() if regression else np.count_nonzero(np.diff(y)) - y.max()

    if len(rows) < 20 or (by_chance := changes(y)) <= (0 if regression else 8):
        return []
    return [
        column["name"]
        for at, column in placed(cells, columns)
        if kind_of(column) in ("number", "categories")
        and changes(y[np.argsort(comparable(cells, at, column)[rows], kind="stable")]) < by_chance / 20
    ]
