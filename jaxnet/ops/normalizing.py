"""Normalisation by statistics of the input."""

import math
from collections.abc import Callable, Sequence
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
        mean = stored(x.reshape(-1, x.shape[-1]).sum(0) / count)
        # The second sum mends the rounding of the first, and a reduction of two arrays is one that XLA fuses well.
        squares, rest = _channel_sums(lambda x: (jnp.square(x - mean), x - mean), x)
        variance = jnp.maximum(squares / count - jnp.square(rest / count), 0)
        inverse = lax.rsqrt(variance + epsilon)
        factor = stored(inverse * scale)
        return ((x - mean) * factor + bias, mean, variance), (x, mean, inverse, factor)

    def backward(saved: tuple, cotangents: tuple[Array, Array, Array], _: tuple) -> tuple[Array, Array, Array]:
        (x, mean, inverse, factor), dy = saved, cotangents[0]
        dbias, along = _channel_sums(lambda x, dy: (dy, dy * (x - mean)), x, dy)
        offset, slope = stored(dbias / count), stored(along * inverse * inverse / count)
        return (dy - offset - (x - mean) * slope) * factor, along * inverse, dbias

    y, *statistics = with_form(plain, forward, backward, *map(widened, (x, scale, bias)))
    return y.astype(x.dtype), *lax.stop_gradient(statistics)


def _channel_sums(terms: Callable[..., tuple[Array, Array]], *arrays: Array) -> list[Array]:
    """Sum the pair `terms(*arrays)` over all axes but the last, without storing them whole."""
    shape = arrays[0].shape
    axis = next(
        (axis for axis in reversed(range(len(shape) - 1)) if isinstance(shape[axis], int) and shape[axis] > 1), None
    )
    values = terms(*arrays)
    run = next((run for run in (8, 7, 6, 5, 4) if axis is not None and shape[axis] % run == 0), None)
    if run:
        zeros = (np.zeros((), values[0].dtype),) * 2
        runs = tuple(value.reshape(-1, run, shape[-1]) for value in values)
        values = lax.reduce(runs, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,))
    return [value.reshape(-1, shape[-1]).sum(0) for value in values]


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
        dbias, dscale = _channel_sums(lambda dy, centred, inverse: (dy, dy * centred * inverse), dy, centred, inverse)
        scaled = stored(dy * scale)
        slope = (scaled * centred).mean(-1, keepdims=True) * inverse * inverse
        return stored((scaled - scaled.mean(-1, keepdims=True) - centred * slope) * inverse), dscale, dbias

    return with_form(plain, forward, backward, *map(widened, (x, scale, bias))).astype(x.dtype)
