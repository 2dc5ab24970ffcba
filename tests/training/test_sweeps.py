"""A sweep's runs against single calls of `fit`."""

import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn
from jaxnet.training.sweeps import sites, sweeping
from jaxnet.training.sweeps.groups import GroupTrainer

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4)).astype(np.float32)
Y = (X[:, 0] + rng.normal(size=60) > 0).astype(np.int32)
BATCHES = jn.Dataset.from_arrays((X[:40], Y[:40])).shuffle(seed=0).batch(10)
HELD = jn.Dataset.from_arrays((X[40:], Y[40:])).batch(10)


def classifier(key, rate, width=8):
    model = nn.Sequential(nn.Dense(width), jax.nn.relu, nn.Dropout(0.1), nn.Dense(2))
    objective = jn.supervised(model, jn.losses.cross_entropy, {"accuracy": jn.metrics.accuracy})
    return objective, model.init(key, X), optax.adam(rate)


def regression(key, rate, decay=0.0):
    def loss(w, batch):
        return ((batch[0] @ w - batch[1]) ** 2).mean() + decay * (w**2).sum()

    return loss, jax.random.normal(key, (4,)), optax.sgd(rate)


def sweep(*args, **options):
    return jn.sweep(*args, progress=False, **options)


def assert_same(run, state, history):
    assert list(run.history) == list(history)
    for name, values in history.items():
        np.testing.assert_allclose(run.history[name], values, rtol=2e-4, atol=1e-6, err_msg=name)
    assert jax.tree.structure(run.state) == jax.tree.structure(state)
    np.testing.assert_array_equal(*(jax.random.key_data(each.key) for each in (run.state, state)))
    for ours, theirs in zip(*(jax.tree.leaves(each.replace(key=None)) for each in (run.state, state)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)


def assert_like_fit(runs, build, batches=BATCHES, **options):
    for run in runs:
        built = build(jax.random.key(run.seed), **run.settings)
        try:
            assert_same(run, *jn.fit(*built, batches, seed=run.seed, progress=False, **options))
            assert run.diverged is None
        except jn.Diverged as error:
            assert_same(run, error.state, error.history)
            assert run.diverged == str(error)


@pytest.mark.slow
def test_each_run_stops_early_at_its_own_best_state():
    options = {"epochs": 12, "validation": HELD, "early_stopping": jn.EarlyStopping(2)}
    runs = sweep(classifier, BATCHES, {"rate": [0.003, 0.2]}, seeds=3, **options)
    assert [(run.settings["rate"], run.seed) for run in runs] == [(r, s) for r in (0.003, 0.2) for s in range(3)]
    assert len({len(run.history["step"]) for run in runs}) > 2
    assert_like_fit(runs, classifier, **options)
    assert runs.best().scores["val_loss"] == min(min(run.history["val_loss"]) for run in runs)

    model = runs[0].objective.model
    each = [jax.nn.softmax(model.apply(run.state.params, X)) for run in runs.top(3)]
    np.testing.assert_allclose(runs.top(3).predict(X, jax.nn.softmax), np.mean(each, 0), atol=1e-6)
    shuffled = jn.Dataset.from_arrays(X).shuffle(seed=0).batch(60)
    found = runs.top(3).predict(shuffled, jax.nn.softmax)
    np.testing.assert_allclose(np.sort(found, 0), np.sort(np.mean(each, 0), 0), atol=1e-6)


def test_a_run_that_diverges_is_marked_and_the_others_go_on():
    runs = sweep(regression, BATCHES, {"rate": [1e3, 0.1, 0.01, 0.02, 0.1]}, epochs=4)
    assert [bool(run.diverged) for run in runs] == [True, False, False, False, False]
    assert_like_fit(runs[:2], regression, epochs=4)
    assert runs.best().settings == {"rate": 0.1}
    assert [(row["runs"], row["diverged"]) for row in runs.table()] == [(1, 1), (1, 0), (1, 0), (1, 0)]


@pytest.mark.slow
def test_a_run_that_never_had_a_best_keeps_its_last_state(monkeypatch):
    def build(key, shift):
        metrics = {"root": lambda outputs, y: jax.numpy.sqrt(jn.losses.cross_entropy(outputs, y) + shift)}
        model = nn.Dense(2)
        return jn.supervised(model, jn.losses.cross_entropy, metrics), model.init(key, X), optax.sgd(0.1)

    monkeypatch.setattr(sites, "usable_cores", lambda: 1)  # for one group
    options = {"epochs": 4, "early_stopping": jn.EarlyStopping(2, "root", "min")}
    runs = sweep(build, BATCHES, {"shift": [-100.0, 1.0]}, **options)
    assert [len(run.history["step"]) for run in runs] == [2, 4]
    assert_like_fit(runs, build, **options)


@pytest.mark.slow
def test_the_best_run_goes_by_a_named_validation_set_and_votes_are_averaged():
    opposite = [(X, -Y)]
    runs = sweep(
        lambda key, rate: (regression(key, rate)[0], np.zeros(4, "f4"), optax.sgd(rate)),
        BATCHES,
        {"rate": [0.1, 0.001]},
        epochs=3,
        validation={"opposite": opposite, "same": HELD},
    )
    assert runs.best("loss") is runs[0] and runs.best() is runs[1]
    votes = runs.predict(X, lambda outputs: outputs > 0, model=lambda w, x: x @ w)
    np.testing.assert_array_equal(votes, np.mean([X @ run.state.params > 0 for run in runs], 0))


@pytest.fixture
def groups(monkeypatch):
    """Collects each group that is trained."""
    found, train = [], sweeping._Sweep.train

    def spy(self, progress, group, site):
        found.append(group)
        train(self, progress, group, site)

    monkeypatch.setattr(sweeping._Sweep, "train", spy)
    return found


def by_type(key, rate):
    return regression(key, rate if isinstance(rate, float) else 0.0)


def scheduled(key, rate, b1):
    return *regression(key, rate)[:2], optax.adam(optax.cosine_decay_schedule(rate, 3), b1)


def by_exact_type(key, rate):
    return regression(key, rate if type(rate) is float else 0.0)


def by_branch(key, rate, decay):
    return regression(key, rate if decay else math.sqrt(rate) / 10, decay)


def by_sign(key, rate, decay):
    return regression(key, rate, decay if isinstance(decay, float) and decay > 0 else 0.0)


def near_one(key, rate):
    return regression(key, 5e4 * (1 - rate))


def by_value(key, rate, decay):
    return regression(key, rate, math.log1p(decay))


def by_seed(key, rate):
    return regression(jax.random.key(int(jax.random.randint(key, (), 0, 1000))), rate)


def closing_over_the_key(key, rate):
    loss, params, optimizer = regression(key, rate)
    return lambda w, batch: loss(w, batch) + ((w - params) ** 2).sum(), params, optimizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "grid", "programs"),
    [
        (regression, {"rate": np.array([0.01, 0.1]), "decay": [0.0, 0.5]}, 1),
        (closing_over_the_key, {"rate": [0.01, 0.1]}, 1),
        (by_type, {"rate": [0.01, 0.1]}, 2),
        (scheduled, {"rate": [0.01, 0.1], "b1": [0.9, 0.95]}, 1),
        (by_exact_type, {"rate": [0.01, 0.1]}, 2),
        (by_branch, {"rate": [0.01, 0.1], "decay": [0.5, 0.0]}, 3),
        (by_sign, [{"rate": 0.1, "decay": 0.0}, {"rate": 0.0, "decay": 0.5}], 2),
        (near_one, {"rate": [0.9999999, 0.999999]}, 2),
        (by_value, {"rate": [0.01, 0.1], "decay": [0.1, 0.5]}, 2),
        (by_seed, {"rate": [0.01, 0.1]}, 2),
    ],
)
def test_floats_and_seeds_share_a_program_unless_the_code_needs_them_plain(groups, build, grid, programs):
    runs = sweep(build, BATCHES, grid, seeds=[3, 5])
    assert len({group.recipe for group in groups}) == programs
    assert_like_fit([runs[0], runs[-1]], build)


