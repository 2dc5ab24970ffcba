"""What `jaxnet train` reaches on public tables by default, beside scikit-learn's untuned gradient boosting."""

import contextlib
import io
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np
from _harness import Experiment
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

import jaxnet as jn
from jaxnet.cli import main, runs

run = Experiment(__doc__, seeds=(0, 1, 2))
TABLES = [
    (run.find("tables/penguins.csv"), "--target species"),
    (run.find("tables/winequality-red.csv"), "--target quality --task regression"),
    (run.find("tables/credit.csv"), "--target default"),
    (run.find("tables/bank-additional.csv"), "--target y"),
    (run.find("tables/adult.csv.gz"), "--target class"),
    (run.find("tables/abalone.csv"), "--no-header --target 9"),
    (run.find("tables/bikeshare.csv"), "--target count --drop casual --drop registered"),
    (run.find("tables/ENB2012_data.xlsx"), "--target Y1 --drop Y2"),
]


def trained(path: Path, flags: str, seed: int) -> runs.TrainedModel:
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
            main(["train", str(path), *flags.split(), f"--seed={seed}", f"--out={folder}", *["--epochs=1"] * run.quick])
        return runs.TrainedModel.open(Path(folder))


def scores(path: Path, flags: str, seed: int) -> tuple[float, float]:
    """Return the log loss or the RMSE of both. Boosting gets the same features, and the validation rows too."""
    ours = trained(path, flags, seed)
    data = jn.datasets.load(path, like=ours.encoding, validation=runs.VALIDATION)
    x, y = data.arrays["validation" if run.validate else "test"]
    seen = [data.arrays[part] for part in ("train", "validation")[: 1 if run.validate else 2]]
    known = [np.concatenate(arrays) for arrays in zip(*seen, strict=True)]
    outputs = jn.predict(ours.model, ours.params, x).astype(np.float64)
    if data.task == "regression":
        theirs = HistGradientBoostingRegressor(random_state=seed).fit(*known).predict(x)
        return tuple(root_mean_squared_error(y, each) * data.encoding.target_scale for each in (outputs, theirs))
    odds = np.exp(np.hstack([np.zeros_like(outputs), outputs]) if data.task == "binary" else outputs)
    theirs = HistGradientBoostingClassifier(random_state=seed).fit(*known).predict_proba(x)
    return log_loss(y, odds / odds.sum(1, keepdims=True)), log_loss(y, theirs)


ratios = []
for path, flags in TABLES[: run.budget(len(TABLES))]:
    pairs = [scores(path, flags, seed) for seed in run.seeds]
    for ours, theirs in pairs:
        run.record(f"{path.name}, jaxnet", ours)
        run.record(f"{path.name}, boosting", theirs)
    ratios.append(math.prod(ours / theirs for ours, theirs in pairs) ** (1 / len(pairs)))
    run.record(f"{path.name}, ratio", ratios[-1])
run.record("geometric mean of the ratios", statistics.geometric_mean(ratios))
run.finish()
