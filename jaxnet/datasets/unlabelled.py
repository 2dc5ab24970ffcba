"""Files to predict on, which need no targets."""

import os
from pathlib import Path

import numpy as np

from jaxnet.datasets.encoding import Encoding
from jaxnet.datasets.examples import listed
from jaxnet.datasets.files import suffix
from jaxnet.datasets.opening import blaming, existing
from jaxnet.datasets.readers import folders, images
from jaxnet.datasets.readers.idx import load_idx
from jaxnet.datasets.readers.npz import read_arrays
from jaxnet.datasets.tables import parsing
from jaxnet.datasets.tables.cells import Cells
from jaxnet.datasets.tables.rows import drop_rows_without_data, read_like


def load_inputs(
    source: str | os.PathLike[str], like: Encoding, notes: list[str] | None = None
) -> tuple[np.ndarray, list[tuple[str, int | None]]]:
    """Read an image, a folder of images, a table or an array, and preprocess it as `like` says.

    Returns the inputs, and for each its file and its row there, counted from 1. Remarks are added to `notes`.
    """
    path, notes = existing(source), [] if notes is None else notes
    with blaming(path):
        if path.is_dir() or suffix(path) in folders.SUFFIXES:
            if like.kind != "images":
                raise ValueError(f"the model was trained on another kind of data ({like.kind}), not on images.")
            found = folders.files_under(path) if path.is_dir() else [path]
            if not (files := [file for file in found if suffix(file) in folders.SUFFIXES]):
                raise ValueError(f"{path} holds no images.")
            return images.read_images(files, like.shape, like.depth), [(str(file), None) for file in files]
        if suffix(path) in (".npy", ".npz") or ("idx" in path.name.lower() and suffix(path) not in parsing.SUFFIXES):
            x = _one_array(read_arrays(path)) if suffix(path) in (".npy", ".npz") else load_idx(path)
            is_single = x.shape == like.shape or (like.kind == "images" and (*x.shape, 1) == like.shape)
            if x.size == 0 or x.ndim == 0:
                raise ValueError(f"{path} is empty: it holds no examples.")
            inputs = like.encode_inputs(x[None] if is_single else x, notes)
            return inputs, [(str(path), row + 1) for row in range(len(inputs))]
        cells = read_rows(path, like, notes)
        return like.encode_inputs(cells, notes), [(str(path), row + 1) for row in cells.rows.tolist()]


def read_rows(path: Path, like: Encoding, notes: list[str]) -> Cells:
    """Read the rows of a table to predict on."""
    if like.kind != "table":
        raise ValueError(f"the model was trained on {like.kind}. Give image, .npy, .npz or IDX files.")
    cells = read_like(path, [column["name"] for column in like.columns], like)
    notes += drop_rows_without_data(cells)
    if len(cells) == 0:
        raise ValueError(f"{path} is empty: it has no rows below its header.")
    return cells


def _one_array(arrays: dict[str, np.ndarray]) -> np.ndarray:
    for name in ("x", "x_test", *(arrays if len(arrays) == 1 else ())):
        if name in arrays:
            return arrays[name]
    raise ValueError(f"the inputs must be named x or x_test, but the arrays are {listed(list(arrays))}.")
