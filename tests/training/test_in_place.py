"""A state that is updated in place keeps every promise that a copied one does."""

import errno
import gc
import os
import signal
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.checkpoints import writer
from jaxnet.engine import blocks
from jaxnet.training import in_place

fit = partial(jn.fit, progress=False)
SGD = optax.sgd(0.25, momentum=0.5)


@pytest.fixture(autouse=True)
def every_state_is_large(monkeypatch):
    monkeypatch.setattr(in_place, "LARGE_BYTES", 0)


def loss(params, x):
    return ((params["w"] - x.mean() * params["scale"]) ** 2).sum()


def start():
    zeros = jnp.zeros((2, 2))
    return {"w": zeros, "scale": jnp.ones(()), "unused": zeros}


def by_hand(targets):
    w = velocity = 0.0
    for target in targets:
        velocity = 2 * (w - target) + 0.5 * velocity
        w -= 0.25 * velocity
    return np.full((2, 2), w)


def batches(*targets):
    return jn.Dataset.from_arrays(np.float32(targets)).batch(1)


train = partial(fit, loss, optimizer=SGD, freeze=["scale", "unused"])


def test_the_callers_arrays_and_the_states_that_callbacks_keep_stay_whole():
    params, kept = start(), []

    def keep(state, _):
        kept.append([state.params["w"], jax.device_put(state.params["w"]), np.asarray(state.params["w"])])

    state, _ = train(params, batches=batches(1, 2, 3), every=1, callbacks=[keep])
    later, _ = train(state, batches=batches(1, 2, 3))
    np.testing.assert_array_equal(params["w"], 0)
    for steps, arrays in enumerate(kept, 1):
        np.testing.assert_allclose(arrays, [by_hand([1, 2, 3][:steps])] * 3)
    np.testing.assert_allclose([state.params["w"], later.params["w"]], [by_hand([1, 2, 3]), by_hand([1, 2, 3] * 2)])
    assert later.params["unused"].unsafe_buffer_pointer() == params["unused"].unsafe_buffer_pointer()


WAYS_TO_KEEP = {
    "leaf": lambda w: w,
    "put": jax.device_put,
    "view": np.asarray,
    "dlpack": np.from_dlpack,
    "shard": lambda w: w.addressable_shards[0].data,
    "data": lambda w: w.addressable_data(0),
}


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Elsewhere the state is always copied.")
@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_a_callback_may_keep_an_array_in_any_one_way(way):
    kept, keep = [], WAYS_TO_KEEP[way]
    train(start(), batches=batches(1, 2, 3), every=1, callbacks=[lambda s, _: kept.append(keep(s.params["w"]))])
    np.testing.assert_allclose(kept, [by_hand([1, 2, 3][:steps]) for steps in (1, 2, 3)])


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Elsewhere the state is always copied.")
def test_a_callback_that_keeps_nothing_causes_no_copy():
    places = set()

    def look(state, _):
        places.add(state.params["w"].unsafe_buffer_pointer())
        return float(state.params["w"].sum())

    train(start(), batches=batches(1, 2, 3), every=1, callbacks=[look])
    assert len(places) == 1


