"""Which runs can share a program, and the step that they share."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.engine.state import TrainState, weights_of
from jaxnet.programs.digests import digest_of
from jaxnet.programs.tracing import Trace, trace
from jaxnet.training.objective import Metrics
from jaxnet.training.step import TrainStep
from jaxnet.training.sweeps.trials import SEED, Trial, grouped, told
from jaxnet.tree import PyTree

type Build = Callable[..., tuple[Any, PyTree, Any]]


class Member(NamedTuple):
    """A run's state, with the float settings that its program takes as arguments."""

    state: TrainState
    floats: dict[str, Any]


class Builder:
    """Calls the user's `build`, on one thread at a time."""

    def __init__(self, build: Build, make_step: Callable[[Any, Any], TrainStep]) -> None:
        self._build, self._make_step, self._lock = build, make_step, threading.RLock()

    def __call__(self, key: jax.Array, settings: dict[str, Any]) -> tuple[TrainStep, PyTree]:
        with self._lock:
            built = self._build(key, **settings)
        if not isinstance(built, tuple | list) or len(built) != 3:
            raise TypeError("build(key, **settings) must return (objective, params, optimizer), as fit takes them.")
        if isinstance(built[1], TrainState):
            raise TypeError("build returned a TrainState, but each run of a sweep starts anew. Return state.weights.")
        return self._make_step(built[0], built[2]), built[1]


@dataclass(frozen=True, eq=False)
class Recipe:
    """One program for all the runs that differ from `example` only in the `traced` values."""

    builder: Builder
    example: Trial
    traced: tuple[str, ...]

    def floats_of(self, trial: Trial) -> dict[str, Any]:
        return {name: np.float64(trial.settings[name]) for name in self.traced if name != SEED}

    def step_of(self, member: Member) -> TrainStep:
        """Build inside the program. The compiler drops the params that this makes."""
        if not self.traced:
            return self._plain
        # Weakly typed, as Python's floats are, or they would turn bfloat16 into float32.
        floats = {name: jax.lax.full_like(0.0, value) for name, value in member.floats.items()}
        with jax.ensure_compile_time_eval():  # What depends on neither is worked out once, and not at each step.
            key = member.state.key if SEED in self.traced else jax.random.key(self.example.seed)
            return self.builder(key, self.example.settings | floats)[0]

    @cached_property
    def _plain(self) -> TrainStep:
        with jax.core.eval_context():
            return self.builder(jax.random.key(self.example.seed), self.example.settings)[0]

    def train(self, member: Member, batch: PyTree) -> tuple[TrainState, Metrics]:
        return self.step_of(member).with_weights(member.state, batch)

    def score(self, member: Member, batch: PyTree, key: jax.Array) -> Metrics:
        return _scores(self.step_of(member), member.state, batch, key)

    @cached_property
    def gradients(self) -> Callable[..., Any]:
        """From floats, a state and a batch. One program explains all the runs that diverge."""
        return jax.jit(lambda floats, state, batch: self.step_of(Member(state, floats)).gradients(state, batch))

    def both(self, member: Member, batch: PyTree, held: PyTree) -> tuple[TrainState, Metrics, Metrics]:
        """Train on one batch, and score another if there is one."""
        step, state = self.step_of(member), member.state
        scores = {} if held is None else _scores(step, state, held, state.key)
        return *step.with_weights(state, batch), scores


def _scores(step: TrainStep, state: TrainState, batch: PyTree, key: jax.Array) -> Metrics:
    return step.objective.at(state.step)(*weights_of(state), batch, key, False)[1][1]


def recipes_for(
    builder: Builder, family: list[Trial], start: Callable[[Trial], TrainState], batch: PyTree, held: PyTree
) -> Iterator[tuple[Recipe, list[Trial], Trace]]:
    """Share out trials that differ only in floats and seeds among as few programs as `build` allows."""
    example = family[-1]
    state = start(example)

    def tried(names: tuple[str, ...], trial: Trial = example, state: TrainState = state) -> Trace:
        recipe = Recipe(builder, trial, names)
        return trace(recipe.both, Member(state, jax.tree.map(np.float32, recipe.floats_of(trial))), batch, held)

    def works(names: tuple[str, ...]) -> Trace | None:
        try:
            return tried(names)
        except Exception:  # Code that needs a plain number may fail in any way. A real fault shows again without it.
            return None

    varying = [name for name in example.numbers if len({told(trial.values[name]) for trial in family}) > 1]
    traced = tuple(varying)
    if (found := works(traced)) is None:
        traced = ()
        for name in varying:
            if (more := works((*traced, name))) is not None:
                traced, found = (*traced, name), more
    for trials in grouped(family, lambda trial: trial.but_for(traced)):
        # A plain float may decide the shapes.
        own = found if found and example in trials else tried(traced, trials[-1], start(trials[-1]))
        yield Recipe(builder, trials[-1], traced), trials, own