@pytest.mark.slow
def test_every_kind_of_metric_is_kept_apart_by_run():
    def build(key, rate):
        model = nn.Sequential(nn.Dense(4), nn.BatchNorm(), head=nn.Dense(2))

        def losses(outputs, y):
            return {"fit": (jn.losses.cross_entropy(outputs, y), 1.0 + y), "size": (outputs**2).mean(-1)}

        objective = jn.supervised(model, losses, {"f1": jn.metrics.f1, "auc": jn.metrics.auc})
        optimizer = optax.apply_if_finite(optax.inject_hyperparams(optax.sgd)(rate), 5)
        return objective, model.init(key, X), optimizer

    x = np.where(np.arange(40)[:, None] == 17, np.nan, X[:40])
    batches = [(x[at : at + 10], Y[at : at + 10]) for at in range(0, 40, 10)]
    options = {"steps": 7, "every": 3, "validation": {"a": HELD, "b": BATCHES}, "freeze": "head/bias"}
    runs = sweep(build, batches, {"rate": [0.1, 0.2, 0.3, 0.4]}, **options)
    assert_like_fit(runs[1:2], build, batches, **options)


@pytest.mark.slow
def test_a_checkpoint_trains_only_what_is_missing(tmp_path, monkeypatch):
    options = {"validation": HELD, "early_stopping": jn.EarlyStopping(2), "checkpoint": tmp_path / "cut"}
    grid, taken, took = {"rate": [1e3, 0.01, 0.02, 0.4]}, [], GroupTrainer._took

    def counting(self, steps, *rest):
        if len(taken) == cut_at:
            taken.append(0)
            raise KeyboardInterrupt
        taken.append(steps)
        took(self, steps, *rest)

    monkeypatch.setattr(GroupTrainer, "_took", counting)
    cut_at = 7
    with pytest.raises(jn.Interrupted):
        sweep(regression, BATCHES, grid, epochs=5, **options)
    resumed = sweep(regression, BATCHES, grid, epochs=8, **options)
    whole = sweep(regression, BATCHES, grid, epochs=8, **options | {"checkpoint": None})
    assert resumed[0].diverged and len(resumed[3].history["step"]) < 8
    for ours, theirs in zip(resumed, whole, strict=True):
        assert (ours.history, ours.diverged) == (theirs.history, theirs.diverged)
        np.testing.assert_array_equal(ours.state.params, theirs.state.params)

    taken, cut_at = [], None
    monkeypatch.setattr(sites, "usable_cores", lambda: 1)  # Another machine would group the runs otherwise.
    more = sweep(regression, BATCHES, {"rate": [0.015, 0.02, 0.01, 0.02]}, epochs=8, **options)
    assert sum(taken) == 8 * len(BATCHES)
    assert [run.history for run in more[1:]] == [whole[at].history for at in (2, 1, 2)]

    with pytest.raises(ValueError, match="different run"):
        sweep(partial(regression, decay=0.1), BATCHES, grid, epochs=8, **options)
    with pytest.raises(ValueError, match="build has changed"):
        sweep(by_type, BATCHES, grid, epochs=8, **options)
    with pytest.raises(ValueError, match="early stopping differs"):
        sweep(regression, BATCHES, grid, epochs=8, **options | {"early_stopping": jn.EarlyStopping(3)})


