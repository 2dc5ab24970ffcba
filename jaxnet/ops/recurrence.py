"""The LSTM."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops.products import dense

State = tuple[Array, Array]


def lstm(x: Array, state: State, kernel: Array, recurrent_kernel: Array, bias: Array) -> tuple[Array, State]:
    """Run an LSTM over `x` of shape (N, T, in) from `state` = (h, c). The gates' order is i, f, g, o."""

    def step(state: State, drive: Array) -> tuple[State, Array]:
        h, c = state
        i, f, g, o = jnp.split(drive + h @ recurrent_kernel, 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    state, outputs = lax.scan(step, state, dense(x.swapaxes(0, 1), kernel) + bias)
    return outputs.swapaxes(0, 1), state
