"""Which runs can share a program, and the step that they share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.devices.placement import Placement
from jaxnet.engine.feed import Feed
from jaxnet.engine.state import TrainState, weights_of
from jaxnet.programs.digests import digest_of
from jaxnet.programs.tracing import Trace
from jaxnet.training.fitting import first_run
from jaxnet.training.objective import Metrics
from jaxnet.training.step import TrainStep
from jaxnet.training.sweeps.trials import SEED, Trial, told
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

    def start(self, trial: Trial, feed: Feed, placement: Placement) -> tuple[TrainStep, TrainState]:
        """Begin a run as `fit` does, from plain numbers, which `build` can check."""
        try:
            step, start = self(jax.random.key(trial.seed), trial.settings)
            return step, first_run(step, start, feed, placement, seed=trial.seed).state
        except Exception as error:
            error.add_note(f"The sweep was starting the run with {trial}.")
            raise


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


def traceable(builder: Builder, family: list[Trial], traced: Callable[[Recipe], Trace]) -> Recipe:
    """Given trials that differ only in floats and seeds, find a recipe that traces as many of those as it can."""
    example = max(family, key=lambda trial: sum(bool(trial.values[name]) for name in trial.numbers))  # 0 hides much

    def formula(floats: set[str], kind: Callable[[float], Any]) -> str:
        settings = example.settings | {name: kind(float(example.settings[name])) for name in floats}
        jaxpr = traced(Recipe(builder, replace(example, settings=settings), ())).jaxpr
        return digest_of(jaxpr, [True] * len(jaxpr.outvars), lambda callback: "")

    def tried(*names: str) -> Recipe | None:
        recipe, floats = Recipe(builder, example, names), set(names) - {SEED}
        try:
            traced(recipe)
            # Code that asks whether a value is a `float` would not fail, but silently do something else. Of these
            # two kinds, which JAX treats alike, only the first is one.
            return recipe if not floats or formula(floats, np.float64) == formula(floats, np.array) else None
        except Exception:  # Code that needs a plain number may fail in any way. A real fault shows again without it.
            return None

    varying = [name for name in example.numbers if len({told(trial.values[name]) for trial in family}) > 1]
    if found := tried(*varying):
        return found
    found = Recipe(builder, example, ())
    for name in varying:
        found = tried(*found.traced, name) or found
    return found
