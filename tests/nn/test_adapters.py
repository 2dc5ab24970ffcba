"""Replacing layers by path, and the adapters that stand on it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn
from jaxnet.tree import map_named, named_leaves

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


class Labelled(nn.Sequential):
    pass


def drawn(params, only=""):
    rng = np.random.default_rng(1)
    return map_named(lambda path, leaf: rng.normal(0, 0.3, leaf.shape).astype("f") if only in path else leaf, params)


def started(model):
    return drawn(jax.eval_shape(model.init, KEY, X))


def adapted_paths(params):
    return [path.removesuffix("/lora_a") for path, _ in named_leaves(params) if path.endswith("/lora_a")]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("block", nn.Sequential(block=jnp.sin, head=nn.Dense(2))),
        ("*/b", nn.Sequential(block=nn.Remat(nn.Residual(a=nn.Dense(4), b=jnp.sin)), head=nn.Dense(2))),
        ("!block/a", nn.Sequential(block=nn.Remat(nn.Residual(a=nn.Dense(4), b=jnp.sin)), head=jnp.sin)),
    ],
)
def test_the_outermost_matches_are_replaced(where, expected):
    model = nn.Sequential(block=nn.Remat(nn.Residual(a=nn.Dense(4), b=nn.Dense(4))), head=nn.Dense(2))
    assert nn.replace(model, where, lambda _: jnp.sin) == expected != model


def test_an_adapter_adds_its_product():
    base = nn.Sequential(it=nn.Dense(5))
    model, params = nn.lora(base, started(base), KEY, rank=2)
    assert np.any(params["it"]["lora_a"]) and not np.any(params["it"]["lora_b"])
    own = (params := drawn(params))["it"]
    expected = X @ own["kernel"] + own["bias"] + X @ own["lora_a"] @ own["lora_b"]
    np.testing.assert_allclose(jax.jit(model.apply)(params, X), expected, atol=1e-5)
    with pytest.raises(ValueError, match="it/lora_a is in the params"):
        base.apply(params, X)
    with pytest.raises(ValueError, match="it/lora_a is in the params"):
        nn.merge_lora(base, params)


def test_merging_gives_the_first_model_back_with_the_same_outputs():
    block = nn.Remat(nn.Residual(attend=nn.Attention(2, kv_heads=1), mlp=nn.GatedMLP(2)))
    base = nn.Tied(Labelled(blocks=nn.Repeat(block, 2), one=nn.Dense(4), two=nn.Dense(4)), {"two": "one"})
    object.__setattr__(base, "labels", ("no", "yes"))
    first = started(base)
    model, params = nn.lora(base, first, KEY, rank=2, where=["*/value", "*/down", "one", "two"])
    assert (type(model), model.labels) == (Labelled, ("no", "yes")) and not adapted_paths(first)
    assert adapted_paths(params) == ["blocks/attend/value", "blocks/mlp/down", "one"]
    assert jax.tree.map(np.shape, params) == jax.tree.map(np.shape, started(model))
    merged, weights = nn.merge_lora(model, params := drawn(params, "lora_"))
    assert merged == base != model and jax.tree.structure(weights) == jax.tree.structure(first)
    x = nn.Padded(X, np.array([[1, 1, 0], [0, 1, 1]]))
    np.testing.assert_allclose(*jax.jit(lambda: (merged.apply(weights, x), model.apply(params, x)))(), atol=1e-5)


@pytest.mark.parametrize(
    ("tied", "where", "message"),
    [
        ({"two": "one"}, "two", "two is tied to one"),
        ({"two/kernel": "one/kernel"}, "*", "two/kernel is tied to one/kernel"),
        ({}, "norm", "matches no Dense"),
        ({}, "three", "matches nothing"),
    ],
)
def test_adapters_that_cannot_be_are_refused(tied, where, message):
    model = nn.Tied(nn.Sequential(one=nn.Dense(4), norm=nn.RMSNorm(), two=nn.Dense(4)), tied)
    with pytest.raises(ValueError, match=message):
        nn.lora(model, started(model), KEY, where=where)


@pytest.mark.slow
def test_float32_adapters_and_a_head_train_on_bfloat16_weights_and_are_saved_alone(tmp_path):
    base = nn.Sequential(body=nn.Dense(4), head=nn.Dense(1))
    first = started(base)
    first["body"] = optax.tree.cast(first["body"], jnp.bfloat16)
    model, params = nn.lora(base, first, KEY, rank=2, where="!head")
    objective, trained = jn.supervised(model, jn.losses.squared_error), ["*/lora_*", "head"]
    options = {"freeze": ["!*/lora_*", "!head"], "steps": 2, "progress": False}
    tuned = jn.fit(objective, params, optax.adam(0.1), [(X, X[..., :1])], **options)[0].params
    moved = [path for path, flag in named_leaves(jax.tree.map(np.array_equal, params, tuned)) if not flag]
    assert moved == ["body/lora_a", "body/lora_b", "head/bias", "head/kernel"]
    assert [str(tuned["body"][name].dtype) for name in ("kernel", "lora_b")] == ["bfloat16", "float32"]

    jn.save(tmp_path / "adapters", jn.tree.pick(tuned, trained))
    assert [path for path, _ in named_leaves(jn.load(tmp_path / "adapters"))] == moved
    jax.tree.map(np.testing.assert_array_equal, jn.restore(tmp_path / "adapters", params, only=trained), tuned)
    with pytest.raises(ValueError, match="body has an adapter already"):
        nn.lora(model, tuned, KEY)


def test_alpha_scales_the_adapter_and_its_merge():
    x, kernel, a, b = np.random.default_rng(0).normal(size=(4, 2, 2)).astype(np.float32)
    model, _ = nn.lora(
        nn.Sequential(own=nn.Dense(2, False)), {"own": {"kernel": kernel}}, jax.random.key(0), 2, alpha=6
    )
    params = {"own": {"kernel": kernel, "lora_a": a, "lora_b": b}}
    np.testing.assert_allclose(model.apply(params, x), x @ (kernel + 3 * a @ b), rtol=1e-5)
    np.testing.assert_allclose(nn.merge_lora(model, params)[1]["own"]["kernel"], kernel + 3 * a @ b, rtol=1e-5)
