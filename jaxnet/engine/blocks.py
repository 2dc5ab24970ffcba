"""Running many steps in one compiled call."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Any

import jax
import numpy as np

from jaxnet.batches import bytes_in, signature
from jaxnet.devices.placement import Placement
from jaxnet.devices.target import Target, targeting
from jaxnet.engine.diagnosis import symptom
from jaxnet.engine.feed import Block
from jaxnet.engine.guarding import guarded
from jaxnet.engine.looping import BlockPlan, Inputs, Leaves
from jaxnet.errors import warn_caller
from jaxnet.ops.dispatch import offered
from jaxnet.programs.adapting import options_for, substituted, suits_a_loop
from jaxnet.programs.compiling import compile_once, release_freed_memory
from jaxnet.programs.tracing import Program, trace
from jaxnet.reports.averages import by_name
from jaxnet.tree import PyTree, named_leaves

type Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

BLOCK_SECONDS = 0.6
"""Long enough to hide the cost of a call, short enough for Ctrl-C to act within a second."""
_MOST_LOGGED_BYTES = 16 << 20
_TOO_MANY_SHAPES = 10
_TRIAL_STEPS = 3  # A warm-up may make the first update nothing.


@dataclass
class _Compiled:
    """A step compiled for one kind of block."""

    plan: BlockPlan
    outputs: jax.tree_util.PyTreeDef
    constants: tuple[Leaves, Leaves]
    executable: Future[jax.stages.Compiled]
    hoards_memory: Callable[[jax.stages.Compiled], bool | None]
    seconds_per_step: float = float("inf")

    def run(self, changing: Leaves, inputs: Inputs, start: int, stop: int) -> tuple[Leaves, list[np.ndarray]]:
        """Use up `changing`, and return all the state's leaves and a log of each further result."""
        executable = self.executable.result()
        if self.plan.guarded or self.hoards_memory(executable):
            release_freed_memory()
        began = time.perf_counter()
        if self.plan.looped:
            changing, logs = executable(changing, inputs, np.int32(start), np.int32(stop))
            logs = [np.asarray(log)[start:stop] for log in logs]
        else:
            each_step = []
            for index in range(start, stop):
                changing, metrics = executable(changing, inputs, np.int32(index))
                each_step.append(metrics)
                if self.plan.guarded and np.asarray(metrics[-1]).any():
                    break
            logs = [np.stack(column) for column in zip(*jax.device_get(each_step), strict=True)]
        jax.block_until_ready(changing)
        self.seconds_per_step = (time.perf_counter() - began) / (stop - start)
        return self.plan.merged(changing, inputs.fixed), logs

    def results(self, leaves: Sequence[Any], logs: list[np.ndarray]) -> tuple[PyTree, dict[str, Any]]:
        state, metrics = jax.tree.unflatten(self.outputs, [*leaves, *logs][: self.outputs.num_leaves])
        return state, by_name(metrics)


