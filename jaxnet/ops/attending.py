"""Scaled dot-product attention."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.ops.forms import with_form
from jaxnet.ops.memory import stored, widened
from jaxnet.ops.products import product


@partial(jax.jit, static_argnames="causal")
def attention(q: Array, k: Array, v: Array, *, causal: bool = False, mask: Array | None = None) -> Array:
    """Attend over arrays of shape (N, T, heads, depth). The boolean `mask` broadcasts to (N, heads, Tq, Tk).

    With `causal`, query i sees keys 0 to i. A query that may see no key gets the mean of all values.
    """
    visible = jnp.tri(q.shape[1], k.shape[1], dtype=bool) if causal else jnp.array(True)
    visible = visible if mask is None else visible & mask
    if mask is None and q.shape == k.shape == v.shape and _cudnn_takes(q):
        # cuDNN's own gradient has no forward mode, so it goes in as a form.
        fused = partial(jax.nn.dot_product_attention, is_causal=causal, implementation="cudnn")
        forward, backward = lambda q, k, v, _: jax.vjp(fused, q, k, v), lambda pull, dy, _: pull(dy)
        return with_form(_plain, forward, backward, q, k, v, visible, on="cuda")
    return with_form(_plain, _forward, _backward, q, k, v, visible)


def _cudnn_takes(q: Array) -> bool:
    """Tell whether cuDNN's fused attention is at hand for `q`. Merely tracing it fails where there is no cuDNN."""
    device = jax.devices()[0]
    ampere = "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8
    (rows, steps, _, depth), short = q.shape, q.dtype in (jnp.bfloat16, jnp.float16)
    fixed = isinstance(rows, int) and isinstance(steps, int)
    return ampere and short and fixed and steps % 2 == 0 and depth % 8 == 0 and depth <= 128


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
    gradients = dscores @ k * q.shape[-1] ** -0.5, dscores.mT @ q, weights.mT @ dy
    return tuple(x.swapaxes(1, 2).astype(dtype) for x in gradients)
