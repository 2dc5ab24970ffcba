"""Scoring the logits of a large vocabulary a few steps at a time, so that they never all exist at once."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.programs.summing import summed
from jaxnet.reports.averages import Mean, is_metric
from jaxnet.targets import Postponed
from jaxnet.training.padding import scores_each_step, split_masks
from jaxnet.training.weighing import Scorer
from jaxnet.tree import PyTree

_PIECES = 8
_LOGITS_IN_A_PIECE = 2**24
_ENOUGH_ROWS = 512


def scored_in_pieces(
    logits: Postponed, y: PyTree, given: Any, scorers: Iterable[Scorer], means: Callable[..., PyTree]
) -> PyTree | None:
    """Return `means(logits, y, given)`, or None if there are few tokens or the scorers may not treat each alone.

    That is a tree of `Mean`, of which the first is the loss.
    """
    batch, steps, width = split_masks(logits.features)[0].shape
    if batch * steps < min(width, 2 * _ENOUGH_ROWS):
        return None
    if any(jnp.shape(leaf)[:2] != (batch, steps) for leaf in jax.tree.leaves(y)):
        return None
    like = jax.eval_shape(lambda: split_masks(logits.finish(logits.features))[0])
    if not all(scores_each_step(score, like, y) for score in scorers):
        return None
    # This names the whole batch's shapes in errors, and checks any labels that are known.
    jax.eval_shape(lambda: means(logits.finish(logits.features), y, given))
    by_rows: list[bool] = []  # A mean without weights weighs as much as the batch has rows.

    def piece(start: Any, size: int) -> PyTree:
        def cut(x: Any) -> Any:
            return jax.lax.dynamic_slice_in_dim(x, start, size, 1) if jnp.shape(x)[:2] == (batch, steps) else x

        features, *rest = jax.tree.map(cut, (logits.features, y, given))
        found, structure = jax.tree.flatten(means(logits.finish(features), *rest), is_metric)
        by_rows[:] = [isinstance(mean.weight, int) for mean in found]
        sums = [_as_sum(x, size if plain else x.weight) for x, plain in zip(found, by_rows, strict=True)]
        return jax.tree.unflatten(structure, sums)

    size = _steps_in_a_piece(batch, steps, width, logits.vocabulary)
    totals = summed(lambda index: piece(index * size, size), steps // size)
    if tail := steps % size:
        totals = jax.tree.map(jnp.add, totals, summed(lambda _: piece(steps - tail, tail), 1))
    plain = iter(by_rows)
    return jax.tree.map(lambda x: _as_mean(x, batch if next(plain) else x.weight), totals, is_leaf=is_metric)


def _steps_in_a_piece(batch: int, steps: int, width: int, vocabulary: int) -> int:
    # Each piece adds to the whole of the kernel's gradient, which has `width` rows. Much smaller pieces would be slow.
    ample = max(_LOGITS_IN_A_PIECE // vocabulary, 4 * width)
    most = max(1, min(ample, max(batch * steps // _PIECES, min(width // 2, _ENOUGH_ROWS))) // batch)
    return next((size for size in range(most, most // 2, -1) if steps % size == 0), most)


def _as_sum(mean: Mean, weight: Any) -> Mean:
    weight = jnp.asarray(weight, mean.value.dtype)
    return replace(mean, value=mean.value * weight, weight=weight)


def _as_mean(total: Mean, weight: Any) -> Mean:
    return replace(total, value=total.value / jnp.where(total.weight == 0, 1, total.weight), weight=weight)
