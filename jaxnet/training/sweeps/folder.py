"""A sweep's checkpoints: a folder for each group, with a list of the runs that it holds."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxnet.checkpoints.atomic import write_atomically
from jaxnet.checkpoints.fingerprints import fingerprint
from jaxnet.training.sweeps.trials import SEED, Trial, label, told

_FORMAT = 1
_LIST = "runs.json"


class SweepFolder:
    """Remembers how runs were grouped, so that other settings or another machine find the same groups again."""

    def __init__(self, path: Path, early_stopping: Any) -> None:
        self.path, self._early_stopping = path, early_stopping

    def stored(self, trials: list[Trial]) -> Iterator[tuple[Path, tuple[str, ...], list[Trial]]]:
        """Yield the groups that hold some of `trials`, with their traced names. Their other runs are made up anew."""
        asked = {_name(trial): trial for trial in trials}
        if len(asked) < len(trials):
            raise ValueError("Two settings are equal objects, which a checkpoint cannot tell apart. Leave one out.")
        for file in sorted(self.path.glob(f"group-*/{_LIST}")):
            record = json.loads(file.read_bytes())
            if record["format"] > _FORMAT:
                raise ValueError(f"{file} is in format {record['format']}, from a newer jaxnet. Upgrade jaxnet.")
            found = {run["name"]: asked[run["name"]] for run in record["runs"] if run["name"] in asked}
            if not found:
                continue
            if record["early_stopping"] != self._early_stopping:
                raise ValueError(
                    f"{self.path} holds a different sweep: its early stopping differs. To go on with it, repeat its "
                    "call, with more settings, seeds or epochs if you like. For a new sweep, use another folder."
                )
            like = next(iter(found.values()))
            for run in record["runs"]:
                found.setdefault(run["name"], replace(like, settings=like.settings | run["floats"], seed=run["seed"]))
            yield file.parent, tuple(record["traced"]), [found[run["name"]] for run in record["runs"]]

    def add(self, traced: Iterable[str], trials: list[Trial]) -> Path:
        """Make the folder of a new group."""
        numbers = [path.name.removeprefix("group-") for path in self.path.glob("group-*")]
        folder = self.path / f"group-{max(map(int, filter(str.isdecimal, numbers)), default=-1) + 1:04d}"
        runs = [
            {
                "label": label(trial.settings),
                "name": _name(trial),
                "seed": trial.seed,
                "floats": {name: float(trial.settings[name]) for name in traced if name != SEED},
            }
            for trial in trials
        ]
        record = {"format": _FORMAT, "early_stopping": self._early_stopping, "traced": list(traced), "runs": runs}
        folder.mkdir()
        write_atomically(folder / _LIST, json.dumps(record, indent=1).encode())
        return folder


def _name(trial: Trial) -> str:
    return told((dict(sorted(trial.values.items())), trial.fold), _recognised)


def _recognised(value: Any) -> str:
    if not (found := fingerprint(value)).whole:
        raise ValueError(
            f"A checkpoint could not recognise the setting {value!r}. Sweep over names, and look them up in build."
        )
    return found.code + found.values + found.state
