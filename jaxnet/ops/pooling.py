"""Pooling."""

import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops.windows import Padding, Sizes, padding_pairs


def max_pool(x: Array, window: Sizes, stride: Sizes, padding: Padding) -> Array:
    """Take the largest value of each window of `x`, of shape (N, *space, C)."""
    pairs = padding_pairs(padding, x.shape[1:-1], window, stride)
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, *window, 1), (1, *stride, 1), ((0, 0), *pairs, (0, 0)))


def avg_pool(x: Array, window: Sizes, stride: Sizes, padding: Padding) -> Array:
    """Average each window of `x`, of shape (N, *space, C), leaving padding out of the count."""
    pairs = padding_pairs(padding, x.shape[1:-1], window, stride)

    def total(values: Array) -> Array:
        return lax.reduce_window(values, 0.0, lax.add, (1, *window, 1), (1, *stride, 1), ((0, 0), *pairs, (0, 0)))

    return total(x) / total(jnp.ones((1, *x.shape[1:-1], 1), x.dtype))
