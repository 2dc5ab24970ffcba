"""Scaled dot-product attention."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops.forms import product, stored, widened, with_cpu_form


@partial(jax.jit, static_argnames="causal")
def attention(q: Array, k: Array, v: Array, *, causal: bool = False, mask: Array | None = None) -> Array:
    """Attend over arrays of shape (N, T, heads, depth). The boolean `mask` broadcasts to (N, heads, Tq, Tk).

    With `causal`, query i sees keys 0 to i. A query that may see no key gets the mean of all values.
    """
    visible = jnp.tri(q.shape[1], k.shape[1], dtype=bool) if causal else jnp.array(True)
    visible = visible if mask is None else visible & mask
    return with_cpu_form(_plain, _forward, _backward, q, k, v, visible)


def _masked(scores: Array, visible: Array) -> Array:
    return jnp.where(visible, scores, jnp.finfo(scores.dtype).min / 2)


def _plain(q: Array, k: Array, v: Array, visible: Array) -> Array:
    scores = _masked(product("nqhd,nkhd->nhqk", q, k) * q.shape[-1] ** -0.5, visible)
    return jnp.einsum("nhqk,nkhd->nqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def _forward(q: Array, k: Array, v: Array, visible: Array) -> tuple[Array, tuple]:
    dtype = q.dtype
    q, k, v = (widened(x).swapaxes(1, 2) for x in (q, k, v))
    q, k, v = stored(q * q.shape[-1] ** -0.5), stored(k), stored(v)
    scores = stored(_masked(q @ k.mT, visible))
    weights = stored(jnp.exp(scores - scores.max(-1, keepdims=True)))
    # The weights are normalised after the product with the values, where there are fewer numbers.
    inverse = stored(1 / weights.sum(-1, keepdims=True))
    y = (weights @ v) * inverse
    return y.swapaxes(1, 2).astype(dtype), (q, k, v, visible, weights, inverse, y)


def _backward(saved: tuple, dy: Array, _: tuple) -> tuple[Array, Array, Array]:
    q, k, v, visible, weights, inverse, y = saved
    dtype, dy = dy.dtype, stored(dy.swapaxes(1, 2) * inverse)
    dscores = stored(jnp.where(visible, weights * (dy @ v.mT - stored((dy * y).sum(-1, keepdims=True))), 0))
    gradients = dscores @ k * q.shape[-1] ** -0.5, _tn(dscores, q), _tn(weights, dy)
    return tuple(x.swapaxes(1, 2).astype(dtype) for x in gradients)


def _tn(a, b):
    import os
    if os.environ.get("ATN") == "t":
        return stored(stored(b.mT) @ a).mT
    return jnp.einsum("nhqk,nhqd->nhkd", a, b)
