"""MNIST in a single epoch, with the network and recipe of tuomaso/train_mnist_fast: 99.04%, the mean of 30 runs."""

from functools import partial

import jax
import optax
from _harness import Experiment

import jaxnet as jn
from jaxnet import nn

run = Experiment(__doc__, seeds=(0, 1, 2))
data, train, test = run.load("mnist")

model = nn.Sequential(
    nn.Rescale(1 / 255),
    nn.Normalize(0.1307, 0.3081),  # the training pixels' mean and standard deviation
    nn.Conv(24, 5, padding="VALID"),
    nn.MaxPool(2),
    jax.nn.relu,
    nn.Conv(32, 3, padding="VALID"),
    nn.MaxPool(2),
    jax.nn.relu,
    nn.flatten,
    nn.Dense(256),
    jax.nn.relu,
    head=nn.Dense(10),
)
loss = partial(jn.losses.cross_entropy, smoothing=0.1)  # the one addition to the published recipe
objective = jn.supervised(model, loss, {"accuracy": jn.metrics.accuracy})

for seed in run.seeds:
    batches = train.shuffle(seed=seed).batch(256)
    optimizer = optax.adam(optax.cosine_onecycle_schedule(len(batches), 0.01), b1=0.7, b2=0.9)
    params = model.init(jax.random.key(seed), next(iter(batches))[0])
    state, _ = jn.fit(objective, params, optimizer, batches)
    run.record("accuracy, %", 100 * jn.evaluate(objective, state, test.batch(500))["accuracy"])

run.finish(published={"accuracy, %": 99.04})
