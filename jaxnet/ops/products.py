"""Matrix products and table look-ups."""

import os

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.ops.forms import Keep, product, stored, with_cpu_form


@jax.jit
def dense(x: Array, kernel: Array) -> Array:
    """Multiply the last axis of `x` by `kernel`, of shape (in, out)."""

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
        rows = x.reshape(-1, x.shape[-1])
        return product("pi,io->po", rows, kernel).astype(x.dtype).reshape(*x.shape[:-1], kernel.shape[1]), (rows, kernel)

    def backward(saved: tuple[Array, Array], dy: Array, _: tuple) -> tuple[Array, Array]:
        (rows, kernel), drows = saved, dy.reshape(-1, dy.shape[-1])
        dx = product("po,io->pi", drows, kernel).astype(dy.dtype)
        return dx.reshape(*dy.shape[:-1], kernel.shape[0]), weight_gradient(rows, drows).astype(dy.dtype)

    return with_cpu_form(jnp.matmul, forward, backward, x, kernel)


def weight_gradient(x: Array, dy: Array, keep: Keep = stored) -> Array:
    """Return `x.mT @ dy`. XLA's own form of it runs at half speed, so the narrower operand is transposed first."""
    rows, inputs, outputs = *x.shape[-2:], dy.shape[-1]
    if os.environ.get("WG" if keep is stored else "WGB") == "n":
        return keep(product("...pi,...po->...io", x, dy))
    if inputs > outputs and not (isinstance(rows, int) and rows <= outputs):
        return weight_gradient(dy, x, keep).mT
    return keep(product("...ip,...po->...io", keep(x.mT), dy))


def embed(table: Array, ids: Array) -> Array:
    """Look up rows of `table`. An id outside it, negative too, gives a row of NaN."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
