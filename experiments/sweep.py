"""Eight learning rates times eight seeds on the digits, trained at once by `jn.sweep`."""

import jax
import numpy as np
import optax
from _harness import Experiment

import jaxnet as jn
from jaxnet import nn

run = Experiment(__doc__, seeds=range(8))
data = jn.datasets.load("digits", validation=0.2)
batches, held = data.train.shuffle(seed=0).batch(50), data.validation.batch(500)

model = nn.Sequential(jn.preprocess, nn.Dense(64), jax.nn.relu, head=nn.Dense(10))
objective = jn.supervised(model, jn.losses.cross_entropy, {"accuracy": jn.metrics.accuracy})


def build(key: jax.Array, rate: float) -> tuple:
    return objective, model.init(key, data.arrays["train"][0]), optax.adam(rate)


grid = {"rate": np.geomspace(1e-4, 0.3, 8)}
runs = jn.sweep(build, batches, grid, seeds=run.seeds, steps=run.budget(600), every=50, validation=held)

best = max(runs.by_setting(), key=lambda seeds: seeds.table()[0]["val_accuracy"])
run.record("best learning rate", best[0].settings["rate"])
for each in best:
    run.record("its test accuracy, %", 100 * jn.evaluate(objective, each.state, data.test.batch(500))["accuracy"])
run.save("rates", jn.plot.curves(runs, ["loss", "val_accuracy"]))
run.finish()
