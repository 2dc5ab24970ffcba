"""Two loops that run at the same time, one on each of two CPU cores.

A loop of short steps leaves all cores but one idle, because XLA shares only long operations among threads. It does run
two independent loops at once, on two conditions that this module arranges. If a release of XLA changes them, the
loops run one after the other and give the same result.

1. The loops share no memory. XLA reuses the memory of dead values, so each loop carries all that it computes, and
   all of that is read once both have ended.
2. Ten operations are ready at the same moment. Only then does XLA hand the later half of them to another thread.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.devices.target import target, usable_cores
from jaxnet.ops.cpu.memory import stored
from jaxnet.ops.forms import Keep


class Lane(NamedTuple):
    """The loop `state = body(step, state, keep)` from `start()`, for `steps` steps.

    `body` must pass through `keep` every array that it computes, but for the leaves of its state.
    """

    steps: int
    start: Callable[[], Any]
    body: Callable[[Array, Any, Keep], Any]


def cores() -> int:
    """The number of CPU cores that one program has to itself."""
    alone = jax.device_count() == 1 and jax.default_backend() == "cpu" and not target().crowded
    return usable_cores() if alone else 1


def side_by_side(first: Lane, second: Lane) -> list[Any]:
    """Run both lanes, and return their last states."""
    one = lax.optimization_barrier(np.int32(1))  # which XLA cannot see through

    def after(tree: Any) -> Array:
        """Return a zero that needs every array of the tree."""
        return (one - 1) * sum(leaf[(0,) * leaf.ndim].astype(np.int32) for leaf in jax.tree.leaves(tree))

    def token(number: int) -> Array:
        """An operation of its own, which XLA neither merges with others nor has to compile."""
        return lax.switch(one, [lambda: np.int32(0), lambda: np.int32(1 + number)])

    def run(lane: Lane, zero: Array) -> tuple:
        @jax.jit
        def advance(step: Array, state: Any) -> tuple:
            kept: list[Array] = []

            def keep(x: Array) -> Array:
                kept.append(stored(x))
                return kept[-1]

            state = lane.body(step, state, keep)
            step += 1 + after((state, kept))  # any earlier, and XLA would copy the old count into shared memory
            return step < lane.steps, step, state, kept

        state = lane.start()
        kept = jax.tree.map(jnp.zeros_like, advance.eval_shape(zero, state)[-1])
        first = zero < lane.steps, zero, *jax.tree.map(lambda leaf: leaf + zero.astype(leaf.dtype), (state, kept))
        return lax.while_loop(lambda loop: loop[0], lambda loop: advance(*loop[1:3]), first)

    @jax.jit
    def both() -> tuple[list[Any], Array]:
        tokens = [token(number) for number in range(10)]
        loops = run(first, after(tokens[:5])), run(second, after(tokens[5:]))
        return [loop[2] for loop in loops], after((loops, tokens))

    # In a branch of their own, the tokens are all that is ready at the start.
    states, zero = lax.switch(one, [lambda: jax.tree.map(jnp.zeros_like, both.eval_shape()), both])
    return jax.tree.map(lambda leaf: stored(leaf, zero), states)


def unless_mapped(in_lanes: Callable, plain: Callable) -> Callable:
    """Return `in_lanes`, but `plain` under `vmap`, where a `while_loop` would copy its whole state at every step."""
    function = jax.custom_batching.custom_vmap(in_lanes)

    @function.def_vmap
    def _(size: int, batched: list, *arrays: Any) -> tuple[Any, Any]:
        results = jax.vmap(plain, tuple(jax.tree.map(lambda mapped: 0 if mapped else None, batched)))(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return function
