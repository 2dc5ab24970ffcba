"""One update: gradient, optimiser, new state."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import optax

from jaxnet.errors import positive_int
from jaxnet.training.averages import plain_values
from jaxnet.training.freezing import keep_frozen, with_frozen
from jaxnet.training.gradients import accumulated_gradients, in_precision
from jaxnet.training.objective import Metrics, Objective, PlainLoss, as_objective
from jaxnet.training.state import TrainState
from jaxnet.tree import PyTree, select

TrainStep: TypeAlias = Callable[[TrainState, PyTree], tuple[TrainState, Metrics]]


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
    update = weighted_step(as_objective(objective), optimizer, freeze, microbatches, precision)

    def step(state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        state, metrics = update(state, batch)
        return state, plain_values(metrics)

    return jax.jit(step)


def weighted_step(
    objective: Objective,
    optimizer: optax.GradientTransformation,
    freeze: str | Iterable[str],
    microbatches: int,
    precision: str,
) -> TrainStep:
    """Make the step, not jitted, and with metrics that keep their weights."""
    objective = in_precision(objective, precision)
    parts = positive_int("microbatches", microbatches)
    patterns = [freeze] if isinstance(freeze, str) else list(freeze)

    def step(state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        frozen = select(state.params, patterns)
        trained = with_frozen(objective, frozen) if frozen else objective
        key = step_key(state)
        buffers = objective.first_buffers(state.buffers, batch)
        grads, new_buffers, metrics = accumulated_gradients(trained, state.params, buffers, batch, key, parts)
        updates, opt_state = optimizer_update(
            optimizer,
            grads,
            state.opt_state,
            state.params,
            plain_values(metrics["loss"]),
            lambda params: trained(params, buffers, batch, key, True)[0],
        )
        params = keep_frozen(frozen, state.params, optax.apply_updates(state.params, updates))
        return state.replace(params=params, buffers=new_buffers, opt_state=opt_state, step=state.step + 1), metrics

    return step


def step_key(state: TrainState) -> jax.Array:
    return jax.random.fold_in(state.key, state.step)


def optimizer_update(
    optimizer: optax.GradientTransformation,
    grads: PyTree,
    opt_state: optax.OptState,
    params: PyTree,
    loss: jax.Array,
    loss_of: Callable[[PyTree], jax.Array],
) -> tuple[PyTree, optax.OptState]:
    # Line searches and Polyak steps ask for the extra arguments; every other optimiser ignores them.
    update = optax.with_extra_args_support(optimizer).update
    return update(grads, opt_state, params, value=loss, grad=grads, value_fn=loss_of)
