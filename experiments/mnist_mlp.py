"""MNIST with 800 hidden units and cross-entropy, no distortions: 1.6% error in LeCun's table (Simard et al., 2003)."""

from functools import partial

import jax
import optax
from _harness import Experiment

import jaxnet as jn
from jaxnet import nn

run = Experiment(__doc__, seeds=(0, 1, 2))
data, train, test = run.load("mnist")
epochs = run.budget(8)

model = nn.Sequential(jn.preprocess, nn.Dense(800), jax.nn.relu, head=nn.Dense(10))
loss = partial(jn.losses.cross_entropy, smoothing=0.1)
objective = jn.supervised(model, loss, {"accuracy": jn.metrics.accuracy})

for seed in run.seeds:
    batches = train.shuffle(seed=seed).batch(128)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(epochs * len(batches), 3e-3), weight_decay=0.05)
    params = model.init(jax.random.key(seed), next(iter(batches))[0])
    state, history = jn.fit(objective, params, optimizer, batches, epochs=epochs)
    run.record("error, %", 100 * (1 - jn.evaluate(objective, state, test.batch(1000))["accuracy"]))

run.save("curves", jn.plot.curves(history))
run.finish(published={"error, %": 1.6})
