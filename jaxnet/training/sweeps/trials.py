"""The runs that a sweep is asked for."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnet.errors import positive_int

type Settings = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

SEED = "seed"


@dataclass(frozen=True, eq=False)
class Trial:
    """What tells one run of a sweep from the others."""

    settings: dict[str, Any]
    seed: int
    fold: int | None

    @property
    def values(self) -> dict[str, Any]:
        """The settings and the seed."""
        return self.settings | {SEED: self.seed}

    @property
    def numbers(self) -> list[str]:
        """The names of the values that a program might take as arguments."""
        # In a program's float32, `1 - 0.99999` has only three right digits.
        floats = [name for name, value in self.settings.items() if is_float(value) and not 0 < abs(1 - value) < 5e-4]
        return sorted([SEED, *floats])

    def but_for(self, names: Iterable[str]) -> Hashable:
        """Return what is equal for trials that differ only in these values, or in their folds."""
        free = set(names)
        return frozenset((name, None if name in free else told(value)) for name, value in self.values.items())

    def __str__(self) -> str:
        return label(self.values | ({} if self.fold is None else {"fold": self.fold}))


def trials_of(settings: Settings, seeds: int | Iterable[int], folds: int | None) -> list[Trial]:
    """List each setting with each seed and each fold. The last of a grid's names varies fastest."""
    listed = _grid(settings) if isinstance(settings, Mapping) else list(settings)
    if not all(isinstance(each, Mapping) for each in listed):
        raise TypeError("settings must be a grid, as in {'width': [64, 256]}, or a list of dicts, one for each run.")
    if taken := {SEED, "fold"} & {name for each in listed for name in each}:
        raise ValueError(f"A setting cannot be named {min(taken)!r}. Pass {min(taken)}s= to sweep instead.")
    seeds = list(map(operator.index, seeds)) if isinstance(seeds, Iterable) else range(positive_int("seeds", seeds))
    if not listed or not seeds:
        raise ValueError("This sweep has no runs: its settings, a list in its grid, or its seeds are empty.")
    parts: Iterable[int | None] = [None] if folds is None else range(folds)
    return [Trial(dict(each), seed, fold) for each, seed, fold in itertools.product(listed, seeds, parts)]


def _grid(grid: Mapping[str, Any]) -> list[Any]:
    for name, values in grid.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"A grid lists the values to try. Write {name!r}: [{values!r}].")
    columns = [values.tolist() if getattr(values, "ndim", 0) == 1 else values for values in grid.values()]
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*columns)]


def is_float(value: Any) -> bool:
    return isinstance(value, float | np.floating)


def told(value: Any, other: Callable[[Any], Any] = id) -> str:
    """Spell plain data out. `other` stands for any other object."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (list, tuple, dict):
        parts = value.items() if type(value) is dict else value
        return f"{type(value).__name__}({', '.join(told(part, other) for part in parts)})"
    return repr(value) if isinstance(value, str | int | float | None) else f"<{other(value)}>"


def label(values: Mapping[str, Any]) -> str:
    """Write settings on one line, for a reader."""
    shown = (f"{value:g}" if is_float(value) else getattr(value, "__name__", value) for value in values.values())
    return ", ".join(f"{name}={value}" for name, value in zip(values, shown, strict=True))


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
