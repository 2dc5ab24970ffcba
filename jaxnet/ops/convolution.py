"""Convolution: the vendor's kernel on an accelerator, and on a CPU the form that suits the kernel and the channels."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops import winograd
from jaxnet.ops.forms import on_cpu, product, widened
from jaxnet.ops.products import matmul
from jaxnet.ops.windows import Axes, Axis, Padding, Sizes, fold, sliding, unfold


def conv(
    x: Array,
    kernel: Array,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int = 1,
    input_dilation: Sizes | None = None,
) -> Array:
    """Correlate `x` of shape (N, *space, in) with `kernel` of shape (*window, in / groups, out), as `lax` does.

    >>> conv(jnp.arange(4.0).reshape(1, 4, 1), jnp.ones((2, 1, 1)), stride=(1,), padding="VALID", dilation=(1,)).ravel()
    Array([1., 3., 5.], dtype=float32)
    """
    spread = tuple(input_dilation or (1,) * (x.ndim - 2))
    space = tuple((size - 1) * step + 1 for size, step in zip(x.shape[1:-1], spread, strict=True))
    return _conv(x, kernel, sliding(space, kernel.shape[:-2], stride, padding, dilation), groups, spread)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _conv(x: Array, kernel: Array, axes: Axes, groups: int, spread: Sizes) -> Array:
    def native(x: Array, kernel: Array) -> Array:
        names = "DHW"[-len(axes) :]
        stride, pairs, dilation = zip(*((a.stride, (a.before, a.after), a.dilation) for a in axes), strict=True)
        layout = (f"N{names}C", f"{names}IO", f"N{names}C")
        return lax.conv_general_dilated(x, kernel, stride, pairs, spread, dilation, layout, groups)

    def fast(x: Array, kernel: Array) -> Array:
        if max(spread) > 1:
            return _transposed(x, kernel, axes, groups, spread)
        if groups == 1 and (tile := _winograd_tile(axes, *kernel.shape[-2:])):
            return winograd.convolve(widened(x), widened(kernel), axes, tile).astype(x.dtype)
        return _by_patches(x, kernel, axes, groups)

    return on_cpu(fast, native, x, kernel) if all(axis.count for axis in axes) else native(x, kernel)


def _winograd_tile(axes: Axes, inputs: int, outputs: int) -> int | None:
    """Return the outputs per side of a tile, or None where Winograd's transforms cost more than they save."""
    if len(axes) != 2 or any((axis.stride, axis.dilation, axis.taps) != (1, 1, 3) for axis in axes):
        return None
    return 4 if min(inputs, outputs) >= 16 else None


def _by_patches(x: Array, kernel: Array, axes: Axes, groups: int) -> Array:
    taps, (inputs, outputs) = math.prod(kernel.shape[:-2]), kernel.shape[-2:]
    patches = unfold(x, axes)
    if groups == 1:
        y = matmul(patches.reshape(-1, taps * inputs), kernel.reshape(-1, outputs))
    else:
        y = product(
            "ptgi,tigo->pgo", patches.reshape(-1, taps, groups, inputs), kernel.reshape(taps, inputs, groups, -1)
        )
    return y.reshape(x.shape[0], *(axis.count for axis in axes), outputs).astype(x.dtype)


def _transposed(x: Array, kernel: Array, axes: Axes, groups: int, spread: Sizes) -> Array:
    """Convolve the input with gaps between its elements, without multiplying by the gaps' zeros."""
    rank, (inputs, outputs) = len(axes), kernel.shape[-2:]
    flipped = jnp.flip(kernel, range(rank)).reshape(-1, inputs, groups, outputs // groups)
    windows = product("pgi,tigo->ptgo", x.reshape(-1, groups, inputs), flipped)
    mirrored = tuple(
        Axis(replace(a, stride=1).count, a.taps, step, a.dilation, a.span - 1 - a.before, a.span - 1 - a.after)
        for a, step in zip(axes, spread, strict=True)
    )
    y = fold(windows.reshape(*x.shape[:-1], *kernel.shape[:-2], outputs), mirrored)
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, *(axis.stride for axis in axes), 1)).astype(x.dtype)
