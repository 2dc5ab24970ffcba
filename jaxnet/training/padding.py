"""Which of a score's values belong to the padding of a model's outputs."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.batches import Padded
from jaxnet.errors import OutOfRange
from jaxnet.ops.sums import is_short
from jaxnet.programs.axes import treats_places_alone
from jaxnet.training.weighing import Scorer, against, depends_on
from jaxnet.tree import PyTree

_OWN = ("jaxnet.losses", "jaxnet.metrics", "jaxnet.tallies")
(_TIME,) = jax.export.symbolic_shape("time")


def split_masks(outputs: PyTree) -> tuple[PyTree, list[Any]]:
    """Return the outputs as plain arrays, and the mask of each or None."""
    leaves, structure = jax.tree.flatten(outputs, lambda leaf: isinstance(leaf, Padded))
    masks = [leaf.mask if isinstance(leaf, Padded) else None for leaf in leaves]
    if all(mask is None for mask in masks):
        return outputs, []
    return jax.tree.unflatten(structure, [leaf.values if isinstance(leaf, Padded) else leaf for leaf in leaves]), masks


def scores_each_step(score: Scorer, outputs: Any, y: PyTree) -> bool:
    """Tell whether a score is shown to give each step of one sequence a value that depends on that step alone."""

    def like(x: Any) -> jax.ShapeDtypeStruct:
        shape = (x.shape[0], _TIME, *x.shape[2:]) if x.shape[:2] == outputs.shape[:2] else x.shape
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype))

    try:
        jaxpr = jax.make_jaxpr(lambda *pair: score(*pair))(*jax.tree.map(like, (outputs, y)))
    except Exception:  # It needs the length as a number. An error with another cause is raised again by the real run.
        return False
    return treats_places_alone(jaxpr) and all(x.shape[:2] == (outputs.shape[0], _TIME) for x in jaxpr.out_avals)


def without_padding(
    what: str, score: Scorer, outputs: PyTree, masks: list[Any], y: PyTree, values: jax.Array, weights: Any
) -> Any:
    """Take the weight from padded steps, where `values` has one for each step of a padded output that `score` reads."""

    def reads(at: int) -> bool:
        leaves, structure = jax.tree.flatten(outputs)

        def scored(leaf: jax.Array) -> Any:
            return score(jax.tree.unflatten(structure, [*leaves[:at], leaf, *leaves[at + 1 :]]), y)

        return len(leaves) == 1 or depends_on(scored, leaves[at])

    for at, mask in enumerate(masks):
        if mask is not None and values.shape[:2] == mask.shape and reads(at):
            weights = jnp.where(against(mask, values.ndim), jnp.ones_like(values) if weights is None else weights, 0)
        elif mask is not None and getattr(getattr(score, "func", score), "__module__", None) in _OWN:
            raise ValueError(
                f"{what} would count the padding, since it takes the time axis of outputs {mask.shape} for their "
                "features. Let the model keep a last axis, of length 1 if need be."
            )
    return weights


def unless_padding_counts(
    what: str, score: Scorer, outputs: PyTree, masks: list[Any], y: PyTree, values: jax.Array
) -> jax.Array:
    """Refuse a score that slices or sums time, if it changes when an example loses a padded step. `jit` gives NaN."""
    for mask in {id(mask): mask for mask in masks if mask is not None and values.shape[:2] != mask.shape}.values():
        ends_early = ~jnp.asarray(mask)[:, -1]
        row = jnp.argmax(jnp.where(ends_early, mask.sum(1), -1))
        totals, steps = partial(_totals, score, outputs, masks, mask, row), mask.shape[1]
        try:
            whole, shorter = totals(y, steps), totals(y, steps - 1)
        except Exception:  # It is tied to this batch's shape, so there is no telling.
            continue
        # Terms of both signs may cancel, and leave only their rounding. With targets of one sign they show their size.
        size = jnp.zeros(())
        with suppress(ValueError):  # The score may take no negative targets.
            size = jnp.nan_to_num(abs(totals(jax.tree.map(_negative, y), steps)), posinf=0)
        rounding = 2e-2 if any(map(is_short, jax.tree.leaves(outputs))) else 1e-4
        counts = ends_early[row] & (abs(whole - shorter) > rounding * (abs(whole) + size / 10) + 1e-6).any()
        if not isinstance(counts, jax.core.Tracer) and counts:
            raise OutOfRange(
                f"{what} counts the padding, since it slices, flattens or sums the time axis. Return a value for each "
                f"step, of shape {mask.shape}, and shift the targets in the data. Or leave the padding out yourself."
            )
        values = jnp.where(counts, jnp.nan, values)
    return values


def _negative(x: Any) -> Any:
    return -abs(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _totals(score: Scorer, outputs: PyTree, masks: list[Any], mask: Any, row: Any, y: PyTree, steps: int) -> jax.Array:
    """Score the first steps of one example, and return the weighted sum and the weight."""

    def cut(x: Any, has_steps: bool) -> Any:
        x = jnp.asarray(x)[row][None] if x.shape[:1] == mask.shape[:1] else x
        return x[:, :steps] if has_steps else x

    def made_up(like: Any, own: Any) -> jax.Array:
        # Not the real outputs, so that the batch alone can explain a NaN.
        shape = (1, *like.shape[1:]) if like.shape[:1] == mask.shape[:1] else like.shape
        x = (0.5 + 0.4 * jnp.cos(jnp.arange(math.prod(shape)))).reshape(shape).astype(like.dtype)
        return x if own is None else cut(jnp.where(against(cut(own, False), x.ndim), x, 0), own is mask)

    leaves, structure = jax.tree.flatten(outputs)
    outputs = jax.tree.unflatten(structure, map(made_up, leaves, masks))
    result = score(outputs, jax.tree.map(lambda x: cut(x, x.shape[:2] == mask.shape), y))
    values, weights = result if isinstance(result, tuple) else (result, jnp.ones(result.shape))
    return jnp.array([(jnp.where(weights == 0, 0, values) * weights).sum(), weights.sum()])


def at_real_steps(masks: list[Any], y: PyTree, weights: Any) -> Any:
    """The weights for a whole metric, where the model has one padded output and `y` a target for each of its steps."""
    if len(masks) != 1 or masks[0] is None or getattr(y, "shape", ())[:2] != masks[0].shape:
        return weights
    return jnp.where(masks[0], 1.0 if weights is None else weights.reshape(len(y), -1), 0)
