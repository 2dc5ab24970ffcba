"""The loss of a large vocabulary, which is worked out a few steps at a time."""

import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn
from jaxnet.errors import OutOfRange
from jaxnet.models.language import Unembed
from jaxnet.nn import postponing

KEY, WORDS = jax.random.key(0), 1024
RNG = np.random.default_rng(0)
X, Y = RNG.integers(WORDS, size=(2, 3, 37), dtype=np.int32)
Y[:, ::3] = X[:, ::3]  # A tied model starts by predicting its input.
MASK = np.arange(37) < np.array([[37], [20], [3]])
WEIGHTS = RNG.random(X.shape, np.float32)
MODEL = nn.Tied(nn.Sequential(tokens=nn.Embed(WORDS, 4), logits=Unembed(WORDS)), {"logits": "tokens"})
PARAMS = {"tokens": {"kernel": RNG.normal(size=(WORDS, 4)).astype(np.float32)}}
METRICS = {"accuracy": jn.metrics.accuracy, "perplexity": jn.metrics.perplexity}
ENTROPY = jn.losses.cross_entropy
slow = pytest.mark.slow


@pytest.fixture
def early(monkeypatch):
    monkeypatch.setattr(postponing, "_LEAST_LOGITS", 1)


def logits_of(params):
    return params["tokens"]["kernel"][X] @ params["tokens"]["kernel"].T


def entropies(params):
    return optax.softmax_cross_entropy_with_integer_labels(logits_of(params), Y)


def in_pieces(fn, *rest):
    return " scan[" in str(jax.make_jaxpr(fn)(PARAMS, *rest))


@pytest.mark.parametrize(
    ("batch", "loss", "weights"),
    [
        ((nn.Padded(X, MASK), Y, WEIGHTS), ENTROPY, MASK * WEIGHTS),
        pytest.param((X, Y), ENTROPY, np.ones(X.shape), marks=slow),
        pytest.param((nn.Packed(X, MASK * (1 + (np.arange(37) > 9))), Y), ENTROPY, MASK * 1.0, marks=slow),
        pytest.param((X, Y, WEIGHTS[:, 0]), ENTROPY, WEIGHTS[:, :1].repeat(37, 1), marks=slow),
        pytest.param((X, np.where(MASK, Y, -100)), lambda z, y: ENTROPY(z, y, ignore=-100), MASK * 1.0, marks=slow),
    ],
)
def test_values_and_gradients_are_those_of_the_whole_logits(early, batch, loss, weights):
    def ours(params, batch):
        return jn.supervised(MODEL, loss, METRICS)(params, {}, batch, KEY, True)

    (value, (_, metrics)), grads = jax.jit(jax.value_and_grad(ours, has_aux=True))(PARAMS, batch)
    expected, slope = jax.jit(jax.value_and_grad(lambda p: jnp.average(entropies(p), weights=weights)))(PARAMS)
    assert in_pieces(ours, batch)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    np.testing.assert_allclose(grads["tokens"]["kernel"], slope["tokens"]["kernel"], atol=1e-6)
    accuracy = np.average(logits_of(PARAMS).argmax(-1) == Y, weights=weights)
    np.testing.assert_allclose(getattr(metrics["accuracy"], "value", metrics["accuracy"]), accuracy, rtol=1e-5)


@slow
def test_several_losses_and_weights_that_move_have_first_and_second_derivatives(early):
    def loss(logits, y):
        return {"a": jn.Weighted(ENTROPY(logits, y), jax.nn.sigmoid(logits[..., 0])), "b": (logits**2).mean(-1)}

    def ours(params):
        return jn.supervised(MODEL, loss)(params, {}, (X, Y), KEY, True)[0]

    def plain(params):
        logits = logits_of(params)
        return jnp.average(entropies(params), weights=jax.nn.sigmoid(logits[..., 0])) + (logits**2).mean()

    assert in_pieces(ours)
    found, expected = (jax.jit(partial(jax.jvp, jax.grad(fn)))((PARAMS,), (PARAMS,)) for fn in (ours, plain))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@slow
