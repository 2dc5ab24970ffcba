"""Matrix products and table look-ups."""

import jax.numpy as jnp
from jax import Array

from jaxnet.ops.forms import product, with_backward


def matmul(x: Array, kernel: Array) -> Array:
    def forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
        return product("...pi,...io->...po", x, kernel).astype(x.dtype), (x, kernel)

    def backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
        x, kernel = saved
        dx, dkernel = product("...po,...io->...pi", dy, kernel), product("...pi,...po->...io", x, dy)
        return dx.astype(x.dtype), dkernel.astype(x.dtype)

    return with_backward(forward, backward)(x, kernel)


def dense(x: Array, kernel: Array) -> Array:
    """Multiply the last axis of `x` by `kernel`, of shape (in, out)."""
    return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], kernel.shape[-1])


def embed(table: Array, ids: Array) -> Array:
    """Look up rows of `table`. An id outside it, negative too, gives a row of NaN."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
