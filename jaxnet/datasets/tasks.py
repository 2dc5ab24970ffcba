"""What is to be predicted: which task the targets pose, and their classes."""

from typing import get_args

import numpy as np

from jaxnet.datasets.tables.cells import is_number
from jaxnet.dtypes import Task

MAX_CLASSES = 100_000
_FEW = 20


def tidy_targets(y: np.ndarray, task: str | None) -> np.ndarray:
    """Undo the ways of writing one target per row: a column, one-hot rows, booleans, bytes."""
    if y.dtype.kind in "SU":
        y = np.char.decode(y) if y.dtype.kind == "S" else y
        y = y.astype(object)
    elif y.dtype.kind not in "biufO":
        raise ValueError(f"the targets have the type {y.dtype}, but must be numbers or text.")
    elif y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError(f"the target in row {np.argwhere(~np.isfinite(y))[0, 0]} is not finite. Remove that row.")
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 2 and task != "regression" and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim > 2 or (y.ndim == 2 and task not in (None, "regression")):
        raise ValueError(f"the targets have shape {y.shape}, but must be one label or one row of numbers per example.")
    return y.astype(np.uint8) if y.dtype == bool else y


def distinct_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels in order, and each one's position among them, without sorting a string for every row."""
    if y.dtype != object:
        return np.unique(y, return_inverse=True)
    positions = {label: at for at, label in enumerate(sorted(set(y)))}
    return np.array(list(positions), object), np.fromiter(map(positions.__getitem__, y), np.intp, len(y))


def infer_task(y: np.ndarray, is_table: bool) -> Task:
    """Take text and a few whole numbers for classes, unless they thin out as counts do. Arrays may number many."""
    distinct, counts = np.unique(y, return_counts=True)
    if y.dtype != object:
        if y.ndim > 1 or (distinct % 1 != 0).any():
            return "regression"
        repeats = len(y) / len(distinct)
        small = distinct[0] >= -1 and distinct[-1] <= _FEW
        few = len(distinct) <= _FEW and repeats >= 3
        numbered = not is_table and distinct[0] in (0, 1) and distinct[-1] <= 1.1 * len(distinct) and repeats >= 2
        thins_out = len(distinct) > (4 if distinct[0] == 0 else 10) and counts[-1] < counts.max() / 20
        if not (small or few or numbered) or (is_table and thins_out):
            return "regression"
    return "binary" if is_table and len(distinct) == 2 else "multiclass"


def check_task(task: str | None) -> None:
    """Refuse a task that does not exist."""
    if task is not None and task not in get_args(Task.__value__):
        raise ValueError(f"task must be one of {', '.join(get_args(Task.__value__))}, but got {task!r}.")


def find_classes(y: np.ndarray, numbered: bool) -> tuple[str, ...]:
    """Name the classes in the order of their ids. `numbered` labels are their own ids."""
    distinct, _ = distinct_labels(y)
    if y.dtype != object and (fractions := distinct[distinct % 1 != 0]).size and (numbered or len(distinct) > _FEW):
        raise ValueError(f"class labels must be whole numbers, but one is {fractions[0]}. Use the task regression.")
    if numbered and distinct[0] < 0:
        raise ValueError(f"class labels count from 0, but one is negative: {distinct[0]}. Number the classes anew.")
    count = int(distinct[-1]) + 1 if numbered else len(distinct)
    if count > MAX_CLASSES:
        raise ValueError(f"the labels make {count:,} classes, over the limit of {MAX_CLASSES:,}. Are they quantities?")
    names = label_names(np.arange(count) if numbered else distinct)
    return tuple(sorted(names, key=float) if all(map(is_number, names)) else names)


def label_names(labels: np.ndarray) -> list[str]:
    """Spell labels as text, with 3.0 as "3"."""
    return [str(int(label) if isinstance(label, float) and label % 1 == 0 else label) for label in labels.tolist()]