class BlockRunner:
    """Runs a step over blocks, with one program per shape of batch.

    The loop's bounds are arguments, so a step goes through the same program wherever a block is cut. That is what
    makes a resumed run bit-identical.
    """

    def __init__(self, step: Step, placement: Placement, *, guard: bool = False) -> None:
        """With `guard`, a step refuses an update that is not finite, as `run_in_place` needs."""
        self._step, self._placement, self._guard = step, placement, guard
        self._programs: dict[Any, _Compiled] = {}

    def prepare(self, state: PyTree, block: Block) -> _Compiled:
        """Trace the step for this kind of block, and start compiling it."""
        kind = signature(block.batch)
        if kind not in self._programs:
            with targeting(Target.of(self._placement.devices[0])):
                self._programs[kind] = self._build(state, block)
            if len(self._programs) == _TOO_MANY_SHAPES:
                warn_caller(
                    f"The batches have come in {_TOO_MANY_SHAPES} shapes so far, and each new shape compiles the "
                    "program again. Pad them to one length or a few, as with Dataset.padded_batch(size, length)."
                )
        return self._programs[kind]

    def steps_within(self, seconds: float, state: PyTree, block: Block) -> int:
        """Estimate how many steps fit in `seconds`: one, until the first has been timed."""
        return max(1, int(seconds / self.prepare(state, block).seconds_per_step))

    def working_bytes(self) -> int | None:
        """Return the most that a step needs on a device beside its arguments, if one has compiled."""
        futures = [program.executable for program in self._programs.values()]
        found = [future.result().memory_analysis() for future in futures if future.done() and not future.exception()]
        return max((memory.temp_size_in_bytes for memory in found if memory), default=None)

    def run(self, state: PyTree, block: Block, start: int, stop: int) -> tuple[PyTree, dict[str, Any]]:
        """Run a block's steps from `start` to `stop`. Each metric comes back on the host, with an entry per step."""
        program = self.prepare(state, block)
        changing, inputs = _arguments(state, block, program.plan.changes, program.constants)
        # The steps update a copy in place. The original stays whole for the caller, a callback or a replay.
        leaves, logs = program.run(_copy(changing), inputs, start, stop)
        return program.results(leaves, logs)

    def run_in_place(
        self, state: PyTree, block: Block, start: int, stop: int
    ) -> tuple[PyTree, dict[str, Any], int, str | None]:
        """Like `run`, but the state is used up. Also return how many steps were good, and what broke in the next."""
        program = self.prepare(state, block)
        leaves, logs = program.run(*_arguments(state, block, program.plan.changes, program.constants), start, stop)
        refused = np.flatnonzero(logs[-1].any(1))
        good = int(refused[0]) if refused.size else stop - start
        state, metrics = program.results(leaves, [log[:good] for log in logs])
        if not refused.size:
            return state, metrics, good, None
        broken = compress((path for path, _ in named_leaves(state)), logs[-1][good])
        return state, metrics, good, symptom(program.results(leaves, [log[[good]] for log in logs])[1], lambda: broken)

    def trial(self, state: PyTree, block: Block) -> list[dict[str, Any]]:
        """Return the metrics of a few steps on a block's first batch: of one, where there is no room for a copy."""
        if self._guard:
            plan = (program := self.prepare(state, block)).plan
            first = jax.jit(lambda changing, inputs: plan.one_step(changing, inputs, jax.numpy.int32(0))[1][:-1])
            logs = [np.asarray(log)[None] for log in first(*_arguments(state, block, plan.changes, program.constants))]
            return [program.results(jax.tree.leaves(state), logs)[1]]
        found = []
        for _ in range(_TRIAL_STEPS):
            state, metrics = self.run(state, block, 0, 1)
            found.append(metrics)
        return found

    def _build(self, state: PyTree, block: Block) -> _Compiled:
        if jax.config.values["jax_disable_jit"]:
            raise ValueError(
                "This runs compiled. To debug under disable_jit, call the step from jn.make_step yourself."
            )

        def batch_at(stored: PyTree, stack: PyTree, index: jax.Array) -> PyTree:
            return self._placement.split(block.batch_at(index, stored, stack))

        with jax.sharding.use_abstract_mesh(self._placement.abstract_mesh):
            traced = trace(self._step, state, block.batch)
            fast = traced.jaxpr
            if not (loopable := suits_a_loop(fast)):
                fast = substituted(fast)
                loopable = suits_a_loop(fast)
        _check_outputs(state, traced.outputs)
        select = trace(batch_at, block.stored, block.stack, np.int32(0)).jaxpr
        changes, logged = traced.changes(len(jax.tree.leaves(state))), jax.tree.leaves(traced.outputs[1])
        if self._guard:
            with jax.sharding.use_abstract_mesh(self._placement.abstract_mesh):
                fast = guarded(replace(traced, jaxpr=fast), changes).jaxpr
            logged.append(jax.ShapeDtypeStruct((len(changes) + 1,), bool))
        constants = self._placement.put((fast.consts, select.consts))
        changing, inputs = jax.tree.map(_placed_shape, _arguments(state, block, changes, constants))
        plan = BlockPlan(
            step=Program.of(fast),
            select=Program.of(select),
            changes=changes,
            changing=changing,
            inputs=inputs,
            logs=tuple(jax.ShapeDtypeStruct((block.capacity, *metric.shape), metric.dtype) for metric in logged),
            looped=loopable and block.capacity * bytes_in(logged) <= _MOST_LOGGED_BYTES,
            guarded=self._guard,
            replicated=self._placement.sharding(),
            options=tuple(options_for(fast, len(self._placement.devices)).items()),
        )
        outputs = jax.tree.structure(traced.outputs)
        return _Compiled(plan, outputs, constants, compile_once(plan), cache(offered("hoards_memory")))


def _arguments(
    state: PyTree, block: Block, changes: tuple[bool, ...], constants: tuple[Leaves, Leaves]
) -> tuple[Leaves, Inputs]:
    leaves = jax.tree.leaves(state)
    fixed = tuple(leaf for leaf, changing in zip(leaves, changes, strict=True) if not changing)
    data = (*constants[1], *jax.tree.leaves((block.stored, block.stack)))
    return tuple(compress(leaves, changes)), Inputs(fixed, tuple(constants[0]), data)


def _placed_shape(leaf: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)


@jax.jit
def _copy(leaves: Leaves) -> Leaves:
    # `device_put(may_alias=False)` would be simpler, but hands random keys back uncopied.
    return tuple(leaf.copy() for leaf in leaves)


def _check_outputs(state: PyTree, outputs: PyTree) -> None:
    if not isinstance(outputs, tuple) or len(outputs) != 2:
        raise TypeError("A step must return (state, metrics).")
    if signature(outputs[0]) == signature(state):
        return
    before, after = ({path: f"{x.dtype}{list(x.shape)}" for path, x in named_leaves(t)} for t in (state, outputs[0]))
    for path in before | after:
        if before.get(path) != after.get(path):
            raise TypeError(
                f"A step must return a state like the one it took, but {path or 'the state'} went from "
                f"{before.get(path, 'nothing')} to {after.get(path, 'nothing')}. Start with the latter."
            )
    raise TypeError(f"A step took the state {jax.tree.structure(state)} but returned {jax.tree.structure(outputs[0])}.")
