"""Products of matrices, arranged for XLA's fast kernel."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.batches import bytes_in
from jaxnet.dtypes import widened
from jaxnet.ops.cpu import lanes
from jaxnet.ops.cpu.memory import REUSED_BYTES, stored
from jaxnet.ops.forms import Form, Keep

_FEW_ROWS = 16
_PIECE_VALUES = 1 << 19


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum that sums and answers in float32 or wider. CPUs' bfloat16 kernels run only in this form."""
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def input_gradient(dy: Array, weights: Array) -> Array:
    """Return `dy @ weights.mT` for stacks of matrices, without a transposed copy of the weights."""
    return product("...po,...io->...pi", dy, weights)


def weight_gradient(x: Array, dy: Array, keep: Keep) -> Array:
    """Return `x.mT @ dy` for stacks of matrices, in the form that suits their shape."""
    *stack, rows, inputs = x.shape
    narrow, wide = sorted([inputs, dy.shape[-1]])
    if keep is stored and isinstance(rows, int):
        if rows < wide and narrow >= 32:  # transposing the result would cost more than it saves
            return product("...pi,...po->...io", x, dy)
        # XLA shares a stack among threads, but not a long sum.
        if rows > 20 * wide and rows % 2 == 0 and lanes.cores() > 1:
            halves = product("...pi,...po->...io", *(a.reshape(*stack, 2, rows // 2, -1) for a in (x, dy)))
            return halves[..., 0, :, :] + halves[..., 1, :, :]
    # XLA's fast kernel takes no transposed left side, so the narrower one is transposed first.
    left, right = (x, dy) if inputs == narrow else (dy, x)
    result = keep(product("...ip,...po->...io", keep(left.mT), right))
    return result if inputs == narrow else result.mT


def dense(x: Array, kernel: Array, *, transposed: bool = False) -> Form:
    axis, layout = (0, "oi") if transposed else (1, "io")
    (inputs, outputs), count = kernel.shape[:: -1 if transposed else 1], math.prod(x.shape[:-1])
    few = isinstance(count, int) and count <= _FEW_ROWS
    # XLA repacks the whole kernel for each product, into memory that it has to fault in if the kernel is large.
    large = not few and isinstance(kernel.size, int) and bytes_in(kernel) > REUSED_BYTES and jax.device_count() == 1

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
        rows = x.reshape(-1, inputs)

        def write(y: Array, start: Any, size: int) -> Array:
            part = product(f"pi,{layout}->po", rows, lax.dynamic_slice_in_dim(kernel, start, size, axis))
            return lax.dynamic_update_slice_in_dim(y, part.astype(y.dtype), start, 1)

        if large:
            y = _in_pieces(write, lax.empty((rows.shape[0], outputs), x.dtype), inputs, outputs)
        elif few and transposed:  # The rows are cheaper to transpose than the kernel. The barrier keeps it so.
            y = lax.optimization_barrier(product("oi,ip->op", kernel, rows.T)).T
        else:
            y = product(f"pi,{layout}->po", rows, kernel)
        return y.astype(x.dtype).reshape(*x.shape[:-1], outputs), (rows, kernel)

    def backward(saved: tuple[Array, Array], dy: Array, _: tuple) -> tuple[Array, Array]:
        (rows, kernel), drows = saved, dy.reshape(-1, outputs)

        def add(dx: Array, start: Any, size: int) -> Array:
            parts = (lax.dynamic_slice_in_dim(a, start, size, along) for a, along in ((drows, 1), (kernel, axis)))
            return dx + product(f"po,{layout}->pi", *parts)

        if large:
            dx = _in_pieces(add, widened(jnp.zeros_like(rows)), inputs, outputs)
        else:
            dx = product(f"po,{layout}->pi", drows, kernel)
        dkernel = weight_gradient(*((drows, rows) if transposed else (rows, drows)), stored)
        return dx.astype(dy.dtype).reshape(*dy.shape[:-1], inputs), stored(dkernel.astype(dy.dtype))

    return Form(forward, backward)


def _in_pieces(step: Callable[[Array, Any, int], Array], result: Array, inputs: int, total: int) -> Array:
    """Pass `result` through `step(result, start, size)` for each piece of a kernel's `total` outputs."""
    width = min(total, max(256, _PIECE_VALUES // inputs))
    result = lax.fori_loop(0, total // width, lambda piece, result: step(result, piece * width, width), result)
    return step(result, total - total % width, total % width) if total % width else result
