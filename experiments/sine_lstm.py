"""An LSTM learns a noisy sine wave by truncated backpropagation, and then continues a cosine from its own outputs."""

import jax
import numpy as np
import optax
from _harness import Experiment
from matplotlib.figure import Figure

import jaxnet as jn
from jaxnet import nn

PERIOD, NOISE, LANES, WINDOW, PROMPT, HORIZON = 40, 0.05, 16, 25, 60, 120

run = Experiment(__doc__)
lstm, head = nn.LSTM(32, stateful=True), nn.Dense(1)
model = nn.Sequential(lstm=lstm, head=head)
objective = jn.supervised(model, jn.losses.squared_error)
cosine = np.cos(2 * np.pi * np.arange(PROMPT + HORIZON) / PERIOD, dtype=np.float32)


@jax.jit
def forecast(params: dict, prompt: jax.Array) -> jax.Array:
    def step(carry: tuple, _: None) -> tuple[tuple, jax.Array]:
        outputs, memory = carry
        value = head.apply(params["head"], outputs)
        return lstm.scan(params["lstm"], value, memory), value.squeeze()

    outputs, memory = lstm.scan(params["lstm"], prompt[None, :, None])
    return jax.lax.scan(step, (outputs[:, -1:], memory), length=HORIZON)[1]


for seed in run.seeds:
    time = np.arange(LANES * WINDOW * 101 + 1)
    wave = np.sin(2 * np.pi * time / PERIOD) + np.random.default_rng(seed).normal(0, NOISE, time.size)
    # Each row of a batch goes on where it ended in the last one, as the stateful layer expects.
    batches = jn.Dataset.from_token_lanes(wave[:, None], WINDOW, LANES)
    steps = run.budget(1000)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    params = model.init(jax.random.key(seed), next(iter(batches))[0])
    state, _ = jn.fit(objective, params, optimizer, batches, steps=steps, every=200)
    continued = forecast(state.params, cosine[:PROMPT])
    run.record(f"RMSE over {HORIZON} steps ahead", np.sqrt(np.mean((continued - cosine[PROMPT:]) ** 2)))

figure = Figure(figsize=(9, 3), layout="constrained")
ax = figure.add_subplot(xlabel="step")
ax.plot(cosine, color="grey", label="cosine")
ax.plot(range(PROMPT, PROMPT + HORIZON), continued, ".", label="forecast")
ax.legend(loc="lower left")
run.save("forecast", figure)
run.finish()
