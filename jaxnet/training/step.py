"""One update: gradient, optimiser, new state."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnet.batches import signature
from jaxnet.dtypes import narrow
from jaxnet.engine.moments import keep_stand_ins, spared, sparing, with_moments
from jaxnet.engine.state import TrainState, weights_of
from jaxnet.engine.weights import live
from jaxnet.errors import positive_int
from jaxnet.programs.adapting import options_for
from jaxnet.programs.tracing import outermost
from jaxnet.reports.averages import Skipped, plain_values
from jaxnet.training.freezing import keep_frozen, keep_frozen_copies, with_frozen
from jaxnet.training.gradients import Gradients, accumulated_gradients, example_gradients, in_precision
from jaxnet.training.norms import norms_in
from jaxnet.training.objective import Metrics, Objective, PlainLoss, as_objective, check_names
from jaxnet.training.optimizers import (
    check_updates,
    optimizer_update,
    refuse_hasty_plateau,
    skipped,
    takes_each_example,
)
from jaxnet.training.statistics import refuse_blank_statistics, refuse_dropped_statistics, refuse_stale_statistics
from jaxnet.tree import PyTree, named_leaves, select


class TrainStep:
    """A jitted `step(state, batch) -> (state, metrics)`."""

    def __init__(
        self, objective: Objective, optimizer: optax.GradientTransformation, freeze: list[str], microbatches: int
    ) -> None:
        self.objective, self.optimizer, self._freeze, self._microbatches = objective, optimizer, freeze, microbatches

        def step(state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
            state, metrics = self.with_weights(state, batch)
            return state, plain_values(metrics)

        self._step, self._jitted = step, dict[Any, Any]()
        self._frozen: dict[Any, frozenset[str]] = {}  # Matching the patterns takes longer than a small step.

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        batch = narrow(batch)  # `jit` alone would wrap a large integer silently.
        state, metrics = self._jitted_for(state, batch)(state, batch)
        if not (self._freeze and jax.tree.leaves(state.buffers)):  # Only statistics need to know what was frozen.
            return state, metrics
        if (structure := jax.tree.structure(state.params)) not in self._frozen:
            self._frozen[structure] = frozenset(self.frozen(state.params))
        return state.replace(frozen=self._frozen[structure]), metrics

    def init(self, params: PyTree, buffers: PyTree = None, seed: int | jax.Array = 0) -> TrainState:
        """Like `TrainState.create`, but frozen params get no moments."""
        params, buffers = weights_of(params, buffers)
        return TrainState.create(params, sparing(self.optimizer, self.frozen(params)), buffers, seed)

    def lower(self, state: TrainState, batch: PyTree) -> jax.stages.Lowered:
        """As for `jax.jit`: return the program that a call would compile."""
        return self._jitted_for(state, batch).lower(state, batch)

    def _jitted_for(self, state: TrainState, batch: PyTree) -> Any:
        kind = signature(batch) if outermost() and not jax.config.values["jax_disable_jit"] else None
        if kind not in self._jitted:
            if kind and not any(self._jitted) and not isinstance(state.step, jax.ShapeDtypeStruct):
                self.check_start(state, batch)
            options = options_for(jax.jit(self._step).trace(state, batch).jaxpr) if kind else None
            self._jitted[kind] = jax.jit(self._step, compiler_options=options)
        return self._jitted[kind]

    def first_buffers(self, state: TrainState, batch: PyTree) -> PyTree:
        """Return the state's buffers, or else the objective's own, if those fit the frozen params."""
        buffers = self.objective.first_buffers(state.buffers, batch)
        if buffers is not state.buffers and (frozen := self.frozen(state.params)):
            refuse_stale_statistics(self.objective.model, buffers, live(state.params), frozen)
        return buffers

    def check_start(self, state: TrainState, batch: PyTree, *, only_batch: bool = False) -> None:
        """Refuse what would train wrongly without failing. `only_batch` says that `batch` is all the data."""
        if (frozen := self.frozen(state.params)) or not self.objective.supervised:
            params, buffers = live(state.params), self.first_buffers(state, batch)
            refuse_blank_statistics(buffers, params, frozen)
            if not self.objective.supervised:
                refuse_dropped_statistics(self.objective.at(state.step), params, buffers, batch, state.key)
        if not only_batch:
            refuse_hasty_plateau(self.optimizer, state.opt_state, state.params)

    def gradients(self, state: TrainState, batch: PyTree) -> Gradients:
        """Return the gradients, the new buffers and the metrics."""
        params = live(state.params)
        for path, leaf in named_leaves(params):
            if not jax.dtypes.issubdtype(leaf.dtype, np.inexact):
                raise TypeError(
                    f"The parameter {path or 'array'} is {leaf.dtype}, which has no gradient. Make it a float, or keep "
                    "it in the buffers."
                )
        trained, buffers, key = self._ingredients(state, batch)
        if not takes_each_example(self.optimizer, state.opt_state):
            return accumulated_gradients(trained, params, buffers, batch, key, self._microbatches)
        if self._microbatches > 1:
            raise ValueError("This optimiser takes the gradients of all examples at once. Leave out microbatches.")
        return example_gradients(trained, params, buffers, batch, key)

    def with_weights(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        """Take the step, not jitted, and return metrics that keep their weights."""

        def loss_of(params: PyTree) -> jax.Array:
            trained, buffers, key = self._ingredients(state, batch)
            return trained(params, buffers, batch, key, True)[0]

        def gradient_of(params: PyTree) -> PyTree:
            return self.gradients(state.replace(params=params), batch)[0]

        grads, buffers, metrics = self.gradients(state, batch)
        loss, frozen = plain_values(metrics["loss"]), self.frozen(state.params)
        before = with_moments(state.opt_state, state.params, but=frozen)
        if idle := spared(before, state.params):  # A loop over microbatches hides from XLA that theirs are zeros.
            grads = keep_frozen(idle, optax.tree.zeros_like(grads), grads)
        updates, opt_state = optimizer_update(
            self.optimizer, grads, with_moments(before, state.params), state.params, loss, loss_of, gradient_of
        )
        check_updates(updates, state.params)
        params = keep_frozen(frozen, state.params, optax.apply_updates(state.params, updates))
        opt_state = keep_stand_ins(before, keep_frozen_copies(frozen, before, opt_state), state.params)
        if norms := norms_in(opt_state, frozen):
            check_names(metrics, *norms)
            metrics = {**metrics, **norms}
        if (left_out := skipped(opt_state, loss)) is not None:
            check_names(metrics, "skipped")
            buffers = jax.tree.map(partial(jnp.where, left_out), self._ingredients(state, batch)[1], buffers)
            metrics = {**metrics, "skipped": Skipped(left_out.astype(jnp.float32), 1)}
        return state.replace(params=params, buffers=buffers, opt_state=opt_state, step=state.step + 1), metrics

    def with_objective(self, objective: Objective) -> "TrainStep":
        """Return the same step for another objective."""
        return TrainStep(objective, self.optimizer, self._freeze, self._microbatches)

    def frozen(self, params: PyTree) -> set[str]:
        """Return the paths of the frozen params."""
        return select(live(params), self._freeze)

    def _ingredients(self, state: TrainState, batch: PyTree) -> tuple[Objective, PyTree, jax.Array]:
        frozen = self.frozen(state.params)
        trained = self.objective.at(state.step)
        trained = with_frozen(trained, frozen) if frozen else trained
        buffers = self.objective.first_buffers(state.buffers, batch)
        return trained, buffers, jax.random.fold_in(state.key, state.step)


def make_step(
    objective: Objective | PlainLoss,
    optimizer: optax.GradientTransformation,
    *,
    freeze: str | Iterable[str] = (),
    microbatches: int = 1,
    precision: str = "float32",
) -> TrainStep:
    """Make the jitted `step(state, batch) -> (state, metrics)` that `fit` runs. The options are `fit`'s.

    >>> import jax.numpy as jnp
    >>> optimizer = optax.sgd(0.25)
    >>> step = make_step(lambda w, batch: ((w - batch) ** 2).mean(), optimizer)
    >>> state, metrics = step(TrainState.create(0.0, optimizer), jnp.array([2.0]))
    >>> float(state.params), float(metrics["loss"])
    (1.0, 4.0)
    """
    patterns = [freeze] if isinstance(freeze, str) else list(freeze)
    objective = in_precision(as_objective(objective), precision)
    return TrainStep(objective, optimizer, patterns, positive_int("microbatches", microbatches))
