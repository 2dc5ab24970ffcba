"""Working out a data set's encoding."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxnet.datasets import tasks
from jaxnet.datasets.encoding import Encoding, as_pixels
from jaxnet.datasets.examples import Examples, listed
from jaxnet.datasets.tables.cells import Cells
from jaxnet.datasets.tables.features import Column, fit_columns, standard_scale, width_of
from jaxnet.dtypes import Task


def fit_encoding(
    examples: Examples, rows: np.ndarray, columns: list[Column], task: Task, standardize: bool
) -> Encoding:
    """Take statistics from the training `rows`, and the list of classes from every part."""
    x, y = examples.parts["train"]
    if isinstance(x, Cells):
        columns = fit_columns(x, columns, rows, examples.notes)
        encoding = Encoding("table", (sum(map(width_of, columns)),), task, columns=columns)
    elif (pixels := as_pixels(x)) is not None:
        encoding = Encoding("images", pixels.shape[1:], task)
    else:
        encoding = Encoding("arrays", x.shape[1:] or (1,), task)
        if standardize and x.dtype.kind in "biuf":
            encoding = replace(encoding, **_array_scale(x[rows]))
    if task == "regression":
        if y.dtype == object:
            return encoding
        mean, scale = standard_scale(y[rows])
        if not (standardize or encoding.kind == "table"):
            mean, scale = np.zeros_like(mean).tolist(), np.ones_like(scale).tolist()
        return replace(encoding, target_mean=mean, target_scale=scale)
    if len({labels.dtype == object for _, labels in examples.parts.values()}) > 1:
        raise ValueError("the labels are text in one part and numbers in another. Save them all in one way.")
    labels = np.concatenate([labels for _, labels in examples.parts.values()])
    numbered = encoding.kind != "table" and labels.dtype != object
    classes = examples.classes or tasks.find_classes(labels, numbered)
    if task == "binary" and len(classes) != 2:
        raise ValueError(f"the task binary needs two classes, but there are {len(classes):,}: {listed(classes)}.")
    if encoding.kind == "table" and len(classes) > max(len(labels) / 2, 20):
        raise ValueError(
            f"hardly any target repeats: {listed(classes, 3)}. Classes are names or whole numbers that do; for "
            "quantities, use the task regression."
        )
    return replace(encoding, classes=classes, numbered=numbered)


def _array_scale(x: np.ndarray) -> dict[str, Any]:
    """Take statistics along the last axis. Features that share a range, as pixels do, share a scale too."""
    x = x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1)
    with np.errstate(invalid="ignore"):  # encoding reports values that are not finite
        mean, scale = standard_scale(x)
        spans = x.max(axis=0).astype(np.float64) - x.min(axis=0)
        if len(spans) > 16 and np.median(spans) >= 0.9 * spans.max():
            scale = float(np.sqrt(np.mean(np.square(scale), where=spans > 0))) if spans.any() else 1.0
    return {"mean": mean, "scale": scale}
