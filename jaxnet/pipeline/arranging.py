"""Where in a pipeline a shuffle or a selection goes, so that it is cheap and no split leaks."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnet.pipeline import shuffling
from jaxnet.pipeline.arrays import as_array
from jaxnet.pipeline.plans import RANDOM, Batch, Lanes, Pin, Repeat, Sample, Select, Shuffle
from jaxnet.pipeline.stages import Stage
from jaxnet.pipeline.streams import Cached, Map, Prefetch, Window


def before_maps(stage: Stage, reorder: Callable[[Stage], Stage]) -> Stage:
    """Reorder ahead of any trailing `map` and `prefetch`, where it may be arithmetic and wastes none of their work."""
    if isinstance(stage, (Map, Prefetch)):
        return replace(stage, parent=before_maps(stage.parent, reorder))
    return reorder(stage)


def shuffle(stage: Stage, buffer: int | None, seed: int) -> Stage:
    """Shuffle row numbers where there are any, and else the elements themselves."""
    if buffer is None and stage.cardinality == math.inf:
        raise ValueError("An endless data set has no full shuffle. Call shuffle before repeat, or give a buffer_size.")
    inner = stage
    while isinstance(inner, (Map, Prefetch)):
        inner = inner.parent
    if _is_stored(inner):
        return before_maps(stage, lambda inner: Shuffle(inner, buffer, seed))
    if buffer is None:
        raise ValueError(
            "A full shuffle of a stream would read all of it into memory. Give a buffer, as in "
            "shuffle(buffer_size=10_000); or shuffle earlier, right after from_arrays; or call cache() first."
        )
    return Shuffle(stage, buffer, seed)


def sample(stage: Stage, weights: Any, draws: int | None, seed: int) -> Stage:
    """Draw row numbers in proportion to their weights."""

    def sample_from(stage: Stage) -> Stage:
        if stage.count(RANDOM):
            raise ValueError(
                "The weights no longer line up after a shuffle. Call sample in its place: it shuffles too."
            )
        if stage.source is None or stage.shape or not isinstance(length := stage.cardinality, int):
            raise ValueError(
                "sample draws from stored examples. Call it after from_arrays, and before batch or filter."
            )
        chances = np.asarray(as_array(weights), np.float64)
        if chances.shape not in ((length,), (length, 1)):
            raise ValueError(f"sample needs one weight for each of {length} elements, but got shape {chances.shape}.")
        if not ((chances >= 0).all() and 0 < chances.sum() < math.inf):
            raise ValueError("The weights must be finite and at least 0, and not all 0.")
        bounds = chances.cumsum()
        return Sample(stage, bounds / bounds[-1], draws or length, seed)

    return before_maps(stage, sample_from)


def selection(stage: Stage, chosen: slice | np.ndarray) -> Stage:
    """Select elements. From a shuffled set, select once, in the first epoch, and shuffle only that selection anew."""
    if isinstance(chosen, slice) and (chosen.start or 0, chosen.stop, chosen.step or 1) == (0, None, 1):
        return stage

    def select_from(stage: Stage) -> Stage:
        if stage.reshuffling is None:
            return Select(stage, chosen)
        if isinstance(stage, Batch) and stage.count(Batch) == 1:  # mix the chosen examples, not just their batches
            examples = before_maps(stage.parent, lambda inner: _fixed(inner, chosen, stage.size, stage.drop_remainder))
            return replace(stage, parent=examples)
        return _fixed(stage, chosen, 1, False)

    return before_maps(stage, select_from)


def split(stage: Stage, length: int, fraction: float, seed: int, stratify: Any) -> tuple[Stage, Stage]:
    """Select a random fraction of the elements, and the rest."""
    if not 0 < fraction < 1:
        raise ValueError(f"fraction must lie between 0 and 1, but got {fraction!r}.")
    _refuse_leaks(stage, length)
    labels = None if stratify is None else _labels(stage, length, stratify)
    mask = shuffling.choose(length, min(max(round(fraction * length), 1), length - 1), seed, labels)
    return selection(stage, mask), selection(stage, ~mask)


def folds(stage: Stage, count: int, seed: int) -> list[tuple[Stage, Stage]]:
    """Deal the examples behind batches into folds at random. Return the batches without each fold, and of it."""
    if not isinstance(stage, Batch) or stage.source is None or len(stage.shape) != 1:
        raise ValueError(
            "Folds are cut from stored examples in batches, as in from_arrays((x, y)).shuffle(seed=0).batch(64), with "
            "batch last and no map or filter. Put preprocessing and augmentation in the model."
        )
    if stage.count(Lanes):
        raise ValueError("Folds would break the order of these lanes. Cut the tokens, and make lanes of each part.")
    examples, length = stage.parent, stage.parent.cardinality
    _refuse_leaks(examples, length)
    if not isinstance(length, int) or not 2 <= count <= length:
        raise ValueError(f"The number of folds must be from 2 to the {length} examples, but is {count}.")
    numbers = shuffling.permutation(length, None, (seed,))(np.arange(length)) % count
    return [
        (
            replace(stage, parent=selection(examples, numbers != fold)),
            Batch(selection(examples, numbers == fold), stage.size),
        )
        for fold in range(count)
    ]


def _refuse_leaks(stage: Stage, length: Any) -> None:
    if length < 2:
        raise ValueError(f"A split needs at least 2 elements, but this data set has {length}.")
    if stage.count(Repeat):
        raise ValueError("Copies of one example would land on both sides of this split. Call split before repeat.")
    if stage.count(Sample):
        raise ValueError("Copies of one example would land on both sides of this split. Call split before sample.")
    if _overlaps(stage):
        raise ValueError("Overlapping windows would land on both sides of this split. Split before cutting windows.")


def _fixed(stage: Stage, chosen: slice | np.ndarray, size: int, drop_remainder: bool) -> Stage:
    assert stage.reshuffling is not None
    seed, buffer, full = stage.reshuffling
    selection = Select(Pin(stage, 0), chosen, size, drop_remainder)
    return Shuffle(selection, None if full and _is_stored(selection) else buffer, seed, first_epoch=1)


def _is_stored(stage: Stage) -> bool:
    return stage.cardinality != math.inf and (stage.source is not None or stage.count(Cached) > 0)


def _overlaps(stage: Stage) -> bool:
    if isinstance(stage, Window) and stage.shift <= (stage.size - 1) * stage.stride:
        return True
    return (stage.source is not None and stage.source.overlapping) or any(map(_overlaps, stage.parents))


def _labels(stage: Stage, length: int, stratify: Any) -> np.ndarray:
    if stage.count(Shuffle):
        raise ValueError("The labels in stratify no longer line up after a shuffle. Call split before shuffle.")
    labels = as_array(stratify)
    if labels.shape not in ((length,), (length, 1)):
        raise ValueError(f"stratify needs one label for each of {length} elements, but has shape {labels.shape}.")
    return labels.ravel()
