"""An exponential moving average of the weights, kept in the optimiser's state."""

from typing import Any, NamedTuple

import jax
import optax

from jaxnet.training.state import TrainState
from jaxnet.tree import PyTree


class AveragedState(NamedTuple):
    inner: optax.OptState
    ema: optax.EmaState
    decay: jax.Array


def with_ema(optimizer: optax.GradientTransformation, decay: float = 0.999) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that it also averages the weights after each update. Read them with `ema_params`."""
    if not 0 <= decay < 1:
        raise ValueError(f"decay must be at least 0 and below 1, but got {decay}.")
    inner, average = optax.with_extra_args_support(optimizer), optax.ema(decay, debias=False)

    def init(params: PyTree) -> AveragedState:
        return AveragedState(inner.init(params), average.init(params), jax.numpy.asarray(decay, float))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, AveragedState]:
        updates, inner_state = inner.update(updates, state.inner, params, **extra)
        _, ema = average.update(optax.apply_updates(params, updates), state.ema)
        return updates, state._replace(inner=inner_state, ema=ema)

    return optax.GradientTransformationExtraArgs(init, update)


def ema_params(state: TrainState) -> PyTree:
    """Return the averaged weights of a state trained under `with_ema`. The average holds no trace of its zero start."""
    nodes = jax.tree.leaves(state.opt_state, is_leaf=lambda node: isinstance(node, AveragedState))
    found = [node for node in nodes if isinstance(node, AveragedState)]
    if not found:
        raise ValueError("This state holds no average. Train it with jn.with_ema(optimizer).")
    _, ema, decay = found[0]
    return optax.tree.bias_correction(ema.ema, decay, ema.count) if ema.count else state.params
