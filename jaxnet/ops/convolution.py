"""Convolution: the vendor's kernel on an accelerator, and on a CPU the form that suits the kernel and the channels."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops.forms import Backward, Forward, widened, with_cpu_form
from jaxnet.ops.lanes import Keep, map_runs
from jaxnet.ops.patches import Patches
from jaxnet.ops.windows import Axes, Axis, Padding, Sizes, sliding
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

    if not all(axis.count for axis in axes):
        return native(x, kernel)
    passes = _passes(axes, groups, kernel) if max(spread) == 1 else _transposed_passes(axes, groups, kernel, spread)
    return with_cpu_form(native, *passes, x, kernel)


def _form(axes: Axes, groups: int, inputs: int, outputs: int) -> Form:
    simple = groups == 1 and len(axes) == 2 and all((a.stride, a.dilation, a.taps) == (1, 1, 3) for a in axes)
    return Winograd(axes, int(os.environ.get("TILE", 4))) if simple and min(inputs, outputs) >= 16 else Patches(axes, groups)


def _in_runs(form: Form, function: Callable, kernel: Array, xs: Any) -> tuple[Any, Any]:
    # Every run reads all the weights, so its products should have more rows than they have.
    least = -(-int(os.environ.get("RO", 2)) * kernel.shape[-1] // form.rows)
    weights, xs = form.weights(widened(kernel)), jax.tree.map(widened, xs)
    return map_runs(function, weights, xs, form.rows * form.width(kernel) * weights.dtype.itemsize, least)


def _apply(form: Form, x: Array, kernel: Array) -> Array:
    return _in_runs(form, lambda weights, x, keep: (form.apply(weights, x, keep), None), kernel, x)[0].astype(x.dtype)


def _gradients(form: Form, x: Array | None, kernel: Array, dy: Array, wanted: tuple[bool, ...]) -> tuple:
    def gradients(weights: Array, run: tuple, keep: Keep) -> tuple:
        return form.gradients(weights, *run, keep, of_input=wanted[0])

    dx, dweights = _in_runs(form, gradients, kernel, (x if wanted[1] else None, dy))
    dkernel = jax.linear_transpose(form.weights, widened(kernel))(dweights)[0] if wanted[1] else None
    return jax.tree.map(lambda gradient: gradient.astype(dy.dtype), (dx, dkernel))


def _passes(axes: Axes, groups: int, kernel: Array) -> tuple[Forward, Backward]:
    form = _form(axes, groups, *kernel.shape[-2:])
    return lambda *arrays: (_apply(form, *arrays), arrays), lambda arrays, *rest: _gradients(form, *arrays, *rest)


def _transposed_passes(axes: Axes, groups: int, kernel: Array, spread: Sizes) -> tuple[Forward, Backward]:
    """A convolution of an input with gaps is the gradient of a strided one, which spends nothing on the gaps."""
    (*window, inputs, outputs), every = kernel.shape, (slice(None), *(slice(None, None, a.stride) for a in axes))
    mirrored = tuple(
        Axis(replace(a, stride=1).count, a.taps, step, a.dilation, a.span - 1 - a.before, a.span - 1 - a.after)
        for a, step in zip(axes, spread, strict=True)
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
        return _apply(form, dy, kernel), turned(_gradients(form, dy, kernel, x, (False, True))[1])

    return forward, backward
