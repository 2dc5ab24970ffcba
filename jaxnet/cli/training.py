"""`jaxnet train`."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxnet as jn
from jaxnet.cli import hardware, networks, pictures, pretrained, runs, scoring
from jaxnet.cli.ensembles import MEMBERS_PER_KIND, Ensemble
from jaxnet.cli.hardware import say
from jaxnet.cli.networks import Start
from jaxnet.cli.recipes import Settings, training_batches
from jaxnet.datasets import Data
from jaxnet.devices.hosts import largest_on_any_host, leaving_if_a_host_is_lost, on_every_host
from jaxnet.tree import PyTree

# No run ends early, since a falling rate often brings its best state last.
_KEEP_THE_BEST = jn.EarlyStopping(patience=10**9)
# Without it a classifier grows too sure as it converges, and the lowest validation loss marks a half-trained one.
_SMOOTHING = 0.02


def train(
    data: Data, settings: Settings, out: Path | None, devices: list[jax.Device], *, fsdp: bool, save_every: float | None
) -> None:
    """Train or resume a run, test it once, and leave its weights, scores and pictures in its folder."""
    _check_classes(data)
    start = (pretrained if settings.published else networks).start(settings.model, data.encoding, settings.seed)
    folder = out or runs.new_folder(data, settings)
    with runs.claimed(folder, data, settings), leaving_if_a_host_is_lost():
        count = sum(leaf.size for leaf in jax.tree.leaves(start.params))
        say(f"Device: {hardware.in_brief(devices)}", f"Data: {data}", *data.notes)
        say(f"Model: {'pretrained ' * settings.published}{settings.model}, {count:,} parameters")
        say(f"Training: {settings}", f"Run: {folder}")
        began = time.perf_counter()
        batches = training_batches(data, settings.batch_size, settings.seed)
        optimizer = settings.optax_optimizer(settings.epochs * len(batches), data.encoding)
        identity = runs.identity(settings, data.encoding)
        options: dict[str, Any] = {
            "batches": batches,
            "epochs": settings.epochs,
            "validation": scoring.in_batches(data, "validation"),
            "checkpoint": jn.Checkpoints(folder / runs.CHECKPOINTS, save_every, identity=identity),
            "early_stopping": _KEEP_THE_BEST if settings.format > 1 else None,
            "precision": settings.precision,
            "devices": devices,
        }
        with _explaining_stops(folder):
            if isinstance(start.model, Ensemble):
                weights, history, epochs = _sweep(dict(start.model.kinds), optimizer, data, settings.seed, options)
            else:
                weights, history, epochs = _fit(start, optimizer, data, settings, options | {"fsdp": fsdp})
        facts = {"kept_epochs": epochs, "train_seconds": time.perf_counter() - began, "history": history}
        if settings.format > 1:
            say(f"Kept the weights with the best val_loss, of epoch{'s' * (len(epochs) > 1)} {str(epochs)[1:-1]}.")
        scores, outputs = scoring.test(runs.TrainedModel(data.encoding, start.model, **weights), data, devices)
        run = runs.TrainedModel(data.encoding, start.model, **jax.device_get(on_every_host(weights)))
        if jax.process_index() == 0:
            run.save(folder, settings)
            runs.write_json(folder / runs.CONFIG, runs.config_of(data, settings))
            beside = scoring.context(data, outputs)
            runs.write_json(folder / runs.METRICS, scores | beside | facts)
            say(*scoring.report(scores, beside))
            pictures.draw(folder, history, outputs, data)
        if jax.process_count() > 1:
            largest_on_any_host(0)  # no host ends well before the first has written


def _fit(
    start: Start, optimizer: Any, data: Data, settings: Settings, options: dict[str, Any]
) -> tuple[PyTree, jn.History, list[int]]:
    objective = scoring.objective(start.model, data.encoding)
    is_from_scratch = settings.format > 1 and not settings.published
    if is_from_scratch and data.task == "multiclass" and data.encoding.kind in ("images", "arrays"):
        objective = _in_training(scoring.objective(start.model, data.encoding, _SMOOTHING), objective)
    if start.augmentation:
        objective = jn.augmented(objective, start.augmentation)
    state, history = jn.fit(
        objective, start.params, optimizer, buffers=start.buffers, freeze=start.frozen, seed=settings.seed, **options
    )
    epoch = int(state.step) // len(options["batches"])
    return {"params": state.params, "buffers": state.buffers}, history, [epoch]


def _in_training(one: jn.Objective, otherwise: jn.Objective) -> jn.Objective:
    def fn(params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, train: bool) -> Any:
        return (one if train else otherwise)(params, buffers, batch, key, train)

    return replace(otherwise, fn=fn)


def _sweep(
    kinds: dict[str, jn.nn.Layer], optimizer: Any, data: Data, seed: int, options: dict[str, Any]
) -> tuple[PyTree, jn.History, list[int]]:
    """Train an ensemble's members. The history is their mean."""

    def build(key: jax.Array, kind: str) -> tuple[jn.Objective, PyTree, Any]:
        key = jax.random.fold_in(key, list(kinds).index(kind))  # The kinds share their seeds.
        params = kinds[kind].init(key, networks.example_input(data.encoding))
        return scoring.objective(kinds[kind], data.encoding), params, optimizer

    seeds = np.random.SeedSequence(seed).generate_state(MEMBERS_PER_KIND) >> 1
    if any(options["checkpoint"].folder.glob("*/step-*")):
        say("Resuming.")
    members = jn.sweep(build, settings={"kind": list(kinds)}, seeds=seeds.tolist(), **options)
    if causes := [run.diverged for run in members if run.diverged]:
        raise jn.Diverged(causes[0])
    params = {
        alike[0].settings["kind"]: jax.tree.map(lambda *leaves: np.stack(leaves), *(run.state.params for run in alike))
        for alike in members.by_setting()
    }
    first = members[0].history
    means = {name: np.mean([run.history[name] for run in members], axis=0).tolist() for name in first}
    history = jn.History(means | {"epoch": first["epoch"], "step": first["step"]})
    return {"params": params, "buffers": {}}, history, [run.scores["epoch"] for run in members]


@contextmanager
def _explaining_stops(folder: Path) -> Iterator[None]:
    try:
        yield
    except jn.Interrupted:
        print(f"\nStopped and saved. To go on, repeat the command with --out {folder}", file=sys.stderr)
        raise
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError("The device is out of memory. Lower --batch-size or --size, or add --fsdp.") from error


def _check_classes(data: Data) -> None:
    if data.task == "regression" or data.encoding.is_language:
        return
    seen = np.concatenate([data.arrays[part][1] for part in ("train", "validation")]).astype(int)
    if seen.min() == seen.max():
        raise ValueError(f"All training examples of {data.name} are of one class, {data.classes[seen[0]]!r}.")
    if data.encoding.numbered and (label := int(data.arrays["test"][1].max())) > seen.max():
        raise ValueError(
            f"The test part of {data.name} holds the label {label}, outside the classes 0 to {seen.max()} that the "
            "training part has."
        )
