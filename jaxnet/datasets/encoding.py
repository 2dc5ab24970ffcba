"""How the contents of files become a model's inputs and targets, as a value that a run can keep."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxnet.datasets.examples import VERSION, listed
from jaxnet.datasets.tables.cells import Cells, category_ids
from jaxnet.datasets.tables.features import Column, encode_columns
from jaxnet.datasets.tasks import distinct_labels, label_names
from jaxnet.dtypes import Task, as_features, as_labels


@dataclass(frozen=True, repr=False)
class Encoding:
    """All that is needed to repeat the preprocessing of a data set. It survives JSON through `to_dict`."""

    kind: Literal["images", "arrays", "table", "text", "answers"]
    shape: tuple[int, ...]  # of one input
    task: Task
    classes: tuple[str, ...] = ()  # in the order of their ids; for a text, its characters
    numbered: bool = False  # whether the files' labels are ids already
    target: str | None = None  # a table's column
    target_mean: Any = 0.0  # a list where there are several quantities to predict
    target_scale: Any = 1.0
    columns: list[Column] = field(default_factory=list)
    decimal_mark: str | None = None
    mean: Any = None  # of arrays that are standardised
    scale: Any = None
    checksum: str = ""  # of the encoded examples, to know them again
    seed: int = 0  # that chose the held-out rows
    split_by: str | None = None  # the column that chose them
    width: int | None = None  # the number of columns, in a table without a header
    separator: str | None = None  # of such a table, which a few rows of sentences may not show
    depth: int = 16  # the bits in use, in images that are stored with more than 8
    version: int = VERSION

    def __repr__(self) -> str:
        return f"Encoding({self.kind} of shape {self.shape}, {self.task})"

    @property
    def outputs(self) -> int:
        """The number of values that a model must give per example."""
        return len(self.classes) if self.task == "multiclass" else int(np.size(self.target_mean))

    @property
    def is_language(self) -> bool:
        """Whether each target is the next token."""
        return self.kind in ("text", "answers")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Encoding":
        """Undo `to_dict`."""
        return cls(**{"version": 1, **fields, "shape": tuple(fields["shape"]), "classes": tuple(fields["classes"])})

    def encode_inputs(self, x: Cells | np.ndarray, notes: list[str]) -> np.ndarray:
        """Turn a table's cells or an array of examples into the model's inputs."""
        if isinstance(x, Cells) != (self.kind == "table") or self.kind == "text":
            raise ValueError(f"the model was trained on another kind of data ({self.kind}).")
        if isinstance(x, Cells):
            return encode_columns(x, self.columns, notes)
        inputs = as_pixels(x) if self.kind == "images" else as_features(x[:, None] if x.ndim == 1 else x)
        if inputs is None or inputs.shape[1:] != self.shape:
            wanted = "whole pixels from 0 to 255 in the shape" if self.kind == "images" else "the shape"
            raise ValueError(f"each example must have {wanted} {self.shape}, but these are {x.dtype} {x.shape[1:]}.")
        if self.kind == "arrays" and not np.isfinite(inputs).all():
            row = np.argwhere(~np.isfinite(inputs))[0, 0]
            raise ValueError(f"the input in row {row} holds NaN or infinity. Fill or remove such values.")
        if self.mean is not None:  # in the stored precision, which a large offset may need
            return as_features(((x.reshape(inputs.shape) - np.array(self.mean)) / self.scale).astype(inputs.dtype))
        return inputs

    def encode_targets(self, y: np.ndarray) -> np.ndarray:
        """Turn labels into class ids, and quantities into the scale that the model learns."""
        if self.task == "regression":
            if y.dtype == object:
                raise ValueError(f"regression needs numbers to predict, but one target is {y.flat[0]!r}.")
            if y.shape[1:] != np.shape(self.target_mean):
                raise ValueError(f"the model predicts {self.outputs} values, but the targets have shape {y.shape}.")
            scaled = (y - np.array(self.target_mean)) / self.target_scale
            return as_labels(scaled.astype(np.float32) if y.dtype == np.float32 else scaled, self.task)
        distinct, positions = distinct_labels(y)
        names = label_names(distinct)
        by_number = self.numbered and y.dtype != object
        ids = category_ids(names, label_names(np.arange(len(self.classes))) if by_number else self.classes)
        if (ids < 0).any():
            raise ValueError(f"the label {names[ids.argmin()]} is outside the model's classes: {listed(self.classes)}.")
        return as_labels(ids[positions], self.task)

    def decode_targets(self, y: ArrayLike) -> np.ndarray:
        """Turn regression targets or predictions back into the target's own units."""
        return np.asarray(y, np.float64) * self.target_scale + self.target_mean


def as_pixels(x: np.ndarray) -> np.ndarray | None:
    """Return whole pixels from 0 to 255 as uint8 (N, height, width, channels), and None for any other array."""
    if x.ndim not in (3, 4) or x.dtype.kind not in "iu" or (x.dtype != np.uint8 and (x.min() < 0 or x.max() > 255)):
        return None
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:  # PyTorch's order
        x = np.moveaxis(x, 1, -1)
    return np.ascontiguousarray(x[..., None] if x.ndim == 3 else x, np.uint8)
