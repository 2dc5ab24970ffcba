"""Frozen leaves keep no moments, and train as if they did."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn

PARAMS = {"body": np.float32([[1, 2, 3], [4, 5, 6]]) / 4, "head": np.float32([1, -1, 2])}
BATCHES = [np.float32([[1, 2], [0, 1]]), np.float32([[-1, 1], [2, 0]])]
ADAM = optax.adamw(0.1, weight_decay=0.1)


def loss(params, x):
    return jnp.square(x @ params["body"] @ params["head"]).mean()


def fit(start, optimizer=ADAM, **options):
    return jn.fit(loss, start, optimizer, BATCHES, progress=False, **options)[0]


def agree(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.lion(0.1)), 1),
        optax.MultiSteps(optax.partition({0: ADAM}, {"body": 0, "head": 0}), 2),
    ],
)
@pytest.mark.slow
def test_the_result_is_that_of_training_the_rest_alone(optimizer):
    state, params = fit(PARAMS, optimizer, freeze="body", microbatches=2), PARAMS
    assert not [leaf for leaf in jax.tree.leaves(state.opt_state) if leaf.shape == (2, 3)]

    @jax.jit
    def step(params, opt_state, x):
        grads = jax.grad(loss)(params, x) | {"body": np.zeros((2, 3), "f")}
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return params | {"head": params["head"] + updates["head"]}, opt_state

    opt_state = jax.jit(optimizer.init)(params)
    for x in BATCHES:
        params, opt_state = step(params, opt_state, x)
    agree(state.params, params)


@pytest.mark.slow
def test_a_leaf_that_thaws_gets_its_moments():
    spare, whole = (fit(start, freeze="body") for start in (PARAMS, jn.TrainState.create(PARAMS, ADAM)))
    expected = fit(whole).params
    agree(fit(spare).params, expected)
    step = jn.make_step(loss, ADAM)
    agree(step(step(spare, BATCHES[0])[0], BATCHES[1])[0].params, expected)


@pytest.mark.slow
def test_a_step_holds_no_memory_for_frozen_leaves():
    params = {"body": np.ones((2, 3), "f"), "head": np.ones(3, "f"), "large": np.ones(100_000, "f")}
    options, optimizer = {"freeze": "!head", "microbatches": 2}, optax.chain(optax.clip_by_global_norm(1), ADAM)
    step, state = jn.make_step(loss, optimizer, **options), fit(params, optimizer, **options)
    memory = jax.jit(lambda state: step(state, BATCHES[0])[0].opt_state).lower(state).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 100_000


def test_a_run_resumes_with_or_without_those_moments(tmp_path):
    """The stored run was written by commit db1a1ea, with two epochs."""
    stored = shutil.copytree(Path(__file__).parents[1] / "released/frozen", tmp_path / "stored")
    assert fit(PARAMS, freeze="body", epochs=2, checkpoint=stored).step == 4
    fit(PARAMS, freeze="body", epochs=2, checkpoint=tmp_path / "new")
    old, new = (fit(PARAMS, freeze="body", epochs=3, checkpoint=folder) for folder in (stored, tmp_path / "new"))
    assert [state.opt_state[0].mu["body"].shape for state in (old, new)] == [(), ()]
    agree(old.params, new.params)


def test_a_state_loads_whether_or_not_its_template_has_those_moments(tmp_path):
    whole = jn.TrainState.create(PARAMS, ADAM)
    adam = whole.opt_state[0]
    spare, moved = (
        whole.replace(opt_state=(adam._replace(mu=adam.mu | body, nu=adam.nu | body), *whole.opt_state[1:]))
        for body in ({"body": np.zeros((), "f")}, {"body": PARAMS["body"]})
    )
    for saved, like, expected in ((spare, moved, np.zeros((2, 3), "f")), (moved, spare, PARAMS["body"])):
        jn.save(tmp_path / "state", {"run": saved})
        for read in (jn.load, jn.restore):
            found = read(tmp_path / "state", {"run": like})["run"].opt_state[0].nu["body"]
            np.testing.assert_array_equal(found, expected, strict=True)


OTHERS = {
    **{name: getattr(optax, name)(0.1) for name in ("adabelief", "adadelta", "adagrad", "adan", "amsgrad", "novograd")},
    "rmsprop": optax.chain(optax.rmsprop(0.1, initial_scale=2.0), optax.rmsprop(0.1, centered=True), optax.ema(0.5)),
    "rprop": optax.rprop(0.1),
    "sm3": optax.sm3(0.1),
    **{name: getattr(optax.contrib, name)(0.1) for name in ("ademamix", "dadapt_adamw", "muon", "prodigy")},
    "schedule_free": optax.contrib.schedule_free_adamw(0.1),
    "ema": jn.with_ema(ADAM, 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_optimisers_keep_nothing_for_a_frozen_leaf_and_train_the_rest_as_before(name):
    optimizer, params = OTHERS[name], PARAMS
    step = jn.make_step(loss, optimizer, freeze="body")
    state = step.init(PARAMS)
    assert not [leaf for leaf in jax.tree.leaves(state.opt_state) if leaf.shape == (2, 3)]

    @jax.jit
    def by_hand(params, opt_state, x):
        grads = jax.grad(loss)(params, x) | {"body": np.zeros((2, 3), "f")}
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return params | {"head": params["head"] + updates["head"]}, opt_state

    opt_state = jax.jit(optimizer.init)(params)
    for x in BATCHES * 2:
        (params, opt_state), (state, _) = by_hand(params, opt_state, x), step(state, x)
    agree(state.params, params)
    agree(state.weights.params["body"], PARAMS["body"])


@pytest.mark.slow
def test_a_frozen_run_is_the_same_from_params_and_from_a_fresh_state(tmp_path):
    optimizer = jn.with_ema(optax.adagrad(0.1, initial_accumulator_value=0.5))
    fresh = jn.TrainState.create(PARAMS, optimizer)
    fit(PARAMS, optimizer, freeze="body", checkpoint=tmp_path)
    state = fit(fresh, optimizer, freeze="body", epochs=2, checkpoint=tmp_path)
    assert state.step == 4 and not [leaf for leaf in jax.tree.leaves(state.opt_state) if leaf.shape == (2, 3)]
    agree(jn.ema_params(state)["body"], PARAMS["body"])
    whole = jn.load(jn.Checkpoints(tmp_path).latest(), fresh).opt_state
    agree([whole.average["body"], whole.inner[0].sum_of_squares["body"]], [PARAMS["body"], np.full((2, 3), 0.5)])


def test_moments_that_remember_training_outlast_a_freeze():
    before = fit(PARAMS)
    agree(fit(before, freeze="body").opt_state[0].mu["body"], 0.9**2 * before.opt_state[0].mu["body"])
