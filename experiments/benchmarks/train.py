"""Time training on the five workloads, beside every peer that is installed.

    python experiments/benchmarks/train.py [mlp cnn resnet lstm gpt] [--contenders jaxnet torch ...]

Each contender has its own process. They take turns, one epoch each, so that all see the machine in the same moods.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import resource
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace

from workloads import WORKLOADS, Workload

GPU = shutil.which("nvidia-smi") is not None and os.environ.get("JAX_PLATFORMS") != "cpu"
PATIENCE = 240  # seconds for one turn, compilation included
HOPELESS = 1.6  # a contender whose best epoch is this many times the best peer's stops after three epochs
SHARING = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or its workers start up during the others' turns
}


@dataclass(frozen=True)
class Contender:
    module: str
    packages: tuple[str, ...]  # the last one does the arithmetic
    options: dict[str, bool] = field(default_factory=dict)
    peer: bool = True
    has_bfloat16: bool = True


CONTENDERS = {
    "jaxnet": Contender("with_jaxnet", ("jax",), peer=False),
    "torch": Contender("with_torch", ("torch",)),
    "torch.compile": Contender("with_torch", ("torch",), {"compiled": True}),
    "keras-tensorflow": Contender("with_keras", ("keras", "tensorflow")),
    "keras-jax": Contender("with_keras", ("keras", "jax")),
    "flax": Contender("with_flax", ("flax", "jax"), has_bfloat16=False),
    "equinox": Contender("with_equinox", ("equinox", "jax"), has_bfloat16=False),
    "lax.scan": Contender("with_flax", ("flax", "jax"), {"scan": True}, peer=False, has_bfloat16=False),
    "floor": Contender("floor", ("jax",), peer=False, has_bfloat16=False),
}


def workload_for(name: str, contender: str) -> Workload:
    workload = WORKLOADS[name]
    if GPU:
        return workload if name == "mlp" else replace(workload, steps=10 * workload.steps)
    if contender == "lax.scan" and name in ("cnn", "resnet"):  # convolutions in a scan take seconds per step on a CPU
        return replace(workload, steps=1, epochs=2)
    return workload


def work(name: str, contender_name: str, precision: str) -> None:
    """In a contender's process: train, and after each epoch report and wait for the next turn."""
    contender, reports = CONTENDERS[contender_name], os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if not all(map(importlib.util.find_spec, contender.packages)):
        return
    os.environ["KERAS_BACKEND"] = contender.packages[-1]
    module = importlib.import_module(f"contenders.{contender.module}")
    version, began = sys.modules[contender.packages[-1]].__version__.partition("+")[0], time.perf_counter()

    def tick(value: float) -> None:
        nonlocal began
        seconds = time.perf_counter() - began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"value": float(value), "seconds": seconds, "peak": peak, "version": version}), file=reports)
        if not sys.stdin.readline():
            os._exit(0)
        began = time.perf_counter()

    options = contender.options | ({"bfloat16": True} if precision == "bfloat16" else {})
    module.train(workload_for(name, contender_name), tick, **options)


class Run:
    """One contender's process, and what it has reported."""

    def __init__(self, workload: str, name: str, python: str, precision: str) -> None:
        self.name, self.python, self.contender = name, python, CONTENDERS[name]
        self.workload, self.reports = workload_for(workload, name), []
        self.reruns: list[Run] = []
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [python, __file__, "--work", workload, name, precision],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | SHARING,
        )

    def listen(self) -> None:
        if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
            print(f"{self.name} took over {PATIENCE} s for one turn.")
            self.stop()
        elif line := self.process.stdout.readline():
            self.reports.append(json.loads(line))
        elif self.process.wait():
            self.log.seek(0)
            print(f"{self.name} failed:", self.log.read()[-2000:], sep="\n")

    def take_turn(self) -> None:
        if self.process.poll() is None and len(self.reports) <= self.workload.epochs:
            os.write(self.process.stdin.fileno(), b"\n")
            self.listen()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def losses(self) -> list[float]:
        return [report["value"] for report in self.reports[1:]]

    @property
    def steps(self) -> list[float]:
        """The seconds per step in each epoch after the first, of this process and of its reruns."""
        timed = [report["seconds"] for run in [self, *self.reruns] for report in run.reports[2:]]
        return [seconds / self.workload.steps for seconds in timed] or [math.inf]

    @property
    def fastest(self) -> float:
        return min(self.steps)

    @property
    def step(self) -> float:
        """The median. Of two it is the lower, as Keras may still be tracing."""
        return statistics.median_low(self.steps)


