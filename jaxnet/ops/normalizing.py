"""Normalisation by statistics of the input."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.ops.forms import with_form
from jaxnet.ops.memory import stored, widened


def moments(x: Array, axes: int | Sequence[int]) -> tuple[Array, Array]:
    """Return the mean and variance over `axes`, which are kept, in float32 or wider."""
    mean = widened(x).mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


@partial(jax.jit, static_argnums=3)
def batch_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """Normalise each channel over all other axes. Also return its mean and variance, which carry no gradient."""
    count = math.prod(x.shape[:-1])

    def plain(x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
        mean, variance = (moment.ravel() for moment in moments(x, range(x.ndim - 1)))
        return (x - mean) * (lax.rsqrt(variance + epsilon) * scale) + bias, mean, variance

    def forward(x: Array, scale: Array, bias: Array) -> tuple[tuple[Array, Array, Array], tuple]:
        # One pass gives both moments. Measured from the first example's mean, a large mean cannot swamp the variance.
        origin = stored(x[:1].reshape(-1, x.shape[-1]).mean(0))
        first, second = (total / count for total in _channel_sums(x - origin, jnp.square(x - origin)))
        mean, variance = stored(origin + first), jnp.maximum(second - first * first, 0)
        inverse = lax.rsqrt(variance + epsilon)
        factor = stored(inverse * scale)
        return ((x - mean) * factor + bias, mean, variance), (x, mean, inverse, factor)

    def backward(saved: tuple, cotangents: tuple[Array, Array, Array], _: tuple) -> tuple[Array, Array, Array]:
        (x, mean, inverse, factor), dy = saved, cotangents[0]
        dbias, along = _channel_sums(dy, dy * (x - mean))
        offset, slope = stored(dbias / count), stored(along * inverse * inverse / count)
        return (dy - offset - (x - mean) * slope) * factor, along * inverse, dbias

    y, *statistics = with_form(plain, forward, backward, *map(widened, (x, scale, bias)))
    return y.astype(x.dtype), *lax.stop_gradient(statistics)


def _channel_sums(first: Array, second: Array) -> list[Array]:
    """Sum two arrays over all axes but the last.

    XLA stores a whole array to sum it. But it computes a pair on the fly while it adds a few rows at a time.
    """
    *leading, channels = first.shape
    rows, pair = math.prod(size for size in leading if isinstance(size, int)), (first, second)
    if run := next((run for run in range(8, 2, -1) if rows % run == 0), None):
        runs, zeros = tuple(x.reshape(-1, run, channels) for x in pair), (np.zeros((), first.dtype),) * 2
        pair = lax.reduce(runs, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,))
    return [x.reshape(-1, channels).sum(0) for x in pair]


@partial(jax.jit, static_argnums=3)
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Normalise over the last axis."""

    def plain(x: Array, scale: Array, bias: Array) -> Array:
        mean, variance = moments(x, -1)
        return (x - mean) * lax.rsqrt(variance + epsilon) * scale + bias

    def forward(x: Array, scale: Array, bias: Array) -> tuple[Array, tuple]:
        x = stored(x)
        centred = stored(x - x.mean(-1, keepdims=True))
        inverse = stored(lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon))
        return stored(centred * inverse * scale + bias), (centred, inverse, scale)

    def backward(saved: tuple, dy: Array, _: tuple) -> tuple[Array, Array, Array]:
        centred, inverse, scale = saved
        dbias, dscale = _channel_sums(dy, dy * centred * inverse)
        scaled = stored(dy * scale)
        slope = (scaled * centred).mean(-1, keepdims=True) * inverse * inverse
        return stored((scaled - scaled.mean(-1, keepdims=True) - centred * slope) * inverse), dscale, dbias

    return with_form(plain, forward, backward, *map(widened, (x, scale, bias))).astype(x.dtype)
