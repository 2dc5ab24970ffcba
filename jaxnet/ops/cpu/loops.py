"""Loops over time steps and over runs of a batch, in two lanes where that pays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.devices.target import target
from jaxnet.ops.cpu import lanes
from jaxnet.ops.cpu.lanes import Lane, side_by_side, unless_mapped
from jaxnet.ops.cpu.memory import stored
from jaxnet.ops.forms import Keep
from jaxnet.ops.shared.folding import excerpt

OWN_CACHE, SHARED_CACHE = 320 << 10, 16 << 20  # the bytes that one array may take of each


def row_parts(steps: int, rows: int) -> list[slice]:
    """Return the rows that each lane of `scan_rows` takes."""
    large = isinstance(steps, int) and isinstance(rows, int) and steps >= 8 and rows >= 16
    return [slice(rows // 2), slice(rows // 2, rows)] if large and lanes.cores() > 1 else [slice(None)]


def scan_rows(step: Callable, shared: Any, carry: Any, xs: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    """`lax.scan` of `step(shared, carry, x, keep)`, for rows that do not interact.

    `carry` has shape (rows, ...) and `xs` (steps, rows, ...). `step` must pass through `keep` every array that it
    computes and does not carry.
    """
    steps, rows = jax.tree.leaves(xs)[0].shape[:2]

    def plain(shared: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        return lax.scan(partial(step, shared, keep=stored), carry, xs, reverse=reverse)

    def lane(shared: Any, carry: Any, xs: Any, part: slice) -> Lane:
        xs = jax.tree.map(lambda x: x[:, part], xs)

        def start() -> tuple:
            first = jax.tree.map(lambda leaf: leaf[part], carry)
            _, ys = jax.eval_shape(plain, shared, first, xs)
            return first, jax.tree.map(jnp.zeros_like, ys)

        def body(done: Array, state: tuple, keep: Keep) -> tuple:
            time = steps - 1 - done if reverse else done
            carry, y = step(shared, state[0], jax.tree.map(lambda x: x[0], _read(xs, time, 1)), keep)
            return carry, _write(state[1], jax.tree.map(lambda y: y[None], y), time)

        return Lane(steps, start, body)

    def in_lanes(shared: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        (carry, ys), (other_carry, other_ys) = side_by_side(*(lane(shared, carry, xs, part) for part in parts))
        return _joined(carry, other_carry, 0), _joined(ys, other_ys, 1)

    parts = row_parts(steps, rows)
    return (unless_mapped(in_lanes, plain) if len(parts) == 2 else plain)(shared, carry, xs)


def map_runs(function: Callable, shared: Any, xs: Any, row_bytes: int, least_rows: int) -> tuple[Any, Any]:
    """Apply `function(shared, run, keep) -> (ys, sums)` to runs of the rows of `xs`. Join the ys and add the sums.

    With two cores, each takes half of the runs, whose largest array, of `row_bytes` per row, is to fit its own cache.
    More cores share the work on one run at a time, in the cache that they share. Runs have about `least_rows` or
    more. Rows of zeros must add nothing to the sums.
    """
    rows, count = jax.tree.leaves(xs)[0].shape[0], 2 if lanes.cores() == 2 else 1
    cache = OWN_CACHE if count == 2 or target().crowded else SHARED_CACHE
    most = min(max(least_rows, cache // row_bytes), -(-rows // count))
    length = min(range(most, most // 2, -1), key=lambda length: -rows % (length * count))  # the least idling
    runs = -(-rows // length)
    xs = jax.tree.map(lambda x: excerpt(x, {0: (0, runs * length)}), xs)
    y_shapes, sum_shapes = jax.eval_shape(lambda: function(shared, _read(xs, 0, length), stored))

    def lane(shared: Any, xs: Any, first: int, steps: int) -> Lane:
        def start() -> tuple:
            ys = jax.tree.map(lambda y: jnp.zeros((steps * length, *y.shape[1:]), y.dtype), y_shapes)
            return ys, jax.tree.map(jnp.zeros_like, sum_shapes)

        def body(step: Array, state: tuple, keep: Keep) -> tuple:
            ys, sums = function(shared, _read(xs, (first + step) * length, length), keep)
            return _write(state[0], ys, step * length), jax.tree.map(jnp.add, state[1], sums)

        return Lane(steps, start, body)

    def plain(shared: Any, xs: Any) -> tuple[Any, Any]:
        _, start, body = lane(shared, xs, 0, runs)
        return lax.fori_loop(0, runs, lambda step, state: body(step, state, stored), start())

    def in_lanes(shared: Any, xs: Any) -> tuple[Any, Any]:
        half = -(-runs // 2)
        halves = lane(shared, xs, 0, half), lane(shared, xs, half, runs - half)
        (ys, sums), (other_ys, other_sums) = side_by_side(*halves)
        return _joined(ys, other_ys, 0), jax.tree.map(jnp.add, sums, other_sums)

    ys, sums = (unless_mapped(in_lanes, plain) if count == 2 else plain)(shared, xs)
    return jax.tree.map(lambda y: y[:rows], ys), sums


def _read(tree: Any, start: Array | int, length: int) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False), tree)


def _write(tree: Any, values: Any, start: Array) -> Any:
    write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0, allow_negative_indices=False)
    return jax.tree.map(write, tree, values)


def _joined(first: Any, second: Any, axis: int) -> Any:
    return jax.tree.map(lambda *halves: jnp.concatenate(halves, axis), first, second)
