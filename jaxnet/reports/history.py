"""The reports of a run, and the choice of the best one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jaxnet.errors import positive_int

type Report = dict[str, Any]

_LOWER, _HIGHER = ("loss", "_perplexity"), ("accuracy", "_auc", "_f1", "_iou", "_precision", "_r2", "_recall")


class History(dict[str, list[Any]]):
    """One list per column, with one value per report: `epoch`, `step`, `loss`, each metric, and `val_loss` and so on.

    `pandas.DataFrame(history)` makes a table of it.
    """

    @classmethod
    def of(cls, reports: Sequence[Report]) -> "History":
        columns = dict.fromkeys(name for report in reports for name in report)
        return cls({name: [report.get(name, float("nan")) for report in reports] for name in columns})

    def __repr__(self) -> str:
        count = len(self.get("step", ()))
        last = one_line({name: values[-1] for name, values in self.items() if values})
        return f"History({count} report{'s' * (count != 1)}; last: {last})"


def validation_columns(name: str, scores: Mapping[str, Any]) -> Report:
    """Name the scores of a validation set. One that stands alone has the empty name."""
    return {"_".join(filter(None, ("val", name, metric))): score for metric, score in scores.items()}


def one_line(report: Mapping[str, Any]) -> str:
    """Write a report's scalars on one line."""
    shown = {name: value for name, value in report.items() if isinstance(value, int | float)}
    return "  ".join(f"{name} {value:{'d' if isinstance(value, int) else '.4g'}}" for name, value in shown.items())


@dataclass(frozen=True)
class EarlyStopping:
    """Stop when `patience` reports in a row bring no better `monitor`, and return the best state.

    `mode` says which way is better. It may be left out for a loss, and for a ready-made metric under its own name.
    """

    patience: int = 3
    monitor: str = "val_loss"
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        positive_int("patience", self.patience)
        if self.mode not in ("min", "max") and (self.mode or not f"_{self.monitor}".endswith(_LOWER + _HIGHER)):
            raise ValueError(f"Say whether a lower or a higher {self.monitor} is better, with mode='min' or 'max'.")

    def badness(self, report: Report) -> float:
        """Return the monitored value, signed so that lower is better."""
        if self.monitor not in report:
            raise ValueError(f"The run monitors {self.monitor!r}, but reports hold only {', '.join(report)}.")
        higher_is_better = self.mode == "max" or (self.mode is None and f"_{self.monitor}".endswith(_HIGHER))
        return -report[self.monitor] if higher_is_better else report[self.monitor]
