"""Which runs can share a program, and the step that they share."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.devices.placement import Placement
from jaxnet.engine.feed import Feed
from jaxnet.engine.state import TrainState, weights_of
from jaxnet.programs.digests import digest_of, rounded
from jaxnet.programs.tracing import Trace
from jaxnet.training.fitting import first_run
from jaxnet.training.objective import Metrics
from jaxnet.training.step import TrainStep
from jaxnet.training.sweeps.trials import SEED, Trial, grouped, told
from jaxnet.tree import PyTree

type Build = Callable[..., tuple[Any, PyTree, Any]]
type Tracing = Callable[[Recipe], Trace]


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


def recipes_for(builder: Builder, family: list[Trial], traced: Tracing) -> Iterator[tuple[Recipe, list[Trial]]]:
    """Share trials that differ only in floats and seeds out among as few recipes as `build` allows."""
    varying = tuple(name for name in family[0].numbers if len({told(trial.values[name]) for trial in family}) > 1)
    if serves(recipe := Recipe(builder, family[0], varying), family, traced):
        yield recipe, family
        return
    plain = [name for name in varying if not serves(replace(recipe, traced=(name,)), family, traced)] or varying[:1]
    # Each value may take another branch of the code, which needs other numbers plain.
    for part in grouped(family, lambda trial: told([trial.values[name] for name in plain])):
        yield from recipes_for(builder, part, traced)


def serves(recipe: Recipe, trials: list[Trial], traced: Tracing) -> bool:
    """Tell whether the code does with the traced values what it does with plain ones."""
    floats = set(recipe.traced) - {SEED}
    largest = {name: max((trial.settings[name] for trial in trials), key=abs) for name in floats}  # 0 hides much

    def formula(values: dict[str, Any]) -> str:
        example = replace(recipe.example, settings=recipe.example.settings | values)
        jaxpr = rounded(traced(Recipe(recipe.builder, example, ())).jaxpr)
        return digest_of(jaxpr, [True] * len(jaxpr.outvars), lambda callback: "")

    try:
        traced(recipe)
        # Code that asks whether a value is a `float` would not fail, but silently do something else.
        return not floats or formula(largest) == formula({name: np.array(value) for name, value in largest.items()})
    except Exception:  # Code that needs a plain number may fail in any way.
        pass
    traced(replace(recipe, traced=()))  # A real fault shows with plain numbers too.
    return False
