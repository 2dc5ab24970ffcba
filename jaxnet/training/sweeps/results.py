"""What a sweep returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import jax
import numpy as np

from jaxnet.batches import as_arrays
from jaxnet.engine.state import TrainState
from jaxnet.errors import positive_int
from jaxnet.pipeline import Dataset
from jaxnet.reports.history import EarlyStopping, History, Report, one_line
from jaxnet.training.objective import Objective
from jaxnet.training.predicting import is_batches, predict
from jaxnet.training.sweeps.trials import Trial, grouped, is_float, label
from jaxnet.tree import PyTree

type Mode = Literal["min", "max"] | None


@dataclass(frozen=True, eq=False, repr=False)
class SweepRun(Trial):
    """One run of a sweep.

    Attributes:
        settings: What `build` was given.
        seed: Seeded `build`'s key and the training.
        fold: The number of the fold that it was validated on, or None.
        state: What `fit` would return: the best state under early stopping, and else the last.
        history: Its reports.
        diverged: The cause, if it diverged. `state` is then the last good one.
        objective: What it minimised, for `jn.evaluate`. If `supervised` made it, `objective.model` is the model.
    """

    state: TrainState
    history: History
    diverged: str | None
    objective: Objective

    @property
    def scores(self) -> Report:
        """The report that was made of `state`. It is empty if the run diverged."""
        if self.diverged:
            return {}
        at = self.history["step"].index(step) if (step := int(self.state.step)) in self.history["step"] else -1
        return {name: values[at] for name, values in self.history.items()}

    @property
    def label(self) -> str:
        """The settings in words."""
        return label(self.settings)

    def line(self) -> str:
        """Say how the run ended."""
        return f"{self}: {self.diverged or one_line(self.scores)}"

    def __repr__(self) -> str:
        return f"SweepRun({self.line()})"


class Runs(Sequence[SweepRun]):
    """The runs of a sweep, in the order of settings, seeds and folds. Make one from any list of runs."""

    def __init__(self, runs: Sequence[SweepRun], early_stopping: EarlyStopping | None = None) -> None:
        self._runs, self._early_stopping = list(runs), early_stopping

    @overload
    def __getitem__(self, index: int) -> SweepRun: ...

    @overload
    def __getitem__(self, index: slice) -> "Runs": ...

    def __getitem__(self, index: int | slice) -> "SweepRun | Runs":
        return Runs(self._runs[index], self._early_stopping) if isinstance(index, slice) else self._runs[index]

    def __len__(self) -> int:
        return len(self._runs)

    def __repr__(self) -> str:
        broken = sum(bool(run.diverged) for run in self)
        return f"Runs({len(self)} of {len(self.by_setting())} settings" + (f", {broken} diverged)" if broken else ")")

    def _sound(self) -> list[SweepRun]:
        if not (sound := [run for run in self if not run.diverged]):
            raise ValueError(f"Every run diverged. {self[0].diverged}" if self else "There are no runs.")
        return sound

    def by_setting(self) -> list["Runs"]:
        """Return the seeds and folds of each setting."""
        return [Runs(runs, self._early_stopping) for runs in self._alike("seed")]

    def _alike(self, *but_for: str) -> list[list[SweepRun]]:
        # A setting that was drawn twice is one run, and must not count as two that agree.
        return grouped(dict.fromkeys(self), lambda run: run.but_for(but_for))

    def best(self, by: str | None = None, mode: Mode = None) -> SweepRun:
        """Return the first of `top`."""
        return self.top(1, by, mode)[0]

    def top(self, count: int, by: str | None = None, mode: Mode = None) -> "Runs":
        """Return up to `count` runs that did not diverge, the best first.

        `by` names a column of the history: by default what early stopping monitored, else the first validation set's
        loss, else `loss`. `mode` is as for `EarlyStopping`. Some folds are easier, so folds are ranked by their mean.
        """
        sound = self._sound()
        held = (name for name in sound[0].history if name.startswith("val_") and name.endswith("_loss"))
        judge = self._early_stopping or EarlyStopping(monitor=next(held, "loss"))
        if by not in (None, judge.monitor) or mode:
            judge = EarlyStopping(monitor=by or judge.monitor, mode=mode)
        if lacking := [run for run in sound if judge.monitor not in run.history]:
            raise ValueError(f"The runs have no {judge.monitor!r}. They have {', '.join(lacking[0].history)}.")
        ranked = []
        for folds in self._alike():
            scores = [math.nan if run.diverged else judge.badness(run.scores) for run in folds]
            if not math.isnan(mean := sum(scores) / len(scores)):
                ranked += [(mean, score, run) for score, run in zip(scores, folds, strict=True)]
        if not ranked:
            raise ValueError(f"No setting has a {judge.monitor} that is a number in every fold.")
        ranked.sort(key=lambda entry: entry[:2])
        return Runs([run for *_, run in ranked[: positive_int("count", count)]], self._early_stopping)

    def table(self, *, each: bool = False) -> list[dict[str, Any]]:
        """Return rows for `pandas.DataFrame`: one per setting, or with `each` one per run.

        A setting's row counts its `runs` and those that `diverged`. It has the mean of each of the others' `scores`,
        and under `val_loss_std` and so on their standard deviation.
        """
        if each:
            return [
                _row(run, {"seed": run.seed, "fold": run.fold, **run.scores, "diverged": run.diverged}) for run in self
            ]
        rows = []
        for runs in self.by_setting():
            scores = History.of([run.scores for run in runs if not run.diverged])
            row: dict[str, Any] = {"runs": len(runs), "diverged": sum(bool(run.diverged) for run in runs)}
            for name, values in scores.items():
                if is_float(values[0]):
                    spread = np.std(values, ddof=1) if len(values) > 1 else math.nan
                    row |= {name: float(np.mean(values)), f"{name}_std": float(spread)}
            rows.append(_row(runs[0], row))
        return rows

    def predict(
        self, x: PyTree, through: Callable[[Any], Any] | None = None, *, model: Any = None, **options: Any
    ) -> PyTree:
        """Return the mean of the outputs of the runs that did not diverge.

        Args:
            x: As for `jn.predict`, which also takes the `options`.
            through: Applied to each run's outputs first. `jax.nn.softmax` gives a mean of probabilities.
            model: A layer or `model(params, x)`, if the objective is not one that `supervised` made.
        """
        sound = self._sound()
        if model is None and any(run.objective.model is None for run in sound):
            raise ValueError("Only jn.supervised tells a sweep its model. Pass model=, a layer or model(params, x).")
        total, inputs = None, _in_one_order(x)
        for run in sound:
            outputs = predict(run.objective.model if model is None else model, run.state, inputs, **options)
            # Booleans would not add up, and narrow floats only roughly.
            outputs = jax.tree.map(lambda x: np.asarray(x) * np.float32(1), through(outputs) if through else outputs)
            total = outputs if total is None else jax.tree.map(np.add, total, outputs)
        return jax.tree.map(lambda leaf: leaf / len(sound), total)


def _in_one_order(x: PyTree) -> PyTree:
    """A shuffled set or a loader would give each run its rows in another order."""
    if isinstance(x, Dataset):
        return x.cache() if x.source is None else x.epoch(0)
    return [jax.tree.map(np.copy, as_arrays(batch)) for batch in x] if is_batches(x) else x


def _row(run: SweepRun, results: dict[str, Any]) -> dict[str, Any]:
    """A setting may be named like a score, as a loss function is."""
    return run.settings | {f"reported_{name}" if name in run.settings else name: v for name, v in results.items()}
