"""Where a step's time goes: its speed, its memory and its costliest layers."""

import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnet.batches import as_batch
from jaxnet.devices.target import Target, targeting
from jaxnet.programs.counting import operations_by_scope
from jaxnet.programs.tracing import trace
from jaxnet.tree import PyTree, joined

_REST = "(the rest)"
_SECONDS, _LEAST_STEPS, _MOST_STEPS = 0.5, 3, 100
_ROWS_SHOWN = 10
_INSTRUCTION = re.compile(r'^\s*(?:ROOT )?%?([\w.-]+) = .*? ([\w-]+)\((?:.*op_name="([^"]*)")?', re.MULTILINE)


class Cost(NamedTuple):
    """A layer's own share of the measured time, and its operations, forward and backward together."""

    path: str
    share: float
    operations: int


@dataclass(frozen=True, repr=False)
class Profile:
    """What one step costs. It prints as a table.

    Attributes:
        seconds: The median time of a step.
        operations: The multiplications and additions in its matrix products and convolutions.
        peak_bytes: The compiler's count of what a device holds: arguments, results and all in between.
        layers: The costliest first. The loss, the optimiser and all else outside a layer are one entry.
    """

    seconds: float
    operations: int
    peak_bytes: int
    layers: tuple[Cost, ...]

    @property
    def operations_per_second(self) -> float:
        return self.operations / self.seconds

    def __repr__(self) -> str:
        shown = self.layers[:_ROWS_SHOWN]
        width = max(len(path) for path in ["Layer", *(cost.path for cost in shown)])
        lines = [
            f"{self.seconds * 1e3:,.3f} ms per step, {self.operations_per_second / 1e9:,.1f} GFLOP/s, "
            f"peak memory {self.peak_bytes / 1e6:,.1f} MB",
            f"{'Layer':{width}}    Time       MFLOP",
            *(f"{path:{width}}  {share:6.1%}  {operations / 1e6:10,.1f}" for path, share, operations in shown),
        ]
        return "\n".join(lines)


def profile(step: Callable[[PyTree, PyTree], tuple[PyTree, Any]], state: PyTree, batch: PyTree) -> Profile:
    """Time `step(state, batch) -> (state, metrics)` on a copy of the state, and find its costliest layers."""
    batch = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(as_batch(x)), batch)
    state = jax.tree.map(jnp.copy, state)  # The step may donate it.
    jitted: Any = step if hasattr(step, "lower") else jax.jit(step)
    jax.block_until_ready(state := _state_in(jitted(state, batch)))  # A first step may add buffers, or move the state.
    with targeting(Target("any")):  # A platform's forms may take more or fewer operations for the same result.
        operations = operations_by_scope(trace(step, state, batch).jaxpr)
    compiled, times = jitted.lower(state, batch).compile(), list[float]()

    def timed() -> float:
        nonlocal state
        start = time.perf_counter()
        state = jax.block_until_ready(compiled(state, batch))[0]
        return time.perf_counter() - start

    while len(times) < _LEAST_STEPS or (sum(times) < _SECONDS and len(times) < _MOST_STEPS):
        times.append(timed())
    spent = Counter[str]()
    for name, duration in _durations(compiled.as_text(), lambda: [timed() for _ in range(len(times) // 5 + 1)]):
        spent[_layer_in(name, operations)] += duration
    costs = [Cost(path or _REST, spent[path] / (spent.total() or 1), count) for path, count in operations.items()]
    costs = sorted((cost for cost in costs if cost.share or cost.operations), key=lambda cost: cost[1:], reverse=True)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Profile(statistics.median(times), operations.total(), held + memory.temp_size_in_bytes, tuple(costs))


def _state_in(result: Any) -> PyTree:
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError("profile takes a step that returns (state, metrics), such as jn.make_step makes.")
    return result[0]


def _durations(program: str, run: Callable[[], Any]) -> list[tuple[str, int]]:
    """Run under JAX's profiler. List the nanoseconds of each instruction, with the name of what it was traced from."""
    # The time of a loop or a call is that of the instructions within it.
    names = {
        own: name for own, kind, name in _INSTRUCTION.findall(program) if kind not in ("while", "call", "conditional")
    }
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = (event for plane in data.planes for line in plane.lines for event in line.events)
    found = ((dict(event.stats).get("hlo_op"), int(event.duration_ns)) for event in events)
    return [(names[own], duration) for own, duration in found if own in names]


def _layer_in(name: str, paths: Container[str]) -> str:
    """Find the path in a name such as `jit(step)/transpose(jvp(block_0))/checkpoint/mlp/jit(gelu)/tanh`."""
    path = ""  # A loop's `body` is no layer of that name.
    for part in re.sub(r"jit\([^()]*\)|\bwhile/(body|cond)\b|\w+\(|\)", "", name).split("/")[:-1]:
        path = joined(path, part) if part and joined(path, part) in paths else path
    return path
