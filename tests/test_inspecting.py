"""Activations, scopes, norms and profiles."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn
from jaxnet.training.profiling import _layer_in

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, W = RNG.normal(size=(2, 4, 4)).astype(np.float32)
slow = pytest.mark.slow


class Twice(nn.Container):
    def combine(self, call, x):
        return call("inner", call("inner", x))


def test_activations_come_out_of_loops_remat_and_repeated_calls():
    block = nn.Remat(nn.Sequential(mix=nn.Dense(4, bias=False), act=jnp.tanh))
    model = nn.Sequential(loop=nn.Repeat(block, 2), twice=Twice(inner=jnp.square))
    params = {"loop": {"mix": {"kernel": np.stack([W, W.T])}}}
    found = jax.jit(lambda x: jn.activations(model, params, x, ["loop", "*/*", "!loop/act"]))(X)
    second = np.tanh(X @ W) @ W.T
    expected = {"loop": np.tanh(second), "loop/mix": np.stack([X @ W, second])}
    expected["twice/inner"] = [np.tanh(second) ** 2, np.tanh(second) ** 4]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@slow
def test_activations_are_those_of_the_layers_as_written_not_as_fused():
    model, x = nn.Sequential(nn.Conv(2, 3), jax.nn.relu, nn.MaxPool(2)), RNG.normal(size=(1, 6, 6, 1)).astype("f")
    params = model.init(KEY, x)
    convolved = nn.Conv(2, 3).apply(params["conv_0"], x)
    for path, expected in {"conv_0": convolved, "relu_0": np.maximum(convolved, 0)}.items():
        np.testing.assert_allclose(jn.activations(model, params, x, path)[path], expected, atol=1e-6)


@slow
def test_activations_of_padded_blocks_are_those_of_each_example():
    model, ids = jn.models.gpt(11, 8, layers=2, heads=2, width=4), RNG.integers(11, size=(1, 5))
    params = jax.jit(model.init)(KEY, ids)
    look = jax.jit(lambda x: jn.activations(model, params, x, ["block_*", "block_1/attend/attention_0/qkv"]))
    found, alone = look(nn.Padded(ids, np.arange(5)[None] < 3)), look(ids[:, :3])
    assert list(found) == ["block_0", "block_1", "block_1/attend/attention_0/qkv"]
    for path, values in found.items():
        np.testing.assert_allclose(values, np.pad(alone[path], ((0, 0), (0, 2), (0, 0))), atol=1e-5)


def test_layers_run_under_their_paths():
    model = nn.Sequential(block=nn.Residual(mix=nn.Dense(4, bias=False)))
    lowered = jax.jit(model.apply).lower({"block": {"mix": {"kernel": W}}}, X)
    assert "block/mix" in lowered.as_text(debug_info=True)


def test_norms_are_of_the_leaves_that_train():
    params = {"a": {"u": np.array([3.0, 4.0], "f")}, "b": np.array([12.0], "f"), "c": np.array([7.0], "f")}
    optimizer = jn.with_norms(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.1)), "*")
    step = jn.make_step(lambda p, _: optax.tree.norm(p, squared=True), optimizer, freeze="c")
    metrics = step(jn.TrainState.create(params, optimizer), np.zeros(1))[1]
    expected = {
        kind + path: factor * norm
        for kind, factor in {"grad_norm": 2, "update_norm": 0.3, "weight_norm": 1}.items()
        for path, norm in {"": 13, "/a": 5, "/b": 12}.items()
    }
    assert {name: float(value) for name, value in metrics.items()} == pytest.approx({"loss": 218, **expected})


@slow
def test_norms_reach_the_history_without_skipped_steps_and_resume(tmp_path):
    optimizer = jn.with_norms(optax.apply_if_finite(optax.sgd(0.0), 3), "w")
    batches = [np.array([value], "f") for value in (1, np.nan, 5)]
    for epochs in (1, 2):
        history = jn.fit(
            lambda p, x: (p["w"] * x).sum(),
            {"w": np.ones(1, "f")},
            optimizer,
            batches,
            epochs=epochs,
            checkpoint=tmp_path,
        )[1]
    assert history["grad_norm/w"] == [3, 3]


@slow
def test_a_profile_counts_products_and_finds_the_costly_layer():
    body = nn.Repeat(nn.Remat(nn.Sequential(wide=nn.Dense(256), act=jnp.tanh)), 3)
    model, x = nn.Sequential(first=nn.Dense(256), body=body, head=nn.Dense(2)), np.ones((512, 4), "f")
    optimizer = optax.sgd(0.01)
    state, step = (
        jn.TrainState.create(model.init(KEY, x), optimizer),
        jn.make_step(jn.supervised(model, jn.losses.cross_entropy), optimizer),
    )
    found = jn.profile(jax.jit(step, donate_argnums=0), state, (x, np.zeros(512, int)))
    # Products: the first layer's input needs no gradient, and `Remat` runs its layer twice.
    expected = {"first": 2 * 4 * 256, "body/wide": 3 * 4 * 256 * 256, "head": 3 * 256 * 2}
    assert {path: count for path, _, count in found.layers if count} == {p: 2 * 512 * n for p, n in expected.items()}
    assert {"body/wide", "body/act", "head"} <= {cost.path for cost in found.layers if cost.share}
    assert sum(cost.share for cost in found.layers) == pytest.approx(1)
    assert found.peak_bytes > 3 * 512 * 256 * 4
    assert int(state.step) == 0


def test_the_body_of_a_loop_is_not_taken_for_a_layer_of_that_name():
    names = ["jit(step)/jvp()/while/body/exp", "jit(step)/while/body/jvp(body)/head/dot_general"]
    assert [_layer_in(name, {"body", "body/head"}) for name in names] == ["", "body/head"]