def race(workload: str, names: list[str], pythons: list[str], precision: str) -> list[Run]:
    with contextlib.ExitStack() as stack:
        runs = []
        for name in names:
            for python in pythons if "jax" in CONTENDERS[name].packages and name != "floor" else pythons[:1]:
                runs.append(Run(workload, name, python, precision))
                stack.callback(runs[-1].stop)
        for run in runs:
            run.listen()
        for epoch in range(WORKLOADS[workload].epochs):
            best = min((run.fastest for run in runs if run.contender.peer), default=math.inf)
            for run in runs:
                if epoch < 3 or run.name == "jaxnet" or run.fastest < HOPELESS * best:
                    run.take_turn()
    return [run for run in runs if run.step < math.inf]


def races(workload: str, names: list[str], pythons: list[str], precision: str, rounds: int) -> list[Run]:
    """Race all, and then jaxnet and the close peers again. Over one race, a shared host's moods decide the median."""
    runs = race(workload, names, pythons, precision)
    best = min((run.fastest for run in runs if run.contender.peer), default=math.inf)
    close = {run.name for run in runs if run.name == "jaxnet" or (run.contender.peer and run.fastest < HOPELESS * best)}
    first = {(run.name, run.python): run for run in runs}
    for _ in range(rounds - 1):
        for rerun in race(workload, [name for name in names if name in close], pythons, precision):
            if run := first.get((rerun.name, rerun.python)):
                run.reruns.append(rerun)
    return runs


def differences(run: Run, ours: Run) -> list[str]:
    """Say how a contender's work differs from jaxnet's."""
    if run.name == "floor":
        return []
    found = [] if run.reports[0]["value"] == ours.reports[0]["value"] else ["OTHER PARAMETER COUNT"]
    if run.workload == ours.workload:
        # Each framework draws its own first weights, so losses agree only to a share of their fall.
        last = min(len(run.losses), len(ours.losses)) - 1
        if not abs(run.losses[last] - ours.losses[last]) < (ours.losses[0] - ours.losses[-1]) / 3:
            found.append("OTHER LOSS")
    return found


def show(workload: str, runs: list[Run]) -> dict[str, float]:
    """Print a workload's table. Return jaxnet's speed over the fastest peer's, for each version of JAX."""
    ours = [run for run in runs if run.name == "jaxnet"]
    print(f"\n{workload:28}  ms/step  (fastest)  first call  peak memory  parameters  loss: 1st, 3rd, last epoch")
    for run in runs:
        line = f"  {run.name:17}{run.reports[0]['version']:9}{run.step * 1e3:9.3f}"
        line += f"{run.fastest * 1e3:11.3f}"
        if run.name != "floor":
            first = max(0, run.reports[1]["seconds"] - run.step * run.workload.steps)
            line += f"{first:10.1f} s{run.reports[-1]['peak'] / 1e6:10.0f} MB{run.reports[0]['value']:12,.0f}"
            line += "".join(f"{loss:7.2f}" for loss in [*run.losses[:3:2], *run.losses[3:][-1:]])
        print(line, *(differences(run, ours[0]) if ours else []))
    ratios = {}
    for own in ours:
        peers = [r for r in runs if r.contender.peer and (r.python == own.python or "jax" not in r.contender.packages)]
        if peers:
            fastest, version = min(peers, key=lambda run: run.step), own.reports[0]["version"]
            ratios[version] = fastest.step / own.step
            print(f"  On JAX {version}, jaxnet is {ratios[version]:.2f} times as fast as {fastest.name}.", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    default = ["jaxnet", "torch", "torch.compile", "floor"] if GPU else list(CONTENDERS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=default)
    parser.add_argument("--python", nargs="+", default=[], help="more interpreters in which to run the JAX contenders")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3, help="races whose epochs are pooled")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    names = [name for name in args.contenders if args.precision == "float32" or CONTENDERS[name].has_bfloat16]
    print(f"{args.precision} on {'a GPU, with TF32 products' if GPU else 'the CPU'}; peers not installed are left out.")
    ratios: dict[str, dict[str, float]] = {}
    for workload in args.workloads or WORKLOADS:
        runs = races(workload, names, [sys.executable, *args.python], args.precision, args.rounds)
        if "jaxnet" in names and not any(run.name == "jaxnet" for run in runs):
            sys.exit(f"jaxnet did not finish {workload}.")
        for version, ratio in show(workload, runs).items():
            ratios.setdefault(version, {})[workload] = ratio
    for version, each in ratios.items():
        listed = ", ".join(f"{name} {ratio:.2f}" for name, ratio in each.items())
        print(f"\nJAX {version}: {listed}; geometric mean {statistics.geometric_mean(each.values()):.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(*sys.argv[2:])
    else:
        main()