def test_folds_hold_each_example_out_once():
    pairs = jn.Dataset.range(23).shuffle(seed=1).batch(4, drop_remainder=True).folds(3)
    held = [np.concatenate(list(fold)).tolist() for _, fold in pairs]
    assert sorted(row for fold in held for row in fold) == list(range(23)) and sorted(map(len, held)) == [7, 8, 8]
    for (rest, _), own in zip(pairs, held, strict=True):
        epochs = [np.concatenate(list(rest.epoch(number))).tolist() for number in range(3)]
        assert epochs[1] != epochs[2] and not set(own) & set().union(*epochs)


@pytest.mark.slow
def test_cross_validation_ranks_and_tabulates_by_the_mean_over_folds():
    runs = sweep(regression, BATCHES, [{"rate": 0.001}, {"rate": 0.1}], folds=4, epochs=3)
    assert [run.fold for run in runs] == [0, 1, 2, 3] * 2
    rest, held = BATCHES.folds(4)[2]
    assert_like_fit([runs[6]], regression, rest, validation=held, epochs=3)
    last = np.reshape([run.history["val_loss"][-1] for run in runs], (2, 4))
    table = pytest.importorskip("pandas").DataFrame(runs.table())
    np.testing.assert_allclose(table[["val_loss", "val_loss_std"]].T, [last.mean(1), last.std(1, ddof=1)])
    assert [row["val_loss"] for row in runs.table(each=True)] == last.ravel().tolist()
    assert {run.settings["rate"] for run in runs.top(4)} == {0.1}
    axes = jn.plot.curves(runs).axes
    assert [line.get_ydata()[-1] for line in axes[1].lines] == last.ravel().tolist()
    assert [text.get_text() for text in axes[0].get_legend().get_texts()] == ["rate=0.001", "rate=0.1"]


