import collections
import errno
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet import nn
from jaxnet.checkpoints.folder import _FORMAT

fit = partial(jn.fit, progress=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize("make", [lambda b: b, lambda b: list(b.epoch(0))], ids=["dataset", "list"])
def test_resuming_from_any_step_is_bit_identical(toy, same, tmp_path, make):
    batches = make(toy.batches)
    run = partial(fit, toy.objective, toy.params, optax.adam(0.01), batches, epochs=2, validation=toy.even)
    expected = run()
    same(run(checkpoint=jn.Checkpoints(tmp_path, every_seconds=0, keep=99)), expected)
    for step in (7, 4, 2):
        for path in tmp_path.glob("step-*"):
            if int(path.stem[5:]) > step:
                path.unlink()
        assert jn.load(jn.Checkpoints(tmp_path).latest())["step"] == step
        same(run(checkpoint=jn.Checkpoints(tmp_path, keep=99)), expected)


def test_more_epochs_train_the_rest_and_fewer_are_refused(toy, same, tmp_path):
    run, steps = partial(fit, toy.loss, toy.w, optax.adam(0.05), toy.batches), []
    run(epochs=2, checkpoint=tmp_path)
    for _ in range(2):
        same(run(epochs=4, checkpoint=tmp_path, callbacks=[lambda _, r: steps.append(r["step"])]), run(epochs=4))
    assert steps == [12, 16]
    with pytest.raises(ValueError, match="went further than asked"):
        run(epochs=3, checkpoint=tmp_path)


def test_loop_resumes_any_state(toy, same, tmp_path):
    def step(state, batch):
        key, noise = jax.random.split(state["key"])
        return {"key": key, "sum": state["sum"] * 0.9 + jax.random.normal(noise) * batch[0].sum()}, {}

    run = partial(jn.loop, step, {"key": jax.random.key(0), "sum": 0.0}, toy.even, progress=False)
    run(steps=4, checkpoint=tmp_path)
    same(run(steps=8, checkpoint=tmp_path)[0], run(steps=8)[0])


def test_the_last_few_and_the_best_are_kept(tmp_path):
    def loss(w, batch):
        return jnp.where(batch[0] == 0, -w, (w - 3) ** 2)

    saved = jn.Checkpoints(tmp_path, every_seconds=0, keep=2)
    state, _ = fit(loss, 0.0, optax.sgd(1.0), [np.zeros(1)], epochs=9, validation=[np.ones(1)], checkpoint=saved)
    assert sorted(contents(tmp_path)) == [
        f"{n}.safetensors" for n in ("best-000000003", "step-000000008", "step-000000009")
    ]
    assert jn.load(saved.best(), like=state).params == 3


WEIGHTS = np.ones(3, np.float32)


def arguments(toy, rate=0.25, width=4, weights=WEIGHTS, key=0):
    model = nn.Sequential(nn.Dense(width), nn.Dropout(rate), nn.Dense(3))
    return {
        "objective": jn.supervised(model, partial(jn.losses.cross_entropy, class_weights=weights)),
        "start": model.init(jax.random.key(key), toy.x),
        "optimizer": optax.adam(optax.piecewise_constant_schedule(0.01, {1000: 0.1})),
        "batches": toy.even,
    }


def one_value_changed(toy):
    x = toy.x.copy()
    x[47, 3] += 1
    return jn.Dataset.from_arrays((x, toy.y)).take(48).shuffle(seed=1).batch(16)


@pytest.fixture(scope="module")
def finished(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(**arguments(toy), checkpoint=folder)
    return folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: arguments(t, width=5), "model"),
        (lambda t: arguments(t, rate=0.5), "objective or model"),
        (lambda t: arguments(t, weights=WEIGHTS * [1, 1, 2]), "objective or model"),
        (lambda t: arguments(t, key=1), "starting point"),
        (lambda t: {"freeze": "dense_0"}, "objective or model"),
        (lambda t: {"optimizer": optax.sgd(0.01)}, "optimiser"),
        (lambda t: {"optimizer": optax.adam(optax.piecewise_constant_schedule(0.01, {2000: 0.1}))}, "optimiser"),
        (lambda t: {"seed": 1}, "seed"),
        (lambda t: {"batches": t.data.take(48).shuffle(seed=2).batch(16)}, "data"),
        (lambda t: {"batches": one_value_changed(t)}, "data"),
        (lambda t: {"validation": t.even}, "validation data"),
    ],
)
@pytest.mark.slow
def test_a_different_run_is_refused_and_left_alone(toy, finished, change, named):
    before = contents(finished)
    with pytest.raises(ValueError, match=f"different run: its {named} is"):
        fit(**arguments(toy) | change(toy), epochs=2, checkpoint=finished)
    assert contents(finished) == before


