"""Convolution as a matrix product over patches, for any rank, stride, dilation and group count."""

import math
import os

import jax.numpy as jnp
from jax import Array

from jaxnet.ops.forms import stored
from jaxnet.ops.products import run_length, weight_gradient
from jaxnet.ops.windows import Axes, fold, padded, unfold


class Patches:
    def __init__(self, axes: Axes, groups: int) -> None:
        self.axes, self.groups = axes, groups
        self.counts, self.window = tuple(axis.count for axis in axes), tuple(axis.taps for axis in axes)
        self.rows = math.prod(self.counts)

    def width(self, kernel: Array) -> int:
        return max(self.groups * math.prod(kernel.shape[:-1]), kernel.shape[-1])

    def weights(self, kernel: Array) -> Array:
        return self._by_group(kernel).reshape(self.groups, -1, kernel.shape[-1] // self.groups)

    def expand(self, weights: Array, x: Array) -> Array:
        patches = stored(self._by_group(unfold(stored(padded(x, self.axes)), self.axes)))
        return patches.reshape(self.groups, x.shape[0] * self.rows, -1)

    def apply(self, weights: Array, patches: Array) -> Array:
        return self._merged(patches @ weights, *self.counts)

    def gradients(self, weights: Array, patches: Array | None, dy: Array) -> tuple[Array, Array | None]:
        dy = stored(self._by_group(dy)).reshape(self.groups, -1, weights.shape[-1])
        dx = fold(self._merged(dy @ weights.mT, *self.counts, *self.window), self.axes)
        if patches is None:
            return dx, None
        length = run_length(dy.shape[1], max(int(os.environ.get("RUN", 256)), 4 * min(weights.shape[1:])))
        runs = (x.reshape(self.groups, -1, length, x.shape[-1]) for x in (patches, dy))
        return dx, weight_gradient(*runs).sum(1)

    def _by_group(self, x: Array) -> Array:
        """(..., C) to (groups, ..., C / groups)."""
        return x if self.groups == 1 else jnp.moveaxis(x.reshape(*x.shape[:-1], self.groups, -1), -2, 0)

    def _merged(self, x: Array, *middle: int) -> Array:
        """(groups, rows, columns) to (N, *middle, C)."""
        x = x.reshape(self.groups, x.shape[1] // self.rows, *middle, -1)
        return jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)
