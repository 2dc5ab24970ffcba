"""Training curves."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from jaxnet.plot.canvas import AS_TEXT, Axes, Figure, add_legend, figure_of, new_figure

_COUNTERS = ("step", "epoch", "seconds")
_MOST_LABELS = 20


def curves(
    history: Mapping[str, Sequence[float]] | Sequence[Any],
    names: str | Sequence[str] | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Draw each quantity in a history against the step, with its `val_` twin in the same panel.

    Args:
        history: What `fit` returns, or any dict of equally long lists. Or the runs of a sweep, which get a panel for
            each column and a colour for each setting.
        names: The quantities to draw. By default all of them, or only the loss where `ax` is given.
        ax: Axes to draw all of `names` on, in place of a panel each.

    >>> len(curves({"step": [10, 20], "loss": [0.9, 0.4], "val_loss": [1.0, 0.6], "accuracy": [0.7, 0.9]}).axes)
    2
    """
    if isinstance(history, Mapping):
        keys, draw = list(history), partial(_draw_panel, history)
        quantities = list(dict.fromkeys(key.removeprefix("val_") for key in keys if key not in _COUNTERS))
    else:
        keys, draw = list(dict.fromkeys(key for run in history for key in run.history)), partial(_compare, history)
        quantities = [key for key in keys if key not in _COUNTERS]
    quantities.sort(key=lambda name: (name != "loss", name != "val_loss"))
    if not quantities:
        raise ValueError("The history holds nothing to draw.")
    if names is None:
        names = quantities if ax is None else quantities[:1]
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in quantities and name not in keys:
            raise ValueError(f"The history has no {name!r}. It has {', '.join(keys)}.")

    if ax is not None:
        draw(ax, names)
        return figure_of(ax)
    columns = 2 if len(names) == 4 else min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = new_figure(4.2 * columns, 3.2 * rows)
    for position, name in enumerate(names, start=1):
        draw(figure.add_subplot(rows, columns, position), [name])
    return figure


def _draw_panel(history: Mapping[str, Sequence[float]], ax: Axes, names: list[str]) -> None:
    keys = [key for name in names for key in (name, f"val_{name}") if key in history]
    lines = []
    for key in keys:
        values = history[key]
        steps = history.get("step", range(1, len(values) + 1))
        lines += ax.plot(steps, values, marker="o" if len(values) <= 30 else "", markersize=4)
    _finish(ax, "step" if "step" in history else "report", names)
    add_legend(ax, lines, keys)


def _compare(runs: Sequence[Any], ax: Axes, names: list[str]) -> None:
    colours = {label: number for number, label in enumerate(dict.fromkeys(run.label for run in runs))}
    lines: dict[str, Any] = {}
    for run in sorted(runs, key=lambda run: bool(run.diverged)):
        if run.diverged and lines:  # Its last values would flatten all the other curves.
            ax.set_ylim(ax.get_ylim())
        for name in (name for name in names if name in run.history):
            turn, colour = divmod(colours[run.label], 10)
            style: dict[str, Any] = {"color": f"C{colour}", "linestyle": ("-", "--", ":")[turn % 3], "linewidth": 1}
            marker = "x" if run.diverged else "." if len(run.history[name]) == 1 else ""
            lines[run.label], *_ = ax.plot(
                run.history["step"], run.history[name], marker=marker, markevery=[-1], **style
            )
    _finish(ax, "step", names)
    if 1 < len(lines) <= _MOST_LABELS and not any(each.get_legend() for each in figure_of(ax).axes):
        shown = [label for label in colours if label in lines]
        add_legend(ax, [lines[label] for label in shown], shown)


def _finish(ax: Axes, across: str, names: list[str]) -> None:
    ax.set_xlabel(across)
    ax.set_ylabel(", ".join(names), **AS_TEXT)
    ax.locator_params(axis="x", integer=True, nbins=6)
    ax.grid(alpha=0.3)
