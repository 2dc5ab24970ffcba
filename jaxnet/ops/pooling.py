"""Pooling over windows."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.ops.forms import on_cpu, stored, widened, with_backward
from jaxnet.ops.windows import Axes, Padding, Sizes, fold, padded, sliding, taps

MOST_TAPS = 64  # the CPU forms write out one term per tap


def max_pool(x: Array, window: Sizes, stride: Sizes, padding: Padding) -> Array:
    """Take the largest value of each window of `x`, of shape (N, *space, C). A tie's gradient goes to the first.

    >>> max_pool(jnp.arange(4.0).reshape(1, 4, 1), (2,), (2,), "VALID").ravel()
    Array([1., 3.], dtype=float32)
    """
    return _max_pool(x, sliding(x.shape[1:-1], window, stride, padding))


def avg_pool(x: Array, window: Sizes, stride: Sizes, padding: Padding) -> Array:
    """Average each window of `x`, of shape (N, *space, C), leaving padding out of the count."""
    return _avg_pool(x, sliding(x.shape[1:-1], window, stride, padding))


def _pool(x: Array, axes: Axes, fast: Callable[[Array], Array], operation: Callable, identity: float) -> Array:
    def native(x: Array) -> Array:
        window, stride, pairs = zip(*((a.taps, a.stride, (a.before, a.after)) for a in axes), strict=True)
        return lax.reduce_window(x, identity, operation, (1, *window, 1), (1, *stride, 1), ((0, 0), *pairs, (0, 0)))

    suitable = math.prod(axis.taps for axis in axes) <= MOST_TAPS and all(axis.count for axis in axes)
    return on_cpu(fast, native, x) if suitable else native(x)


def _per_tap(x: Array, axes: Axes) -> Array:
    """(N, *counts, C) to (N, *counts, *taps, C)."""
    shape = (*x.shape[:-1], *(axis.taps for axis in axes), x.shape[-1])
    return jnp.repeat(x[..., None, :], math.prod(axis.taps for axis in axes), -2).reshape(shape)


@partial(jax.jit, static_argnums=1)
def _max_pool(x: Array, axes: Axes) -> Array:
    def forward(x: Array) -> tuple[Array, Array]:
        best, *others = taps(padded(x, axes, -np.inf), axes)
        winner = jnp.zeros(best.shape, jnp.int8)
        for place, other in enumerate(others, 1):
            wins = (other > best) | jnp.isnan(other)
            best, winner = lax.select(wins, other, best), jnp.where(wins, place, winner)
        return stored(best), stored(winner)

    def backward(winner: Array, dy: Array) -> tuple[Array]:
        window = [axis.taps for axis in axes]
        places = jnp.arange(math.prod(window), dtype=jnp.int8).reshape(*window, 1)
        return (fold(jnp.where(_per_tap(winner, axes) == places, _per_tap(stored(dy), axes), 0), axes),)

    return _pool(x, axes, with_backward(forward, backward), lax.max, -np.inf)


@partial(jax.jit, static_argnums=1)
def _avg_pool(x: Array, axes: Axes) -> Array:
    def forward(x: Array) -> tuple[Array, tuple]:
        first, *others = taps(padded(x, axes), axes)
        return stored(sum(others, first)), ()

    total = _pool(
        widened(x), axes, with_backward(forward, lambda _, dy: (fold(_per_tap(dy, axes), axes),)), lax.add, 0.0
    )
    counts = np.ones(())
    for axis in axes:
        starts = np.arange(axis.count) * axis.stride - axis.before
        counts = np.multiply.outer(counts, np.clip(starts + axis.taps, 0, axis.size) - np.clip(starts, 0, axis.size))
    return (total / counts[..., None].astype(total.dtype)).astype(x.dtype)
