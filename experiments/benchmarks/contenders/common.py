"""What the contenders written in JAX share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from workloads import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Tick, Workload


def optimizer_for(workload: Workload) -> optax.GradientTransformation:
    rate = LEARNING_RATE[workload.optimizer]
    return {
        "adam": optax.adam(rate),
        "adamw": optax.adamw(rate, weight_decay=WEIGHT_DECAY),
        "sgd": optax.sgd(rate, MOMENTUM),
    }[workload.optimizer]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def size(params: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def step_by_step(workload: Workload, tick: Tick, parameters: int, step: Callable, state: Any) -> None:
    """Call a jitted `step(state, x, y) -> (state, loss)` on each batch, and wait for it only at an epoch's end."""
    x, y = workload.data()
    tick(parameters)
    for epoch in range(workload.epochs):
        losses = []
        for rows in workload.batches(epoch):
            state, loss = step(state, x[rows], y[rows])
            losses.append(loss)
        tick(float(np.mean(jax.device_get(losses))))
