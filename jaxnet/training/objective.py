"""What is minimised: a plain loss, or an `Objective` with buffers, randomness and metrics."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.devices.explicit import under_auto_axes
from jaxnet.dtypes import widened
from jaxnet.reports.averages import Mean
from jaxnet.tree import PyTree

type Metrics = dict[str, Any]
type Result = tuple[jax.Array, tuple[PyTree, Metrics]]
type PlainLoss = Callable[..., jax.Array]


@dataclass(frozen=True)
class Objective:
    """A loss with buffers, randomness and metrics.

    Attributes:
        fn: `fn(params, buffers, batch, key, train) -> (loss, (buffers, metrics))`. The loss and each metric are means
            over the batch. Where examples count unequally, give a metric as a `Mean`, and the loss once more as
            `metrics["loss"]`. A sixth argument named `step` gets the number of updates so far.
        init_buffers: Makes the first buffers from a batch, for a run that starts without any.
        supervised: Whether `supervised` made it, so that it needs batches and hands its buffers on.
        reads_step: Whether `fn` takes the step number. Its signature sets this.
        model: What a sweep's runs predict with. `supervised` sets it.
    """

    fn: Callable[..., Result]
    init_buffers: Callable[[PyTree], PyTree] | None = None
    supervised: bool = False
    model: Any = field(default=None, compare=False, repr=False)
    reads_step: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "reads_step", self.reads_step or _asks_for_step(self.fn, 5))

    def at(self, step: jax.Array | int | None) -> "Objective":
        """Return the objective as it is after `step` updates. None stands for a number that is not known."""
        if step is None or not self.reads_step:
            return self
        return replace(self, fn=lambda *arguments: self.fn(*arguments, step), reads_step=False)

    @under_auto_axes
    def __call__(
        self, params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, train: bool, *step: Any
    ) -> Result:
        """Call `fn`, check what it returns, and add the loss to the metrics."""
        if self.reads_step and not step:
            raise TypeError(
                "The objective reads the step number, which params alone do not have. Pass a TrainState, or say which "
                "step is meant: objective.at(1000), or for a plain loss, functools.partial(loss, step=1000)."
            )
        match self.fn(params, buffers, batch, key, train, *step[: self.reads_step]):
            case (loss, (buffers, Mapping() as metrics)):
                loss = _scalar(loss)
                check_names(metrics, "step", "epoch")
                given = metrics.get("loss")
                return loss, (buffers, {**metrics, "loss": given if isinstance(given, Mean) else loss})
        raise TypeError("An Objective's function must return (loss, (buffers, metrics)), with metrics a dict.")

    def first_buffers(self, buffers: PyTree, batch: PyTree) -> PyTree:
        """Return `buffers`, or the objective's own where those are empty."""
        return buffers if self.init_buffers is None or jax.tree.leaves(buffers) else self.init_buffers(batch)


def _asks_for_step(fn: Callable[..., Any], place: int) -> bool:
    """An argument with a default stays the function's own: it may be the size of a step."""
    try:
        asked = list(inspect.signature(fn).parameters.values())[place]
    except (IndexError, TypeError, ValueError):
        return False
    return asked.name == "step" and asked.default is asked.empty and asked.kind is not asked.VAR_POSITIONAL


def check_names(metrics: Mapping[str, Any], *reserved: str) -> None:
    if taken := [name for name in reserved if name in metrics]:
        raise ValueError(f"A metric cannot be named {taken[0]!r}: the history has that column already.")


def _scalar(loss: Any) -> jax.Array:
    if loss is None or isinstance(loss, tuple | list | dict):
        raise TypeError(
            f"The loss must be one scalar, but is a {type(loss).__name__}. "
            "Add several losses up. To return metrics or buffers with the loss, use jn.Objective."
        )
    if jnp.ndim(loss):
        raise ValueError(f"The loss must be a scalar, but has shape {jnp.shape(loss)}. Take its .mean().")
    return widened(loss)


def as_objective(objective: Objective | PlainLoss) -> Objective:
    """Wrap a plain `loss(params, batch)`, or `loss(params, batch, step)`."""
    if isinstance(objective, Objective):
        return objective
    if hasattr(objective, "forward") or not callable(objective):
        raise TypeError(
            f"Expected a function loss(params, batch) or an Objective, but got a {type(objective).__name__}. "
            "Give a model its loss with jn.supervised(model, loss)."
        )

    def fn(params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, train: bool, *step: Any) -> Result:
        return objective(params, batch, *step), (buffers, {})

    return Objective(fn, reads_step=_asks_for_step(objective, 2))
