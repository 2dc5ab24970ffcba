"""The gradient of an objective: in one piece or accumulated over microbatches, in full or mixed precision."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.batches import first_sizes, has_rows
from jaxnet.programs.adapting import suits_a_loop
from jaxnet.programs.widening import with_wide_sums
from jaxnet.reports.averages import Mean, Sum, is_metric, weighted
from jaxnet.training.objective import Metrics, Objective, Result
from jaxnet.tree import PyTree

type Gradients = tuple[PyTree, PyTree, Metrics]
"""Gradients, new buffers and metrics."""


def in_precision(objective: Objective, precision: str) -> Objective:
    """Hand the objective its params in `precision`. Gradients come back in the params' own dtype."""
    if precision == "float32":
        return objective
    if precision != "bfloat16":
        raise ValueError(f"precision must be 'float32' or 'bfloat16', but got {precision!r}.")

    def fn(params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, train: bool, *step: Any) -> Result:
        params = jax.tree.map(lambda leaf: leaf.astype(precision) if leaf.dtype == jnp.float32 else leaf, params)
        return objective(params, buffers, batch, key, train, *step)

    return replace(objective, fn=fn)


def gradients(objective: Objective, params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array) -> Gradients:
    differentiate = partial(jax.grad(objective, has_aux=True), params, buffers, batch, key, True)
    debugging = jax.config.values["jax_disable_jit"]  # A trace would hide the values from `print`.
    grads, (buffers, metrics) = differentiate() if debugging else with_wide_sums(differentiate)
    return grads, buffers, metrics


def accumulated_gradients(
    objective: Objective, params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, parts: int
) -> Gradients:
    """`gradients`, worked out over at most `parts` slices of the batch, one after another."""
    rows = 1 if parts == 1 else _examples_in(batch, "microbatches")
    size = -(-rows // parts)
    if size == rows:
        return gradients(objective, params, buffers, batch, key)
    objective = _for_parts_of(objective, partial(objective, params, buffers, batch, key, True))

    def weighted_part(buffers: PyTree, start: int | jax.Array, size: int) -> tuple[PyTree, PyTree]:
        part = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size) if has_rows(leaf, rows) else leaf, batch
        )
        grads, buffers, metrics = gradients(objective, params, buffers, part, jax.random.fold_in(key, start))
        means = jax.tree.map(lambda metric: weighted(metric, size), metrics, is_leaf=is_metric)
        grads = jax.tree.map(lambda grad: Mean(grad, jnp.sum(means["loss"].weight)), grads)
        return buffers, jax.tree.map(_as_sum, (grads, means), is_leaf=is_metric)

    def add_part(carry: tuple[PyTree, PyTree], start: int | jax.Array, size: int = size) -> tuple[PyTree, None]:
        buffers, sums = weighted_part(carry[0], start, size)
        return (buffers, jax.tree.map(jnp.add, carry[1], sums)), None

    one_part = jax.jit(lambda buffers: weighted_part(buffers, 0, size)).trace(buffers)
    carry = buffers, jax.tree.map(lambda shape: jnp.zeros_like(shape, shape.dtype), one_part.out_info[1])
    carry, _ = jax.lax.scan(add_part, carry, jnp.arange(rows // size) * size, unroll=not suits_a_loop(one_part.jaxpr))
    if tail := rows % size:
        carry, _ = add_part(carry, rows - tail, tail)
    buffers, sums = carry
    grads, metrics = jax.tree.map(_as_mean, sums, is_leaf=is_metric)
    return jax.tree.map(lambda param, grad: grad.value.astype(param.dtype), params, grads), buffers, metrics


def example_gradients(
    objective: Objective, params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array
) -> Gradients:
    """`gradients`, with a first axis that runs over the examples."""
    if jax.tree.leaves(buffers):
        raise ValueError(
            "This optimiser takes a gradient per example, which buffers would tie together. Use GroupNorm or "
            "LayerNorm in place of BatchNorm."
        )
    keys = jax.random.split(key, _examples_in(batch, "a gradient per example"))
    batches_of_one = jax.tree.map(lambda leaf: leaf[:, None] if leaf.ndim else leaf[None].repeat(len(keys)), batch)
    grads, _, metrics = jax.vmap(partial(gradients, objective, params, buffers))(batches_of_one, keys)
    if isinstance(metrics["loss"], Mean):
        raise ValueError(
            "This optimiser takes a gradient per example and counts them all alike, so the loss can have neither "
            "weights nor a dict of parts. Return one plain value per example."
        )
    sums = jax.tree.map(lambda metric: _as_sum(weighted(metric, 1)), metrics, is_leaf=is_metric)
    sums = jax.tree.map(lambda each: each.sum(0) if each.ndim else each * len(keys), sums)
    return grads, buffers, jax.tree.map(_as_mean, sums, is_leaf=is_metric)


def _for_parts_of(objective: Objective, whole_batch: Callable[[], Result]) -> Objective:
    """Rescale a sum of losses, so that each term of a part counts as it does in the whole batch."""

    def fn(*part: Any) -> Result:
        loss, (buffers, metrics) = objective(*part)
        if isinstance(terms := metrics["loss"], Sum):
            # Only the weights are used, so the compiler drops the rest of this pass over the whole batch.
            totals = whole_batch()[1][1]["loss"].weight
            loss = (terms.value * _shares(terms.weight, totals)).sum() * _shares(totals.sum(), terms.weight.sum())
        return loss, (buffers, metrics)

    return replace(objective, fn=fn)


def _examples_in(batch: PyTree, purpose: str) -> int:
    if len(sizes := first_sizes(batch)) > 1:
        raise ValueError(
            f"For {purpose}, a batch is cut along its first axis, but its arrays have lengths "
            f"{' and '.join(map(str, sizes))}. Give each array a row per example, and let the loss close over others."
        )
    return sizes[0]


def _shares(part: jax.Array, whole: jax.Array) -> jax.Array:
    return part / jnp.where(whole == 0, 1, whole)


def _as_sum(mean: Mean) -> Mean:
    weight = jnp.asarray(mean.weight, jnp.float32)
    return replace(mean, value=jnp.where(weight == 0, 0, mean.value * weight), weight=weight)


def _as_mean(total: Mean) -> Mean:
    return replace(total, value=_shares(total.value, total.weight))
