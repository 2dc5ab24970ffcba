"""Metrics that are a formula of several means, such as F1. The means cover all batches before the formula applies."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxnet.dtypes import widened
from jaxnet.targets import class_labels, class_probabilities, paired_binary

_AVERAGES = ("binary", "macro", "micro", "weighted", "none")
_adding_up = ContextVar("adding_up", default=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tally:
    """Each example's `terms` along a last axis, how much it counts, and the formula of their means."""

    terms: jax.Array
    weights: jax.Array
    formula: str = field(metadata={"static": True})  # A name, so that a checkpoint can hold it.


@dataclass(frozen=True)
class Tallied:
    """A metric that `supervised` adds up over batches. Called directly, it scores the examples given."""

    tally: Callable[..., Tally]

    def __call__(self, outputs: ArrayLike, targets: ArrayLike, **options: Any) -> Any:
        tally = self.tally(outputs, targets, **options)
        if _adding_up.get():
            return tally
        weights = tally.weights.ravel()
        return finished(tally.formula, jnp.average(tally.terms.reshape(len(weights), -1), 0, weights))


def tallying(measure: Callable[..., Any]) -> Callable[..., Any]:
    """Return the measure such that a `Tallied` gives its `Tally`, also from within a user's own function."""

    @wraps(getattr(measure, "func", measure), ["__module__"], [])
    def tallied(outputs: Any, targets: Any) -> Any:
        token = _adding_up.set(True)
        try:
            return measure(outputs, targets)
        finally:
            _adding_up.reset(token)

    return tallied


def finished(formula: str, means: Any) -> Any:
    """Apply a formula to means along the last axis, which are of NumPy or of JAX."""
    xp = means.__array_namespace__()
    if formula == "perplexity":
        return xp.exp(means[..., 0])
    name, average = formula.split()
    hits, predicted, actual = xp.split(means, 3, -1)
    if average == "micro":
        hits, predicted, actual = (each.sum(-1, keepdims=True) for each in (hits, predicted, actual))

    def share(part: Any, whole: Any) -> Any:
        return part / xp.where(whole == 0, 1, whole)

    either = predicted + actual
    scores = share(hits, {"precision": predicted, "recall": actual, "f1": either / 2, "iou": either - hits}[name])
    if average in ("none", "binary"):
        return scores if average == "none" else scores[..., 1]
    weights = {"weighted": actual, "macro": either != 0}.get(average, xp.ones_like(scores))
    return share((scores * weights).sum(-1), weights.sum(-1))


def of_classes(
    name: str,
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    average: str | None = "auto",
    ignore: int | None = None,
    multilabel: bool | None = None,
) -> Tally:
    """Mark, for each class, whether an example is a hit, is predicted to be of it, and is of it."""
    logits = widened(logits)
    if (average := average or "none") not in (*_AVERAGES, "auto"):
        raise ValueError(f"average must be 'binary', 'macro', 'micro', 'weighted' or None, but got {average!r}.")
    if multilabel:
        if ignore is not None or average == "binary":
            raise ValueError(f"With multilabel=True, {name} takes neither ignore nor average='binary'.")
        logits, targets = paired_binary(name, logits, targets)
        predicted, actual, unknown = logits > 0, targets > 0.5, jnp.isnan(targets).any(-1)
        weights = jnp.ones(unknown.shape)
        average = "every" if average in ("auto", "macro") else average  # A label that never occurs counts too.
    else:
        logits, targets = _one_class_each(name, logits, targets, known=multilabel is False)
        labels, classes = class_labels(name, logits, targets, ignore), logits.shape[-1]
        if average == "binary" and classes != 2:
            raise ValueError(f"average='binary' is for two classes, but {name} got {classes}. Use 'macro'.")
        average = average if average != "auto" else "binary" if classes == 2 else "macro"
        predicted, actual = (jax.nn.one_hot(each, classes, dtype=bool) for each in (logits.argmax(-1), labels.index))
        ignored = jnp.zeros_like(labels.unknown) if labels.ignored is None else labels.ignored
        unknown, weights = labels.unknown & ~ignored, widened(~ignored)
    terms = widened(jnp.concatenate([predicted & actual, predicted, actual], -1))
    return Tally(jnp.where(unknown[..., None], jnp.nan, terms), weights, f"{name} {average}")


def _one_class_each(name: str, logits: jax.Array, targets: Any, *, known: bool) -> tuple[jax.Array, Any]:
    """Return a logit per class, and integer labels. A target that is no class becomes the least integer."""
    no_class = jnp.iinfo(jnp.int32).min
    if logits.ndim == 1 or logits.shape[-1] == 1:
        logits = logits[:, None] if logits.ndim == 1 else logits
        if jnp.issubdtype((targets := jnp.asarray(targets)).dtype, jnp.floating):
            targets = jnp.where(targets == targets.round(), targets.astype(jnp.int32), no_class)
        return jnp.concatenate([jnp.zeros_like(logits), logits], -1), targets
    if jnp.shape(targets) != logits.shape:
        return logits, targets
    if not known:
        raise ValueError(
            f"{name} got targets of the outputs' shape, {logits.shape}, which may be one class or several labels per "
            f"example. Say which with functools.partial(jn.metrics.{name}, multilabel=False or True)."
        )
    probabilities = class_probabilities(name, targets)
    return logits, jnp.where(jnp.isnan(probabilities[..., 0]), no_class, probabilities.argmax(-1))
