"""Matrix products and table look-ups."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.dtypes import widened
from jaxnet.ops.dispatch import operation
from jaxnet.ops.sums import is_short


@operation
def dense(x: Array, kernel: Array, *, transposed: bool = False) -> Array:
    """Multiply the last axis of `x` by `kernel`, of shape (in, out), or (out, in) if it is `transposed`.

    >>> dense(jnp.ones((2, 5, 3)), jnp.ones((3, 4))).shape
    (2, 5, 4)
    """
    return x @ (kernel.T if transposed else kernel)


def embed(table: Array, ids: Array) -> Array:
    """Look up rows of `table`. An id outside it, negative too, gives a row of NaN."""
    return (_short_rows if is_short(table) else _rows)(table, ids)


def _rows(table: Array, ids: Array) -> Array:
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)


# The gradient is scattered in float32, while the look-up itself widens nothing.
_short_rows = jax.custom_jvp(_rows)
_short_rows.defjvps(lambda tangent, rows, _, ids: _rows(widened(tangent), ids).astype(rows.dtype), None)
