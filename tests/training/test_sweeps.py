"""A sweep's runs against single calls of `fit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4)).astype(np.float32)
Y = (X[:, 0] + rng.normal(size=60) > 0).astype(np.int32)
BATCHES = jn.Dataset.from_arrays((X[:40], Y[:40])).shuffle(seed=0).batch(10)
HELD = jn.Dataset.from_arrays((X[40:], Y[40:])).batch(10)


def classifier(key, rate, width=8):
    model = nn.Sequential(nn.Dense(width), jax.nn.relu, nn.Dropout(0.1), nn.Dense(2))
    objective = jn.supervised(model, jn.losses.cross_entropy, {"accuracy": jn.metrics.accuracy})
    return objective, model.init(key, X), optax.adam(rate)


def regression(key, rate, decay=0.0):
    def loss(w, batch):
        return ((batch[0] @ w - batch[1]) ** 2).mean() + decay * (w**2).sum()

    return loss, jax.random.normal(key, (4,)), optax.sgd(rate)


def sweep(*args, **options):
    return jn.sweep(*args, progress=False, **options)


def assert_same(run, state, history):
    assert list(run.history) == list(history)
    for name, values in history.items():
        np.testing.assert_allclose(run.history[name], values, rtol=2e-4, atol=1e-6, err_msg=name)
    assert jax.tree.structure(run.state) == jax.tree.structure(state)
    assert run.state.key == state.key
    for ours, theirs in zip(*(jax.tree.leaves(each.replace(key=None)) for each in (run.state, state)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)


def assert_like_fit(runs, build, batches=BATCHES, **options):
    for run in runs:
        built = build(jax.random.key(run.seed), **run.settings)
        try:
            assert_same(run, *jn.fit(*built, batches, seed=run.seed, progress=False, **options))
            assert run.diverged is None
        except jn.Diverged as error:
            assert_same(run, error.state, error.history)
            assert run.diverged == str(error)


@pytest.mark.slow
def test_each_run_stops_early_at_its_own_best_state():
    options = {"epochs": 12, "validation": HELD, "early_stopping": jn.EarlyStopping(2)}
    runs = sweep(classifier, BATCHES, {"rate": [0.003, 0.2]}, seeds=3, **options)
    assert [(run.settings["rate"], run.seed) for run in runs] == [(r, s) for r in (0.003, 0.2) for s in range(3)]
    assert len({len(run.history["step"]) for run in runs}) > 2
    assert_like_fit(runs, classifier, **options)
    assert runs.best().scores["val_loss"] == min(min(run.history["val_loss"]) for run in runs)

    model = runs[0].objective.model
    each = [jax.nn.softmax(model.apply(run.state.params, X)) for run in runs.top(3)]
    np.testing.assert_allclose(runs.top(3).predict(X, jax.nn.softmax), np.mean(each, 0), atol=1e-6)


def test_a_run_that_diverges_is_marked_and_the_others_go_on():
    runs = sweep(regression, BATCHES, {"rate": [1e3, 0.1, 0.01, 0.02]}, epochs=4)
    assert [bool(run.diverged) for run in runs] == [True, False, False, False]
    assert_like_fit(runs[:2], regression, epochs=4)
    assert runs.best().settings == {"rate": 0.1}
    assert [row["diverged"] for row in runs.table()] == [1, 0, 0, 0]
