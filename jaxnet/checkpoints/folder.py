"""The folder in which a run keeps its checkpoints."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import filelock
import jax

from jaxnet.checkpoints import storage
from jaxnet.checkpoints.atomic import remove_unfinished
from jaxnet.checkpoints.identity import Identity
from jaxnet.checkpoints.migration import as_stored, stand_ins_of
from jaxnet.checkpoints.tensors import DamagedFile, TensorFile, opened
from jaxnet.checkpoints.writer import Writer
from jaxnet.devices.hosts import largest_on_any_host
from jaxnet.devices.placement import Placement
from jaxnet.dtypes import is_key
from jaxnet.engine.memory import note_freed
from jaxnet.engine.schedule import Run
from jaxnet.errors import positive_int
from jaxnet.reports.averages import Totals
from jaxnet.reports.history import EarlyStopping, Report
from jaxnet.tree import PyTree

_FORMAT = 3


@dataclass(frozen=True)
class Checkpoints:
    """Where and how often a run saves itself. `fit(..., checkpoint=folder)` uses the defaults.

    Attributes:
        folder: Holds `step-N.safetensors` for the last few saves, and `best-N.safetensors` for the best report.
        every_seconds: The time between saves. By default a tenth of the run so far, from 2 seconds to 5 minutes, and
            never less than 40 times as long as a save holds training up.
        keep: How many of the last saves stay.
        identity: Settings, as JSON can hold them, that name the run. They stand in for the objective, the optimiser,
            a pipeline's functions and a loader. With them, a run may go on under a longer schedule.
        monitor: The column of the history by which a report is the best, such as `"val_accuracy"`.
        mode: Whether a lower or a higher value is better. A loss or a ready-made metric needs none.
    """

    folder: str | PathLike[str]
    every_seconds: float | None = None
    keep: int = 3
    identity: Mapping[str, Any] | None = None
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        positive_int("keep", self.keep)
        if self.every_seconds is not None and not self.every_seconds >= 0:
            raise ValueError(f"every_seconds must be 0 or more, but got {self.every_seconds}.")
        if self.judge is None and self.mode:
            raise ValueError(f"mode={self.mode!r} needs a monitor, such as monitor='val_accuracy'.")

    @property
    def judge(self) -> EarlyStopping | None:
        """What ranks reports by `monitor`. Its patience means nothing."""
        return None if self.monitor is None else EarlyStopping(monitor=self.monitor, mode=self.mode)

    def latest(self) -> Path:
        """Return the file of the newest state, for `jn.load`."""
        return self._newest("step")

    def best(self) -> Path:
        """Return the file of the state with the best monitored value, else the lowest `val_loss` or `loss`."""
        return self._newest("best")

    def _newest(self, kind: str) -> Path:
        if not (files := _files(Path(self.folder).expanduser(), kind)):
            raise FileNotFoundError(f"{self.folder} holds no {kind}-N.safetensors.")
        return files[max(files)]


def _files(folder: Path, kind: str) -> dict[int, Path]:
    numbers = {path.stem.removeprefix(f"{kind}-"): path for path in folder.glob(f"{kind}-*.safetensors")}
    return dict(sorted((int(number), path) for number, path in numbers.items() if number.isdecimal()))


def lock(folder: Path, advice: str) -> filelock.AcquireReturnProxy:
    """Make a folder and lock it for a `with` block, or refuse it with `advice` if another run holds it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise BlockingIOError(f"Another live run holds {folder}. {advice}") from None