def test_a_traced_setting_works_under_vmap(early):
    def ours(smoothing, params):
        return jn.supervised(MODEL, partial(ENTROPY, smoothing=smoothing))(params, {}, (X, Y), KEY, True)[0]

    def plain(smoothing, params):
        targets = optax.smooth_labels(jax.nn.one_hot(Y, WORDS), smoothing)
        return optax.softmax_cross_entropy(logits_of(params), targets).mean()

    assert in_pieces(partial(ours, 0.1))
    found, expected = (
        jax.vmap(jax.grad(jax.jit(fn), 1), (0, None))(jnp.array([0, 0.3]), PARAMS) for fn in (ours, plain)
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), found, expected)


@slow
def test_batches_above_and_below_the_limit_average_exactly(monkeypatch):
    monkeypatch.setattr(postponing, "_LEAST_LOGITS", 2 * 37 * WORDS)
    report = jn.evaluate(jn.supervised(MODEL, ENTROPY, METRICS), PARAMS, [(X[:2], Y[:2]), (X[2:], Y[2:])])
    expected = float(entropies(PARAMS).mean())
    assert (report["loss"], report["perplexity"]) == pytest.approx((expected, np.exp(expected)), rel=1e-5)


@slow
def test_a_model_at_the_end_of_another_goes_in_pieces(early):
    def ours(params):
        return jn.supervised(nn.Masked(body=MODEL), ENTROPY)({"body": params}, {}, (X * MASK, Y), KEY, True)[0]

    assert in_pieces(ours)
    np.testing.assert_allclose(jax.jit(ours)(PARAMS), np.average(entropies(PARAMS), weights=X * MASK != 0), rtol=1e-5)


@slow
def test_a_frozen_head_wider_than_the_tokens_holds_less_than_the_logits():
    objective = jn.supervised(nn.Sequential(head=Unembed(128_256)), ENTROPY)
    x, kernel = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((1, 2048, 4096), (128_256, 4096)))
    slope = jax.grad(lambda x, kernel, y: objective({"head": {"kernel": kernel}}, {}, (x, y), KEY, True)[0])
    memory = jax.jit(slope).lower(x, kernel, jax.ShapeDtypeStruct((1, 2048), np.int32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2048 * 128_256 * 4


@slow
def test_a_run_that_was_saved_with_whole_logits_resumes(early, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/large-vocabulary", tmp_path / "run")
    run = partial(jn.fit, jn.supervised(MODEL, ENTROPY), PARAMS, optax.sgd(0.1), [(X, Y)] * 4, steps=4)
    state, history = run(checkpoint=tmp_path / "run")
    assert history["step"] == [2, 4]
    np.testing.assert_allclose(state.params["tokens"]["kernel"], run()[0].params["tokens"]["kernel"], atol=1e-5)


def test_a_loss_that_mixes_steps_gets_the_whole_logits(early):
    objective = jn.supervised(MODEL, lambda logits, y: ENTROPY(logits, y).cumsum(1))
    assert not in_pieces(lambda params: objective(params, {}, (X, Y), KEY, True))


def test_a_wrong_label_is_still_named(early):
    with pytest.raises(OutOfRange, match="The label 1024"):
        jn.supervised(MODEL, ENTROPY)(PARAMS, {}, (X, np.full_like(Y, WORDS)), KEY, True)


@slow
@pytest.mark.parametrize(
    ("model", "wrap", "precision"),
    [
        (jn.models.gpt(32_000, 256, 1, 2, 32), lambda x: x, "float32"),
        (jn.models.llama(32_000, 256, 1, 2, 32, tied=False), lambda x: nn.Packed(x, x), "bfloat16"),
    ],
)
def test_a_step_holds_less_than_the_logits(model, wrap, precision):
    ids, optimizer = jax.ShapeDtypeStruct((8, 256), np.int32), optax.sgd(0.1)
    state = jax.eval_shape(lambda: jn.TrainState.create(model.init(KEY, ids), optimizer))
    step = jn.make_step(jn.supervised(model, ENTROPY, METRICS), optimizer, precision=precision)
    memory = step.lower(state, (wrap(ids), ids, jax.ShapeDtypeStruct((8, 256), np.float32))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.6 * 8 * 256 * 32_000 * 4
