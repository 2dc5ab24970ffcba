"""The LSTM."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.ops.forms import on_cpu, stored, widened, with_backward
from jaxnet.ops.lanes import scan_rows
from jaxnet.ops.products import dense, weight_gradient

State = tuple[Array, Array]


def lstm(x: Array, state: State, kernel: Array, recurrent_kernel: Array, bias: Array) -> tuple[Array, State]:
    """Run an LSTM over `x` of shape (N, T, in) from `state` = (h, c). The gates' order is i, f, g, o."""
    return lstm_gates(dense(x, kernel) + bias, state, recurrent_kernel)


@jax.jit
def lstm_gates(drive: Array, state: State, recurrent_kernel: Array) -> tuple[Array, State]:
    """Run an LSTM given `drive`, of shape (N, T, 4 H): the input's share of the gates at every step."""

    def fast(*arrays: Array) -> tuple[Array, State]:
        result = with_backward(_forward, _backward)(*map(widened, arrays))
        return jax.tree.map(lambda leaf: leaf.astype(drive.dtype), result)

    return on_cpu(fast, _plain, drive, *state, recurrent_kernel)


def _plain(drive: Array, h: Array, c: Array, kernel: Array) -> tuple[Array, State]:
    def step(state: State, drive: Array) -> tuple[State, Array]:
        h, c = state
        i, f, g, o = jnp.split(drive + h @ kernel, 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    state, outputs = lax.scan(step, (h, c), drive.swapaxes(0, 1), unroll=4)
    return outputs.swapaxes(0, 1), state


def _forward(drive: Array, h: Array, c: Array, kernel: Array) -> tuple[tuple[Array, State], tuple]:
    # sigmoid(x) = (1 + tanh(x / 2)) / 2, so that one loop computes all four gates.
    half = np.repeat(np.array([0.5, 0.5, 1, 0.5], h.dtype), h.shape[-1])

    def step(kernel: Array, carry: tuple, drive: Array) -> tuple[tuple, tuple]:
        h, c, *_ = carry
        recurrent = h @ kernel
        gates = stored(half * jnp.tanh(half * (drive + recurrent)) + (1 - half))
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        c = stored(f * c + i * g)
        h = stored(o * jnp.tanh(c))
        return (h, c, recurrent, gates), (h, c, gates)

    spare = jnp.zeros_like(drive[:, 0])
    (*last, _, _), (outputs, cells, gates) = scan_rows(step, kernel, (h, c, spare, spare), drive)
    return (outputs, tuple(last)), (kernel, h, c, outputs, cells, gates)


def _backward(saved: tuple, cotangents: tuple[Array, State]) -> tuple[Array, Array, Array, Array]:
    (kernel, h, c, outputs, cells, gates), (doutputs, (dh, dc)) = saved, cotangents
    gate = np.arange(4)[:, None]

    def step(transposed: Array, carry: tuple, now: tuple) -> tuple[tuple, Array]:
        (dh, dc, *_), (doutput, before, cell, gates) = carry, now
        gates = gates.reshape(gates.shape[0], 4, -1)
        i, f, g, o = jnp.unstack(gates, axis=1)
        dh, squashed = dh + doutput, stored(jnp.tanh(cell))
        dcell = stored(dc + dh * o * (1 - squashed * squashed))
        partner = jnp.where(gate == 0, g[:, None], jnp.where(gate == 1, before[:, None], i[:, None]))
        dgates = jnp.where(gate == 3, (dh * squashed)[:, None], dcell[:, None] * partner)
        ddrive = stored(dgates * (1 - gates) * jnp.where(gate == 2, 1 + gates, gates))
        flat = ddrive.reshape(gates.shape[0], -1)
        return (flat @ transposed, stored(dcell * f), squashed, dcell, ddrive), flat

    def earlier(first: Array, later: Array) -> Array:
        return jnp.concatenate([first[:, None], later[:, :-1]], axis=1)

    carry = dh, dc, dc, dc, jnp.zeros_like(dc, shape=(dc.shape[0], 4, dc.shape[1]))
    xs = doutputs, earlier(c, cells), cells, gates
    (dh, dc, *_), ddrive = scan_rows(step, stored(kernel.T), carry, xs, reverse=True)
    return ddrive, dh, dc, weight_gradient(earlier(h, outputs).reshape(-1, len(kernel)), ddrive.reshape(-1, kernel.shape[1]))
