"""Holding rows out, so that a test score is one on examples that the model has not seen."""

import math
from typing import NamedTuple

import numpy as np

from jaxnet.datasets.tables import dates
from jaxnet.datasets.tables.cells import Cells
from jaxnet.datasets.tables.columns import are_years
from jaxnet.datasets.tables.features import Column, comparable, placed
from jaxnet.datasets.tables.parsing import find_columns
from jaxnet.pipeline import Dataset


class Groups(NamedTuple):
    """A key for each row. Rows with one key stay together, and if `in_order` the highest keys are held out."""

    keys: np.ndarray
    in_order: bool = False
    column: str | None = None


def split(groups: Groups, labels: np.ndarray | None, fractions: dict[str, float], seed: int) -> dict[str, np.ndarray]:
    """Deal rows out to parts, each a fraction of what is left, keeping the shares of the `labels`."""
    rows = {"train": np.arange(len(groups.keys))}
    for name, fraction in fractions.items():
        left = rows["train"]
        keys = groups.keys[left]
        distinct, first, counts = np.unique(keys, return_index=True, return_counts=True)
        if len(distinct) < 2:
            what = f"values of {groups.column!r}" if groups.column else "examples"
            raise ValueError(f"too few {what} ({len(np.unique(groups.keys))}) to hold out a {name} part.")
        if groups.in_order:
            held = distinct[1 + np.abs(counts.cumsum()[:-1] - (1 - fraction) * len(left)).argmin() :]
        else:
            first = np.sort(first)
            stratify = None if labels is None else labels[left[first]]
            chosen, _ = Dataset.from_arrays(first).split(fraction, seed=seed, stratify=stratify)
            held = keys[next(iter(chosen.batch(len(first))))]
        is_held = np.isin(keys, held)
        rows[name], rows["train"] = left[is_held], left[~is_held]
    return rows


def equal_rows(x: Cells | np.ndarray, columns: list[Column], notes: list[str]) -> Groups:
    """Group the examples whose inputs are equal, unless so few inputs are possible that new ones would repeat too."""
    if isinstance(x, Cells):
        values = np.column_stack([comparable(x, at, column) for at, column in placed(x, columns)])
        x = np.where(np.isnan(values), np.inf, values + 0.0)
    x, seen = x.reshape(len(x), -1), dict[int, int]()
    keys = np.fromiter(map(seen.setdefault, map(hash, map(np.ndarray.tobytes, x)), range(len(x))), int)
    if len(seen) == len(x):
        return Groups(keys)
    few = len(x) / 5
    if len(seen) < 10 or (len(seen) <= few and math.prod(len(set(c)) for c in x[list(seen.values())].T) <= few):
        notes.append(f"Only {len(seen):,} different inputs occur, so the held-out ones occur in training too.")
        return Groups(np.arange(len(x)))
    notes.append(f"{len(x) - len(seen):,} examples repeat another's input. Equal ones stay on one side of the split.")
    return Groups(keys)


def joined(groups: Groups, equal: Groups, notes: list[str]) -> Groups:
    """Make one of groups that share an input. Where all shops share their days, say, that would leave no split."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    ids, count = np.unique(groups.keys, return_inverse=True)[1], len(groups.keys)
    if not (shared := np.count_nonzero(ids != ids[equal.keys])):
        return groups
    links = coo_array((np.ones(count), (ids, ids[equal.keys])), shape=(count, count))
    keys = csgraph.connected_components(links, directed=False)[1][ids]
    what = f"{shared:,} examples repeat an input that occurs under another {groups.column!r}"
    if groups.in_order or np.bincount(keys).max() > max(count / 5, 2 * int(np.bincount(ids).max())):
        notes.append(f"{what}, so held-out inputs may occur in training too.")
        return groups
    notes.append(f"{what}. Such groups stay on one side of the split.")
    return groups._replace(keys=keys)


def by_column(cells: Cells, name: str, notes: list[str]) -> Groups:
    """Order rows by a column of dates, years or numbers that seldom repeat, or else group them by its values."""
    (at,) = find_columns(cells.path, cells.names, [name])
    order = dates.find_order(cells, at)
    keys = dates.read_days(cells, at, order) if order else cells.numbers(at)
    if keys is None:
        keys, in_order = comparable(cells, at, {"categories": []}), False
    else:
        known = keys[~np.isnan(keys)]
        in_order = bool(order) or are_years(known) or len(np.unique(known)) > 0.9 * len(known)
    name = cells.names[at]
    notes.append(f"Held out the latest rows by {name!r}." if in_order else f"Held out whole groups of {name!r}.")
    return Groups(np.where(np.isnan(keys), -np.inf, keys), in_order, name)