@pytest.mark.slow
def test_settings_of_the_calling_thread_hold():
    with jax.enable_x64():
        runs = sweep(regression, BATCHES, {"rate": [0.1, 0.2]})
        assert runs[1].state.params.dtype == np.float64
        state, _ = jn.fit(*regression(jax.random.key(0), 0.2), BATCHES, progress=False)
        np.testing.assert_allclose(runs[1].state.params, state.params, rtol=1e-12)


@pytest.mark.slow
def test_runs_are_shared_out_among_devices():
    program = """
import jax, test_sweeps as t
runs = t.sweep(t.regression, t.BATCHES, {"rate": [0.1, 0.2]}, seeds=2, validation=t.HELD, devices=jax.devices()[1:])
assert {device.id for run in runs for device in run.state.params.devices()} == {1, 2}
t.assert_like_fit(runs[::3], t.regression, validation=t.HELD)
"""
    subprocess.run(
        [sys.executable, "-c", program],
        check=True,
        cwd=Path(__file__).parent,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "3"},
    )


@pytest.mark.parametrize(
    ("batches", "settings", "options", "message"),
    [
        (BATCHES, {"rate": 0.1}, {}, r"Write 'rate': \[0.1\]"),
        (BATCHES, {"rate": []}, {}, "no runs"),
        (BATCHES, {"seed": [0, 1]}, {}, "seeds="),
        (iter(BATCHES), {"rate": [0.1]}, {}, "only one run could read"),
        (BATCHES, {"rate": [0.1]}, {"folds": 3, "validation": HELD}, "Leave out validation"),
        (BATCHES.map(lambda x, y: (x, y)), {"rate": [0.1]}, {"folds": 3}, "no map or filter"),
        (BATCHES.unbatch().repeat(2).batch(10), {"rate": [0.1]}, {"folds": 3}, "both sides"),
        (jn.Dataset.from_token_lanes(Y, 4, 2), {"rate": [0.1]}, {"folds": 3}, "order of these lanes"),
        (BATCHES, {"rate": [0.1]}, {"validation": (X, Y)}, "validation must be a Dataset"),
        (BATCHES, {"rate": [0.1]}, {"folds": 1}, "from 2 to the 40"),
        (BATCHES, {"rate": [0.1]}, {"early_stopping": jn.EarlyStopping()}, "needs validation"),
        (BATCHES, {"speed": [0.1, 0.2]}, {}, "unexpected keyword argument 'speed'"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(batches, settings, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(regression, batches, settings, **options)
