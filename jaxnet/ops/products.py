"""Matrix products and table look-ups."""

import jax.numpy as jnp
from jax import Array


def dense(x: Array, kernel: Array) -> Array:
    """Multiply the last axis of `x` by `kernel`, of shape (in, out)."""
    return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], kernel.shape[-1])


def embed(table: Array, ids: Array) -> Array:
    """Look up rows of `table`. An id outside it, negative too, gives a row of NaN."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
