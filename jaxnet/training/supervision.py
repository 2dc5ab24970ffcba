"""The objective that scores a model's outputs against targets."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import jax

from jaxnet.batches import first_sizes
from jaxnet.metrics import Whole
from jaxnet.programs.fixed import made_of
from jaxnet.reports.averages import Collected, Mean, Pooled, Sum, plain_values
from jaxnet.tallies import Tally, tallying
from jaxnet.targets import PerExample, Postponed
from jaxnet.training.objective import Metrics, Objective, Result, check_names
from jaxnet.training.padding import at_real_steps, split_masks, unless_padding_counts, without_padding
from jaxnet.training.pieces import scored_in_pieces
from jaxnet.training.weighing import Scorer, mean_of, read_result, sparing_gradient, with_batch_weights, without_missing
from jaxnet.tree import PyTree

type Measure = Callable[[Any, Any], PerExample]
type Loss = Callable[[Any, Any], PerExample | Mapping[str, PerExample]]


class Model(Protocol):
    """What `supervised` needs of a model. Every layer has it."""

    def init_buffers(self, x: Any, /) -> PyTree: ...

    def forward(self, params: Any, buffers: Any, x: Any, /, *, key: Any, train: bool) -> tuple[Any, PyTree]: ...


def supervised(model: Model, loss: Loss, metrics: Mapping[str, Measure | Whole] | None = None) -> Objective:
    """Make the objective that scores `model`'s outputs for batches of `(x, y)` or `(x, y, weights)`.

    `loss` and each of `metrics` take `(outputs, y)` and return one value per example, or `(values, weights)`. `loss`
    may also return a dict of these: each is reported under its name, and the sum of their means is minimised.
    """
    if not callable(loss):
        raise TypeError("loss must be one function of (outputs, y). For several losses, let it return a dict.")
    if not isinstance(metrics, Mapping | None):
        raise TypeError("metrics must be a dict of names and functions, such as {'accuracy': jn.metrics.accuracy}.")
    measures = dict(metrics or {})
    check_names(measures, "loss", "step", "epoch")
    scorers = {name: each if isinstance(each, Whole) else tallying(each) for name, each in measures.items()}

    def fn(params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, train: bool) -> Result:
        x, y, given = _parts(batch)
        returned = getattr(model, "forward_with_masks", model.forward)(params, buffers, x, key=key, train=train)
        if not isinstance(returned, tuple):
            raise TypeError(f"{type(model).__name__}.forward must end with `return output, buffers`.")
        (outputs, buffers), found = returned, None
        used = {name: each for name, each in scorers.items() if not (train and isinstance(each, Whole))}
        scores = partial(_scores, loss, used, train)
        if isinstance(outputs, Postponed):
            if not any(isinstance(each, Whole) for each in used.values()):
                found = scored_in_pieces(outputs, y, given, [loss, *used.values()], scores)
            outputs = None if found else outputs.finish(outputs.features)
        losses, measured = found or scores(outputs, y, given)
        results = {**losses, "loss": losses.get("loss") or Sum.of(list(losses.values())), **measured}
        return plain_values(results["loss"]), (buffers, {name: _bare(each, batch) for name, each in results.items()})

    made_of(fn, model, loss, measures)
    return Objective(fn, lambda batch: model.init_buffers(_parts(batch)[0]), supervised=True, model=model)


def _scores(
    loss: Loss, measures: Mapping[str, Any], train: bool, outputs: PyTree, y: PyTree, given: Any
) -> tuple[dict[str, Mean], Metrics]:
    """Return the means of the losses, in their order, and the metrics."""
    (outputs, masks), weightless = split_masks(outputs), list[jax.Array]()
    unweighed = masks if given is None or given.ndim == 1 else []  # A weight per step may see to the padding.

    def minimised(what: str, score: Scorer, result: Any) -> Mean:
        values, weights = read_result(what, result, score, outputs, y)
        if weights is not None:
            weightless.append(weights == 0)
        weights = with_batch_weights(what, values, weights, given)
        weights = without_padding(what, score, outputs, masks, y, values, weights)
        values = sparing_gradient(score, outputs, y, values, weights) if train else values
        return mean_of(unless_padding_counts(what, score, outputs, unweighed, y, values), weights)

    def measured(what: str, measure: Any) -> Mean | Collected:
        if isinstance(measure, Whole):
            return Collected((outputs, y, at_real_steps(masks, y, without_missing(given, y, weightless))), measure)
        if isinstance(result := measure(outputs, y), Tally):
            values, weights = result.terms[..., 0], result.weights
        else:
            values, weights = read_result(what, result, measure, outputs, y)
        weights = with_batch_weights(what, values, weights, given)
        weights = without_padding(what, measure, outputs, masks, y, values, weights)
        weights = without_missing(weights, values, weightless)
        if isinstance(result, Tally):
            mean = jax.vmap(mean_of, (-1, None), Mean(0, None))(result.terms, weights)
            return Pooled(mean.value, mean.weight, result.formula)
        return mean_of(unless_padding_counts(what, measure, outputs, unweighed, y, values), weights)

    if isinstance(terms := loss(outputs, y), Mapping) and terms:
        check_names(terms, "loss", *measures)
        losses = {name: minimised(f"The loss {name!r}", _term(loss, name), each) for name, each in terms.items()}
    else:
        losses = {"loss": minimised("The loss", loss, terms)}
    return OrderedDict(losses), {name: measured(f"The metric {name!r}", each) for name, each in measures.items()}


def _term(loss: Scorer, name: str) -> Scorer:
    return lambda outputs, y: loss(outputs, y)[name]


def _bare(metric: Any, batch: PyTree) -> Any:
    """Drop a weight that the batch's shape shows anyway, so that no step has to log it."""
    shown = type(metric) is Mean and isinstance(metric.weight, int) and first_sizes(batch) == (metric.weight,)
    return metric.value if shown else metric


def _parts(batch: PyTree) -> tuple[PyTree, PyTree, Any]:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        found = f"{len(batch)} items" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
        raise TypeError(
            f"supervised takes batches of (x, y) or (x, y, weights), but got {found}. Map each batch to that form."
        )
    x, y, weights = (*batch, None)[:3]
    if getattr(y, "ndim", None) == 0:
        raise ValueError("supervised got a single example rather than a batch. Add .batch(size) to the data set.")
    if weights is not None and not hasattr(weights, "ndim"):
        raise TypeError(f"The third item of (x, y, weights) must be one array, but is a {type(weights).__name__}.")
    return x, y, weights
