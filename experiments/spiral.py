"""Three spiral arms, which no straight line separates, and the regions that a small network gives them."""

from functools import partial

import jax
import numpy as np
import optax
from _harness import Experiment

import jaxnet as jn
from jaxnet import nn


def spiral(points_per_arm: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    arm = np.repeat(np.arange(3), points_per_arm)
    radius = rng.uniform(0.05, 1, arm.size)
    angle = 2 * np.pi * arm / 3 + 5 * radius + rng.normal(0, 0.25, arm.size)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), arm


run = Experiment(__doc__)
model = nn.Sequential(nn.Dense(32), jax.nn.tanh, nn.Dense(32), jax.nn.tanh, head=nn.Dense(3))
objective = jn.supervised(model, jn.losses.cross_entropy, {"accuracy": jn.metrics.accuracy})

for seed in run.seeds:
    rng = np.random.default_rng(seed)
    (points, arms), fresh = spiral(100, rng), spiral(1000, rng)
    batches = jn.Dataset.from_arrays((points, arms)).shuffle(seed=seed).batch(30)
    params = model.init(jax.random.key(seed), points)
    state, _ = jn.fit(objective, params, optax.adam(3e-3), batches, steps=run.budget(2000), every=500)
    run.record("accuracy on fresh points, %", 100 * jn.evaluate(objective, state, [fresh])["accuracy"])

run.save("regions", jn.plot.decision_regions(partial(jn.predict, model, state), points, arms))
run.finish()
