"""Params that are split from the start. Run with JAX_NUM_CPU_DEVICES=8, as `make test` does."""

import os
import runpy
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax import P

import jaxnet as jn
from jaxnet import nn
from jaxnet.devices import placement
from jaxnet.engine.feed import Feed
from jaxnet.tree import named_leaves

fit = partial(jn.fit, progress=False)
pytestmark = pytest.mark.usefixtures("unoptimised")
slow = partial(pytest.param, marks=pytest.mark.slow)
ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "tests/models/checkpoints"
KEY, IDS = jax.random.key(0), np.random.default_rng(0).integers(0, 9, (12, 7))


def shard_shapes(tree):
    return {path: leaf.sharding.shard_shape(leaf.shape) for path, leaf in named_leaves(tree)}


def share_of(tree):
    return sum(map(np.prod, shard_shapes(tree).values())) / sum(leaf.size for leaf in jax.tree.leaves(tree))


def test_the_last_rule_counts_and_fsdp_takes_a_free_axis(mesh, same):
    params = {"a": {"kernel": np.arange(48.0).reshape(4, 12), "bias": np.ones(3)}, "b": {"kernel": np.ones((8, 2))}}
    rules = {"*/kernel": P(None, "model"), "b": P("model")}
    assert shard_shapes(jn.shard(params, mesh, rules=rules)) == {"a/bias": (3,), "a/kernel": (4, 6), "b/kernel": (4, 2)}
    same(both := jn.shard(params, mesh, rules=rules, fsdp=True), params)
    assert shard_shapes(both) == {"a/bias": (3,), "a/kernel": (2, 6), "b/kernel": (4, 1)}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"kernal": P()}, "matches nothing"),
        ({"*": P(None, "model")}, r"bias, of shape \(3,\).*more axes"),
        ({"bias": P("model")}, "3 does not divide by 2"),
        ({"kernel": P(("data", "model"))}, "2 does not divide by 4"),
        ({"kernel": P("x")}, "no axis 'x'"),
        ({"kernel": "model"}, "PartitionSpecs"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(mesh, rules, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jn.shard({"kernel": np.ones((2, 3)), "bias": np.ones(3)}, mesh, rules=rules)


def test_the_rules_of_a_stack_skip_its_depth_and_its_tied_layers(mesh):
    layers = dict(jn.models.gpt(15, 8, 1, 2, 8, bias=False).children)
    stack = nn.Repeat(nn.Remat(layers["block_0"]), 3)
    model = nn.Tied(nn.Sequential(tokens=layers["tokens"], blocks=stack, logits=layers["logits"]), {"logits": "tokens"})
    assert jn.models.tensor_parallel(model, mesh) == {
        "tokens/kernel": P(None, "model"),
        "blocks/attend/attention_0/qkv/kernel": P(None, None, "model"),
        "blocks/attend/attention_0/out/kernel": P(None, "model", None),
        "blocks/mlp/dense_0/kernel": P(None, None, "model"),
        "blocks/mlp/dense_1/kernel": P(None, "model", None),
    }


@pytest.mark.slow
def test_a_stack_is_initialised_within_a_mesh_that_its_kernels_do_not_divide_by(mesh, same):
    model, x = nn.Repeat(nn.Dense(271), 2), np.ones((1, 271), np.float32)
    expected = model.init(KEY, x)
    with jax.set_mesh(jax.sharding.Mesh(mesh.devices, mesh.axis_names)):
        same(model.init(KEY, x), expected, 1e-6)


@pytest.mark.slow
def test_tensor_parallel_training_equals_one_device(mesh, same):
    model = jn.models.llama(16, 8, 1, 4, 16, kv_heads=2, hidden=32)
    batches = jn.Dataset.from_arrays((IDS[:, :-1], IDS[:, 1:])).batch(4)
    run = partial(
        fit, jn.supervised(model, jn.losses.cross_entropy), optimizer=optax.adam(0.01, eps=1e-3), batches=batches
    )
    whole, params = model.init(KEY, IDS), jn.init_sharded(model, KEY, IDS, mesh, fsdp=True)
    same(params, whole, 1e-6)
    (state, history), expected = run(params), run(whole)
    same((state, history), expected, 1e-5)
    for tree in (
        params,
        state.params,
        state.opt_state[0].nu,
        jn.TrainState.create(params, optax.adam(1)).opt_state[0].mu,
    ):
        assert shard_shapes(tree)["block_0/mlp/gated/up/kernel"] == (8, 16)
        assert share_of(tree) == pytest.approx(0.25, rel=0.03)
    sample = partial(jn.models.sample, model, prompt=[1, 2], length=4, temperature=0)
    same(sample(state), written := sample(expected[0]))
    with jax.set_mesh(mesh):
        same(sample(state), written)


@pytest.mark.slow
def test_under_fsdp_the_batch_stays_split(mesh):
    seen = []

    def look(x):
        jax.debug.inspect_array_sharding(x, callback=lambda sharding: seen.append(sharding.shard_shape(x.shape)))
        return x

    model = nn.Sequential(nn.Embed(16, 64), nn.Dense(256), look, nn.Dense(16))
    objective = jn.supervised(model, jn.losses.cross_entropy)
    fit(objective, model.init(KEY, IDS), optax.sgd(0.1), [(IDS, IDS)], devices=jax.devices()[:4], fsdp=True)
    assert set(seen) == {(3, 7, 256)}


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.iterdir()), ids=lambda folder: folder.name)
def test_pretrained_weights_go_straight_to_their_shards(mesh, same, folder):
    params = jn.models.pretrained(folder, devices=mesh, fsdp=True)[1]
    same(params, jn.models.pretrained(folder)[1])
    assert {leaf.sharding.mesh for leaf in jax.tree.leaves(params)} == {mesh}
    blocks = {path: leaf for path, leaf in named_leaves(params) if path.startswith("block_") and leaf.ndim == 2}
    assert share_of(blocks) == 0.25 if blocks else share_of(params) < 0.6


