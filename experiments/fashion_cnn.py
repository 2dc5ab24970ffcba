"""Fashion-MNIST with the two-convolution network of the data set's own benchmark: 91.6% after over 300 epochs."""

from functools import partial

import jax
import optax
from _harness import Experiment

import jaxnet as jn
from jaxnet import nn

run = Experiment(__doc__, seeds=(0, 1, 2))
data, train, test = run.load("fashion-mnist")
epochs = run.budget(4)

model = nn.Sequential(
    nn.Rescale(1 / 255),
    nn.Normalize(0.286, 0.353),  # the training pixels' mean and standard deviation
    nn.Conv(32, 5),
    nn.MaxPool(2),  # pooling before ReLU gives the same values for a quarter of the work
    jax.nn.relu,
    nn.Conv(64, 5),
    nn.MaxPool(2),
    jax.nn.relu,
    nn.flatten,
    nn.Dense(1024),
    jax.nn.relu,
    nn.Dropout(0.4),
    head=nn.Dense(10),
)
loss = partial(jn.losses.cross_entropy, smoothing=0.1)
objective = jn.supervised(model, loss, {"accuracy": jn.metrics.accuracy})

for seed in run.seeds:
    batches = train.shuffle(seed=seed).batch(100)
    schedule = optax.linear_onecycle_schedule(epochs * len(batches), 2e-3, pct_start=0.2, pct_final=0.9)
    optimizer = optax.adamw(schedule, b2=0.99, weight_decay=0.05)
    params = model.init(jax.random.key(seed), next(iter(batches))[0])
    state, _ = jn.fit(objective, params, optimizer, batches, epochs=epochs, seed=seed)
    run.record("accuracy, %", 100 * jn.evaluate(objective, state, test.batch(200))["accuracy"])

images, labels = next(iter(test.batch(1000)))
run.save("mistakes", jn.plot.mistakes(images, labels, jn.predict(model, state, images), classes=data.classes))
run.finish(published={"accuracy, %": 91.6})
