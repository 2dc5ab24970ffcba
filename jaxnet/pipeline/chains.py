"""A pipeline as a list of what decides its elements and their order. Checkpoints store this, so keep it stable."""

from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxnet.pipeline.nests import named_leaves
from jaxnet.pipeline.stages import Rows, Stage
from jaxnet.pipeline.streams import Filter, Generate, Map, Prefetch


class Link(NamedTuple):
    """One stage, with its settings or, for a map or a filter, the user's function."""

    kind: Literal["settings", "map", "filter", "generator"]
    content: Any


def links(last: Stage) -> Iterator[Link]:
    """Yield the stages that end in `last`, but for those that change only the speed."""
    for stage in last.upstream():
        if isinstance(stage, Rows):
            source = stage.source
            # The first and the last element show what `gather` makes of the arrays.
            ends = source.gather(source.arrays, np.array([0, source.length - 1][: source.length], np.intp))
            yield Link("settings", (source.length, *named_leaves(source.meaning or source.arrays), *named_leaves(ends)))
        elif isinstance(stage, Map):
            yield Link("map", stage.fn)
        elif isinstance(stage, Filter):
            yield Link("filter", stage.predicate)
        elif isinstance(stage, Generate):
            yield Link("generator", stage.args)
        elif not isinstance(stage, Prefetch):
            own: tuple[Field, ...] = fields(stage) if is_dataclass(stage) else ()
            settings = named_leaves({each.name: getattr(stage, each.name) for each in own if each.name != "parent"})
            yield Link("settings", (type(stage).__name__, len(stage.parents), *settings))
