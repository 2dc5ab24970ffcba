import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import jaxnet as jn
from jaxnet import nn
from jaxnet.cli import ensembles, prediction, runs, training


def test_pieces_rise_between_quantiles_and_carry_a_trend_on():
    x = np.array([[9, 0.5], [9, 2.5], [9, 8], [9, -4]], np.float32)
    y = ensembles.Pieces(((1, (0.0, 1.0, 4.0)),)).apply({}, x)
    np.testing.assert_array_equal(y[:, :2], x)
    ramps = y[:, 2:] / ensembles._PIECE_HEIGHT + 0.5
    np.testing.assert_allclose(ramps, [[0.5, 0], [1, 0.5], [2, 2], [-1, -1]], atol=1e-6)
    assert ensembles.Pieces(()).apply({}, x).shape == x.shape


@pytest.mark.parametrize(("task", "width"), [("regression", 1), ("binary", 1), ("multiclass", 3)])
def test_an_ensemble_gives_the_mean_of_its_members(task, width):
    rng = np.random.default_rng(0)
    x, kernels = (rng.normal(size=shape).astype(np.float32) for shape in [(5, 2), (4, 2, width)])
    model = ensembles.Ensemble(tuple((kind, nn.Dense(width, bias=False)) for kind in "ab"), task)
    found = np.asarray(model.apply({"a": {"kernel": kernels[:2]}, "b": {"kernel": kernels[2:]}}, x))
    each = {"regression": x @ kernels, "binary": expit(x @ kernels), "multiclass": softmax(x @ kernels, axis=-1)}[task]
    found = found if task == "regression" else prediction.probabilities(found)[:, -width:]
    np.testing.assert_allclose(found, each.mean(0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ensemble", "mlp"])
def test_the_best_state_is_kept_and_a_run_goes_on(command, no_pictures, in_haste, monkeypatch, model):
    for module in (ensembles, training):
        monkeypatch.setattr(module, "MEMBERS_PER_KIND", 2)
    rng = np.random.default_rng(0)
    rows = [",".join([*map(str, rng.normal(size=20).round(3)), rng.choice(["a", "b"])]) for _ in range(600)]
    Path("noise.csv").write_text("\n".join([",".join("abcdefghijklmnopqrsty"), *rows]))
    flags = ["train", "noise.csv", "--target", "y", "--model", model, "--learning-rate", 0.01, "--out", "run"]
    out = command(*flags, "--epochs", 30).out
    scores = json.loads(Path("run/metrics.json").read_text())
    run, losses = runs.TrainedModel.open(Path("run")), scores["history"]["val_loss"]
    x, y = jn.datasets.load("noise.csv", like=run.encoding, validation=0.1).arrays["validation"]
    # An ensemble's loss is at most the mean of its members', which the history holds.
    assert log_loss(y, expit(run.model.apply(run.params, x))) <= min(losses) + 1e-4 < losses[-1] - 0.05
    assert command("evaluate", "run", "noise.csv").out.splitlines()[-3:] == out.splitlines()[-3:]
    assert len(command("predict", "run", "noise.csv").out.splitlines()) == 601
    assert "Resuming" in command(*flags, "--epochs", 32).out
    longer = json.loads(Path("run/metrics.json").read_text())
    assert longer["history"]["loss"][:-2] == scores["history"]["loss"]
    assert longer["test_loss"] == scores["test_loss"]