def test_given_settings_stand_in_for_the_programs(toy, tmp_path):
    def run(epochs, **settings):
        optimizer = optax.sgd(optax.cosine_decay_schedule(0.1, 3 * epochs))
        return fit(
            toy.loss, toy.w, optimizer, toy.even, epochs=epochs, checkpoint=jn.Checkpoints(tmp_path, identity=settings)
        )

    assert run(1, optimiser=0.1)[1]["loss"] == run(2, optimiser=0.1)[1]["loss"][:1]
    with pytest.raises(ValueError, match="its setting optimiser is"):
        run(3, optimiser=0.2)


@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: jn.iterate_batches(x, y, 25, seed=0),
        lambda x, y: collections.deque([(x, y)]),
        lambda x, y: jn.Dataset.from_arrays((x, y)).batch(25).map(lambda x, y: (x, y)),
    ],
    ids=["iterator", "loader", "mapped"],
)
def test_a_stream_of_other_data_is_refused(toy, tmp_path, make):
    run = partial(fit, toy.loss, toy.w, optax.sgd(0.1), checkpoint=tmp_path)
    run(make(toy.x, toy.y))
    with pytest.raises(ValueError, match="its data is"):
        run(make(toy.x, np.where(np.arange(50) < 25, toy.y, 0)))


def test_a_folder_does_not_change_what_a_generator_yields(toy, same, tmp_path):
    def run(folder):
        rng = np.random.default_rng(0)
        noisy = jn.Dataset.from_generator(lambda: [(toy.x + rng.normal(), toy.y)])
        return fit(toy.loss, toy.w, optax.sgd(0.1), noisy, epochs=2, checkpoint=folder)

    same(run(tmp_path), run(None))


def test_a_run_goes_on_after_its_best_file_is_taken_away(toy, tmp_path):
    run = partial(fit, toy.loss, toy.w, optax.sgd(0.1), toy.even, checkpoint=tmp_path)
    run()
    jn.Checkpoints(tmp_path).best().unlink()
    assert run(epochs=2)[0].step == 6


def toward(w, x):
    return ((w - x) ** 2).mean()


NUMBERS = jn.Dataset.from_arrays(np.arange(6, dtype=np.float32)).shuffle(seed=0).batch(2)


def test_a_run_goes_on_from_a_lone_best_file(same, tmp_path):
    def step(w, x):
        return 0.9 * w + x.sum(), {"loss": jnp.abs(w - 5)}

    run = partial(jn.loop, step, 0.0, NUMBERS, every=1, progress=False)
    run(steps=5, checkpoint=tmp_path)
    jn.Checkpoints(tmp_path).latest().unlink()
    ((name, content),) = contents(tmp_path).items()
    assert int(name[5:14]) in (1, 2, 4)  # within a pass
    reported = []
    same(run(steps=7, checkpoint=tmp_path, callbacks=[lambda _, r: reported.append(r["step"])]), run(steps=7))
    assert reported[0] == int(name[5:14]) + 1 and contents(tmp_path)[name] == content


def test_a_best_file_stays_until_the_run_is_that_far_again(tmp_path):
    run = partial(fit, toward, 9.0, optax.sgd(0.01), NUMBERS, checkpoint=tmp_path)
    run(epochs=1)
    run(epochs=4)
    jn.Checkpoints(tmp_path).latest().unlink()
    run(epochs=2)
    assert "best-000000012.safetensors" in contents(tmp_path)
    run(epochs=5)
    assert "best-000000012.safetensors" not in contents(tmp_path)


def test_a_lone_best_file_in_format_1_is_left_alone(tmp_path):
    shutil.copy(Path(__file__).parent / "fixtures/run-format-1/best-000000005.safetensors", tmp_path)
    with pytest.raises(ValueError, match="no step-N file beside it"):
        stored_run(tmp_path, 8)
    assert list(contents(tmp_path)) == ["best-000000005.safetensors"]


def test_any_error_while_saving_has_the_state(tmp_path):
    def step(w, x):
        return w + 1, {}

    with pytest.MonkeyPatch.context() as broken, pytest.raises(MemoryError) as caught:
        broken.setattr("jaxnet.checkpoints.tensors.pieces", Mock(side_effect=MemoryError))
        jn.loop(step, 0.0, NUMBERS, checkpoint=tmp_path, progress=False)
    assert caught.value.state == 3


