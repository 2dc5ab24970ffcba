"""Turn what users pass to a plot into class ids, class names and pixels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_LONGEST_NAME = 32
_ID_LIMIT = 1_000_000


def class_ids(name: str, values: ArrayLike, count: int | None = None) -> np.ndarray:
    """Read `count` class ids, or take them from a row of scores or a binary logit per example."""
    array = np.asarray(values)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be numbers. Pass class ids, and their names as classes=.")
    if array.ndim not in (1, 2) or not array.size or count not in (None, len(array)):
        raise ValueError(
            f"{name} must hold one class or one row of scores for each of {count or 'some'} examples, "
            f"but has shape {array.shape}."
        )
    array = array.astype(np.float64).reshape(len(array), -1)
    if np.isnan(array).any():
        raise ValueError(f"{name} holds NaN.")
    if array.shape[1] > 1:
        return array.argmax(axis=1)
    column = array[:, 0]
    if (column == column.round()).all():
        if (outside := column[(column < 0) | (column >= _ID_LIMIT)]).size:
            raise ValueError(f"{name} holds the class {outside[0]:g}, but class ids run from 0 to {_ID_LIMIT - 1:,}.")
        return column.astype(int)
    if name == "labels":
        raise ValueError("labels must be whole class ids, but holds fractions.")
    if column.min() >= 0 and column.max() <= 1:
        raise ValueError(f"{name} could be probabilities or logits. Pass `{name} > 0.5` or `{name} > 0`.")
    return (column > 0).astype(int)


def class_names(classes: Sequence[object] | None, *ids: np.ndarray) -> list[str]:
    """Name every class up to the highest of `ids`, cutting the middle from names that would crowd the picture."""
    highest = max((int(some.max()) for some in ids), default=-1)
    if classes is None:
        return [str(number) for number in range(highest + 1)]
    if highest >= len(classes):
        raise ValueError(f"Class {highest} occurs, but classes names only {len(classes)}.")
    half = _LONGEST_NAME // 2
    return [name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}" for name in map(str, classes)]


def unit_pixels(image: ArrayLike) -> np.ndarray:
    """Return an image as (height, width, channels) in 0..1, whatever range it came in."""
    array = np.asarray(image)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[-1] not in (1, 3, 4) or not array.size:
        raise ValueError(
            f"An image has shape (height, width) or (height, width, 1, 3 or 4 channels), but got {np.shape(image)}. "
            "Reshape a flattened image, and move channels last."
        )
    pixels = array.astype(np.float32)
    if array.dtype == np.uint8 and array.shape[-1] > 1:  # a photograph keeps its exposure
        return pixels / 255
    finite = pixels[np.isfinite(pixels)]
    low = finite.min(initial=0)
    high = finite.max(initial=0 if low < 0 else 1)  # signed values, such as weights, are stretched however small
    return np.nan_to_num((pixels - low) / (high - low)).clip(0, 1)
