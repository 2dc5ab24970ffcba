"""Dropout and the statistics of normalisation."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array


def dropout(key: Array, x: Array, rate: float) -> Array:
    """Zero each element with probability `rate`, and scale the others so that the mean stays."""
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def moments(x: Array, axes: int | Sequence[int]) -> tuple[Array, Array]:
    """Return the mean and variance over `axes`, which are kept, in float32 or wider."""
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)
