import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import dummy, metrics

import jaxnet as jn
from jaxnet.cli import scoring

pytestmark = pytest.mark.usefixtures("no_pictures", "in_haste")


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_the_scores_beside_the_main_one(tmp_path, task):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "t.npz", x=rng.normal(size=200), y=rng.random(200) < 0.2)
    data = jn.datasets.load(tmp_path / "t.npz", task=task, standardize=True)
    x, y = data.arrays["test"]
    outputs = rng.normal(size=(len(y), data.encoding.outputs))
    scores = scoring.context(data, outputs)
    if task == "regression":
        error = metrics.root_mean_squared_error(y, dummy.DummyRegressor().fit(*data.arrays["train"]).predict(x))
        expected = {"baseline_rmse": error * data.encoding.target_scale, "test_r2": metrics.r2_score(y, outputs)}
    else:
        guess = dummy.DummyClassifier().fit(*data.arrays["train"])
        margin = outputs[:, 0] if task == "binary" else outputs[:, 1] - outputs[:, 0]
        recall = metrics.recall_score(y, margin > 0, average=None)
        assert scores.pop("test_recall") == pytest.approx({"0": recall[0], "1": recall[1]})
        expected = {"baseline_loss": metrics.log_loss(y, guess.predict_proba(x))}
        expected |= {"baseline_accuracy": guess.score(x, y), "test_auc": metrics.roc_auc_score(y, margin)}
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_headerless_table_from_training_to_prediction(command):
    rows = [f"={n}+1,s{n % 10},{n / 7},{'@late' if n >= 75 else 'early'}" for n in range(100)]
    Path("t.csv").write_text("\n".join(rows))
    flags = ["t.csv", "--no-header", "--target", 4, "--drop", 1, "--model", "linear", "--out", "run"]
    out = command("train", *flags, "--split-by", 2).out
    scores = json.loads(Path("run/metrics.json").read_text())
    assert scores["test_auc"] == 1 and "test_auc 1.0000" in out and "baseline_accuracy 0." in out
    assert command("evaluate", "run", "t.csv").out.splitlines()[-3:] == out.splitlines()[-3:]
    assert "--split-by is 2, not None" in command("train", *flags, fails=True).err
    Path("new.csv").write_text("007,s1,0.5\n=1+1,s1,14\n")
    first, second = csv.DictReader(io.StringIO(command("predict", "run", "new.csv", "--id", 1, "--probabilities").out))
    assert (first["1"], first["class"], second["1"], second["class"]) == ("007", "early", "'=1+1", "'@late")
    assert float(second["probability_@late"]) == pytest.approx(float(second["probability"]), abs=1e-4)
    assert float(second["probability_@late"]) + float(second["probability_early"]) == pytest.approx(1, abs=1e-5)


def test_an_id_column_hides_no_column_of_the_output(command):
    Path("new.csv").write_text("colour,length,class\nred,1,mine\n")
    out = command("predict", Path(__file__).parent / "fixtures/run-format-1", "new.csv", "--id", "class").out
    (row,) = csv.DictReader(io.StringIO(out))
    assert (row["input_class"], row["class"]) == ("mine", "short")
