"""A scan over time that keeps two CPU cores busy, each with half of the batch.

A recurrent step is too short for XLA to share among threads, so a plain scan leaves all cores but one idle. XLA does
run two independent loops at once, on two conditions that this module arranges. If a release of XLA changes them, the
loops run one after the other and give the same result.

1. The loops share no memory. XLA reuses the memory of dead values, so each loop carries all that it computes, and
   all of that stays alive until both have ended.
2. Ten operations are ready at the same moment. Only then does XLA hand the later half of them to another thread.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.ops.forms import differentiated_as

Step = Callable[[Any, Any, Any], tuple[Any, Any]]
LEAST_ROWS, LEAST_STEPS = 16, 8


def scan_rows(step: Step, weights: Any, carry: Any, xs: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    """Scan `step(weights, carry, x) -> (carry, y)` over axis 1 of `xs`. Rows, on axis 0, must not interact.

    `step` should return in its carry every array that it computes.
    """

    def plain(weights: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        carry, ys = lax.scan(lambda carry, x: step(weights, carry, x), carry, _swapped(xs), reverse=reverse)
        return carry, _swapped(ys)

    def in_lanes(weights: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        yes = lax.optimization_barrier(np.int32(1))

        def both() -> tuple[list, list]:
            ready = [_apart(lambda i=i: yes + i, yes) for i in range(10)]
            starts = [sum(ready[:5]) // 100, sum(ready[5:]) // 100]  # zero, but only once five have run
            halves = [(0, rows // 2), (rows // 2, rows)]
            return [_lane(step, weights, carry, xs, reverse, *lane) for lane in zip(halves, starts, strict=True)], ready

        lanes, _ = lax.optimization_barrier(_apart(both, yes))
        return jax.tree.map(lambda *halves: jnp.concatenate(halves), *(lane[2:] for lane in lanes))

    rows, steps = jax.tree.leaves(xs)[0].shape[:2]
    worthwhile = isinstance(rows, int) and isinstance(steps, int) and rows >= LEAST_ROWS and steps >= LEAST_STEPS
    return (differentiated_as(plain, in_lanes) if worthwhile else plain)(weights, carry, xs)


def _swapped(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)


def _apart(function: Callable[[], Any], yes: Array) -> Any:
    """Run `function` as one operation, which XLA cannot merge with its neighbours."""
    function = jax.jit(function)
    return lax.switch(yes, [lambda: jax.tree.map(jnp.zeros_like, function.eval_shape()), function])


def _lane(step: Step, weights: Any, carry: Any, xs: Any, reverse: bool, rows: tuple[int, int], zero: Array) -> tuple:
    (first, last), steps = rows, jax.tree.leaves(xs)[0].shape[1]

    def read(time: Array) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, time, 1, False, **unsigned)[first:last], xs)

    def body(state: tuple) -> tuple:
        _, done, carry, ys = state
        time = steps - 1 - done if reverse else done
        carry, y = step(weights, carry, read(time))
        ys = jax.tree.map(lambda ys, y: lax.dynamic_update_index_in_dim(ys, y, time, 1, **unsigned), ys, y)
        # Counting waits for the writes, or XLA would give them a copy of the count, in shared memory.
        done += 1 + lax.optimization_barrier(np.int32(0)) * sum(jnp.isnan(y[0, 0].ravel()[0]) for y in jax.tree.leaves(ys)).astype(done.dtype)
        return done < steps, done, carry, ys

    unsigned = {"allow_negative_indices": False}
    carry = jax.tree.map(lambda leaf: leaf[first:last] + zero.astype(leaf.dtype), carry)
    _, shapes = jax.eval_shape(lambda: step(weights, carry, read(zero)))
    ys = jax.tree.map(lambda y: jnp.full((len(y), steps, *y.shape[1:]), zero, y.dtype), shapes)
    return lax.while_loop(lambda state: state[0], body, (zero < steps, zero, carry, ys))
