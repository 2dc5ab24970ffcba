"""How losses and metrics pair outputs with targets: row by row, never by broadcasting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.dtypes import widened
from jaxnet.errors import OutOfRange

type PerExample = jax.Array | tuple[jax.Array, jax.Array]
"""One value per example, or `(values, weights)` where examples count unequally."""


class Weighted(NamedTuple):
    """One value per example, with how much each counts.

    A plain pair will do, unless the weights depend on the model's outputs and so could be a second score.
    """

    values: jax.Array
    weights: jax.Array


@dataclass(frozen=True)
class Postponed:
    """Logits that are too many to hold. `finish` makes them from any steps of `features`, which may be padded."""

    features: Any
    finish: Callable[[Any], Any]
    vocabulary: int


class Labels(NamedTuple):
    """Class labels made safe to index with, and what was odd about them."""

    index: jax.Array  # type: ignore[assignment]
    unknown: jax.Array
    ignored: jax.Array | None

    def result(self, values: jax.Array, weights: jax.Array | None = None) -> PerExample:
        """Give unknown labels NaN, and ignored ones no weight."""
        values = jnp.where(self.unknown, jnp.nan, values)
        weights = None if weights is None else jnp.where(self.unknown, 1, weights)  # No weight would hide the NaN.
        if self.ignored is None:
            return values if weights is None else Weighted(values, weights)
        weights = jnp.ones_like(values) if weights is None else weights
        return Weighted(jnp.where(self.ignored, 0, values), jnp.where(self.ignored, 0, weights))


def class_logits(name: str, logits: Any, for_one_logit: str) -> jax.Array:
    """Check that the last axis holds two classes or more."""
    logits = widened(logits)
    if logits.ndim == 0 or logits.shape[-1] < 2:
        raise ValueError(
            f"{name} needs one logit per class but got outputs of shape {logits.shape}. "
            f"For a single logit, use {for_one_logit}."
        )
    return logits


def are_probabilities(logits: jax.Array, targets: Any) -> bool:
    """Tell whether targets hold a value for each class, as soft and one-hot targets do."""
    return np.shape(targets) == logits.shape and (logits.ndim > 1 or _as_array(targets).dtype.kind not in "iub")


def class_probabilities(name: str, targets: Any) -> jax.Array:
    """Check that each example's targets are a distribution. Any others are an error, or under `jit` become NaN."""
    probabilities = widened(targets)
    wrong = (probabilities < 0).any(-1) | (jnp.abs(probabilities.sum(-1) - 1) > 0.02)
    if not isinstance(wrong, jax.core.Tracer) and wrong.any():
        raise OutOfRange(
            f"{name} takes targets of the outputs' shape, {probabilities.shape}, for probabilities, but these are "
            "negative or do not sum to 1. For one logit per target, use the binary form."
        )
    return jnp.where(wrong[..., None], jnp.nan, probabilities)


def class_labels(name: str, logits: jax.Array, labels: Any, ignore: int | None) -> Labels:
    """Pair integer labels with `logits`. A label that is no class is an error, or under `jit` gives NaN."""
    labels = _as_array(labels)
    if labels.shape not in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        hint = " For one logit per example, use the binary form." if labels.shape == logits.shape else ""
        raise ValueError(
            f"{name} got outputs of shape {logits.shape}, which need labels of shape {logits.shape[:-1]}, "
            f"but the labels have shape {labels.shape}.{hint}"
        )
    if labels.dtype.kind not in "iub":
        raise TypeError(
            f"{name} needs integer class labels but got {labels.dtype}. Convert them with "
            "jn.as_labels(y, 'multiclass'), or use squared_error for quantities."
        )
    classes = logits.shape[-1]
    if not isinstance(labels, jax.core.Tracer):
        known = np.asarray(labels).astype(np.int64)
        if (outside := known[((known < 0) | (known >= classes)) & (known != ignore)]).size:
            raise OutOfRange(
                f"The label {outside[0]} is out of range: the model has {classes} classes, 0 to {classes - 1}. "
                "Number the classes from 0, with one output for each."
            )
    index = jnp.asarray(labels.astype(jax.dtypes.canonicalize_dtype(np.int64))).reshape(logits.shape[:-1])
    unknown = (index < 0) | (index >= classes)
    return Labels(jnp.where(unknown, 0, index), unknown, None if ignore is None else index == ignore)


def paired(name: str, outputs: Any, targets: Any) -> tuple[jax.Array, jax.Array]:
    """Return both as floats of one shape, whose last axis runs within an example."""
    outputs, targets = widened(outputs), widened(targets)
    if outputs.shape == targets.shape:
        return (outputs, targets) if outputs.ndim > 1 else (outputs[..., None], targets[..., None])
    if outputs.shape == (*targets.shape, 1):
        return outputs, targets[..., None]
    if targets.shape == (*outputs.shape, 1):
        return outputs[..., None], targets
    raise ValueError(
        f"{name} got outputs of shape {outputs.shape} and targets of shape {targets.shape}. They must be equal, "
        "but for a last axis of 1."
    )


def paired_binary(name: str, logits: Any, targets: Any) -> tuple[jax.Array, jax.Array]:
    """`paired`, for targets in 0..1. Any other is an error, or under `jit` becomes NaN."""
    if not isinstance(targets, jax.core.Tracer):
        known = np.asarray(targets)
        if (outside := known[(known < 0) | (known > 1)]).size:
            raise OutOfRange(f"The label {outside[0]} is out of range: {name} takes targets from 0 to 1.")
    logits, targets = paired(name, logits, targets)
    return logits, jnp.where((targets < 0) | (targets > 1), jnp.nan, targets)


def _as_array(x: Any) -> Any:
    return x if isinstance(x, jax.Array) else np.asarray(x)
