"""The program that runs a step over a block."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.programs.tracing import Program

type Leaves = tuple[Any, ...]


class Inputs(NamedTuple):
    """What a program only reads. Flat, so that an executable holds nothing of one call's pytrees."""

    fixed: Leaves
    constants: Leaves
    data: Leaves


@dataclass(frozen=True)
class BlockPlan:
    """All that the program is made from. Equal plans share an executable, so the methods must read nothing else.

    Attributes:
        step: From the constants, the state and a batch to the state and the metrics.
        select: From the data and an index to a batch.
        changes: Marks the leaves of the state that the step does not just pass on.
        changing: The shapes and shardings of those leaves, and `inputs` those of all the others.
        logs: The shapes of the metrics of a whole block.
        looped: Whether a call takes many steps or one.
        guarded: Whether the step's last result flags that it refused its update, which ends the loop.
        replicated: The sharding of the metrics.
        options: For the compiler.
    """

    step: Program
    select: Program
    changes: tuple[bool, ...]
    changing: Leaves
    inputs: Inputs
    logs: Leaves
    looped: bool
    guarded: bool
    replicated: jax.sharding.Sharding
    options: tuple[tuple[str, Any], ...]

    def lower(self) -> jax.stages.Lowered:
        function: Callable[..., Any] = self.many_steps if self.looped else self.one_step
        outputs = self._shardings, self.replicated
        jitted = jax.jit(function, donate_argnums=0, out_shardings=outputs, compiler_options=dict(self.options))
        return jitted.lower(self.changing, self.inputs, *[np.int32(0)] * (2 if self.looped else 1))

    def one_step(self, changing: Leaves, inputs: Inputs, index: jax.Array) -> tuple[Leaves, Leaves]:
        batch = self.select(*inputs.data, index)
        results = self.step(*inputs.constants, *self.merged(changing, inputs.fixed), *batch)
        changing = tuple(compress(results, self.changes))
        if self.replicated.num_devices > 1:
            changing = jax.lax.with_sharding_constraint(changing, self._shardings)
        return changing, tuple(results[len(self.changes) :])

    def many_steps(self, changing: Leaves, inputs: Inputs, start: jax.Array, stop: jax.Array) -> tuple[Leaves, Leaves]:
        def body(index: jax.Array, carry: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            changing, metrics = self.one_step(carry[0], inputs, index)
            return changing, tuple(
                jax.lax.dynamic_update_index_in_dim(log, value, index, 0, allow_negative_indices=False)
                for log, value in zip(carry[1], metrics, strict=True)
            )

        logs = tuple(jnp.zeros(log.shape, log.dtype) for log in self.logs)
        if not self.guarded:
            return jax.lax.fori_loop(start, stop, body, (changing, logs))

        def going(carry: tuple[jax.Array, Leaves, Leaves]) -> jax.Array:
            return (carry[0] < stop) & ~carry[2][-1][jnp.maximum(carry[0] - 1, 0)].any()

        return jax.lax.while_loop(going, lambda c: (c[0] + 1, *body(c[0], c[1:])), (start, changing, logs))[1:]

    def merged(self, changing: Leaves, fixed: Leaves) -> Leaves:
        sources = {True: iter(changing), False: iter(fixed)}
        return tuple(next(sources[changes]) for changes in self.changes)

    @property
    def _shardings(self) -> Leaves:
        return tuple(leaf.sharding for leaf in self.changing)
