"""Where groups train: how many runs go into one, and the threads and devices that take them in turn."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from typing import Any

import jax

from jaxnet.devices.placement import Placement
from jaxnet.devices.target import target, targeting, usable_cores
from jaxnet.engine.blocks import BlockRunner, Step
from jaxnet.engine.feed import Block, Feed
from jaxnet.pipeline import Dataset
from jaxnet.tree import PyTree

_CACHED_BYTES = 24 << 20
"""What a group's step may compute on a CPU. More runs than that are no faster, and wait longer for the last to end."""


class _SharedRunner(BlockRunner):
    def __init__(self, step: Step, placement: Placement, crowded: bool) -> None:
        super().__init__(step, placement)
        self._crowded, self._lock = crowded, threading.Lock()

    def prepare(self, state: PyTree, block: Block) -> Any:
        with self._lock:
            return super().prepare(state, block)

    def _build(self, state: PyTree, block: Block) -> Any:
        with targeting(target()._replace(crowded=self._crowded)):
            return super()._build(state, block)


class Site:
    """A device, with the data and the programs that all groups on it share."""

    def __init__(self, device: jax.Device, batches: Iterable[Any]) -> None:
        self.placement = Placement.of(device, ())
        self._feed, self._lock = Feed(batches, self.placement, resident=True), threading.Lock()
        self._runners: dict[Any, BlockRunner] = {}
        self.crowded = False

    def feed(self, batches: Iterable[Any]) -> Feed:
        with self._lock:
            return self._feed.over(batches)

    def runner(self, kind: Any, step: Step) -> BlockRunner:
        """Return the runner that the first `step` of this kind got."""
        return self._runners.setdefault(kind, _SharedRunner(step, self.placement, self.crowded))

    def holds(self, runs: int, bytes_each: int) -> bool:
        """Tell whether a group of so many runs is small enough."""
        if self.placement.devices[0].platform == "cpu":
            return runs * bytes_each <= _CACHED_BYTES
        return self.placement.has_room(runs * bytes_each)


def seats_at(sites: list[Site], bytes_each: int, data: Iterable[Any]) -> list[Site]:
    """List a site once for each group that it trains at a time. A small step gains little from a second core."""
    if not all(map(_reads_apart, data)) or not _threads_agree():
        return sites[:1]
    placement, cores = sites[0].placement, usable_cores()
    if len(sites) > 1 or placement.devices[0].platform != "cpu":
        return sites
    return sites * next((count for count in range(cores, 1, -1) if placement.has_room(count * bytes_each)), 1)


def _reads_apart(batches: Any) -> bool:
    """Tell whether two passes can be under way at once. A loader's may share a buffer or a file."""
    if isinstance(batches, Dataset):
        return all(link.kind != "generator" for link in batches.links())
    return isinstance(batches, list)


def _threads_agree() -> bool:
    """A new thread inherits no `with jax.enable_x64()` and the like."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: dict(jax.config.values)).result() == dict(jax.config.values)


def in_groups[T](items: list[T], fits: Callable[[int], bool], seats: int) -> list[list[T]]:
    """Cut `items` into equal groups, which can share a program. The last item fills up the last group."""
    most = next((size for size in range(len(items), 1, -1) if fits(size)), 1)
    # The time goes by the rounds that the seats take, and a group costs about as much as one more run.
    size = min(range(1, most + 1), key=lambda size: -(-len(items) // (size * seats)) * (size + 1))
    items = items + items[-1:] * (-len(items) % size)
    return [items[start : start + size] for start in range(0, len(items), size)]


def spread[T](work: Callable[[T, Site], None], items: Sequence[T], seats: list[Site], stop: threading.Event) -> None:
    """Call `work` for each item, at whichever seat is free. An error or Ctrl-C sets `stop` for the others."""
    if len(seats) == 1:
        for item in items:
            work(item, seats[0])
        return
    free = SimpleQueue[Site]()
    for site in seats:
        free.put(site)

    def seated(item: T) -> None:
        site = free.get()
        try:
            work(item, site)
        finally:
            free.put(site)

    pool = ThreadPoolExecutor(len(seats), "jaxnet-sweep")
    try:
        for future in as_completed([pool.submit(seated, item) for item in items]):
            future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
