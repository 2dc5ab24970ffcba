"""What every reader returns: examples as the files hold them, before any split or encoding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxnet.dtypes import Task

VERSION = 2
"""Of the rules by which files are read and split. An `Encoding` keeps its own, and so repeats what it first did."""


@dataclass(frozen=True)
class Examples:
    """Inputs and targets by part: always "train", and "test" and "validation" where the files have them."""

    parts: dict[str, tuple[Any, np.ndarray]]
    task: Task | None = None  # where the format settles it
    classes: tuple[str, ...] = ()  # the names of numbered labels, where known
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # fields of the encoding, to read other files in the same way


def checked_pair(x: np.ndarray, y: np.ndarray, x_name: object, y_name: object) -> tuple[np.ndarray, np.ndarray]:
    """Return inputs and targets once they are known to belong together."""
    if x.ndim == 0 or y.ndim == 0:
        raise ValueError(f"{x_name} and {y_name} must have one row per example, not shapes {x.shape} and {y.shape}.")
    if len(x) != len(y):
        raise ValueError(f"{x_name} holds {len(x):,} examples but {y_name} holds {len(y):,} labels. They must match.")
    if x.size == 0:
        raise ValueError(f"{x_name} is empty: it holds no examples.")
    if y.size == 0:
        raise ValueError(f"{y_name} has the shape {y.shape}, so {x_name} has no targets.")
    return x, y


def listed(names: Sequence[object], most: int = 20) -> str:
    """Join names for a message, cutting a long list short."""
    return ", ".join(map(str, names[:most])) + (f", ... ({len(names):,} in all)" if len(names) > most else "")
