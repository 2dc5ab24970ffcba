"""Metrics. Like a loss, each takes `(outputs, targets)` and returns one value per example; `whole` is for the rest."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxnet import losses, scikit, tallies
from jaxnet.batches import as_arrays
from jaxnet.errors import positive_int
from jaxnet.tallies import Tallied, Tally
from jaxnet.targets import (
    Labels,
    PerExample,
    are_probabilities,
    class_labels,
    class_logits,
    class_probabilities,
    paired_binary,
)

__all__ = [
    "accuracy",
    "auc",
    "binary_accuracy",
    "f1",
    "iou",
    "perplexity",
    "precision",
    "r2",
    "recall",
    "top_k",
    "whole",
]


def accuracy(logits: ArrayLike, targets: ArrayLike, *, ignore: int | None = None) -> PerExample:
    """1 where the largest logit is the label's, else 0. Probabilities stand for their likeliest class.

    >>> accuracy(jnp.array([[0.0, 1.0], [0.0, 1.0]]), jnp.array([1, 0])).tolist()
    [1.0, 0.0]
    """
    logits, labels = _classified("accuracy", logits, targets, ignore)
    return labels.result((logits.argmax(-1) == labels.index).astype(logits.dtype))


def top_k(k: int, *, ignore: int | None = None) -> Callable[[ArrayLike, ArrayLike], PerExample]:
    """Make a metric that is 1 where the label is among the `k` largest logits. Ties go to the lower class."""
    k = positive_int("k", k)

    def top_k_accuracy(logits: ArrayLike, targets: ArrayLike) -> PerExample:
        logits, labels = _classified("top_k", logits, targets, ignore)
        index = labels.index[..., None]
        own = jnp.take_along_axis(logits, index, -1)
        behind = (logits < own) | ((logits == own) & (jnp.arange(logits.shape[-1]) >= index))
        return labels.result(((~behind).sum(-1) < k).astype(logits.dtype))

    return top_k_accuracy


def _classified(name: str, logits: ArrayLike, targets: ArrayLike, ignore: int | None) -> tuple[jax.Array, Labels]:
    logits = class_logits(name, logits, "binary_accuracy")
    if are_probabilities(logits, targets):
        probabilities = class_probabilities(name, targets)
        targets = jnp.where(jnp.isnan(probabilities[..., 0]), logits.shape[-1], probabilities.argmax(-1))
    return logits, class_labels(name, logits, targets, ignore)


def binary_accuracy(logits: ArrayLike, targets: ArrayLike) -> jax.Array:
    """1 where a positive logit meets a true target, or another a false one, averaged over an example's logits."""
    logits, targets = paired_binary("binary_accuracy", logits, targets)
    return jnp.where(jnp.isnan(targets), targets, (logits > 0) == (targets > 0.5)).mean(-1)


precision = Tallied(partial(tallies.of_classes, "precision"))
"""The share of a class's predictions that are right. Its options are those of `f1`."""

recall = Tallied(partial(tallies.of_classes, "recall"))
"""The share of a class's examples that are found. Its options are those of `f1`."""

f1 = Tallied(partial(tallies.of_classes, "f1"))
"""The harmonic mean of precision and recall: of class 1 if there are two, and else averaged over the classes.

`functools.partial` sets `average` ("binary", "macro", "micro", "weighted" or None), `ignore` and `multilabel`.
"""

iou = Tallied(partial(tallies.of_classes, "iou"))
"""Intersection over union, as for a label per pixel. Its options are those of `f1`."""


@Tallied
def perplexity(logits: ArrayLike, targets: ArrayLike, *, ignore: int | None = None) -> Tally:
    """The exponential of the mean cross-entropy over all tokens."""
    result = losses.cross_entropy(logits, targets, ignore=ignore)
    values, weights = result if isinstance(result, tuple) else (result, jnp.ones_like(result))
    return Tally(values[..., None], weights, "perplexity")


@dataclass(frozen=True)
class Whole:
    """A metric over all outputs at once, made by `whole`."""

    fn: Callable[..., Any]

    def __call__(self, outputs: Any, targets: Any, weights: Any = None) -> float:
        outputs, targets = as_arrays((outputs, targets))
        if isinstance(outputs, np.ndarray) and isinstance(targets, np.ndarray):
            # A column against a vector would broadcast to a square in the user's function.
            if outputs.shape == (*targets.shape, 1):
                outputs = outputs[..., 0]
            elif targets.shape == (*outputs.shape, 1):
                targets = targets[..., 0]
        if weights is None or np.all(weights == 1):
            return float(self.fn(outputs, targets))
        weights = np.asarray(weights)
        weights = weights[..., 0] if weights.shape[1:] == (1,) else weights
        outputs, targets, weights = jax.tree.map(lambda x: x[weights != 0], (outputs, targets, weights))
        if len(np.unique(weights)) <= 1:
            return float(self.fn(outputs, targets))
        if "sample_weight" not in inspect.signature(self.fn).parameters:
            raise TypeError("These examples count unequally, so a whole metric must take an argument sample_weight.")
        return float(self.fn(outputs, targets, sample_weight=weights))


def whole(fn: Callable[..., Any]) -> Whole:
    """Make a metric that is no mean over examples, such as a median or a correlation.

    `fn(outputs, targets)` runs once, on NumPy arrays that hold the whole evaluation. It is left out of training
    steps. A function from scikit-learn gets the targets first, and where it scores classes, the labels, probabilities
    or scores that the logits stand for. Examples of no weight are left out, and other weights go to `sample_weight`.

    >>> from sklearn.metrics import r2_score
    >>> r2 = whole(r2_score)
    >>> r2(np.array([1.0, 2.0, 4.0]), np.array([1.0, 2.0, 3.0]))
    0.5
    """
    return Whole(scikit.adapted(fn))


class _OverRows(Whole):
    """A whole metric for which each step or pixel is an example, and only the outputs' last axis runs within one."""

    def __call__(self, outputs: Any, targets: Any, weights: Any = None) -> float:
        outputs, targets = as_arrays((outputs, targets))
        if outputs.ndim > 2:
            leading = outputs.shape[:-1]
            if targets.shape[: len(leading)] != leading:
                raise ValueError(f"Outputs of shape {outputs.shape} do not pair with targets of shape {targets.shape}.")
            weights = None if weights is None else np.repeat(weights, np.prod(leading) // np.size(weights))
            outputs, targets = (x.reshape(-1, *x.shape[len(leading) :]) for x in (outputs, targets))
        return super().__call__(outputs, targets, weights)


auc: Whole = _OverRows(scikit.auc)
"""The area under the ROC curve. With more than two classes, the mean over those that occur, each against the rest."""

r2: Whole = _OverRows(scikit.r2)
"""The share of the targets' variance that the outputs explain, averaged over an example's outputs."""