class CheckpointFolder:
    """A folder that this run holds. `frozen` names the leaves of the state that never change."""

    def __init__(
        self, settings: Checkpoints, identity: Identity, placement: Placement, frozen: Set[str] = frozenset()
    ) -> None:
        self.settings, self._identity, self._many_hosts = settings, identity, placement.many_hosts
        self._record = identity.record  # Taken now, while the data stands at its start.
        self._folder, self._frozen = Path(settings.folder).expanduser(), frozen
        self._writer = Writer(self._folder, identity.start, frozen, many_hosts=placement.many_hosts)
        self._stand_ins = stand_ins_of(identity.start)
        self._began = self._saved_at = time.perf_counter()
        self._save_seconds = 0.0
        self._saved: tuple[int, ...] | None = None
        self._best_step: int | None = None
        self._bests_ahead: set[int] = set()
        self._doubt: str | None = None
        self._recognised = False

    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._writer.leads:
                stack.enter_context(lock(self._folder, "Use another folder."))
                remove_unfinished(self._folder)
            try:
                yield
            except BaseException:
                if not self._many_hosts:  # A lost host would keep the others waiting.
                    with suppress(Exception):
                        self.wait()
                raise
            self._wait_for_all()

    def resume(
        self, start: Run, *, with_best: bool, make_room: Callable[[], None] = lambda: None
    ) -> tuple[Run, list[Report]]:
        """Return the newest whole checkpoint with its reports, or `start` if there is none.

        `make_room` is called before a state is read, and may delete those leaves of `start` that change.
        `with_best` checks that `load_best` will work.
        """
        self._wait_for_all()
        files = _files(self._folder, "step") or _files(self._folder, "best")
        self._agree_on(max(files, default=-1))
        run, reports = self._newest_whole(list(files.values()), start, with_best, make_room)
        self._agree_on(run.step)
        for step, path in _files(self._folder, "best").items():
            if step > (self._best_step or 0):  # Its checkpoint is lost. It stays until the run is that far again.
                with suppress(DamagedFile), opened(path) as file:
                    self._recognise(file)
                self._bests_ahead.add(step)
        self._saved = _place(run) if run is start or self._path("step", run.step).exists() else None
        return run, reports

    def _wait_for_all(self) -> None:
        """The first host completes a checkpoint after the others have written their shards."""
        self.wait()
        self._agree_on(0)

    def _agree_on(self, step: int) -> None:
        if self._many_hosts:
            newest, oldest = largest_on_any_host(step, -step)
            if newest != -oldest:
                raise ValueError(f"The hosts see different checkpoints in {self._folder}. It must be a shared folder.")

    def caveat(self) -> str | None:
        """Say why the run that was resumed may be another, on the first host."""
        line = f"Going on with the run in {self._folder}, which cannot be shown to be this one: {self._doubt}."
        return line if self._doubt and self._writer.leads else None

    def refuse_if_in_doubt(self) -> None:
        if self._doubt:
            raise ValueError(
                f"{self._folder} holds a finished run that cannot be shown to be this one: {self._doubt}. Read it with "
                "jn.load(jn.Checkpoints(folder).latest()), or use another folder. To have such a run handed back, name "
                "it from its first call on, with checkpoint=jn.Checkpoints(folder, identity={...})."
            )

    def _newest_whole(
        self, paths: list[Path], start: Run, with_best: bool, make_room: Callable[[], None]
    ) -> tuple[Run, list[Report]]:
        damage: list[Exception] = []
        for path in reversed(paths):
            try:
                with opened(path) as file:
                    found = self._read(file, start.state, with_best, make_room)
            except (DamagedFile, FileNotFoundError) as error:
                damage.append(error)
                continue
            for skipped in damage:
                warnings.warn(f"{skipped} Going on from {path.name}.", stacklevel=2)
            return found
        if damage:
            raise DamagedFile(f"No checkpoint in {self._folder} is whole. {damage[0]}")
        return start, []

    def _recognise(self, file: TensorFile) -> None:
        path, saved = file.path, file.metadata
        if not isinstance(saved, dict) or "run_format" not in saved:
            raise ValueError(f"{path} was not written by a training run. Use another folder.")
        if saved["run_format"] > _FORMAT:
            raise ValueError(f"{path} is in run format {saved['run_format']}, from a newer jaxnet. Upgrade jaxnet.")
        if saved["run_format"] == 1 and self._recognised:  # It takes trial steps, and the start may be gone.
            return
        start = as_stored(self._identity.start, {name: spec for name, spec in file.specs.items() if spec.shape})
        found = self._identity.finding(saved["identity"], saved["run_format"], start)
        if found and found.certain:
            raise ValueError(
                f"{self._folder} holds a different run: {found.text}. "
                "To go on with it, repeat its call, with more epochs if you like. For a new run, use another folder."
            )
        self._doubt, self._recognised = self._doubt or (found and found.text), True

    def _read(
        self, file: TensorFile, start: PyTree, with_best: bool, make_room: Callable[[], None]
    ) -> tuple[Run, list[Report]]:
        self._recognise(file)
        if "step" not in (saved := file.metadata):  # a best state in format 1
            raise ValueError(
                f"{file.path} has no step-N file beside it to go on from. Read it with jn.load, and use another folder."
            )
        make_room()
        if with_best and saved["best_step"] is not None:
            with opened(self._path("best", saved["best_step"])) as best:
                for _ in self._leaves(best, start):
                    pass
        state, self._best_step = self._state(file, start), saved["best_step"]
        self._writer.go_on_from(file)
        totals = self._totals(**saved["totals"])
        position = saved["step"], saved["epoch"], saved["offset"]
        return Run(state, *position, totals, len(saved["reports"]), saved["best"]), saved["reports"]

    def load_best(self, like: PyTree) -> PyTree:
        """Return the state of the best report. Those leaves of `like` that change may have been deleted."""
        self._wait_for_all()
        assert self._best_step is not None
        with opened(self._path("best", self._best_step)) as file:
            return self._state(file, like)

    def _leaves(self, file: TensorFile, like: PyTree) -> Iterator[tuple[str, Any]]:
        """Read the state's leaves, but give stand-ins for the whole moments that an earlier jaxnet kept."""
        ours = {name: value for name, value in self._stand_ins.items() if file.specs[name].shape}
        yield from ours.items()
        yield from storage.read_leaves(file, like, storage.uniquely_named(like).keys() - ours.keys())

    def _state(self, file: TensorFile, like: PyTree) -> PyTree:
        leaves = storage.uniquely_named(like)
        for name, leaf in self._leaves(file, like):
            old = leaves[name]
            if is_key(leaf):
                leaves[name] = leaf
            elif name not in self._frozen or not _equal(leaf, old):  # The caller's frozen weights are not held twice.
                # A CPU has only borrowed the buffer that was read, and could not update it in place.
                leaves[name] = jax.device_put(leaf, old.sharding, may_alias=False).block_until_ready()
            note_freed(leaves[name])
        return jax.tree.unflatten(jax.tree.structure(like), leaves.values())

    def _totals(self, steps: int, sums: dict[str, Any]) -> Totals:
        """A metric that came or went between two reports has no mean over that stretch."""
        names = self._identity.metrics
        if not steps or names is None:
            return Totals(steps, sums)
        return Totals(steps, {name: sums.get(name, (math.nan, 0.0)) for name in names})

    def _path(self, kind: str, step: int) -> Path:
        return self._folder / f"{kind}-{step:09d}.safetensors"

    def due(self) -> bool:
        now, interval = time.perf_counter(), self.settings.every_seconds
        if interval is None:
            interval = max(2, min((now - self._began) / 10, 300), 40 * self._save_seconds)
        return now - self._saved_at >= interval and not self._writer.busy

    def save(self, run: Run, reports: list[Report]) -> None:
        """Write `run`, after the best state that it refers to. Older files go only once both are on disk.

        This returns once the state has been read. `wait`, or the next save, raises what fails after that.
        """
        self.wait()
        if (place := _place(run)) == self._saved:
            return
        began, paths = time.perf_counter(), [self._path("step", run.step)]
        best_step = None if run.best is None else reports[run.best]["step"]
        if run.best is not None and best_step != self._best_step:
            if run.best_state is None:
                raise OSError("A save that failed held the best state. The run will go on from an earlier checkpoint.")
            # A whole checkpoint, so that a run can go on from this file alone.
            then = Run(run.best_state, reports[run.best]["step"], *run.best_place, Totals(), run.best + 1, run.best)
            if _place(then) == place:
                paths.insert(0, self._path("best", then.step))
            else:
                metadata = self._metadata(then, reports, best_step)
                self._writer.write([self._path("best", then.step)], then.public_state(), metadata)

        def tidy_up(step: int = run.step) -> None:
            self._saved, self._best_step = place, best_step
            if self._writer.leads:
                self._prune(step, best_step)
                self._writer.remove_unused_parts()

        self._writer.write(paths, run.public_state(), self._metadata(run, reports, best_step), then=tidy_up)
        self._saved_at = time.perf_counter()
        self._save_seconds = self._saved_at - began

    def wait(self) -> None:
        """Return when the last save is on disk."""
        self._writer.wait()

    def _metadata(self, run: Run, reports: list[Report], best_step: int | None) -> dict[str, Any]:
        return {
            "run_format": _FORMAT,
            "identity": self._record,
            **{name: getattr(run, name) for name in ("step", "epoch", "offset", "best")},
            "best_step": best_step,
            "totals": {"steps": run.totals.steps, "sums": run.totals.sums},
            "reports": reports[: run.reported],
        }

    def _prune(self, step: int, best_step: int | None) -> None:
        passed = {number for number in self._bests_ahead if number <= step}
        self._bests_ahead -= passed
        for number in passed - {best_step}:
            self._path("best", number).unlink(missing_ok=True)
        files = _files(self._folder, "step")
        kept = [number for number in files if number <= step][-self.settings.keep :]
        bests = _files(self._folder, "best")
        # No kept checkpoint refers to a best state older than this.
        needed_from = max((number for number in bests if number < kept[0]), default=0)
        stale = [path for number, path in files.items() if number < kept[0]]
        for path in stale + [path for number, path in bests.items() if number < needed_from]:
            path.unlink()


def _place(run: Run) -> tuple[int, ...]:
    return run.step, run.epoch, run.offset, run.reported


@jax.jit
def _equal(one: jax.Array, other: jax.Array) -> jax.Array:
    return (one == other).all()
