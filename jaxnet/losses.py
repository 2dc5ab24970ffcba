"""Losses. Each takes `(outputs, targets)` with any leading axes and returns one value per example.

Set an option with `functools.partial`. Where examples count unequally, the result is `(values, weights)`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxnet.dtypes import widened
from jaxnet.targets import (
    PerExample,
    Weighted,
    are_probabilities,
    class_labels,
    class_logits,
    class_probabilities,
    paired,
    paired_binary,
)

__all__ = ["absolute_error", "binary_cross_entropy", "cross_entropy", "huber", "squared_error"]


def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    smoothing: float = 0.0,
    class_weights: ArrayLike | None = None,
    ignore: int | None = None,
) -> PerExample:
    """Softmax cross-entropy, against integer labels or against probabilities of the logits' shape.

    Args:
        logits: One unnormalised score per class, on the last axis.
        targets: Labels from 0, or probabilities. Any other label is an error, or under `jit` gives NaN.
        smoothing: The share of each target that is spread evenly over all classes.
        class_weights: How much an example of each class counts.
        ignore: A label that does not count at all, such as padding.

    >>> round(float(cross_entropy(jnp.zeros((1, 10)), jnp.array([3]))[0]), 4)  # log(10)
    2.3026
    """
    logits = class_logits("cross_entropy", logits, "binary_cross_entropy")
    per_class = None if class_weights is None else widened(class_weights)
    if per_class is not None and per_class.shape != logits.shape[-1:]:
        raise ValueError(f"class_weights has shape {per_class.shape}, but there are {logits.shape[-1]} classes.")

    if are_probabilities(logits, targets):
        if ignore is not None:
            raise ValueError("ignore names an integer label, but these targets are probabilities.")
        probabilities = class_probabilities("cross_entropy", targets)
        values = _smoothed(optax.losses.safe_softmax_cross_entropy(logits, probabilities), logits, smoothing)
        return values if per_class is None else Weighted(values, (probabilities * per_class).sum(-1))

    labels = class_labels("cross_entropy", logits, targets, ignore)
    values = _smoothed(jax.nn.logsumexp(logits, -1) - _picked(logits, labels.index), logits, smoothing)
    return labels.result(values, None if per_class is None else per_class[labels.index])


def _picked(logits: jax.Array, index: jax.Array) -> jax.Array:
    """The gradient of a look-up would be a scatter, which stores all the logits once more, in float32."""
    return logits.sum(-1, where=index[..., None] == jax.lax.broadcasted_iota(index.dtype, logits.shape, index.ndim))


def _smoothed(values: jax.Array, logits: jax.Array, smoothing: float) -> jax.Array:
    if isinstance(smoothing, int | float):  # A sweep may pass a traced value.
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must lie between 0 and 1, but got {smoothing}.")
        if smoothing == 0:
            return values
    return (1 - smoothing) * values - smoothing * jax.nn.log_softmax(logits).mean(-1)


def binary_cross_entropy(logits: ArrayLike, targets: ArrayLike, *, pos_weight: ArrayLike | None = None) -> jax.Array:
    """Sigmoid cross-entropy against boolean, integer or float targets in 0..1, averaged over an example's logits.

    `pos_weight`, a number or one for each logit, multiplies the loss of positive targets, as in PyTorch.
    """
    logits, targets = paired_binary("binary_cross_entropy", logits, targets)
    if pos_weight is None:
        return optax.losses.sigmoid_binary_cross_entropy(logits, targets).mean(-1)
    if np.shape(pos_weight) not in ((), (1,), logits.shape[-1:]):
        raise ValueError(f"pos_weight has shape {np.shape(pos_weight)}, but an example has {logits.shape[-1]} logits.")
    if not isinstance(pos_weight, jax.core.Tracer) and not (np.asarray(pos_weight) >= 0).all():
        raise ValueError(f"pos_weight must be at least 0, but got {pos_weight}.")
    weight = jnp.broadcast_to(widened(pos_weight), logits.shape)
    return (weight * targets * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)).mean(-1)


def squared_error(outputs: ArrayLike, targets: ArrayLike) -> jax.Array:
    """The squared difference, averaged over an example's outputs.

    >>> squared_error(jnp.array([[1.0], [2.0]]), jnp.array([1, 5])).tolist()
    [0.0, 9.0]
    """
    return optax.losses.squared_error(*paired("squared_error", outputs, targets)).mean(-1)


def absolute_error(outputs: ArrayLike, targets: ArrayLike) -> jax.Array:
    """The absolute difference, averaged over an example's outputs."""
    return jnp.abs(jnp.subtract(*paired("absolute_error", outputs, targets))).mean(-1)


def huber(outputs: ArrayLike, targets: ArrayLike, *, delta: float = 1.0) -> jax.Array:
    """Half the squared difference up to `delta` and linear beyond, averaged over an example's outputs."""
    return optax.losses.huber_loss(*paired("huber", outputs, targets), delta=delta).mean(-1)
