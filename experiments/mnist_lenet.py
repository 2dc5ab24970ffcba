"""MNIST with LeNet-5, no distortions: 0.95% error in LeCun's table (LeCun et al., 1998)."""

from functools import partial

import jax
import optax
from _harness import Experiment

import jaxnet as jn
from jaxnet import nn

run = Experiment(__doc__, seeds=(0, 1, 2))
data, train, test = run.load("mnist")
epochs = run.budget(10)

# The paper's layer sizes, tanh units and averaging, with every C3 map connected and a softmax for its RBF outputs.
model = nn.Sequential(
    nn.Rescale(1.275 / 255, offset=-0.1),  # the paper's range of -0.1 to 1.175
    nn.Conv(6, 5),
    jax.nn.tanh,
    nn.AvgPool(2),
    nn.Conv(16, 5, padding="VALID"),
    jax.nn.tanh,
    nn.AvgPool(2),
    nn.flatten,
    nn.Dense(120),
    jax.nn.tanh,
    nn.Dense(84),
    jax.nn.tanh,
    head=nn.Dense(10),
)
loss = partial(jn.losses.cross_entropy, smoothing=0.1)
objective = jn.supervised(model, loss, {"accuracy": jn.metrics.accuracy})

for seed in run.seeds:
    batches = train.shuffle(seed=seed).batch(128)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(epochs * len(batches), 1e-2), weight_decay=0.05)
    params = model.init(jax.random.key(seed), next(iter(batches))[0])
    state, _ = jn.fit(objective, params, optimizer, batches, epochs=epochs)
    run.record("error, %", 100 * (1 - jn.evaluate(objective, state, test.batch(1000))["accuracy"]))

images, labels = next(iter(test.batch(len(test))))
run.save("mistakes", jn.plot.mistakes(images, labels, jn.predict(model, state, images)))
run.finish(published={"error, %": 0.95})
