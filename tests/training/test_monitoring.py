"""What a run lets its objective and its user know."""

import warnings
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn
from jaxnet.engine import blocks
from jaxnet.training import trainer

fit = partial(jn.fit, progress=False)
SGD, ONES = optax.sgd(0.25), [np.ones(2, np.float32)]


def toward(w, x):
    return ((w - x) ** 2).mean()


def test_a_loss_reads_the_step_in_training_and_in_validation():
    def loss(w, x, step):
        return w * step

    state, history = fit(loss, 1.0, SGD, ONES, epochs=3, validation=ONES)
    assert (history["loss"], history["val_loss"]) == ([0, 1, 1.5], [1, 1.5, 0.75])
    with pytest.raises(TypeError, match="reads the step number.*TrainState"):
        jn.evaluate(loss, state.params, ONES)
    assert jn.evaluate(partial(loss, step=8), state.params, ONES) == {"loss": 2}


@pytest.mark.slow
def test_an_objective_reads_the_step_through_every_wrapper(tmp_path):
    def fn(params, buffers, batch, key, train, step):
        return params["a"] * 1.0, (buffers, {"seen": step})

    objective, params = jn.augmented(jn.Objective(fn), nn.Sequential(jnp.abs)), {"a": 0.0, "b": 0.0}
    options = {"freeze": "b", "microbatches": 2, "precision": "bfloat16", "validation": ONES, "checkpoint": tmp_path}
    _, history = fit(objective, params, SGD, ONES, epochs=3, **options)
    assert (history["seen"], history["val_seen"]) == ([0, 1, 2], [1, 2, 3])


def test_an_argument_named_step_that_has_a_default_is_left_alone():
    assert jn.evaluate(lambda w, x, step=0.5: w * step, jn.TrainState.create(4.0, SGD), ONES) == {"loss": 2}


@pytest.mark.parametrize(
    ("monitor", "best"),
    [({}, 1), pytest.param({"monitor": "val_far_loss"}, 2, marks=pytest.mark.slow)],
)
def test_named_validation_sets_are_reported_apart_and_choose_the_best_checkpoint(monitor, best, tmp_path):
    sets, folder = {"near": [ONES[0] / 2], "far": [ONES[0] * 0.75]}, jn.Checkpoints(tmp_path, **monitor)
    state, history = fit(toward, 0.0, SGD, ONES, epochs=3, validation=sets, checkpoint=folder)
    assert history["val_near_loss"] == [0, 0.25**2, 0.375**2] and history["val_far_loss"] == [0.25**2, 0, 0.125**2]
    assert (state.step, jn.load(folder.best())["step"]) == (3, best)
    with pytest.raises(ValueError, match="Monitor 'val_near_loss' or 'val_far_loss'"):
        fit(toward, 0.0, SGD, ONES, validation=sets, early_stopping=jn.EarlyStopping())


def test_a_run_that_keeps_compiling_says_so_once(monkeypatch):
    monkeypatch.setattr(blocks, "_TOO_MANY_SHAPES", 2)
    with pytest.warns(UserWarning, match="compiles the program again.*padded_batch") as said:
        fit(toward, 0.0, SGD, [np.ones(length, np.float32) for length in (2, 1, 3)], epochs=2)
    assert [each.filename for each in said] == [__file__]


@pytest.mark.parametrize("slow_data", [True, False])
def test_a_run_that_waits_mostly_for_its_data_says_so_once(slow_data, monkeypatch):
    clock = [0.0]

    def ticking(blocks):
        for block in blocks:
            clock[0] += 3 if slow_data else 1
            yield block

    def report(*_):
        clock[0] += 2

    timed = trainer.Trainer._timed
    monkeypatch.setattr(trainer, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(trainer.Trainer, "_timed", lambda self, blocks: timed(self, ticking(blocks)))
    with warnings.catch_warnings(record=True, action="always") as said:
        fit(toward, 0.0, SGD, ONES, epochs=6, callbacks=[report])
    assert ["waits for its data 60%" in str(each.message) for each in said] == [True] * slow_data


def test_a_lack_of_memory_gives_the_sizes_and_the_remedies(monkeypatch):
    def exhausted(program, *_):
        program.executable.result()
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 5 bytes.")

    monkeypatch.setattr(blocks._Compiled, "run", exhausted)
    sizes = r"params 4.0 kB, optimiser state 8.0 kB, activations and gradients \d"
    with pytest.raises(MemoryError, match=f"{sizes}.*microbatches.*bfloat16.*Remat.*fsdp.*allocating 5 bytes"):
        fit(lambda w, x: toward(w, x[0]), np.zeros(1000, np.float32), optax.adam(0.1), ONES)
