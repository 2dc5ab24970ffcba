"""The floor: as many operations as an epoch's textbook products have, done as one large product."""

import jax
import jax.numpy as jnp
from workloads import Tick, Workload

SIDE = 2048


def train(workload: Workload, tick: Tick) -> None:
    a, b = jnp.ones((round(workload.flops * workload.steps / (2 * SIDE**2)), SIDE)), jnp.ones((SIDE, SIDE))
    multiply = jax.jit(lambda a, b, _: a @ b, donate_argnums=2, keep_unused=True)  # into memory that is in use already
    result = jax.block_until_ready(a + 1)
    tick(0)
    for _ in range(workload.epochs):
        result = jax.block_until_ready(multiply(a, b, result))
        tick(0)
