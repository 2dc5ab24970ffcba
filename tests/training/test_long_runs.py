"""Early stopping, callbacks, freezing, accumulation, averaged weights and mixed precision."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn

fit = partial(jn.fit, progress=False)


def climb(**options):
    """The weight rises by 1 per epoch, and validation likes it best at 3."""

    def loss(w, batch):
        return jnp.where(batch[0] == 0, -w, (w - 3) ** 2)

    return fit(loss, 0.0, optax.sgd(1.0), [np.zeros(1)], **{"epochs": 20, "validation": [np.ones(1)], **options})


def test_early_stopping_returns_the_best_state():
    state, history = climb(early_stopping=jn.EarlyStopping(patience=2))
    assert history["val_loss"] == [4, 1, 0, 1, 4]
    assert (state.params, state.step, state.epoch) == (3, 3, 3)
    assert climb(early_stopping=jn.EarlyStopping(patience=9), epochs=4)[0].params == 3
    assert climb(early_stopping=jn.EarlyStopping(2, mode="max"))[0].params == 1


def test_early_stopping_survives_a_restart(tmp_path):
    options = {"early_stopping": jn.EarlyStopping(patience=2), "checkpoint": jn.Checkpoints(tmp_path, 0, keep=1)}
    climb(epochs=4, **options)
    for _ in range(2):
        state, history = climb(**options)
        assert state.params == 3 and history["val_loss"] == [4, 1, 0, 1, 4]


def test_early_stopping_says_what_it_lacks():
    with pytest.raises(ValueError, match="needs validation"):
        climb(early_stopping=jn.EarlyStopping(), validation=None)
    with pytest.raises(ValueError, match="val_accuracy.*only epoch, step, loss, val_loss"):
        climb(early_stopping=jn.EarlyStopping(monitor="val_accuracy"))
    with pytest.raises(ValueError, match="mode="):
        jn.EarlyStopping(monitor="val_score")


def test_callbacks_get_each_report_and_may_end_the_run():
    seen = []
    state, _ = climb(callbacks=[lambda s, r: s.step == 2, lambda s, r: seen.append((float(s.params), r["val_loss"]))])
    assert seen == [(1, 4), (2, 1)] and state.step == 2


def test_an_injected_learning_rate_is_in_the_history():
    schedule = optax.linear_schedule(1.0, 0.0, 4)
    optimizer = jn.with_ema(optax.chain(optax.clip(5), optax.inject_hyperparams(optax.sgd)(schedule)))
    assert fit(lambda w, x: w, 0.0, optimizer, [np.ones(1)], epochs=3)[1]["learning_rate"] == [1, 0.75, 0.5]


def test_frozen_leaves_and_statistics_stay_and_do_not_count_toward_clipping(toy, same):
    model = nn.Sequential(body=nn.Sequential(nn.Dense(8), nn.BatchNorm()), head=nn.Dense(3))
    params, objective = model.init(jax.random.key(0), toy.x), jn.supervised(model, jn.losses.cross_entropy)
    buffers = jax.tree.map(lambda leaf: leaf + 2, model.init_buffers(toy.x))
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.add_decayed_weights(0.1), optax.sgd(1.0))
    state, _ = fit(objective, params, optimizer, toy.even, buffers=buffers, freeze="body")
    same((state.params["body"], state.buffers), (params["body"], buffers))

    def head_alone(head, batch):
        return jn.losses.cross_entropy(model.apply({**params, "head": head}, batch[0], buffers), batch[1]).mean()

    same(state.params["head"], fit(head_alone, params["head"], optimizer, toy.even)[0].params, 1e-6)
    partly, _ = fit(objective, params, optimizer, toy.even, buffers=buffers, freeze="body/dense_0")
    assert not all(map(np.array_equal, jax.tree.leaves(partly.buffers), jax.tree.leaves(buffers)))
    with pytest.raises(ValueError, match="'boddy' matches nothing"):
        fit(objective, params, optimizer, toy.even, freeze="boddy")


@pytest.mark.parametrize("options", [{}, {"ignore": 0, "class_weights": [1, 1, 4]}], ids=["plain", "weighted"])
@pytest.mark.slow
def test_microbatches_equal_one_batch_with_uneven_tails(toy, same, options):
    model = nn.Dense(3)
    objective = jn.supervised(model, partial(jn.losses.cross_entropy, **options), {"accuracy": jn.metrics.accuracy})
    optimizer = optax.sgd(optax.linear_schedule(1.0, 0.0, 4))
    run = partial(fit, objective, model.init(jax.random.key(0), toy.x), optimizer, toy.data.batch(32), epochs=2)
    same(run(microbatches=4)[0], (whole := run())[0], 1e-6)
    same(dict(run(microbatches=4)[1]), dict(whole[1]), 1e-6)


def test_the_average_of_the_weights_follows_its_formula():
    state, _ = fit(lambda w, x: -w, 0.0, jn.with_ema(optax.sgd(1.0), 0.5), [np.ones(1)], epochs=3)
    assert state.params == 3
    assert jn.ema_params(state) == pytest.approx(np.average([1, 2, 3], weights=[0.25, 0.5, 1]))
    with pytest.raises(ValueError, match="with_ema"):
        jn.ema_params(jn.TrainState.create(0.0, optax.sgd(1.0)))


def test_the_average_keeps_frozen_and_bfloat16_weights_exact():
    params = {"frozen": 1.0, "still": jnp.ones((), jnp.bfloat16)}
    optimizer = jn.with_ema(optax.add_decayed_weights(0.1, {"frozen": True, "still": False}))
    state, _ = fit(lambda p, x: 0.0, params, optimizer, jn.Dataset.range(3000).batch(1), freeze="frozen")
    assert jn.ema_params(state) == {"frozen": 1, "still": 1}


def test_bfloat16_computes_in_it_and_keeps_float32_weights(toy):
    seen = set()
    model = nn.Sequential(nn.Dense(8), lambda x: seen.add(x.dtype) or x, nn.BatchNorm(), nn.Dense(3))
    params = model.init(jax.random.key(0), toy.x)
    run = partial(fit, jn.supervised(model, jn.losses.cross_entropy), params, optax.sgd(0.1), toy.even, epochs=3)
    state, history = run(precision="bfloat16")
    assert jnp.dtype(jnp.bfloat16) in seen
    assert all(leaf.dtype != jnp.bfloat16 for leaf in jax.tree.leaves((state.params, state.buffers)))
    assert history["loss"] == pytest.approx(run()[1]["loss"], rel=0.02)
