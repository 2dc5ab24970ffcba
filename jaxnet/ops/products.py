"""Matrix products and table look-ups."""

import os

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.ops.forms import on_cpu, product, runs_of, stored, with_backward


@jax.jit
def dense(x: Array, kernel: Array) -> Array:
    """Multiply the last axis of `x` by `kernel`, of shape (in, out)."""

    def fast(x: Array, kernel: Array) -> Array:
        return matmul(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], kernel.shape[-1])

    return on_cpu(fast, jnp.matmul, x, kernel)


def matmul(x: Array, kernel: Array) -> Array:
    """The CPU's form of `x @ kernel`, for matrices or equal stacks of them."""

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
        return product("...pi,...io->...po", x, kernel).astype(x.dtype), (x, kernel)

    def backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
        x, kernel = saved
        return product("...po,...io->...pi", dy, kernel).astype(x.dtype), weight_gradient(x, dy)

    return with_backward(forward, backward)(x, kernel)


def weight_gradient(x: Array, dy: Array) -> Array:
    """Return `x.mT @ dy`. XLA's own form of it runs at half speed, so the narrower operand is transposed first."""
    mode = os.environ.get("WG", "t") if x.ndim == 2 else os.environ.get("WGB", "t")
    if x.ndim == 2 and x.shape[0] > 4096:
        run = runs_of(x.shape[0], int(os.environ.get("RUN", 256)))
        if run != x.shape[0]:
            return weight_gradient(x.reshape(-1, run, x.shape[1]), dy.reshape(-1, run, dy.shape[1])).sum(0)
    if mode == "n":
        return product("...pi,...po->...io", x, dy).astype(x.dtype)
    if x.shape[-1] > dy.shape[-1] and x.shape[-2] > dy.shape[-1]:
        return stored(weight_gradient(dy, x)).mT
    return product("...ip,...po->...io", stored(x.mT), dy).astype(x.dtype)


def embed(table: Array, ids: Array) -> Array:
    """Look up rows of `table`. An id outside it, negative too, gives a row of NaN."""
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
