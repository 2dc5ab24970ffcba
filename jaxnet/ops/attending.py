"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp
from jax import Array


def attention(q: Array, k: Array, v: Array, *, causal: bool = False, mask: Array | None = None) -> Array:
    """Attend over arrays of shape (N, T, heads, depth). `mask` broadcasts to (N, heads, Tq, Tk)."""
    scores = jnp.einsum("nqhd,nkhd->nhqk", q, k) * q.shape[-1] ** -0.5
    scores = scores.astype(jnp.promote_types(q.dtype, jnp.float32))
    if causal:
        below = jnp.tri(q.shape[1], k.shape[1], dtype=bool)
        mask = below if mask is None else mask & below
    if mask is not None:
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min / 2)
    return jnp.einsum("nhqk,nkhd->nqhd", jax.nn.softmax(scores).astype(v.dtype), v)
