"""`jaxnet train`."""

import sys
import time
from pathlib import Path

import jax
import numpy as np

import jaxnet as jn
from jaxnet.cli import hardware, pictures, runs, scoring
from jaxnet.cli.hardware import say
from jaxnet.cli.networks import build, example_input
from jaxnet.cli.recipes import Settings, training_batches
from jaxnet.datasets import Data
from jaxnet.devices.hosts import largest_on_any_host, leaving_if_a_host_is_lost, on_every_host


def train(
    data: Data, settings: Settings, out: Path | None, devices: list[jax.Device], *, fsdp: bool, save_every: float | None
) -> None:
    """Train or resume a run, test it once, and leave its weights, scores and pictures in its folder."""
    _check_classes(data)
    model, x = build(settings.model, data.encoding), example_input(data.encoding)
    params, buffers = jax.jit(lambda key: (model.init(key, x), model.init_buffers(x)))(jax.random.key(settings.seed))
    objective = scoring.objective(model, data.encoding)
    batches = training_batches(data, settings.batch_size, settings.seed)
    folder = out or runs.new_folder(data, settings)
    with runs.claimed(folder, data, settings), leaving_if_a_host_is_lost():
        count = sum(leaf.size for leaf in jax.tree.leaves(params))
        say(f"Device: {hardware.in_brief(devices)}", f"Data: {data}", *data.notes)
        say(f"Model: {settings.model}, {count:,} parameters", f"Training: {settings}", f"Run: {folder}")
        began = time.perf_counter()
        try:
            state, history = jn.fit(
                objective,
                params,
                settings.optax_optimizer(settings.epochs * len(batches)),
                batches,
                epochs=settings.epochs,
                validation=scoring.in_batches(data, "validation"),
                buffers=buffers,
                seed=settings.seed,
                checkpoint=jn.Checkpoints(
                    folder / runs.CHECKPOINTS, save_every, identity=runs.identity(settings, data.encoding)
                ),
                precision=settings.precision,
                devices=devices,
                fsdp=fsdp,
            )
        except jn.Interrupted:
            print(f"\nStopped and saved. To go on, repeat the command with --out {folder}", file=sys.stderr)
            raise
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError("The device is out of memory. Lower --batch-size or --size, or add --fsdp.") from error
        seconds = time.perf_counter() - began
        scores = scoring.test_scores(objective, state, data, devices)
        weights = jax.device_get(on_every_host({"params": state.params, "buffers": state.buffers}))
        if jax.process_index() == 0:
            jn.save(folder / runs.MODEL, weights)
            runs.write_json(folder / runs.CONFIG, runs.config_of(data, settings))
            outputs = scoring.test_outputs(runs.TrainedModel(data.encoding, model, **weights), data)
            beside = scoring.context(data, outputs)
            runs.write_json(folder / runs.METRICS, {**scores, **beside, "train_seconds": seconds, "history": history})
            say(*scoring.report(scores, beside))
            pictures.draw(folder, history, outputs, data)
        if jax.process_count() > 1:
            largest_on_any_host(0)  # no host ends well before the first has written


def _check_classes(data: Data) -> None:
    if data.task == "regression" or data.encoding.kind == "text":
        return
    seen = np.concatenate([data.arrays[part][1] for part in ("train", "validation")]).astype(int)
    if seen.min() == seen.max():
        raise ValueError(f"All training examples of {data.name} are of one class, {data.classes[seen[0]]!r}.")
    if data.encoding.numbered and (label := int(data.arrays["test"][1].max())) > seen.max():
        raise ValueError(
            f"The test part of {data.name} holds the label {label}, outside the classes 0 to {seen.max()} that the "
            "training part has."
        )
