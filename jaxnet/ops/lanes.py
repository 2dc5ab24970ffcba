"""Two loops that run at the same time, one on each of two CPU cores.

A loop of short steps leaves all cores but one idle, because XLA shares only long operations among threads. It does run
two independent loops at once, on two conditions that this module arranges. If a release of XLA changes them, the
loops run one after the other and give the same result.

1. The loops share no memory. XLA reuses the memory of dead values, so each loop carries all that it computes, and
   all of that is read once both have ended.
2. Ten operations are ready at the same moment. Only then does XLA hand the later half of them to another thread.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.hardware import usable_cores
from jaxnet.ops.memory import Keep, stored
from jaxnet.ops.windows import excerpt

OWN_CACHE, SHARED_CACHE = 256 << 10, 16 << 20  # the bytes that one array may take of each
_UNSIGNED = {"allow_negative_indices": False}
Body = Callable[[Array, Any, Keep], Any]
Lane = tuple[Body, Callable[[], Any]]


def cores() -> int:
    """The number of cores that one program has to itself."""
    return usable_cores() if jax.device_count() == 1 and jax.default_backend() == "cpu" else 1


def scan_rows(
    step: Callable, shared: Any, carry: Any, xs: Any, *, reverse: bool = False, lanes: bool
) -> tuple[Any, Any]:
    """`lax.scan` of `step(shared, carry, x, keep)`. With `lanes`, each of two loops takes half of the rows.

    `carry` has shape (rows, ...) and `xs` (steps, rows, ...). `step` must pass through `keep` every array that it
    computes and does not carry.
    """
    steps, rows = jax.tree.leaves(xs)[0].shape[:2]

    def plain(shared: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        return lax.scan(partial(step, shared, keep=stored), carry, xs, reverse=reverse)

    def lane(shared: Any, carry: Any, xs: Any, part: slice) -> Lane:
        xs = jax.tree.map(lambda x: x[:, part], xs)

        def body(done: Array, state: tuple, keep: Keep) -> tuple:
            time = steps - 1 - done if reverse else done
            carry, y = step(shared, state[0], _read(xs, time), keep)
            return carry, _write(state[1], y, time)

        def start() -> tuple:
            first = jax.tree.map(lambda leaf: leaf[part], carry)
            _, y = jax.eval_shape(partial(step, keep=stored), shared, first, _read(xs, 0))
            return first, jax.tree.map(lambda y: jnp.zeros((steps, *y.shape), y.dtype), y)

        return body, start

    def fast(*arrays: Any) -> tuple[Any, Any]:
        carries, ys = zip(
            *_side_by_side(steps, lane(*arrays, slice(rows // 2)), lane(*arrays, slice(rows // 2, rows))), strict=True
        )
        return jax.tree.map(partial(_joined, 0), *carries), jax.tree.map(partial(_joined, 1), *ys)

    return (_unless_mapped(fast, plain) if lanes else plain)(shared, carry, xs)


def map_runs(function: Callable, shared: Any, xs: Any, row_bytes: int, least_rows: int) -> tuple[Any, Any]:
    """Apply `function(shared, run, keep) -> (ys, sums)` to runs of the rows of `xs`. Join the ys and add the sums.

    A run's largest array, of `row_bytes` per row, is to fit a core's own cache; with more than two cores, or one, the
    cache that they share. A run has `least_rows` if the batch does. Rows of zeros must add nothing to the sums.
    """
    rows, lanes = jax.tree.leaves(xs)[0].shape[0], 2 if cores() == 2 else 1
    most = max(least_rows, (OWN_CACHE if lanes == 2 else SHARED_CACHE) // row_bytes, 1)
    most = min(most, -(-rows // lanes))
    length = min(range(most, most // 2, -1), key=lambda length: -rows % (length * lanes))  # the least padding
    steps = -(-rows // (length * lanes))

    def lane(shared: Any, xs: Any, first: int, count: int) -> Lane:
        def run(index: Array | int) -> Any:
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * length, length, **_UNSIGNED), xs)

        def body(step: Array, state: tuple, keep: Keep) -> tuple:
            ys, sums = function(shared, run(first + step), keep)
            write = partial(lax.dynamic_update_slice_in_dim, start_index=step * length, axis=0, **_UNSIGNED)
            return jax.tree.map(write, state[0], ys), jax.tree.map(jnp.add, state[1], sums)

        def start() -> tuple:
            ys, sums = shapes
            return jax.tree.map(lambda y: jnp.zeros((count * length, *y.shape[1:]), y.dtype), ys), jax.tree.map(
                jnp.zeros_like, sums
            )

        return body, start

    def plain(shared: Any, xs: Any) -> tuple[Any, Any]:
        body, start = lane(shared, xs, 0, lanes * steps)
        return lax.fori_loop(0, lanes * steps, partial(body, keep=stored), start())

    def fast(shared: Any, xs: Any) -> tuple[Any, Any]:
        ys, sums = zip(*_side_by_side(steps, lane(shared, xs, 0, steps), lane(shared, xs, steps, steps)), strict=True)
        return jax.tree.map(lambda *two: stored(_joined(0, *two)), *ys), jax.tree.map(jnp.add, *sums)

    xs = jax.tree.map(lambda x: excerpt(x, {0: (0, lanes * steps * length)}), xs)
    shapes = jax.eval_shape(lambda: function(shared, jax.tree.map(lambda x: x[:length], xs), stored))
    ys, sums = (_unless_mapped(fast, plain) if lanes == 2 else plain)(shared, xs)
    return jax.tree.map(lambda y: y[:rows], ys), sums


def _read(tree: Any, index: Array | int) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False, **_UNSIGNED), tree)


def _write(tree: Any, values: Any, index: Array) -> Any:
    return jax.tree.map(partial(lax.dynamic_update_index_in_dim, index=index, axis=0, **_UNSIGNED), tree, values)


def _joined(axis: int, *halves: Array) -> Array:
    return jnp.concatenate(halves, axis)


def _unless_mapped(fast: Callable, plain: Callable) -> Callable:
    """Return `fast`, but `plain` under `vmap`, where a `while_loop` would copy its whole state at every step."""
    function = jax.custom_batching.custom_vmap(fast)

    @function.def_vmap
    def _(size: int, batched: list, *arrays: Any) -> tuple[Any, Any]:
        results = jax.vmap(plain, tuple(jax.tree.map(lambda mapped: 0 if mapped else None, batched)))(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return function


def _side_by_side(steps: int, *lanes: Lane) -> list[Any]:
    """For each of two lanes `(body, start)`, run `state = body(step, state, keep)` from `start()`. Return both states.

    `body` must pass through `keep` every array that it computes, but for dynamic updates of its state.
    """
    one = lax.optimization_barrier(np.int32(1))  # which XLA cannot see through

    def after(tree: Any) -> Array:
        """Return a zero that needs every array of the tree."""
        return (one - 1) * sum(leaf[(0,) * leaf.ndim].astype(np.int32) for leaf in jax.tree.leaves(tree))

    def apart(function: Callable[[], Any]) -> Any:
        function = jax.jit(function)
        return lax.switch(one, [lambda: jax.tree.map(jnp.zeros_like, function.eval_shape()), function])

    def run(body: Body, start: Callable[[], Any], zero: Array) -> tuple:
        @jax.jit
        def advance(step: Array, state: Any) -> tuple:
            kept = []
            state = body(step, state, lambda x: kept.append(stored(x)) or kept[-1])
            step += 1 + after((state, kept))  # any earlier, and XLA would copy the old count into shared memory
            return step < steps, step, state, kept

        state = start()
        spare = jax.tree.map(jnp.zeros_like, advance.eval_shape(zero, state)[-1])
        state, spare = jax.tree.map(lambda leaf: leaf + zero.astype(leaf.dtype), (state, spare))
        return lax.while_loop(
            lambda loop: loop[0], lambda loop: advance(*loop[1:3]), (zero < steps, zero, state, spare)
        )

    def both() -> tuple[list[Any], Array]:
        ready = [
            [lax.switch(one, [lambda: np.int32(0), lambda i=i: np.int32(i + 1)]) for i in range(first, first + 5)]
            for first in (0, 5)
        ]
        loops = [run(*lane, after(five)) for lane, five in zip(lanes, ready, strict=True)]
        return [loop[2] for loop in loops], after((loops, ready))

    states, zero = apart(both)
    return jax.tree.map(lambda leaf: stored(leaf, zero), states)
