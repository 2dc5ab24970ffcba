"""Writing a run's states beside its training.

A checkpoint is one safetensors file. Its frozen leaves lie in `frozen-X.safetensors`, which later checkpoints share,
and the leaves that are split between hosts in `shards-X/`. X is new each time, so that nothing in use is overwritten,
and the checkpoint gets its name only when those parts are whole.
"""

import re
import secrets
import shutil
from collections.abc import Callable, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jaxnet.batches import bytes_in
from jaxnet.checkpoints import shards, storage
from jaxnet.checkpoints.atomic import drafted
from jaxnet.checkpoints.tensors import TensorFile, opened
from jaxnet.devices.hosts import largest_on_any_host, split_between_hosts
from jaxnet.tree import PyTree

_PART = re.compile(r"(?:frozen|shards)-([0-9a-f]{12})\b")
_BACKGROUND_BYTES = 8 << 20


class Writer:
    """Writes one file at a time. With many hosts, each writes its shards, and the one that `leads` all the rest."""

    def __init__(self, folder: Path, state: PyTree, frozen: Set[str], *, many_hosts: bool) -> None:
        self._folder, self._frozen, self._many_hosts = folder, frozen, many_hosts
        self.leads = not many_hosts or jax.process_index() == 0
        self._frozen_part: dict[str, Any] | None = None
        self._thread = ThreadPoolExecutor(1, "jaxnet-save")
        self._pending: Future[None] | None = None
        if any(map(split_between_hosts, jax.tree.leaves(state))):
            shards.orbax()  # If it is missing, say so before training.

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        if (pending := self._pending) is not None:
            pending.exception()  # Ctrl-C here must leave it pending.
            self._pending = None
            pending.result()

    def go_on_from(self, file: TensorFile) -> None:
        """Share the frozen leaves of the checkpoint that was resumed."""
        if (part := file.parts.get("frozen")) and part["leaves"].keys() == self._frozen:
            self._frozen_part = part

    def write(self, paths: list[Path], state: PyTree, metadata: Any, then: Callable[[], None] = lambda: None) -> None:
        """Write the same to each path, and `then` go on. Return as soon as the state may change.

        The system's file cache serves as the snapshot, so no second state is held. A thread does the rest.
        """
        self.wait()
        if self._frozen and self._frozen_part is None:
            self._frozen_part = self._write_frozen(state)
        parts = {"frozen": self._frozen_part} if self._frozen_part else {}
        rest = self._begin(paths[0], state, metadata, parts, self._new_mark())
        rest += [partial(_copy, paths[0], path) for path in paths[1:] if self.leads]
        if bytes_in(state) < _BACKGROUND_BYTES and not self._many_hosts:
            _call_each([*rest, then])
        else:
            self._pending = self._thread.submit(_call_each, [*rest, then])

    def _write_frozen(self, state: PyTree) -> dict[str, Any]:
        leaves = {name: leaf for name, leaf in storage.uniquely_named(state).items() if name in self._frozen}
        path = self._folder / f"frozen-{(mark := self._new_mark())}.safetensors"
        _call_each(self._begin(path, leaves, None, {}, mark))
        return {"name": path.name, "leaves": {name: [leaf.dtype.name, leaf.shape] for name, leaf in leaves.items()}}

    def _begin(
        self, path: Path, tree: PyTree, metadata: Any, parts: dict[str, Any], mark: str
    ) -> list[Callable[[], None]]:
        rest, elsewhere = [], self._frozen if parts else ()
        arrays = {name: storage.encode(name, leaf)[0] for name, leaf in storage.uniquely_named(tree).items()}
        if split := {n: array for n, array in arrays.items() if split_between_hosts(array) and n not in elsewhere}:
            part, finish = shards.begin_writing(self._folder / f"shards-{mark}", split)
            parts, rest = parts | {"shards": part}, [finish]
        return [*rest, storage.begin_saving(path, tree, metadata, parts)] if self.leads else rest

    def _new_mark(self) -> str:
        halves: list[Any] = [secrets.randbits(24), secrets.randbits(24)]  # which float32 holds exactly
        return "".join(f"{int(half):06x}" for half in (largest_on_any_host(*halves) if self._many_hosts else halves))

    def remove_unused_parts(self) -> None:
        """Delete the parts that no file names, which includes those of a save that was killed."""
        marks = {path: found[1] for path in self._folder.iterdir() if (found := _PART.match(path.name))}
        if not marks:
            return
        names = []
        for path in set(self._folder.glob("*.safetensors")) - marks.keys():
            with suppress(ValueError, NotImplementedError), opened(path) as file:
                names += [part["name"] for part in file.parts.values()]
        for path, mark in marks.items():
            if not any(mark in name for name in names):
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def _copy(source: Path, path: Path) -> None:
    with source.open("rb") as content, drafted(path) as file:  # A link would share damage too.
        shutil.copyfileobj(content, file)


def _call_each(steps: list[Callable[[], None]]) -> None:
    for step in steps:
        step()
