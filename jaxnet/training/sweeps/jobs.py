"""What `fit` does for one run, done for a stack of them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax

from jaxnet.reports.averages import Collected, by_name
from jaxnet.reports.history import History, Report
from jaxnet.training.evaluation import Evaluator
from jaxnet.training.fitting import blame_gradient, validation_report, validators_for
from jaxnet.training.objective import Metrics, Objective
from jaxnet.training.optimizers import learning_rates
from jaxnet.training.sweeps.groups import Stack, for_each, rows_of
from jaxnet.training.sweeps.sharing import Member, Recipe
from jaxnet.training.sweeps.sites import Site
from jaxnet.training.trainer import Job
from jaxnet.tree import PyTree


def job_of(recipe: Recipe, first: Member, size: int, objective: Objective, validation: Any, site: Site) -> Job:
    """Make the job of a group of `size` runs like the `first`, whose `objective` that is."""
    validators = validators_for(objective, validation, site.placement, partial(_StackEvaluator, recipe, size, site))
    with_rates = range(size if learning_rates(first.state.opt_state) else 0)

    def step(stack: Stack, batch: PyTree) -> tuple[Stack, Metrics]:
        states, metrics = for_each(recipe.train, stack.members, batch)
        return stack._replace(members=stack.members._replace(state=states)), metrics

    def described(stack: Stack, batch: PyTree) -> tuple[Stack, Mapping[str, Any]]:
        """All that a checkpoint must find unchanged."""
        after, metrics = step(stack, batch)
        scores = for_each(recipe.score, stack.members, batch, jax.random.key(0)) if validators else {}
        return after, by_name(metrics) | {f"val_{name}": score for name, score in by_name(scores).items()}

    def forward(member: Member, batch: PyTree) -> Any:
        state = member.state
        return recipe.step_of(member).objective.at(state.step)(state.params, state.buffers, batch, state.key, True)

    def blame(member: Member, batch: PyTree) -> str:
        return blame_gradient(partial(recipe.gradients, member.floats), member.state, batch)

    def measure(stack: Stack) -> Report:
        rates = History.of([learning_rates(rows_of(stack.members.state.opt_state, row)) for row in with_rates])
        return validation_report(validators, stack.members, dict(rates))

    return Job(described, step, forward, blame, measure, {name: each.feed for name, each in validators.items()})


class _StackEvaluator(Evaluator):
    """Takes a stack of members for its params."""

    def __init__(self, recipe: Recipe, size: int, site: Site, *args: Any) -> None:
        super().__init__(*args, runs=size)
        self._recipe, self.runner = recipe, site.runner((recipe, size, "validation"), self.step)

    def score(self, carry: Any, batch: PyTree, key: jax.Array) -> tuple[PyTree, Metrics]:
        found = by_name(for_each(self._recipe.score, carry.params, batch, key))
        return {}, {name: _by_run(each) if isinstance(each, Collected) else each for name, each in found.items()}


def _by_run(metric: Collected) -> Collected:
    """Put the examples first, along which batches are joined, and finish each run's apart."""

    def finish(*rows: PyTree) -> list[Any]:
        runs = range(jax.tree.leaves(rows)[0].shape[1])
        return [metric.finish(*jax.tree.map(lambda leaf, run=run: leaf[:, run], rows)) for run in runs]

    return Collected(jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), metric.rows), finish)
