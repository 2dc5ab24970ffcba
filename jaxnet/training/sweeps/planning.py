"""Putting a sweep's runs into groups."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxnet.batches import bytes_in, shapes_of
from jaxnet.devices.target import usable_cores
from jaxnet.engine.feed import Feed
from jaxnet.programs.adapting import bytes_computed, suits_a_loop
from jaxnet.programs.tracing import Trace, trace
from jaxnet.training.sweeps.folder import SweepFolder
from jaxnet.training.sweeps.sharing import Builder, Member, Recipe, recipes_for, serves
from jaxnet.training.sweeps.sites import Site, in_groups, seats_at
from jaxnet.training.sweeps.trials import Trial, grouped


class Data(NamedTuple):
    batches: Iterable[Any]
    validation: Any

    @property
    def held(self) -> dict[str, Iterable[Any]]:
        """The validation sets by name."""
        if isinstance(self.validation, Mapping):
            return {str(name): each for name, each in self.validation.items()}
        return {} if self.validation is None else {"": self.validation}


class Group(NamedTuple):
    """Runs that train as one stack. The last may be there several times."""

    recipe: Recipe
    trials: list[Trial]
    folder: Path | None = None


def plan(
    builder: Builder, trials: list[Trial], data: Data, sites: list[Site], folder: SweepFolder | None
) -> tuple[list[Group], list[Site]]:
    """Return the groups that a checkpoint holds, then groups of the other trials, and the seats to train them at."""
    site, feed = sites[0], sites[0].feed(data.batches)
    feeds = (Feed(each, site.placement, resident=False, name="validation") for each in data.held.values())
    held = next((each.first_batch(0) for each in feeds), None)
    start = cache(lambda trial: shapes_of(builder.start(trial, feed, site.placement)[1]))

    @cache
    def traced(recipe: Recipe) -> Trace:
        member = Member(start(recipe.example), site.placement.put(recipe.floats_of(recipe.example)))
        return trace(recipe.both, member, feed.first_batch(0), held)

    def bytes_of(recipe: Recipe) -> int:
        # Beside what a step computes, a group holds its state, a copy for the next stretch, and the best.
        return bytes_computed(traced(recipe).jaxpr) + 3 * bytes_in(start(recipe.example))

    groups, recipes = list[Group](), dict[Any, Recipe]()
    for path, names, found in folder.stored(trials) if folder else ():
        recipe = Recipe(builder, found[0], names)
        if recipes.setdefault(kind := found[0].but_for(names), recipe) is recipe and not serves(recipe, found, traced):
            raise ValueError(f"{path.parent} holds a different sweep: build has changed. Use another folder.")
        groups.append(Group(recipes[kind], found, path))
    stored, sharing = {trial for group in groups for trial in group.trials}, dict[Recipe, list[Trial]]()
    for family in grouped((each for each in trials if each not in stored), lambda trial: trial.but_for(trial.numbers)):
        sharing.update(recipes_for(builder, family, traced))

    seats = seats_at(sites, max(map(bytes_of, [*recipes.values(), *sharing])), [data.batches, *data.held.values()])
    for recipe, alike in sharing.items():
        # XLA's own convolutions are slow on a CPU, and slower still when stacked.
        fits = (
            partial(site.holds, bytes_each=bytes_of(recipe)) if suits_a_loop(traced(recipe).jaxpr) else lambda _: False
        )
        for same_data in grouped(alike, lambda trial: trial.fold):
            for group in in_groups(same_data, fits, len(seats)):
                groups.append(Group(recipe, group, folder.add(recipe.traced, group) if folder else None))
    site.crowded = len(sites) == 1 and 1 < usable_cores() == len(seats) <= len(groups)
    return groups, seats
