"""Convolution with stride 1 by Winograd's minimal filtering (Lavin and Gray, 2016, arXiv:1509.09308).

Overlapping tiles of the image and the kernel are evaluated, as polynomials, at a few points. There the convolution is
one matrix product per point, with up to four times fewer multiplications.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.ops.forms import linear, runs_of, stored
from jaxnet.ops.products import matmul
from jaxnet.ops.windows import Axes, Axis, excerpt, padded

POINTS = (0, 1, -1, 0.5, -2)  # and infinity; these round less than the usual 2 and -2


@cache
def _matrices(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the transforms of an input tile, the kernel and an output tile, each with one row per point."""
    size = outputs + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[: size - 1], terms, increasing=True), np.eye(terms)[-1]])

    # Its rows are the polynomials that vanish at all other points. Their coefficients are exact in binary.
    finite = POINTS[: size - 1]
    vanishing = [np.poly([p for j, p in enumerate(finite) if j != i])[::-1] for i in range(size)]
    inputs = np.array([np.pad(row, (0, size - len(row))) for row in vanishing])
    return inputs, evaluation(taps) / (inputs * evaluation(size)).sum(1, keepdims=True), evaluation(outputs)


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Stack `matrix @ parts` along a new axis. XLA vectorises this form, but not a stack of separate sums."""
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]
    terms = [
        jnp.broadcast_to(
            column.reshape(shape).astype(part.dtype), (*part.shape[:axis], len(column), *part.shape[axis:])
        )
        * lax.expand_dims(part, [axis])
        for column, part in zip(matrix.T, parts, strict=True)
        if column.any()
    ]
    return stored(sum(terms[1:], terms[0]))


def _tiled(axis: Axis, tile: int) -> Axis:
    """Describe the input tiles that give `tile` outputs each."""
    return replace(axis, taps=axis.taps + tile - 1, stride=tile, after=axis.after + -axis.count % tile)


def _every(x: Array, axis: int, tiles: Axis, width: int) -> list[Array]:
    """Return each of the first `width` elements of all tiles along `axis`."""
    return [lax.slice_in_dim(x, i, i + (tiles.count - 1) * tiles.stride + 1, tiles.stride, axis) for i in range(width)]


def _to_points(x: Array, tiles: Axes, matrices: Sequence[np.ndarray], images: int) -> Array:
    """(N, H, W, C) to (runs of `images` images, points, tiles in the run, C). A run is to stay in the cache."""
    x = stored(padded(x, tiles))
    x = x.reshape(-1, images, *x.shape[1:])
    x = _mix(matrices[0], _every(x, 2, tiles[0], matrices[0].shape[1]), 1)
    x = _mix(matrices[1], _every(x, 4, tiles[1], matrices[1].shape[1]), 2)
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], -1, x.shape[-1])


def _from_points(x: Array, tiles: Axes, matrices: Sequence[np.ndarray]) -> Array:
    """The transpose of `_to_points`: tiles that overlap are added."""
    x = x.reshape(x.shape[0], *map(len, matrices), -1, *(along.count for along in tiles), x.shape[-1])
    for point_axis, axis in [(2, 4), (1, 2)]:
        along, matrix = tiles[point_axis - 1], matrices[point_axis - 1]
        parts, columns = [], []
        for shift, start in along.overlaps():
            for row, part in zip(matrix, jnp.unstack(x, axis=point_axis), strict=True):
                column = [row[i] if 0 <= i < len(row) else 0 for i in range(start, start + along.stride)]
                if any(column):
                    parts.append(excerpt(part, {axis: (shift, along.blocks)}))
                    columns.append(column)
        x = _mix(np.array(columns).T, parts, axis + 1)
        x = x.reshape(*x.shape[:axis], along.blocks * along.stride, *x.shape[axis + 2 :])
    return excerpt(x.reshape(-1, *x.shape[2:]), {1: (0, tiles[0].size), 2: (0, tiles[1].size)})


def convolve(x: Array, kernel: Array, axes: Axes, tile: int) -> Array:
    """Convolve images in square tiles of `tile` outputs."""
    inputs = tuple(_tiled(axis, tile) for axis in axes)
    outputs = tuple(Axis(axis.count, tile, tile, 1, 0, -axis.count % tile) for axis in axes)
    of_input, of_kernel, of_output = zip(*(_matrices(tile, axis.taps) for axis in axes), strict=True)
    # Each run reads the weights again, so it must have more rows than they do.
    rows = max(int(os.environ.get("ROWS", 256)), int(os.environ.get("RO", 4)) * max(kernel.shape[2:]))
    images = runs_of(x.shape[0], -(-rows // (inputs[0].count * inputs[1].count)))

    def transforms(tiles: Axes, matrices: tuple[np.ndarray, ...]) -> tuple[Callable, Callable]:
        settings = {"tiles": tiles, "matrices": matrices}
        return partial(_to_points, images=images, **settings), partial(_from_points, **settings)

    to_weights = np.kron(*of_kernel).reshape(-1, *kernel.shape[:2]).astype(kernel.dtype)
    runs, tiles = (x.shape[0] // images, len(to_weights)), images * inputs[0].count * inputs[1].count
    points = linear(*transforms(inputs, of_input), x, (*runs, tiles, x.shape[-1]))
    y = matmul(points, jnp.broadcast_to(jnp.tensordot(to_weights, kernel), (*runs, *kernel.shape[2:])))
    return linear(*transforms(outputs, of_output)[::-1], y, (x.shape[0], *(a.count for a in axes), y.shape[-1]))