@pytest.mark.slow
def test_a_split_model_takes_a_new_head_and_adapters_and_is_saved(mesh, same, tmp_path):
    def tuned(folder):
        model, params = jn.models.pretrained(CHECKPOINTS / "LlamaForCausalLM", classes=2)
        model, params = nn.lora(model, params, KEY, rank=2, where="*/query")
        objective, batches = jn.supervised(model, jn.losses.cross_entropy), [(IDS, IDS[:, 0] % 2)] * 2
        state, _ = fit(objective, params, optax.sgd(0.1), batches, freeze=["!*/lora_*", "!head"])
        jn.models.save_pretrained(folder, *nn.merge_lora(model, state.params))
        return state

    tuned(tmp_path / "one")
    with jax.set_mesh(mesh):
        assert share_of(tuned(tmp_path / "many").params) < 0.6
    same(*(jn.models.pretrained(tmp_path / name)[1] for name in ("many", "one")), 1e-5)


@pytest.mark.parametrize("kind", ["rows", slow("tokens")])
def test_data_too_large_for_each_device_is_shared_among_them(toy, mesh, same, monkeypatch, kind):
    tokens = np.arange(251, dtype=np.int32) % 13
    batches = toy.even if kind == "rows" else jn.Dataset.from_tokens(tokens, 4).shuffle().take(12).batch(6)
    monkeypatch.setattr(placement, "_CPU_ROOM", 1200)
    block = next(Feed(batches, placement.Placement.of(mesh, {}), resident=True).blocks(0))
    assert share_of(block.stored) == 0.25

    def step(total, batch):
        return 0.5 * total + batch[0] * (1 + batch[1].sum()), {}

    expected = start = np.zeros(next(iter(batches))[0].shape, np.float32)
    for batch in batches.epoch(0):
        expected = step(expected, batch)[0]
    same(jn.loop(step, start, batches, devices=mesh, progress=False)[0], expected, 1e-4)


@pytest.mark.slow
def test_two_hosts_hold_only_their_shards_of_params_and_data():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("sharding_program.py"), coordinator]
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    hosts = [subprocess.Popen([*command, number], env=settings) for number in "01"]
    try:
        assert [host.wait(120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.slow
def test_each_device_holds_an_eighth_of_a_llama_of_eight_billion(mesh):
    found = runpy.run_path(ROOT / "experiments/benchmarks/large_llama.py")["analyse"](tensor=4)
    assert found["params"] == 8_030_261_248  # as published for Llama 3 8B
    assert found["arguments"] == pytest.approx(12 * found["params"] / 8, rel=0.15)
