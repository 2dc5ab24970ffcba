"""Telling whether a run computes what an earlier one computed.

The formulas are compared exactly, as traced for no platform in particular. Where an upgrade or other devices may
have reworded them, the first losses can still show a difference, but never sameness.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxnet.checkpoints.findings import Finding, differs, unknown
from jaxnet.checkpoints.fingerprints import digest, fingerprint
from jaxnet.devices.placement import Placement
from jaxnet.devices.target import Target, targeting
from jaxnet.engine.state import TrainState
from jaxnet.programs.digests import digest_of
from jaxnet.programs.tracing import Trace, trace
from jaxnet.reports.averages import Collected, weighted
from jaxnet.tree import PyTree

STEP = "objective or model"
REWORDED = unknown("other libraries or devices traced its step, so the formulas cannot be compared")

_ROUNDING = 1e-5


@dataclass(frozen=True)
class Arithmetic:
    """What a run computes.

    Attributes:
        start: The state before the first step. Only its shapes count.
        batches: The shapes of a batch of each kind of data.
        results: From a state and such batches to the next state, and the metrics by name.
        optimizer: None where a step of the user's own holds it.
        trial: Gives the metrics of one step or a few on the first batch, which it takes only once.
        step: Takes one step on the first batch, giving the state and the metrics.
    """

    start: PyTree
    batches: PyTree
    results: Callable[[PyTree, PyTree], tuple[PyTree, dict[str, Any]]]
    optimizer: optax.GradientTransformation | None
    trial: Callable[[], list[dict[str, Any]]]
    step: Callable[[PyTree], tuple[PyTree, Mapping[str, Any]]]
    placement: Placement

    @cached_property
    def record(self) -> dict[str, Any]:
        update, devices = self.traced_update(), self.placement.devices
        losses, describe = list(map(losses_in, self.trial())), partial(_described, [])
        return {
            **_formulas(self._traced(self.batches)),
            "optimiser": update and digest_of(update.jaxpr, [True] * len(update.jaxpr.outvars), describe),
            "libraries": libraries(),
            "surroundings": [_own_source(), devices[0].device_kind, dict(self.placement.mesh.shape)],
            "backend": jax.default_backend(),
            "losses": {name: [each[name] for each in losses] for name in losses[0]},
        }

    def findings(self, stored: Mapping[str, Any], batches: PyTree, *, same_batch: bool) -> Iterator[Finding]:
        """Compare with a stored record, which was traced for `batches`."""
        ours = self.record if batches == self.batches else self.record | _formulas(self._traced(batches))
        same_libraries = stored["libraries"] == ours["libraries"]
        if stored["optimiser"] != ours["optimiser"] and same_libraries:
            yield differs("optimiser")
        # A metric may come or go, but not change its meaning.
        changed = [name for name, new in ours["formulas"].items() if stored["formulas"].get(name, new) != new]
        if changed and same_libraries and stored["surroundings"] == ours["surroundings"]:
            yield differs(changed[0])
        elif changed:
            names = stored["losses"].keys() & ours["losses"].keys() if same_batch else set()
            pairs = [pair for name in names for pair in zip(stored["losses"][name], ours["losses"][name], strict=False)]
            old, new = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            yield from self.judged_by(old, new, stored["backend"])
            yield REWORDED
        for name, notes in ours["functions"].items():
            if name in stored["functions"] and (stored["functions"][name] != notes or not all(n[-1] for n in notes)):
                yield unknown(f"a Python function in its {name} cannot be compared in full")

    def judged_by(self, stored: list[Any], ours: list[Any], backend: str) -> Iterator[Finding]:
        """Compare losses on one batch. A gap beyond rounding is a difference, where all is float32 on a CPU."""
        if not np.allclose(stored, ours, rtol=_ROUNDING, atol=0):
            exact = backend == jax.default_backend() == "cpu" and "f16[" not in str(self._traced(self.batches).jaxpr)
            yield differs("objective or optimiser") if exact else REWORDED

    def traced_update(self) -> Trace | None:
        """Trace the optimiser apart from jaxnet's step, so that no change of jaxnet rewords it."""
        if (optimizer := self.optimizer) is None:
            return None

        def update(state: TrainState) -> PyTree:
            extra = {"value": jax.numpy.zeros(()), "grad": state.params, "value_fn": optax.tree.norm}
            return optax.with_extra_args_support(optimizer).update(state.params, state.opt_state, state.params, **extra)

        try:
            return trace(update, self.start)
        except Exception:  # It needs more than that to run. The step's formula holds it too.
            return None

    def _traced(self, batches: PyTree) -> Trace:
        with targeting(Target("any")), jax.sharding.use_abstract_mesh(self.placement.abstract_mesh):
            return trace(self.results, self.start, batches)


def losses_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    sums = {name: np.sum(weighted(value, 1).value) for name, value in metrics.items() if name.endswith("loss")}
    return {name: float(np.nan_to_num(total)) for name, total in sums.items()}


def libraries() -> list[str]:
    return [jax.__version__, optax.__version__]


def _formulas(traced: Trace) -> dict[str, Any]:
    """Digest the step and each metric apart, and note what their Python functions hold that may change."""
    state, metrics = traced.outputs
    owners, functions = [STEP] * len(jax.tree.leaves(state)), defaultdict[str, list[Any]](list)
    for name, metric in sorted(metrics.items()):
        owner = STEP if name == "loss" else f"metric {name}"
        owners += [owner] * len(jax.tree.leaves(metric))
        if isinstance(metric, Collected):
            functions[owner].append(list(fingerprint(metric.finish)))
    formulas = {
        name: digest_of(traced.jaxpr, [owner == name for owner in owners], partial(_described, functions[name]))
        for name in dict.fromkeys(owners)
    }
    return {"formulas": formulas, "functions": dict(functions)}


def _described(notes: list[Any], callback: Any) -> str:
    found = fingerprint(callback)
    notes.append([found.state, found.whole])
    return found.code + found.values


@cache
def _own_source() -> str:
    return digest(path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py")))
