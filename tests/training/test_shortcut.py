from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxnet as jn
from jaxnet import nn

SCALE = 1.0


def scaled(x):
    return x * SCALE


@pytest.fixture
def traces():
    seen = []

    def note(event, *_, **__):
        seen.extend([event] * event.endswith("jaxpr_trace_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def test_other_rows_and_params_and_an_equal_model_trace_nothing(toy, traces):
    kernel = np.arange(12, dtype=np.float32).reshape(4, 3)
    jn.predict(nn.Dense(3, bias=False), {"kernel": kernel}, toy.x[:5])
    assert traces
    traces.clear()
    for rows in (2, 8, 13, 50):
        found = jn.predict(nn.Dense(3, bias=False), {"kernel": rows * kernel}, toy.x[:rows])
        np.testing.assert_allclose(found, toy.x[:rows] @ (rows * kernel), rtol=1e-5, atol=1e-3)
    assert not traces


def test_a_repeated_evaluation_traces_nothing_and_weighs_examples(toy, traces):
    for kernel in np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32):
        traces.clear()
        objective = jn.supervised(nn.Dense(3, bias=False), jn.losses.cross_entropy, {"accuracy": jn.metrics.accuracy})
        found = jn.evaluate(objective, {"kernel": kernel}, jn.Dataset.from_arrays((toy.x, toy.y)).batch(16))
        logits = toy.x @ kernel
        loss, accuracy = -log_softmax(logits, 1)[np.arange(50), toy.y].mean(), (logits.argmax(1) == toy.y).mean()
        assert found == pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-5)
    assert not traces


def test_users_code_is_traced_anew(toy, monkeypatch):
    model, x = nn.Sequential(scaled), toy.x[:4]
    in_model = jn.supervised(model, jn.losses.squared_error)
    in_loss = jn.supervised(nn.Sequential(jax.nn.identity), lambda y, _: scaled(y**2 * SCALE).mean(1))
    for scale in (1.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        np.testing.assert_allclose(jn.predict(model, {}, x), scale * x)
        for objective in (in_model, in_loss):
            assert jn.evaluate(objective, {}, [(x, 0 * x)])["loss"] == pytest.approx(np.mean((scale * x) ** 2))


def test_users_code_within_a_pytree_is_traced_anew(toy, monkeypatch):
    model = nn.Sequential(jax.tree_util.Partial(scaled))
    for scale in (1.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        np.testing.assert_allclose(jn.predict(model, {}, toy.x[:4]), scale * toy.x[:4])


def test_settings_count_by_their_values_at_the_call(toy, traces):
    def objective(weights):
        return jn.supervised(nn.Sequential(), partial(jn.losses.cross_entropy, class_weights=weights))

    def check(objective, weights, rows):
        x, y = toy.x[:rows], toy.y[:rows]
        expected = np.average(-log_softmax(x, 1)[np.arange(rows), y], weights=np.array(weights)[y])
        assert jn.evaluate(objective, {}, [(x, y)])["loss"] == pytest.approx(expected, rel=1e-5)

    check(first := objective(changing := [1.0] * 4), [1, 1, 1, 1], 20)
    changing[0] = 9.0
    check(first, [9, 1, 1, 1], 20)
    check(objective([1.0] * 4), [1, 1, 1, 1], 30)
    traces.clear()
    check(objective([1.0] * 4), [1, 1, 1, 1], 30)
    assert not traces


def test_an_error_names_the_callers_own_shape():
    with pytest.raises(ValueError, match=r"3 rows of x gave outputs of shapes \[\(6,\)\]"):
        jn.predict(nn.Sequential(jax.numpy.ravel), {}, np.ones((3, 2), np.float32))


def test_an_id_outside_the_table_is_still_explained():
    model, params = nn.Embed(3, 2), {"kernel": np.ones((3, 2), np.float32)}
    assert jn.predict(model, params, np.array([[0], [2]])).sum() == 4
    with pytest.raises(ValueError, match="7"):
        jn.predict(model, params, np.array([[0], [7]]))


def test_a_model_that_mixes_rows_gets_a_small_input_whole(toy):
    x = toy.x[:13]
    np.testing.assert_array_equal(jn.predict(nn.Sequential(jax.numpy.flip), {}, x), x[::-1, ::-1])
    found = jn.predict(nn.Sequential(partial(jax.nn.log_softmax, axis=0)), {}, x)
    np.testing.assert_allclose(found, log_softmax(x, 0), atol=1e-5)
