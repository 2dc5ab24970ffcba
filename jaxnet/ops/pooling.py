"""Pooling over windows."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.ops.forms import Backward, Forward, with_form
from jaxnet.ops.memory import Keep, stored, widened
from jaxnet.ops.windows import Axes, Padding, Sizes, padded, sliding, spread, taps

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


def reduce_windows(x: Array, axes: Axes, operation: Callable = lax.max, identity: float = -np.inf) -> Array:
    window, stride, pairs = zip(*((a.taps, a.stride, (a.before, a.after)) for a in axes), strict=True)
    return lax.reduce_window(x, identity, operation, (1, *window, 1), (1, *stride, 1), ((0, 0), *pairs, (0, 0)))


def has_cpu_form(axes: Axes) -> bool:
    return math.prod(axis.taps for axis in axes) <= MOST_TAPS and all(axis.count for axis in axes)


def _pool(x: Array, axes: Axes, forward: Forward, backward: Backward, operation: Callable, identity: float) -> Array:
    native = partial(reduce_windows, axes=axes, operation=operation, identity=identity)
    return with_form(native, forward, backward, x) if has_cpu_form(axes) else native(x)


def largest(x: Array, axes: Axes, keep: Keep) -> tuple[Array, Array]:
    """Return the largest value of each window, and its place in the window."""
    best, *others = taps(padded(x, axes, -np.inf), axes)
    winner = jnp.zeros(best.shape, jnp.int8)
    for place, other in enumerate(others, 1):
        wins = (other > best) | jnp.isnan(other)
        best, winner = lax.select(wins, other, best), jnp.where(wins, place, winner)
    return keep(best), keep(winner)


@partial(jax.jit, static_argnums=1)
def _max_pool(x: Array, axes: Axes) -> Array:
    def backward(winners: Array, dy: Array, _: tuple) -> tuple[Array]:
        return (spread(stored(dy), axes, stored, winners),)

    return _pool(x, axes, partial(largest, axes=axes, keep=stored), backward, lax.max, -np.inf)


@partial(jax.jit, static_argnums=1)
def _avg_pool(x: Array, axes: Axes) -> Array:
    def forward(x: Array) -> tuple[Array, tuple]:
        first, *others = taps(padded(x, axes), axes)
        return stored(sum(others, first)), ()

    total = _pool(widened(x), axes, forward, lambda _, dy, __: (spread(dy, axes, stored),), lax.add, 0.0)
    counts = np.ones(())
    for axis in axes:
        starts = np.arange(axis.count) * axis.stride - axis.before
        counts = np.multiply.outer(counts, np.clip(starts + axis.taps, 0, axis.size) - np.clip(starts, 0, axis.size))
    return (total / counts[..., None].astype(total.dtype)).astype(x.dtype)
