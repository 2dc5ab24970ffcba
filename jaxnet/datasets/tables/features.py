"""A table's columns as model inputs, by statistics of the training rows alone."""

from typing import Any

import numpy as np

from jaxnet.datasets.examples import listed
from jaxnet.datasets.files import check_size
from jaxnet.datasets.tables import dates, words
from jaxnet.datasets.tables.cells import Cells, categories_of, category_ids
from jaxnet.datasets.tables.parsing import find_columns

MAX_CATEGORIES = 200
_LEAST_LIMIT = 10.0  # standard deviations
_MOST_PIECES = 512  # between quantiles, in all columns

type Column = dict[str, Any]
"""A `name`, and by the column's kind: `categories`; `terms` and `weights`; or a `mean`, `scale` and `limit`, to which
dates add their `order` and `calendar`. With `empty`, a last feature tells whether the cell is empty.
`quantiles` are those of the standardised value, for a model that cuts it into pieces. With `percent`, numbers
are written with that sign."""


def kind_of(column: Column) -> str:
    """Return "categories", "text", "dates" or "number"."""
    kinds = {"categories": "categories", "terms": "text", "calendar": "dates"}
    return next((kind for key, kind in kinds.items() if key in column), "number")


def width_of(column: Column) -> int:
    """Count a column's features. The first of a number or a date is its standardised value."""
    values = next((len(column[key]) for key in ("categories", "terms") if key in column), 1)
    return values + sum(dates.WIDTHS[part] for part in column.get("calendar", ())) + column.get("empty", False)


def placed(cells: Cells, columns: list[Column]) -> list[tuple[int, Column]]:
    """Pair each column with its position in a table."""
    return list(
        zip(find_columns(cells.path, cells.names, [column["name"] for column in columns]), columns, strict=True)
    )


def comparable(cells: Cells, at: int, column: Column) -> np.ndarray:
    """Return a float for each cell, the same for cells that mean the same, and NaN for an empty one."""
    if kind_of(column) == "dates":
        return dates.read_days(cells, at, column["order"])
    if kind_of(column) == "number":
        return np.asarray(cells.numbers(at, required=True))
    text = cells.text(at)
    return np.where(text == "", np.nan, category_ids(text, categories_of(text)))


def fit_columns(cells: Cells, columns: list[Column], rows: np.ndarray, notes: list[str]) -> list[Column]:
    """Add to each column what the training `rows` show of it."""
    fitted = []
    numbers = sum(kind_of(column) in ("number", "dates") for column in columns)
    pieces = min(max(len(rows) // 400, 16), 64, _MOST_PIECES // max(numbers, 1))
    for at, column in placed(cells, columns):
        is_text = kind_of(column) in ("categories", "text")
        values = (cells.text(at) if is_text else comparable(cells, at, column))[rows]
        values = values[values != "" if is_text else ~np.isnan(values)]
        column = column | ({"empty": True} if 0 < len(values) < len(rows) else {})
        if kind_of(column) == "categories":
            categories = categories_of(values)
            if len(categories) > MAX_CATEGORIES:
                notes.append(
                    f"Kept the commonest {MAX_CATEGORIES} of the {len(categories):,} values of {column['name']!r}."
                )
            column["categories"] = sorted(categories[:MAX_CATEGORIES])
        elif kind_of(column) == "text":
            column |= words.fit_terms(values, len(cells)) if len(values) else {}
        else:
            values = values if len(values) else np.zeros(1)
            mean, scale = standard_scale(values)
            limit = max(_LEAST_LIMIT, np.abs(values - mean).max() / scale) if np.ptp(values) else 0.0
            column |= {"mean": mean, "scale": scale, "limit": float(limit)}
            # Of the distinct values, or a column that is mostly zeros would get one piece for all the rest.
            quantiles = np.quantile((np.unique(values) - mean) / scale, np.linspace(0, 1, pieces + 1), method="nearest")
            quantiles = np.unique(quantiles.round(5).astype(np.float32))
            column |= {"quantiles": quantiles.tolist()} if len(quantiles) > 2 else {}
            column |= {"calendar": dates.cycles_in(values)} if kind_of(column) == "dates" else {}
            column |= {"percent": True} if cells.percent(at)[rows].any() else {}
        fitted.append(column)
    return fitted


def encode_columns(cells: Cells, columns: list[Column], notes: list[str]) -> np.ndarray:
    """Turn every row into float32 features. A missing number becomes the mean, and any other missing cell zeros."""
    width = sum(map(width_of, columns))
    check_size(cells.path, 4 * width * len(cells))
    features, start = np.zeros((width, len(cells)), np.float32), 0
    for at, column in placed(cells, columns):
        own = features[start : (start := start + width_of(column))]
        if kind_of(column) in ("categories", "text"):
            text = cells.text(at)
            empty = text == ""
            if column.get("terms"):
                own[: len(column["terms"])] = words.encode_terms(text, column["terms"], column["weights"]).T
            elif "categories" in column:
                ids = category_ids(text, column["categories"])
                own[ids[ids >= 0], ids >= 0] = 1
                if unknown := sorted(set(text[ids < 0]) - {""}):
                    notes.append(f"Values of {column['name']!r} unknown in training are ignored: {listed(unknown, 3)}.")
        else:
            values = comparable(cells, at, column)
            empty = np.isnan(values)
            if cells.version > 1:  # 12% may be 12 or 0.12 to a file that has no sign
                unlike = (cells.percent(at) != column.get("percent", False)) & ~empty & (values != 0)
                having = "with" if column.get("percent") else "without"
                cells.refuse(at, unlike, f"but its training rows are written {having} a percent sign. Write all alike.")
            # A column that hardly varied in training would otherwise swamp the rest when it does vary.
            own[0] = np.nan_to_num((values - column["mean"]) / column["scale"]).clip(-column["limit"], column["limit"])
            if column.get("calendar"):
                parts = np.hstack([dates.calendar(values, part) for part in column["calendar"]]).T
                own[1 : 1 + len(parts)] = parts
        if column.get("empty"):
            own[-1] = empty
    return np.ascontiguousarray(features.T)


def standard_scale(values: np.ndarray) -> tuple[Any, Any]:
    """Return the mean and standard deviation over the first axis, as floats or lists. A constant has the scale 1."""
    highest, lowest = values.max(axis=0), values.min(axis=0)
    if (largest := float(np.abs([highest, lowest]).max())) > 1e150:  # its square would overflow
        raise ValueError(f"a value of {largest:.3g} is too large to standardise. If it stands for 'missing', empty it.")
    varies = highest > lowest
    scale = np.where(varies, values.std(axis=0, dtype=np.float64), 1.0)
    return values.mean(axis=0, dtype=np.float64).tolist(), scale.tolist()
