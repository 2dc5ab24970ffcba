"""Dropout."""

import jax
import jax.numpy as jnp
from jax import Array


def dropout(key: Array, x: Array, rate: float) -> Array:
    """Zero each element with probability `rate`, and scale the others so that the mean stays."""
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
