"""A variational autoencoder on MNIST: an objective of one's own, with randomness and extra metrics."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _harness import Experiment

import jaxnet as jn
from jaxnet import nn

LATENT = 20

run = Experiment(__doc__)
data, train, test = run.load("mnist")
epochs = run.budget(6)
images, _ = next(iter(test.batch(8)))

encoder = nn.Sequential(jn.preprocess, nn.Dense(400), jax.nn.relu, nn.Dense(2 * LATENT))
decoder = nn.Sequential(nn.Dense(400), jax.nn.relu, nn.Dense(28 * 28))


def encode(params: dict, images: jax.Array) -> list[jax.Array]:
    return jnp.split(encoder.apply(params["encoder"], images), 2, axis=-1)


@jn.Objective
def negative_elbo(params: dict, buffers: dict, batch: tuple, key: jax.Array, train: bool) -> tuple:
    images, _ = batch
    mean, log_variance = encode(params, images)
    codes = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    logits = decoder.apply(params["decoder"], codes)
    reconstruction = 28 * 28 * jn.losses.binary_cross_entropy(logits, jn.preprocess(images)).mean()
    divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1).mean() / 2
    return reconstruction + divergence, (buffers, {"reconstruction": reconstruction, "divergence": divergence})


for seed in run.seeds:
    encoder_key, decoder_key, prior_key = jax.random.split(jax.random.key(seed), 3)
    prior = jax.random.normal(prior_key, (16, LATENT))
    params = {"encoder": encoder.init(encoder_key, images), "decoder": decoder.init(decoder_key, prior)}
    batches = train.shuffle(seed=seed).batch(100)
    optimizer = optax.adam(optax.cosine_onecycle_schedule(epochs * len(batches), 3e-3))
    state, _ = jn.fit(negative_elbo, params, optimizer, batches, epochs=epochs, seed=seed)
    run.record("negative ELBO, nats", jn.evaluate(negative_elbo, state, test.batch(1000))["loss"])

codes = np.concatenate([encode(state.params, images)[0], prior])
decoded = jax.nn.sigmoid(decoder.apply(state.params["decoder"], codes)).reshape(-1, 28, 28, 1)
kinds = np.repeat([0, 1, 2], [8, 8, 16])
run.save("digits", jn.plot.images([*images, *decoded], kinds, classes=["original", "reconstructed", "sampled"]))
run.finish()
