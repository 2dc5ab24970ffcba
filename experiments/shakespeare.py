"""A character GPT on Tiny Shakespeare, with nanoGPT's recipe for a CPU: a held-out loss of 1.88 in its README."""

import jax
import optax
from _harness import Experiment

import jaxnet as jn

run = Experiment(__doc__, seeds=(0, 1, 2))
data, train, test = run.load("tinyshakespeare")  # windows of 64 characters; the last tenth of the text is held out
steps = run.budget(2000, quick=4)

model = jn.models.gpt(len(data.classes), context=64, layers=4, heads=4, width=128, bias=False)
objective = jn.supervised(model, jn.losses.cross_entropy)
schedule = optax.warmup_cosine_decay_schedule(0, 1e-3, warmup_steps=100, decay_steps=2000, end_value=1e-4)
optimizer = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(schedule, b2=0.99, weight_decay=0.1, mask=lambda params: jax.tree.map(lambda w: w.ndim > 1, params)),
)

for seed in run.seeds:
    batches = train.shuffle(seed=seed).batch(12)
    params = model.init(jax.random.key(seed), next(iter(batches))[0])
    state, history = jn.fit(objective, params, optimizer, batches, steps=steps, every=100)
    run.record("loss", jn.evaluate(objective, state, test.batch(32))["loss"])

tokens = jn.models.sample(model, state, data.encode("ROMEO:\n"), run.budget(300), temperature=0.8)
print(data.decode(tokens))
run.save("curves", jn.plot.curves(history))
run.finish(published={"loss": 1.88})
