"""Convolution: the vendor's kernel on an accelerator, and on a CPU the form that suits the kernel and the channels."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops import pooling
from jaxnet.ops.pooling import has_cpu_form, largest, reduce_windows
from jaxnet.ops.forms import Backward, Forward, Keep, stored, widened, with_cpu_form
from jaxnet.ops.lanes import map_runs
from jaxnet.ops.patches import Patches
from jaxnet.ops.windows import Axes, Axis, Padding, Sizes, sliding, spread
from jaxnet.ops.winograd import Winograd

Form = Patches | Winograd


def conv(
    x: Array,
    kernel: Array,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int = 1,
    input_dilation: Sizes | None = None,
    max_pool: tuple[Sizes, Sizes, Padding] | None = None,
) -> Array:
    """Correlate `x` of shape (N, *space, in) with `kernel` of shape (*window, in / groups, out), as `lax` does.

    >>> conv(jnp.arange(4.0).reshape(1, 4, 1), jnp.ones((2, 1, 1)), stride=(1,), padding="VALID", dilation=(1,)).ravel()
    Array([1., 3., 5.], dtype=float32)
    """
    input_dilation = tuple(input_dilation or (1,) * (x.ndim - 2))
    space = tuple((size - 1) * step + 1 for size, step in zip(x.shape[1:-1], input_dilation, strict=True))
    axes = sliding(space, kernel.shape[:-2], stride, padding, dilation)
    pool = max_pool and sliding(tuple(axis.count for axis in axes), *max_pool)
    if pool and max(input_dilation) == 1 and has_cpu_form(pool):
        return _conv(x, kernel, axes, groups, input_dilation, pool)
    y = _conv(x, kernel, axes, groups, input_dilation, None)
    return pooling.max_pool(y, *max_pool) if max_pool else y


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _conv(x: Array, kernel: Array, axes: Axes, groups: int, input_dilation: Sizes, pool: Axes | None) -> Array:
    def native(x: Array, kernel: Array) -> Array:
        names = "DHW"[-len(axes) :]
        stride, pairs, dilation = zip(*((a.stride, (a.before, a.after), a.dilation) for a in axes), strict=True)
        layout = (f"N{names}C", f"{names}IO", f"N{names}C")
        y = lax.conv_general_dilated(x, kernel, stride, pairs, input_dilation, dilation, layout, groups)
        return reduce_windows(y, pool) if pool else y

    if not all(axis.count for axis in axes):
        return native(x, kernel)
    passes = _passes(axes, groups, kernel, pool) if max(input_dilation) == 1 else _transposed_passes(axes, groups, kernel, input_dilation)
    return with_cpu_form(native, *passes, x, kernel)


def _form(axes: Axes, groups: int, inputs: int, outputs: int) -> Form:
    simple = groups == 1 and len(axes) == 2 and all((a.stride, a.dilation, a.taps) == (1, 1, 3) for a in axes)
    return Winograd(axes, int(os.environ.get("TILE", 4))) if simple and min(inputs, outputs) >= 16 else Patches(axes, groups)


def _in_runs(form: Form, function: Callable, kernel: Array, weights: Array, xs: Any) -> tuple[Any, Any]:
    # Every run reads all the weights, so its products should have more rows than they have.
    least = -(-int(os.environ.get("RO", 2)) * kernel.shape[-1] // form.rows)
    return map_runs(function, weights, xs, form.rows * form.width(kernel) * weights.dtype.itemsize, least)


def _apply(form: Form, x: Array, kernel: Array, pool: Axes | None = None) -> tuple[Array, Array | None]:
    def apply(weights: Array, x: Array, keep: Keep) -> tuple:
        y = form.apply(weights, widened(x), keep)
        y, winners = largest(y, pool, keep) if pool else (y, None)
        return (y.astype(x.dtype), winners), None

    return _in_runs(form, apply, kernel, form.weights(widened(kernel)), x)[0]


def _gradients(form: Form, x: Array | None, kernel: Array, dy: Array, wanted: tuple[bool, ...], pool: Axes | None = None, winners: Array | None = None) -> tuple:
    def gradients(transposed: Array, run: tuple, keep: Keep) -> tuple:
        x, dy = jax.tree.map(widened, run[:2])
        return form.gradients(transposed, x, spread(dy, pool, keep, run[2]) if pool else dy, keep, of_input=wanted[0])

    transposed = stored(form.weights(widened(kernel)).mT)
    dx, dweights = _in_runs(form, gradients, kernel, transposed, (x if wanted[1] else None, dy, winners))
    dkernel = form.kernel_gradient(dweights, kernel.shape) if wanted[1] else None
    return jax.tree.map(lambda gradient: gradient.astype(dy.dtype), (dx, dkernel))


def _passes(axes: Axes, groups: int, kernel: Array, pool: Axes | None) -> tuple[Forward, Backward]:
    form = _form(axes, groups, *kernel.shape[-2:])

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple]:
        y, winners = _apply(form, x, kernel, pool)
        return y, (x, kernel, winners)

    def backward(saved: tuple, dy: Array, wanted: tuple[bool, ...]) -> tuple:
        return _gradients(form, *saved[:2], dy, wanted, pool, saved[2])

    return forward, backward


def _transposed_passes(axes: Axes, groups: int, kernel: Array, input_dilation: Sizes) -> tuple[Forward, Backward]:
    """A convolution of an input with gaps is the gradient of a strided one, which spends nothing on the gaps."""
    (*window, inputs, outputs), every = kernel.shape, (slice(None), *(slice(None, None, a.stride) for a in axes))
    mirrored = tuple(
        Axis(replace(a, stride=1).count, a.taps, step, a.dilation, a.span - 1 - a.before, a.span - 1 - a.after)
        for a, step in zip(axes, input_dilation, strict=True)
    )
    form = _form(mirrored, groups, outputs // groups, inputs * groups)

    def turned(kernel: Array) -> Array:
        flipped = jnp.flip(kernel, range(len(axes))).reshape(*window, kernel.shape[-2], groups, -1)
        return flipped.swapaxes(-1, -3).reshape(*window, kernel.shape[-1] // groups, -1)

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple]:
        return _gradients(form, None, turned(kernel), x, (True, False))[0][every], (x, turned(kernel))

    def backward(saved: tuple[Array, Array], dy: Array, _: tuple) -> tuple[Array, Array]:
        (x, kernel), gaps = saved, [(0, (m.size - 1) % a.stride, a.stride - 1) for a, m in zip(axes, mirrored, strict=True)]
        dy = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
        return _apply(form, dy, kernel)[0], turned(_gradients(form, dy, kernel, x, (False, True))[1])

    return forward, backward
