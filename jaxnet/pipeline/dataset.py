"""`Dataset`: the public face of a pipeline."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxnet.errors import positive_int
from jaxnet.pipeline import arranging, chains, joins, plans, sources, streams
from jaxnet.pipeline.nests import Nest, describe, map_leaves, named_leaves
from jaxnet.pipeline.shuffling import as_seed
from jaxnet.pipeline.stages import Cardinality, Rows, Stage


class Dataset:
    """A lazy sequence of elements, each a NumPy array or a tuple or dict of them. No method changes it.

    Each `for` loop gets the next pass, so a shuffled set comes in a new order; `epoch(k)` is always the same pass.

    >>> batches = Dataset.range(10).repeat().batch(4).take(3)
    >>> [batch.tolist() for batch in batches]
    [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]
    >>> batches
    <Dataset of 3 × int64[4]: range(0, 10).repeat().batch(4).take(3)>
    """

    def __init__(self, stage: Stage, recipe: str) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("Make a Dataset with Dataset.from_arrays or Dataset.from_generator.")
        self._stage, self._recipe, self._passes = stage, recipe, Counter[str]()

    @staticmethod
    def from_arrays(tree: Nest) -> "Dataset":
        """Slice an array, or a tuple or dict of arrays, along the first axis. Nothing is copied or read in.

        Memory maps, lists, JAX arrays, PyTorch tensors, and pandas frames and series count as arrays.
        """
        return Dataset(Rows(sources.of_arrays(tree)), "from_arrays()")

    @staticmethod
    def from_generator(fn: Callable[..., Iterable[Nest]], args: Sequence[Any] = ()) -> "Dataset":
        """Call `fn(*args)` anew on each pass, and copy what it yields."""
        if not callable(fn):
            raise TypeError(
                f"from_generator needs a function to call on each pass, but got a {type(fn).__name__} object. "
                "Write from_generator(fn, args=(...)) or from_generator(lambda: fn(...)), not from_generator(fn(...))."
            )
        return Dataset(streams.Generate(fn, tuple(args)), f"from_generator({_name(fn)})")

    @staticmethod
    def range(*bounds: int) -> "Dataset":
        """The numbers of Python's `range(*bounds)`, as int64."""
        return Dataset(Rows(sources.of_range(range(*bounds))), repr(range(*bounds)))

    @staticmethod
    def from_tokens(tokens: Any, length: int, *, stride: int = 1) -> "Dataset":
        """Windows `(x, next x)` of `length` tokens, one at every `stride`-th offset of a long array.

        Shuffle and batch them to train. With `stride=length` no token is predicted twice, which suits evaluation.
        """
        length, stride = positive_int("length", length), positive_int("stride", stride)
        windows = Rows(sources.of_tokens(tokens, length, overlapping=stride < length))
        return Dataset(arranging.selection(windows, slice(0, None, stride)), f"from_tokens({length}, stride={stride})")

    @staticmethod
    def from_token_lanes(tokens: Any, length: int, lanes: int) -> "Dataset":
        """Batches `(x, next x)` of shape `(lanes, length)`, whose rows each go on where the last batch's ended.

        This is the order for truncated backpropagation. Tokens at the end that fill no whole batch are left out.
        """
        length, lanes = positive_int("length", length), positive_int("lanes", lanes)
        source = sources.of_tokens(tokens, length, overlapping=False)
        steps = (len(source.arrays) - 1) // (lanes * length)
        if steps == 0:
            raise ValueError(f"{lanes} lanes of {length} need {lanes * length + 1} tokens, not {len(source.arrays)}.")
        windows = plans.Lanes(Rows(source), lanes, length, steps)
        return Dataset(plans.Batch(windows, lanes), f"from_token_lanes({length}, {lanes})")

    def zip(*datasets: Nest) -> "Dataset":
        """Pair data sets up until the shortest ends: `Dataset.zip(a, b)`, or a tuple or dict of data sets."""
        nest = datasets[0] if len(datasets) == 1 else datasets
        parts = [_checked("zip", part) for _, part in named_leaves(nest)]
        if not parts:
            raise ValueError("zip needs at least one Dataset.")

        def rebuild(elements: Sequence[Nest]) -> Nest:
            remaining = iter(elements)
            return map_leaves(lambda _: next(remaining), nest)

        recipe = f"zip({', '.join(part._recipe for part in parts)})"
        return Dataset(joins.zipped([part._stage for part in parts], rebuild), recipe)

    def concatenate(self, other: "Dataset") -> "Dataset":
        """These elements and then those of `other`."""
        stage = joins.Concatenate(self._stage, _checked("concatenate", other)._stage)
        return self._then(stage, f"concatenate({other._recipe})")

    def shuffle(self, buffer_size: int | None = None, *, seed: int | np.random.Generator | None = 0) -> "Dataset":
        """A new order in each epoch: any permutation, or what a buffer of that size can reach. Streams need one."""
        buffer = None if buffer_size is None else positive_int("buffer_size", buffer_size)
        seed = as_seed(seed)
        call = f"shuffle({'' if buffer is None else f'{buffer}, '}seed={seed})"
        shuffled = self._then(arranging.shuffle(self._stage, buffer, seed), call)
        shuffled._passes = Counter()
        return shuffled

    def sample(
        self, weights: Any, count: int | None = None, *, seed: int | np.random.Generator | None = 0
    ) -> "Dataset":
        """Draw elements with replacement, in proportion to `weights`: in each epoch `count`, or as many as there are.

        >>> [int(number) for number in Dataset.range(3).sample([0, 0, 5], 4)]
        [2, 2, 2, 2]
        """
        draws, seed = None if count is None else positive_int("count", count), as_seed(seed)
        sampled = self._then(arranging.sample(self._stage, weights, draws, seed), f"sample(seed={seed})")
        sampled._passes = Counter()
        return sampled

    def repeat(self, count: int | None = None) -> "Dataset":
        """`count` passes, or with None or -1, passes without end. An earlier `shuffle` orders each pass anew."""
        times = None if count is None else _count_or_all(count)
        stage = arranging.before_maps(self._stage, lambda stage: plans.Repeat(stage, times))
        return self._then(stage, f"repeat({'' if times is None else times})")

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "Dataset":
        """Stack consecutive elements. The last batch may be short, unless `drop_remainder` leaves it out."""
        stage = plans.Batch(self._stage, positive_int("batch_size", batch_size), drop_remainder)
        return self._then(stage, f"batch({batch_size})")

    def padded_batch(
        self, batch_size: int, padded_shapes: Nest = None, padding_values: Nest = None, drop_remainder: bool = False
    ) -> "Dataset":
        """Like `batch`, padding each axis at its end: to the batch's longest, with zeros, unless told otherwise.

        `padded_shapes` and `padding_values` are one value for all arrays, or nest like an element. A shape is a
        length or a list of sizes, in which None means the longest. Fixed shapes save `fit` a compilation per length.
        """
        size = positive_int("batch_size", batch_size)
        stage = plans.Batch(self._stage, size, drop_remainder, (padded_shapes, padding_values))
        return self._then(stage, f"padded_batch({size})")

    def unbatch(self) -> "Dataset":
        """Split each element along its first axis."""
        stage = self._stage
        undone = isinstance(stage, plans.Batch) and not stage.drop_remainder and stage.padding is None
        return self._then(stage.parents[0] if undone else streams.Unbatch(stage), "unbatch()")

    def window(self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False) -> "Dataset":
        """Stack `size` elements that lie `stride` apart, starting anew every `shift` elements (by default, `size`)."""
        size, stride = positive_int("size", size), positive_int("stride", stride)
        shift = size if shift is None else positive_int("shift", shift)
        return self._then(streams.Window(self._stage, size, shift, stride, drop_remainder), f"window({size}, {shift})")

    def take(self, count: int) -> "Dataset":
        """The first `count` elements, or with -1, all. From a shuffled set, the same ones in every epoch."""
        return self._then(arranging.selection(self._stage, slice(_count_or_all(count))), f"take({count})")

    def skip(self, count: int) -> "Dataset":
        """All but the first `count` elements, or with -1, none. From a shuffled set, the same ones in every epoch."""
        chosen = slice(0) if _count_or_all(count) is None else slice(operator.index(count), None)
        return self._then(arranging.selection(self._stage, chosen), f"skip({count})")

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Every `num_shards`-th element, from `index` on. From a shuffled set, the same ones in every epoch."""
        num_shards, index = positive_int("num_shards", num_shards), operator.index(index)
        if not 0 <= index < num_shards:
            raise ValueError(f"index must be from 0 to {num_shards - 1}, but got {index}.")
        stage = arranging.selection(self._stage, slice(index, None, num_shards))
        return self._then(stage, f"shard({num_shards}, {index})")

    def split(self, fraction: float, *, seed: int = 0, stratify: Any = None) -> tuple["Dataset", "Dataset"]:
        """Return a random `fraction` of the elements and the rest, each in its old order, and neither empty.

        `stratify` is an array with one label per element; each label is then divided in the same proportion.
        """
        chosen, rest = arranging.split(self._stage, len(self), fraction, as_seed(seed), stratify)
        return self._then(chosen, f"split({fraction:.3g})[0]"), self._then(rest, f"split({fraction:.3g})[1]")

    def folds(self, count: int, *, seed: int = 0) -> list[tuple["Dataset", "Dataset"]]:
        """Deal the examples of these batches into `count` folds. Return the batches without each fold, and of it."""
        pairs = arranging.folds(self._stage, positive_int("folds", count), as_seed(seed))
        return [
            (self._then(rest, f"folds({count})[{fold}][0]"), self._then(held, f"folds({count})[{fold}][1]"))
            for fold, (rest, held) in enumerate(pairs)
        ]

    def map(self, fn: Callable[..., Nest], workers: int = 1) -> "Dataset":
        """Apply `fn` to each element, unpacking a tuple into arguments. Several `workers` threads keep the order."""
        stage = streams.Map(self._stage, fn, positive_int("workers", workers))
        return self._then(stage, f"map({_name(fn)})")

    def filter(self, predicate: Callable[..., Any]) -> "Dataset":
        """Keep the elements for which `predicate` is true, unpacking a tuple into arguments."""
        return self._then(streams.Filter(self._stage, predicate), f"filter({_name(predicate)})")

    def cache(self) -> "Dataset":
        """Keep the first whole pass in memory and replay it, in that order. Shuffle afterwards."""
        if self.cardinality == math.inf:
            raise ValueError("An endless data set cannot be cached. Call cache before repeat.")
        return self._then(streams.Cached(self._stage), "cache()")

    def prefetch(self, buffer_size: int = 2) -> "Dataset":
        """Prepare up to `buffer_size` elements ahead, on a thread. `fit` does this by itself."""
        stage = streams.Prefetch(self._stage, positive_int("buffer_size", buffer_size))
        return self._then(stage, f"prefetch({buffer_size})")

    def epoch(self, number: int) -> "Dataset":
        """The pass with that number, counted from 0, however often it is read."""
        if (number := operator.index(number)) < 0:
            raise ValueError(f"Epochs count from 0, but got {number}.")
        stage = arranging.before_maps(self._stage, lambda stage: plans.Pin(stage, number))
        return self._then(stage, f"epoch({number})")

    @property
    def cardinality(self) -> Cardinality:
        """The number of elements in a pass: an int, `math.inf` if endless, or None if unknown."""
        return self._stage.cardinality

    @property
    def source(self) -> sources.Source | None:
        """The stored arrays, if this is an index plan of batches that a device can gather; else None."""
        source = self._stage.source
        return source if source is not None and source.traceable and len(self._stage.shape) == 1 else None

    @property
    def unbatched(self) -> bool:
        """Whether the elements are known to be examples. A generator or a map of numbers may make batches."""
        stage = self._stage
        if stage.count(plans.Batch) or stage.count(streams.Generate):
            return False
        rows = tuple(each.source.layout() for each in stage.upstream() if isinstance(each, Rows))
        return not stage.count(streams.Map) or any(leaf.ndim for _, leaf in named_leaves(rows))

    def links(self) -> Iterator[chains.Link]:
        """Yield all that decides the elements and their order, from the last stage to the first."""
        return chains.links(self._stage)

    def stored_arrays(self) -> list[Nest]:
        """Return the arrays that the pipeline starts from, uncopied."""
        return [each.source.meaning or each.source.arrays for each in self._stage.upstream() if isinstance(each, Rows)]

    def row_blocks(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """Yield the rows of `source` behind a pass, from batch `start` on, as `(batches, batch_size)` arrays."""
        if self.source is None:
            raise ValueError(f"Only an index plan of batches has row blocks, and {self._recipe} is none.")
        return self._stage.row_blocks(epoch, start)

    def __iter__(self) -> Iterator[Nest]:
        self._passes[self._recipe] += 1
        return self._stage.elements(self._passes[self._recipe] - 1)

    def __len__(self) -> int:
        if isinstance(self.cardinality, int):
            return self.cardinality
        if self.cardinality == math.inf:
            raise TypeError(f"{self._recipe} has no length: repeat() makes it endless. Bound it with take(n).")
        raise TypeError(
            f"The length of {self._recipe} is unknown until it has run, as after any from_generator, filter or "
            "unbatch. Count it with sum(1 for _ in dataset)."
        )

    def __bool__(self) -> bool:
        return self.cardinality != 0

    def __repr__(self) -> str:
        stage = self._stage
        count = {None: "?", math.inf: "∞"}.get(stage.cardinality) or f"{stage.cardinality:,}"
        element = "elements" if stage.source is None else f"× {describe(stage.source.layout(stage.shape))}"
        return f"<Dataset of {count} {element}: {self._recipe}>"

    def _then(self, stage: Stage, call: str) -> "Dataset":
        recipe = f"{self._recipe}.{call}"
        derived = Dataset(stage, recipe if len(recipe) <= 200 else f"{recipe[:80]} … {recipe[-110:]}")
        if self._stage.count(plans.RANDOM):
            derived._passes = self._passes  # so that `shuffled.batch(64)`, written inside an epoch loop, reshuffles
        return derived


def iterate_batches(
    x: Any, y: Any, batch_size: int, shuffle: bool = True, seed: int | np.random.Generator | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield one pass of `(x, y)` batches, the last of them perhaps short. Each call has a new order unless seeded.

    >>> [labels.tolist() for _, labels in iterate_batches(np.zeros((5, 3)), np.arange(5), 2, shuffle=False)]
    [[0, 1], [2, 3], [4]]
    """
    examples = Dataset.from_arrays((x, y))
    if not examples:
        raise ValueError("x and y are empty, so there is nothing to batch.")
    return iter((examples.shuffle(seed=seed) if shuffle else examples).batch(batch_size))


def _count_or_all(count: Any) -> int | None:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < -1:
        raise ValueError(f"count must be a whole number of at least 0, or -1 for all, but got {count!r}.")
    return None if count == -1 else operator.index(count)


def _checked(method: str, other: Any) -> Dataset:
    if not isinstance(other, Dataset):
        raise TypeError(f"{method} takes Datasets, but got a {type(other).__name__}. Wrap arrays with from_arrays.")
    return other


def _name(fn: Callable[..., Any]) -> str:
    if not callable(fn):
        raise TypeError(f"Expected a function, but got a {type(fn).__name__}.")
    return getattr(fn, "__name__", type(fn).__name__)
