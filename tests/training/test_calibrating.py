"""Params keep their statistics when they are saved, frozen or averaged."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn

fit = partial(jn.fit, progress=False)
KEY, SGD = jax.random.key(0), optax.sgd(0.1)
X = 10 + 5 * np.random.default_rng(0).normal(size=(32, 2)).astype(np.float32)
BATCHES = [(X, (X[:, 0] > 10).astype(int))]
MODEL = nn.Sequential(first=nn.BatchNorm(), dense=nn.Dense(3), second=nn.BatchNorm(), head=nn.Dense(2))
OBJECTIVE, PARAMS = jn.supervised(MODEL, jn.losses.cross_entropy), MODEL.init(KEY, X)


def second_input(params, mean=X.mean(0), variance=X.var(0)):  # noqa: B008
    normed = (X - mean) / np.sqrt(variance + 1e-5) * params["first"]["scale"] + params["first"]["bias"]
    return np.asarray(normed @ params["dense"]["kernel"] + params["dense"]["bias"])


def test_saved_weights_restore_and_freeze_with_their_statistics(same, tmp_path):
    trained, _ = fit(OBJECTIVE, PARAMS, SGD, BATCHES)
    jn.save(tmp_path / "weights", trained.weights)
    fresh = jn.Weights(MODEL.init(jax.random.key(1), X), MODEL.init_buffers(X))
    restored = jn.restore(tmp_path / "weights", fresh, only=["first", "dense"])
    same([tree["second"] for tree in restored], [tree["second"] for tree in fresh])
    state, _ = fit(OBJECTIVE, restored, SGD, [(X + 7, BATCHES[0][1])], freeze=["first", "dense"])
    np.testing.assert_allclose(state.buffers["first"]["mean"], X.mean(0), rtol=1e-5)
    same(state.params["dense"], trained.params["dense"])
    assert jn.evaluate(OBJECTIVE, trained.weights, BATCHES) == jn.evaluate(OBJECTIVE, trained, BATCHES)


@pytest.mark.parametrize("buffers", [None, MODEL.init_buffers(X)], ids=["none", "blank"])
def test_statistics_that_have_seen_nothing_cannot_be_frozen(buffers):
    with pytest.raises(ValueError, match="second is frozen.*state.weights"):
        fit(OBJECTIVE, PARAMS, SGD, BATCHES, buffers=buffers, freeze="second")
    with pytest.raises(ValueError, match="first is frozen"):
        jn.make_step(OBJECTIVE, SGD, freeze="!head")(jn.TrainState.create(PARAMS, SGD, buffers), BATCHES[0])


def test_statistics_can_be_measured_for_bare_params():
    weights = jn.measure_statistics(OBJECTIVE, PARAMS, BATCHES)
    np.testing.assert_allclose(weights.buffers["second"]["variance"], second_input(PARAMS).var(0), rtol=1e-4)


def test_an_objective_without_first_buffers_is_refused():
    def fn(params, buffers, batch, key, train):
        logits, buffers = MODEL.forward(params, buffers, batch[0], key=key, train=train)
        return jn.losses.cross_entropy(logits, batch[1]).mean(), (buffers, {})

    with pytest.raises(ValueError, match=r"first needs its running statistics.*init_buffers"):
        fit(jn.Objective(fn), PARAMS, SGD, BATCHES)


@pytest.mark.parametrize("keeps", [True, False])
def test_an_objective_must_hand_the_new_statistics_on(keeps):
    def fn(params, buffers, batch, key, train):
        logits, new = MODEL.forward(params, buffers, batch[0], key=key, train=train)
        return logits.mean(), (new if keeps else buffers, {})

    run = partial(fit, jn.Objective(fn), PARAMS, SGD, BATCHES, buffers=MODEL.init_buffers(X))
    if keeps:
        np.testing.assert_allclose(run()[0].buffers["first"]["mean"], X.mean(0), rtol=1e-5)
    else:
        with pytest.raises(ValueError, match="never updates the running statistics of first"):
            run()


def test_averaged_params_get_statistics_of_their_own_and_frozen_layers_keep_theirs(same):
    buffers = jax.tree.map(lambda leaf: leaf + 4, MODEL.init_buffers(X))
    optimizer, steps = jn.with_ema(optax.sgd(1.0), 0.5), []
    options = {"epochs": 3, "freeze": "first", "callbacks": [lambda state, _: steps.append(state.params)]}
    state, _ = fit(OBJECTIVE, jn.Weights(PARAMS, buffers), optimizer, BATCHES, **options)
    with pytest.raises(ValueError, match="second/variance.*averaged_weights"):
        jn.ema_params(state)
    averaged = jn.averaged_weights(OBJECTIVE, state, BATCHES)
    expected = jax.tree.map(lambda *each: np.average(each, 0, [0.25, 0.5, 1]), *steps)
    same(averaged.params, expected, 1e-5)
    same(averaged.buffers["first"], buffers["first"])
    np.testing.assert_allclose(averaged.buffers["second"]["variance"], second_input(expected, 4, 5).var(0), rtol=1e-4)


def test_an_average_needs_no_new_statistics_where_all_are_frozen(same):
    weights = jn.measure_statistics(OBJECTIVE, PARAMS, BATCHES)
    state, _ = fit(OBJECTIVE, weights, jn.with_ema(SGD), BATCHES, epochs=2, freeze="!head")
    same(jn.ema_params(state)["dense"], PARAMS["dense"])


def test_a_schedule_free_average_is_never_scored_with_the_live_statistics(same):
    state, _ = fit(OBJECTIVE, PARAMS, optax.contrib.schedule_free_sgd(1.0), BATCHES, epochs=3)
    same(state.weights.params, state.params)
    meant = optax.contrib.schedule_free_eval_params(state.opt_state, state.params)
    averaged = jn.averaged_weights(OBJECTIVE, state, BATCHES)
    np.testing.assert_allclose(averaged.buffers["second"]["variance"], second_input(meant).var(0), rtol=1e-4)


@pytest.mark.slow
def test_statistics_that_moved_are_measured_though_the_optimiser_held_their_params():
    labels = {name: name == "second" for name in PARAMS}
    optimizer = jn.with_ema(optax.partition({True: optax.set_to_zero(), False: optax.sgd(1.0)}, labels), 0.5)
    state, _ = fit(OBJECTIVE, PARAMS, optimizer, BATCHES, epochs=3)
    copy = jax.tree.map(lambda leaf: leaf, state)  # As from a file, it does not tell what was frozen.
    with pytest.raises(ValueError, match="second/variance.*freeze="):
        jn.averaged_weights(OBJECTIVE, copy, BATCHES)
    for found in (
        jn.averaged_weights(OBJECTIVE, state, BATCHES),
        jn.averaged_weights(OBJECTIVE, copy, BATCHES, freeze=()),
    ):
        np.testing.assert_allclose(found.buffers["second"]["variance"], second_input(found.params).var(0), rtol=1e-4)


@pytest.mark.slow
def test_a_state_from_a_file_or_from_a_loop_by_hand_knows_what_was_frozen(same, tmp_path):
    weights = jn.Weights(PARAMS, jax.tree.map(lambda leaf: leaf + 4, MODEL.init_buffers(X)))
    optimizer = jn.with_ema(SGD, 0.5)
    fresh, step = jn.TrainState.create(weights, optimizer), jn.make_step(OBJECTIVE, optimizer, freeze="!head")
    jn.save(tmp_path / "state", fit(OBJECTIVE, weights, optimizer, BATCHES, epochs=2, freeze="!head")[0])
    for state in (jn.load(tmp_path / "state", like=fresh), step(step(fresh, BATCHES[0])[0], BATCHES[0])[0]):
        same(jn.averaged_weights(OBJECTIVE, state, BATCHES), jn.Weights(jn.ema_params(state), weights.buffers))
