"""Matrix products and table look-ups."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.ops.forms import with_form
from jaxnet.ops.memory import product


@jax.jit
def dense(x: Array, kernel: Array) -> Array:
    """Multiply the last axis of `x` by `kernel`, of shape (in, out).

    >>> dense(jnp.ones((2, 5, 3)), jnp.ones((3, 4))).shape
    (2, 5, 4)
    """

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
        rows = x.reshape(-1, x.shape[-1])
        return product("pi,io->po", rows, kernel).astype(x.dtype).reshape(*x.shape[:-1], kernel.shape[1]), (
            rows,
            kernel,
        )

    def backward(saved: tuple[Array, Array], dy: Array, _: tuple) -> tuple[Array, Array]:
        (rows, kernel), drows = saved, dy.reshape(-1, dy.shape[-1])
        dx = product("po,io->pi", drows, kernel).astype(dy.dtype)
        return dx.reshape(*dy.shape[:-1], kernel.shape[0]), product("pi,po->io", rows, drows).astype(dy.dtype)

    return with_form(jnp.matmul, forward, backward, x, kernel)


def embed(table: Array, ids: Array) -> Array:
    """Look up rows of `table`. An id outside it, negative too, gives a row of NaN."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
