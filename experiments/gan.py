"""A GAN on a ring of eight Gaussians: two networks and two optimisers in one step, run by `jn.loop`."""

import jax
import numpy as np
import optax
from _harness import Experiment
from matplotlib.figure import Figure

import jaxnet as jn
from jaxnet import nn

MODES, SPREAD, NOISE_SIZE = 8, 0.1, 8

run = Experiment(__doc__, seeds=(0, 1, 2))
steps = run.budget(6000, quick=3)
angles = 2 * np.pi * np.arange(MODES) / MODES
centres = 2 * np.stack([np.cos(angles), np.sin(angles)], axis=1)

body = (nn.Dense(64), jax.nn.leaky_relu) * 3
generator, critic = nn.Sequential(*body, head=nn.Dense(2)), nn.Sequential(*body, head=nn.Dense(1))
generator_optimizer = optax.adam(optax.cosine_decay_schedule(1e-3, steps), b1=0.5)
critic_optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, steps), b1=0.5)
# The critic sees points through noise that fades, so that early on every mode pulls on every generated point.
blur = optax.linear_schedule(1.0, 0.0, steps * 3 // 4)


def critic_loss(params: dict, batch: tuple) -> jax.Array:
    real, fake = batch
    return jax.nn.softplus(-critic.apply(params, real)).mean() + jax.nn.softplus(critic.apply(params, fake)).mean()


def generator_loss(params: dict, batch: tuple) -> jax.Array:
    noise, jitter, critic_params = batch
    return jax.nn.softplus(-critic.apply(critic_params, generator.apply(params, noise) + jitter)).mean()


critic_step = jn.make_step(critic_loss, critic_optimizer)
generator_step = jn.make_step(generator_loss, generator_optimizer)


def step(states: tuple, real: jax.Array) -> tuple[tuple, dict]:
    forger, judge = states
    noise_key, jitter_key = jax.random.split(jax.random.fold_in(forger.key, forger.step))
    noise = jax.random.normal(noise_key, (len(real), NOISE_SIZE))
    jitter = blur(forger.step) * jax.random.normal(jitter_key, real.shape)
    judge, judged = critic_step(judge, (real + jitter, generator.apply(forger.params, noise) + jitter))
    forger, forged = generator_step(forger, (noise, jitter, judge.params))
    return (forger, judge), {"critic_loss": judged["loss"], "generator_loss": forged["loss"]}


for seed in run.seeds:
    rng = np.random.default_rng(seed)
    real = centres[rng.integers(MODES, size=25_600)] + rng.normal(0, SPREAD, (25_600, 2))
    noise = rng.normal(size=(2000, NOISE_SIZE))
    generator_key, critic_key = jax.random.split(jax.random.key(seed))
    states = (
        jn.TrainState.create(generator.init(generator_key, noise), generator_optimizer, seed=seed),
        jn.TrainState.create(critic.init(critic_key, real), critic_optimizer),
    )
    batches = jn.Dataset.from_arrays(real).shuffle(seed=seed).batch(128)
    (forger, _), _ = jn.loop(step, states, batches, steps=steps, every=1000)

    samples = jn.predict(generator, forger, noise)
    near = np.linalg.norm(samples[:, None] - centres, axis=-1) < 3 * SPREAD  # holds for 98.9% of real points
    run.record("samples within 3σ of a mode, %", 100 * near.any(axis=1).mean())
    run.record(f"modes of {MODES} with at least half their share", (near.mean(axis=0) > 0.5 / MODES).sum())

figure = Figure(figsize=(9, 4.5), layout="constrained")
for ax, title, points in zip(figure.subplots(1, 2), ("real", "generated"), (real[:2000], samples), strict=True):
    ax.plot(*points.T, ".", markersize=2)
    ax.set(title=title, xlim=(-3, 3), ylim=(-3, 3))
run.save("samples", figure)
run.finish()
