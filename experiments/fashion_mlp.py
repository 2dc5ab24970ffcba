"""Fashion-MNIST with hidden layers of 256, 128 and 100 units: 88.33% in the data set's README."""

import jax
import optax
from _harness import Experiment

import jaxnet as jn
from jaxnet import nn

run = Experiment(__doc__, seeds=(0, 1, 2))
data, train, test = run.load("fashion-mnist")
epochs = run.budget(8)

hidden = [layer for width in (256, 128, 100) for layer in (nn.Dense(width), jax.nn.relu)]
model = nn.Sequential(jn.preprocess, *hidden, head=nn.Dense(10))
objective = jn.supervised(model, jn.losses.cross_entropy, {"accuracy": jn.metrics.accuracy})

for seed in run.seeds:
    batches = train.shuffle(seed=seed).batch(128)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(epochs * len(batches), 3e-3), weight_decay=0.05)
    params = model.init(jax.random.key(seed), next(iter(batches))[0])
    state, _ = jn.fit(objective, params, optimizer, batches, epochs=epochs)
    run.record("accuracy, %", 100 * jn.evaluate(objective, state, test.batch(1000))["accuracy"])

images, labels = next(iter(test.batch(len(test))))
run.save("confusion", jn.plot.confusion(labels, jn.predict(model, state, images), classes=data.classes))
run.finish(published={"accuracy, %": 88.33})
