"""Turning the metrics of many steps into one report, with examples weighed rather than batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.tallies import finished
from jaxnet.tree import PyTree, named_leaves


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mean:
    """A batch's mean with the weight behind it, for a metric whose examples count unequally.

    A bare value in an objective's metrics weighs as much as the batch has rows.
    """

    value: Any
    weight: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sum(Mean):
    """Several means along the last axis, each averaged over batches by its own weights, and only then added."""

    @classmethod
    def of(cls, means: Sequence[Mean]) -> "Sum":
        return cls(jnp.array([mean.value for mean in means]), jnp.array([mean.weight for mean in means], float))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pooled(Mean):
    """Several means along the last axis, to which a formula of `tallies` is applied once they cover all batches."""

    formula: str = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Skipped(Mean):
    """Whether the optimiser left a step out. The other metrics of such a step have no weight."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Collected:
    """Arrays with a row per example, which evaluation joins over all batches and hands to `finish`."""

    rows: tuple[PyTree, ...]
    finish: Callable[..., Any] = field(metadata={"static": True})


def is_metric(node: Any) -> bool:
    return isinstance(node, Mean | Collected)


def by_name(metrics: PyTree) -> dict[str, Any]:
    """Flatten a step's metrics to one dict. A lone value is the loss."""
    return {name or "loss": metric for name, metric in named_leaves(metrics, is_metric)}


def weighted(metric: Any, rows: int) -> Mean:
    return metric if isinstance(metric, Mean) else Mean(metric, rows)


def plain_values(metrics: PyTree) -> PyTree:
    def plain(metric: Any) -> Any:
        if isinstance(metric, Pooled):
            return finished(metric.formula, metric.value)
        return metric.value.sum(-1) if isinstance(metric, Sum) else weighted(metric, 1).value

    return jax.tree.map(plain, metrics, is_leaf=is_metric)


def counted_steps(metrics: Mapping[str, Any]) -> np.ndarray | bool:
    """Tell which steps were not skipped, given metrics with one entry per step."""
    return next((metric.value == 0 for metric in metrics.values() if isinstance(metric, Skipped)), True)


@dataclass(frozen=True)
class Totals:
    """The weighted sum, the weight and any formula of each metric since the last report, as JSON can hold them.

    With `runs`, each step's metrics have an entry for each of so many runs, and so have the means.
    """

    steps: int = 0
    sums: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    runs: int | None = None

    def add(self, metrics: Mapping[str, Any], steps: int, rows: int) -> "Totals":
        """Add `steps` batches of `rows` rows each. Metrics hold one entry per step."""
        sums, counted = dict(self.sums), counted_steps(metrics)
        for name, metric in metrics.items():
            mean = weighted(metric, rows)
            values = np.asarray(mean.value, np.float64)
            weights = np.asarray(mean.weight, np.float64)
            each = steps if self.runs is None else (steps, self.runs)
            weights = np.broadcast_to(weights, values.shape if isinstance(mean, Sum) else each)
            if not isinstance(mean, Skipped):
                weights = (weights.T * np.transpose(counted)).T
            total, weight = sums.get(name, (0.0, 0.0))[:2]
            terms = (np.where(weights.T == 0, 0, values.T) * weights.T).T
            formula = [mean.formula] if isinstance(mean, Pooled) else []
            sums[name] = (_add_in_order(total, terms), _add_in_order(weight, weights), *formula)
        return Totals(self.steps + steps, sums, self.runs)

    def means(self) -> dict[str, Any]:
        """Return each metric's mean, the loss first."""
        means = {
            name: [_mean(*own, *parts[2:]) for own in zip(*parts[:2], strict=True)] if self.runs else _mean(*parts)
            for name, parts in self.sums.items()
        }
        return dict(sorted(means.items(), key=lambda item: (item[0] != "loss", item[0])))


def _mean(total: Any, weight: Any, formula: str | None = None) -> Any:
    with np.errstate(invalid="ignore"):
        mean = np.divide(total, weight)
    if np.ndim(weight):  # The terms of a `Sum`. One that has had no weight adds nothing, as in a step.
        mean = mean.sum(where=np.not_equal(weight, 0) | (not np.any(weight)))
    return (finished(formula, mean) if formula else mean).tolist()


def _add_in_order(total: Any, terms: np.ndarray) -> Any:
    # One term at a time, so that the sum has the same bits wherever a block was cut.
    terms = terms.copy()
    terms[0] += total
    return np.add.accumulate(terms)[-1].tolist()
