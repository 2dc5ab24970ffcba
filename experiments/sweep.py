"""Eight learning rates times eight seeds on the digits, trained at once as one program under `jax.vmap`."""

import operator

import jax
import numpy as np
import optax
from _harness import Experiment
from matplotlib.figure import Figure

import jaxnet as jn
from jaxnet import nn

run = Experiment(__doc__, seeds=range(8))
rates, seeds = np.geomspace(1e-4, 0.3, 8, dtype=np.float32), np.array(run.seeds)
data = jn.datasets.load("digits", validation=0.2)
batches = data.train.shuffle(seed=0).batch(50)
images, labels = data.arrays["validation"]

model = nn.Sequential(jn.preprocess, nn.Dense(64), jax.nn.relu, head=nn.Dense(10))
objective = jn.supervised(model, jn.losses.cross_entropy, {"accuracy": jn.metrics.accuracy})
adam = optax.inject_hyperparams(optax.adam)  # keeps the rate in the state, where it can differ from run to run


def first_state(rate: jax.Array, seed: jax.Array) -> jn.TrainState:
    return jn.TrainState.create(model.init(jax.random.key(seed), images), adam(rate), seed=seed)


def validation_accuracy(params: dict) -> jax.Array:
    return jn.metrics.accuracy(model.apply(params, images), labels).mean()


states = jax.jit(jax.vmap(first_state))(np.repeat(rates, len(seeds)), np.tile(seeds, len(rates)))
step = jax.vmap(jn.make_step(objective, adam(0.0)), in_axes=(0, None))  # every run sees the same batch
states, _ = jn.loop(step, states, batches, steps=run.budget(600), every=200)

scores = 100 * jax.jit(jax.vmap(validation_accuracy))(states.params).reshape(len(rates), len(seeds))
best = int(scores.mean(axis=1).argmax())
run.record("best learning rate", rates[best])
for index in range(best * len(seeds), (best + 1) * len(seeds)):
    params = jax.tree.map(operator.itemgetter(index), states.params)
    run.record("its test accuracy, %", 100 * jn.evaluate(objective, params, data.test.batch(500))["accuracy"])

figure = Figure(figsize=(6, 4), layout="constrained")
ax = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="validation accuracy, %")
ax.plot(rates, scores, ".", color="grey")
ax.plot(rates, scores.mean(axis=1))
run.save("rates", figure)
run.finish()
