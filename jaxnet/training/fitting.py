"""`fit`, and `loop` for any other step."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import optax

from jaxnet.batches import bytes_in
from jaxnet.devices.placement import Devices, Placement, placed
from jaxnet.engine.blocks import Step
from jaxnet.engine.diagnosis import non_finite_paths
from jaxnet.engine.feed import Feed
from jaxnet.engine.memory import explaining_memory
from jaxnet.engine.moments import with_moments, without_idle_moments
from jaxnet.engine.schedule import Run, Schedule, keeps_its_place
from jaxnet.engine.state import TrainState, weights_of
from jaxnet.programs.compiling import release_freed_memory
from jaxnet.reports.history import EarlyStopping, History, Report, validation_columns
from jaxnet.training.evaluation import Evaluator
from jaxnet.training.in_place import LARGE_BYTES, trainer_for
from jaxnet.training.meshes import on_own_mesh, step_on_own_mesh
from jaxnet.training.objective import Objective, PlainLoss, as_objective
from jaxnet.training.optimizers import learning_rates, with_measurements
from jaxnet.training.step import TrainStep, make_step
from jaxnet.training.trainer import Callback, CheckpointSetting, Job
from jaxnet.tree import PyTree


def fit(
    objective: Objective | PlainLoss,
    start: PyTree,
    optimizer: optax.GradientTransformation,
    batches: Iterable[Any],
    *,
    epochs: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    validation: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
    buffers: PyTree = None,
    seed: int | jax.Array = 0,
    checkpoint: CheckpointSetting = None,
    progress: bool = True,
    callbacks: Iterable[Callback] = (),
    early_stopping: EarlyStopping | None = None,
    freeze: str | Iterable[str] = (),
    microbatches: int = 1,
    precision: str = "float32",
    devices: Devices = None,
    fsdp: bool = False,
) -> tuple[TrainState, History]:
    """Train, and return the final state and the history. The result is that of a loop over `make_step`.

    Args:
        objective: A plain `loss(params, batch)`, or an `Objective` such as `supervised` makes.
        start: Params, `Weights`, or a `TrainState` to go on from with its moments, its key and its place in the data.
        optimizer: An Optax optimiser. It gets the loss, functions for it, or a gradient per example, if it takes them.
        batches: A `Dataset`, or any re-iterable of batches.
        epochs: The number of passes over the data; one by default.
        steps: In place of `epochs`, the number of updates. The data is cycled.
        every: Report after each so many steps, rather than after each epoch.
        validation: Batches to evaluate at each report, for `val_loss` and so on. A dict of named sets gives
            `val_NAME_loss`.
        buffers: The first buffers. By default the state's, or else the objective's own.
        seed: Seeds dropout and the like, unless `start` is a state.
        checkpoint: A folder, or `Checkpoints`, to save to and resume from.
        progress: Print a line per report, and draw a bar in a terminal or a notebook.
        callbacks: Functions `callback(state, report)`, called at each report. One that returns `True` ends the run.
        early_stopping: End when a monitored value stops improving, and return the best state.
        freeze: Path patterns of the parameters to keep as they are, such as `"embed_0"` or `"!head"`.
        microbatches: Accumulate each batch's gradient over this many slices of it, to save memory. A loss that
            compares examples then compares them only within a slice.
        precision: `"bfloat16"` computes in that dtype. Weights, statistics and the loss stay float32.
        devices: A list of devices, or a mesh, to split each batch over. By default, where the params are.
        fsdp: Split the params and the optimiser's state over the devices too.

    >>> import jax.numpy as jnp
    >>> loss, batches = lambda w, x: ((w - x) ** 2).mean(), [jnp.array([1.0, 3.0])]
    >>> state, history = fit(loss, 0.0, optax.sgd(0.25), batches, epochs=2, progress=False)
    >>> float(state.params), history["loss"]
    (1.5, [5.0, 2.0])
    """
    params, buffers = weights_of(start, buffers)
    with placed(devices, params) as placement:
        objective = on_own_mesh(as_objective(objective), placement, start)
        step = make_step(objective, optimizer, freeze=freeze, microbatches=microbatches, precision=precision)
        feed = Feed(batches, placement, resident=True)
        run = first_run(step, start, feed, placement, buffers=buffers, seed=seed, steps=steps, fsdp=fsdp)
        schedule = Schedule.of(run, feed, epochs, steps, every)

        validators = validators_for(objective, validation, placement)
        if any(each.feed.cannot_restart for each in validators.values()) and (steps or every or (epochs or 1) > 1):
            raise ValueError("validation is an iterator, which can be read only once. Pass a Dataset or a list.")
        check_monitor(early_stopping or getattr(checkpoint, "judge", None), validators)
        feeds = {name: each.feed for name, each in validators.items()}
        job = replace(_job(step), measure=partial(_measure, validators), validation=feeds)
        trainer = trainer_for(step, run.state)(job, run, schedule, feed, placement, callbacks, early_stopping)
        del start, run, params  # or the first moments would take up memory until the end
        state, history = trainer.train(checkpoint, progress)
        return state.replace(frozen=frozenset(step.frozen(state.params))), history


def loop(
    step: Step,
    state: PyTree,
    batches: Iterable[Any],
    *,
    epochs: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    checkpoint: CheckpointSetting = None,
    progress: bool = True,
    callbacks: Iterable[Callback] = (),
    early_stopping: EarlyStopping | None = None,
    devices: Devices = None,
    fsdp: bool = False,
) -> tuple[PyTree, History]:
    """Run any pure `step(state, batch) -> (state, metrics)` as `fit` runs its own. The options are `fit`'s.

    `state` is any pytree of arrays, and `metrics` a dict of batch means. Those whose names end in `loss` must stay
    finite.

    >>> import numpy as np
    >>> def step(total, batch):
    ...     return total + batch.sum(), {"mean": batch.mean()}
    >>> total, history = loop(step, 0.0, [np.ones(3), np.array([5.0])], progress=False)
    >>> float(total), history["mean"]
    (8.0, [2.0])
    """
    with placed(devices, state) as placement:
        feed = Feed(batches, placement, resident=True)
        step = step_on_own_mesh(step, placement, state)
        run = _going_on(step, state, feed, steps, partial(placement.put, fsdp=fsdp))
        schedule = Schedule.of(run, feed, epochs, steps, every)
        trainer = trainer_for(step, run.state)(_job(step), run, schedule, feed, placement, callbacks, early_stopping)
        del run  # or its copy of the state would take up memory until the end
        return trainer.train(checkpoint, progress)


def first_run(
    step: TrainStep,
    start: PyTree,
    feed: Feed,
    placement: Placement,
    *,
    buffers: PyTree = None,
    seed: int | jax.Array = 0,
    steps: int | None = None,
    fsdp: bool = False,
) -> Run:
    """Make the run that `fit` begins with, from params, weights or a state."""
    put = partial(placement.put, fsdp=fsdp)
    if isinstance(start, TrainState):
        _check_optimizer(start, step.optimizer)
        return _going_on(step, start if buffers is None else start.replace(buffers=buffers), feed, steps, put)
    params, buffers = weights_of(start, buffers)
    with explaining_memory(lambda: jax.eval_shape(step.init, params)):
        state = put(params)  # Placed first, so that the moments are born split like the params.
        if 4 * bytes_in(state) >= LARGE_BYTES:
            release_freed_memory()  # such as the state of an earlier run
        state = step.init(state, seed=seed)
        return _going_on(step, state.replace(buffers=buffers), feed, steps, put)


def _going_on(step: Step, state: PyTree, feed: Feed, steps: int | None, put: Callable[[PyTree], PyTree]) -> Run:
    inside = keeps_its_place(state) and feed.go_on_from(state)
    run = Run.starting_from(state, mid_pass=inside and steps is not None)  # Epochs are whole passes.
    batch = feed.first_batch(run.epoch)
    if isinstance(step, TrainStep):
        if step.objective.supervised:
            feed.require_batches()
        state = state.replace(buffers=step.first_buffers(state, batch))
        frozen = step.frozen(state.params)
        opt_state = without_idle_moments(with_moments(state.opt_state, state.params, but=frozen), state.params, frozen)
        state = state.replace(opt_state=with_measurements(step.optimizer, opt_state, state.params))
        step.check_start(state, batch, only_batch=feed.length == 1)
    return replace(run, state=put(state))


def _job(step: Step) -> Job:
    if not isinstance(step, TrainStep):
        return Job(step, step, step)

    def forward(state: TrainState, batch: PyTree) -> Any:
        return step.objective.at(state.step)(state.params, state.buffers, batch, state.key, True)

    return Job(step, step.with_weights, forward, partial(blame_gradient, jax.jit(step.gradients)))


def _check_optimizer(state: TrainState, optimizer: optax.GradientTransformation) -> None:
    both = jax.eval_shape(optimizer.init, state.params), state.opt_state
    if len({jax.tree.structure(each, lambda node: isinstance(node, optax.MonitorState)) for each in both}) > 1:
        raise ValueError(
            "This state holds the moments of another kind of optimiser. To change optimiser, start from state.weights."
        )


def validators_for(
    objective: Objective, validation: Any, placement: Placement, make: Callable[..., Evaluator] = Evaluator
) -> dict[str, Evaluator]:
    """Make an evaluator for each validation set, by its name. One that stands alone has the empty name."""
    if not isinstance(validation, Mapping):
        return {} if validation is None else {"": make(objective, validation, placement, "validation")}
    return {str(name): make(objective, each, placement, f"validation[{name!r}]") for name, each in validation.items()}


def check_monitor(judge: EarlyStopping | None, validators: Collection[str]) -> None:
    if judge is None or not judge.monitor.startswith("val_") or "" in validators:
        return
    if not any(judge.monitor.startswith(f"val_{name}_") for name in validators):
        names = " or ".join(f"'val_{name}_loss'" for name in validators)
        cure = f"but the validation sets have names. Monitor {names}" if validators else "so it needs validation="
        raise ValueError(f"The run monitors {judge.monitor!r}, {cure}.")


def _measure(validators: Mapping[str, Evaluator], state: TrainState) -> Report:
    return validation_report(validators, state, learning_rates(state.opt_state))


def validation_report(validators: Mapping[str, Evaluator], state: PyTree, report: Report) -> Report:
    """Add each validation set's columns to `report`."""
    for name, validator in validators.items():
        if twice := report.keys() & (scores := validation_columns(name, validator(state))):
            raise ValueError(f"Two validation sets would report {min(twice)!r}. Rename one.")
        report |= scores
    return report


def blame_gradient(gradients: Callable[..., Any], state: TrainState, batch: PyTree) -> str:
    if paths := non_finite_paths(state.params):
        return f"The parameter {paths[0]} was not finite to begin with."
    grads, _, _ = gradients(state, batch)
    advice = "Lower the learning rate or clip the gradients"
    if paths := non_finite_paths(grads):
        return f"The gradient of {paths[0] or 'the params'} is not finite. {advice}, and look for a log or root of 0."
    return f"The inputs and the gradients are finite. {advice}."
