"""Convolution: the vendor's kernel on an accelerator, and on a CPU the form that suits the kernel and the channels."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops.forms import Backward, Forward, widened, with_cpu_form
from jaxnet.ops.patches import Patches
from jaxnet.ops.windows import Axes, Axis, Padding, Sizes, excerpt, sliding
from jaxnet.ops.winograd import Winograd

Form = Patches | Winograd
MOST_BYTES = 32 << 20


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


def _slices(form: Form, kernel: Array, images: int) -> int:
    """Return into how many slices to cut the batch, so that a form's expanded input stays within `MOST_BYTES`."""
    if not isinstance(images, int) or jax.device_count() > 1:  # slices would cut across the devices' shares
        return 1
    most = max(1, max(MOST_BYTES // 4, 4 * math.prod(jax.eval_shape(form.weights, kernel).shape)) // (form.rows * form.width(kernel)))
    fewest = -(-images // most)
    return next((count for count in range(fewest, 2 * fewest) if images % count == 0), fewest)


def _map_slices(function: Callable, arrays: Any, slices: int, total: Any = None) -> tuple[Array, Any]:
    """Run `function(slice) -> (y, part)` on slices of the batch. Join the ys, and add the parts to `total`."""
    images = jax.tree.leaves(arrays)[0].shape[0]

    def cut(x: Array) -> Array:
        return excerpt(x, {0: (0, images + -images % slices)}).reshape(slices, -1, *x.shape[1:])

    def step(total: Any, arrays: Any) -> tuple[Any, Array]:
        y, part = function(arrays)
        return jax.tree.map(jnp.add, total, part), y

    total, ys = lax.scan(step, total, jax.tree.map(cut, arrays))
    return ys.reshape(-1, *ys.shape[2:])[:images], total


def _apply(form: Form, x: Array, kernel: Array) -> tuple[Array, tuple]:
    """Convolve. Also return what `_gradients` needs: the expanded input if that is small, else the input."""
    weights = form.weights(widened(kernel))
    if (slices := _slices(form, kernel, x.shape[0])) == 1:
        expanded = form.expand(weights, widened(x))
        return form.apply(weights, expanded).astype(x.dtype), (kernel, weights, expanded)
    y, _ = _map_slices(lambda x: (form.apply(weights, form.expand(weights, x)), None), widened(x), slices)
    return y.astype(x.dtype), (kernel, weights, widened(x))


def _gradients(form: Form, saved: tuple, dy: Array, _: tuple = ()) -> tuple[Array, Array | None]:
    kernel, weights, x = saved
    if (slices := _slices(form, kernel, dy.shape[0])) == 1:
        dx, dweights = form.gradients(weights, x, widened(dy))
    else:

        def gradients(pair: tuple) -> tuple:
            return form.gradients(weights, None if x is None else form.expand(weights, pair[0]), pair[1])

        dx, dweights = _map_slices(gradients, (x, widened(dy)), slices, None if x is None else jnp.zeros_like(weights))
    dkernel = None if x is None else jax.linear_transpose(form.weights, widened(kernel))(dweights)[0].astype(dy.dtype)
    return dx.astype(dy.dtype), dkernel


def _passes(axes: Axes, groups: int, kernel: Array) -> tuple[Forward, Backward]:
    form = _form(axes, groups, *kernel.shape[-2:])
    return partial(_apply, form), partial(_gradients, form)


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
        kernel = turned(kernel)
        return _gradients(form, (kernel, form.weights(widened(kernel)), None), x)[0][every], (x, kernel)

    def backward(saved: tuple[Array, Array], dy: Array, _: tuple) -> tuple[Array, Array]:
        (x, kernel), gaps = saved, [(0, (m.size - 1) % a.stride, a.stride - 1) for a, m in zip(axes, mirrored, strict=True)]
        dy = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
        dx, saved = _apply(form, dy, kernel)
        return dx, turned(_gradients(form, saved, x)[1])

    return forward, backward
