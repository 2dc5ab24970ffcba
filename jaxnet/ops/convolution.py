"""Convolution."""

from jax import Array, lax

from jaxnet.ops.windows import Padding, Sizes, padding_pairs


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
    """Correlate `x` of shape (N, *space, in) with `kernel` of shape (*window, in / groups, out)."""
    rank = x.ndim - 2
    input_dilation = input_dilation or (1,) * rank
    space = tuple((n - 1) * d + 1 for n, d in zip(x.shape[1:-1], input_dilation, strict=True))
    window = tuple((k - 1) * d + 1 for k, d in zip(kernel.shape[:-2], dilation, strict=True))
    pairs = padding_pairs(padding, space, window, stride)
    axes = "DHW"[-rank:]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(x, kernel, stride, pairs, input_dilation, dilation, layout, groups)