@pytest.mark.slow
def test_nothing_holds_the_state_once_the_caller_lets_go_of_it(tmp_path):
    gc.disable()
    try:
        state, _ = train(start(), batches=batches(1, 2), callbacks=[lambda *_: None], checkpoint=tmp_path)
        left = weakref.ref(state.params["w"])
        del state
        assert left() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_no_checkpoint_refers_to_a_best_state_that_a_failed_save_lost(tmp_path, monkeypatch):
    def full_once(_):
        monkeypatch.setattr(os, "fsync", sync)
        raise OSError(errno.ENOSPC, "No space left on device")

    folder, sync = jn.Checkpoints(tmp_path, 1e9, keep=1), os.fsync
    options = {"every": 1, "validation": batches(1), "early_stopping": jn.EarlyStopping(2), "checkpoint": folder}
    run = partial(train, start(), batches=batches(1, 1, 9, 9, 9), **options)
    run(callbacks=[lambda *_: True])
    monkeypatch.setattr(writer, "_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(os, "fsync", full_once)
    with pytest.raises(OSError, match="No space") as caught:
        run()
    assert caught.value.state.step == 4
    np.testing.assert_allclose(run()[0].params["w"], by_hand([1, 1]))


@pytest.mark.parametrize("looped", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_divergence_inside_a_stretch_leaves_the_last_good_state(looped, monkeypatch):
    monkeypatch.setattr(blocks, "suits_a_loop", lambda _: looped)
    with pytest.raises(jn.Diverged, match="step 4: the loss became nan.*row 3 of the data") as caught:
        train(start(), batches=batches(1, 2, 3, np.nan, 5))
    assert (caught.value.state.step, caught.value.state.offset) == (3, 3)
    np.testing.assert_allclose(caught.value.state.params["w"], by_hand([1, 2, 3]))


@pytest.mark.slow
def test_a_moment_that_overflows_is_refused_though_loss_and_gradient_are_finite():
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=9)  # Its best value is infinite on purpose.
    optimizer = optax.chain(optax.adam(0.5), plateau)
    with pytest.raises(jn.Diverged, match="step 3: opt_state/0/0/nu stopped being finite") as caught:
        fit(lambda w, x: (w * x).sum(), jnp.zeros(3), optimizer, batches(1, 1, 1e30, 1))
    np.testing.assert_allclose(caught.value.state.params, -1, rtol=1e-4)


@pytest.mark.slow
def test_a_batch_that_the_optimiser_skips_is_no_divergence():
    state, history = train(start(), optimizer=optax.apply_if_finite(SGD, 3), batches=batches(1, np.nan, 2, 3))
    np.testing.assert_allclose(state.params["w"], by_hand([1, 2, 3]))
    assert history["skipped"] == [0.25]


@pytest.mark.parametrize("own_handler", [False, True])
def test_ctrl_c_waits_for_the_stretch_that_has_used_up_the_state(own_handler, monkeypatch):
    def interrupted(*arguments, run=blocks.BlockRunner.run_in_place):
        result = run(*arguments)
        os.kill(os.getpid(), signal.SIGINT)
        return result

    monkeypatch.setattr(blocks.BlockRunner, "run_in_place", interrupted)
    before = signal.signal(signal.SIGINT, partial(signal.default_int_handler)) if own_handler else None
    try:
        with pytest.raises(jn.Interrupted) as caught:
            train(start(), batches=batches(1, 2, 3))
    finally:
        signal.signal(signal.SIGINT, before or signal.default_int_handler)
    np.testing.assert_allclose(caught.value.state.params["w"], by_hand([1]))


@pytest.mark.parametrize("saving", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_best_state_comes_back_from_the_disk(saving, tmp_path):
    options = {"every": 1, "validation": batches(1), "early_stopping": jn.EarlyStopping(2)}
    run = partial(train, start(), batches=batches(1, 1, 9, 9, 9), checkpoint=tmp_path if saving else None, **options)
    if saving:
        run(callbacks=[lambda _, report: report["step"] == 3])
    state, history = run(callbacks=[lambda *_: None])
    assert (state.step, state.offset, history["step"]) == (2, 2, [1, 2, 3, 4])
    np.testing.assert_allclose(state.params["w"], by_hand([1, 1]))


@pytest.mark.slow
def test_a_step_that_fails_says_that_the_state_is_lost_and_saves_nothing_of_it(tmp_path):
    def failing(params, x):
        jax.debug.callback(lambda x: 1 // int(x[0] - 3), x)
        return loss(params, x)

    with pytest.raises(Exception, match="The state was lost") as caught:
        fit(failing, start(), SGD, batches(1, 2, 3), every=1, checkpoint=jn.Checkpoints(tmp_path, identity={}))
    assert not hasattr(caught.value, "state") and jn.load(jn.Checkpoints(tmp_path).latest())["step"] <= 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_100_megabytes_of_params_peak_below_six_times_that(tmp_path):
    script = Path(__file__).parents[2] / "experiments/benchmarks/memory.py"
    for case in ("checkpoint", "resume"):
        options = ["--megabytes", "100", "--contenders", "jaxnet", "--cases", case, "--folder", tmp_path]
        peak = subprocess.check_output([sys.executable, script, *options], env=os.environ | {"JAX_PLATFORMS": "cpu"})
        assert 4 < float(peak) <= 6