def test_a_run_that_was_more_patient_or_judged_at_other_steps_is_refused(tmp_path):
    def run(patience, every=None):
        options = {"epochs": 9, "every": every, "early_stopping": jn.EarlyStopping(patience, "loss")}
        return fit(toward, 9.0, optax.sgd(1.1), NUMBERS, checkpoint=tmp_path, **options)[1]["step"]

    assert run(1) == run(1) == [3, 6] and run(2) == [3, 6, 9]
    with pytest.raises(ValueError, match="went further than asked"):
        run(1)
    with pytest.raises(ValueError, match="its early stopping is"):
        run(2, every=3)


def test_a_stream_with_randomness_of_its_own_still_resumes(toy, tmp_path):
    noisy = toy.even.map(lambda x, y: (x + np.random.default_rng().normal(size=x.shape), y))
    first = fit(toy.loss, toy.w, optax.sgd(0.1), noisy, checkpoint=tmp_path)[1]
    assert fit(toy.loss, toy.w, optax.sgd(0.1), noisy, epochs=2, checkpoint=tmp_path)[1]["loss"][:1] == first["loss"]


def test_a_folder_that_a_live_run_holds_is_refused(toy, tmp_path):
    run = partial(fit, toy.loss, toy.w, optax.sgd(0.1), toy.even, checkpoint=tmp_path)
    with pytest.raises(OSError, match="Another live run holds"):
        run(callbacks=[lambda *_: run()])
    assert run()[0].step == 3


def test_damage_falls_back_to_an_older_checkpoint_but_never_to_the_start(toy, same, tmp_path):
    run = partial(fit, toy.loss, toy.w, optax.sgd(0.1), toy.even, checkpoint=jn.Checkpoints(tmp_path, 0))
    expected, newest = run(), tmp_path / "step-000000003.safetensors"
    newest.write_bytes(newest.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="step-000000003.* Going on from step-000000002"):
        same(run(), expected)
    for path in tmp_path.glob("step-*"):
        path.write_bytes(b"")
    with pytest.raises(ValueError, match="No checkpoint in .* is whole"):
        run()


def test_a_newer_format_is_refused(toy, tmp_path, monkeypatch):
    run = partial(fit, toy.loss, toy.w, optax.sgd(0.1), toy.even, checkpoint=tmp_path)
    with monkeypatch.context() as newer:
        newer.setattr("jaxnet.checkpoints.folder._FORMAT", _FORMAT + 1)
        run()
    with pytest.raises(ValueError, match=f"run format {_FORMAT + 1}.*Upgrade"):
        run()


def test_a_full_disk_leaves_the_last_checkpoint_and_the_state(toy, same, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = partial(fit, toy.loss, toy.w, optax.sgd(0.1), toy.even)
    run(checkpoint=tmp_path)
    before = contents(tmp_path)
    with monkeypatch.context() as full, pytest.raises(OSError, match="No space") as caught:
        full.setattr("os.fsync", no_space)
        run(epochs=2, checkpoint=tmp_path)
    assert contents(tmp_path) == before
    same(caught.value.state, run(epochs=2, checkpoint=tmp_path)[0])


def stored_run(folder, steps):
    """The call that wrote the fixtures, with five steps."""
    batches = jn.Dataset.from_arrays(np.arange(8, dtype=np.float32)).shuffle(seed=0).batch(2)
    optimizer = optax.sgd(0.1, momentum=0.5)
    return fit(lambda p, x: ((p["w"] - x) ** 2).mean(), {"w": 0.0}, optimizer, batches, steps=steps, checkpoint=folder)


@pytest.mark.parametrize("version", range(1, _FORMAT + 1))
def test_a_stored_folder_of_each_format_resumes(same, tmp_path, version):
    shutil.copytree(Path(__file__).parent / "fixtures" / f"run-format-{version}", tmp_path / "run")
    state, history = stored_run(tmp_path / "run", 8)
    assert history["step"] == [4, 5, 8]
    same(state, stored_run(None, 8)[0], 1e-6)


def test_the_best_is_judged_by_any_column_without_stopping(tmp_path):
    def step(w, x):
        return w + 1, {"loss": -w, "score": -jnp.abs(w - 2)}

    run = partial(jn.loop, step, 0.0, NUMBERS, steps=9, every=1, progress=False)
    folder = jn.Checkpoints(tmp_path, monitor="score", mode="max")
    assert run(checkpoint=folder)[0] == 9 and jn.load(folder.best()) == 3
    with pytest.raises(ValueError, match="its monitor is"):
        run(checkpoint=tmp_path)
    with pytest.raises(ValueError, match="one best state"):
        run(checkpoint=folder, early_stopping=jn.EarlyStopping(monitor="loss"))
    with pytest.raises(ValueError, match="lower or a higher score"):
        jn.Checkpoints(tmp_path, monitor="score")
