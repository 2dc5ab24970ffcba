"""Compile `fit`'s own program for an H100, on a machine with no GPU, and print what XLA made of it.

    python experiments/benchmarks/gpu_analyse.py [mlp resnet50 ...] [--out FOLDER]

These are the compiler's figures, without autotuning, and no timings. cuDNN's fused attention does not compile without
a card, so attention takes its plain form here.
"""

import argparse
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
import numpy as np
from contenders.common import optimizer_for
from contenders.with_jaxnet import MODELS
from jax.experimental import topologies
from workloads import LARGE_WORKLOADS, WORKLOADS, Workload

import jaxnet as jn
from jaxnet.devices.placement import Placement
from jaxnet.engine.blocks import BlockRunner
from jaxnet.engine.feed import Block
from jaxnet.ops import cuda
from jaxnet.training.in_place import trainer_for

KERNELS = {"fusion", "custom-call", "copy"}
INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(,.*|)$", re.MULTILINE)
LLAMA = Workload("llama", (2048,), 8, "adamw", 1, 1)
ANALYSED = MODELS | {"llama": lambda: jn.models.llama(49_152, 2048, 30, 9, 576, kv_heads=3, hidden=1536)}


class Imagined(Placement):
    """A placement on a device that holds no arrays."""

    def put(self, tree: Any, *, fsdp: bool = False) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding()), tree)


def compiled(workload: Workload, placement: Imagined) -> jax.stages.Compiled:
    text, rows = len(workload.example) == 1, workload.batch
    x = jax.ShapeDtypeStruct((rows, *workload.example), np.int32 if text else np.float32)
    batch = x, x if text else jax.ShapeDtypeStruct((rows,), np.int32)
    model, optimizer = ANALYSED[workload.name](), optimizer_for(workload)
    state = jax.eval_shape(
        lambda: jn.TrainState.create(model.init(jax.random.key(0), x), optimizer, model.init_buffers(x))
    )
    precision = "float32" if workload.name in WORKLOADS else "bfloat16"
    step = jn.make_step(jn.supervised(model, jn.losses.cross_entropy), optimizer, precision=precision)
    stack, stored = placement.put((jax.ShapeDtypeStruct((1024, rows), np.int32), batch))
    block = Block(1, batch, stack, stored, lambda stored, rows: jax.tree.map(lambda array: array[rows], stored))
    with mock.patch.object(cuda, "attention", lambda *_, **__: None):
        runner = BlockRunner(step.with_weights, placement, guard=trainer_for(step, state).in_place)
        return runner.prepare(placement.put(state), block).executable.result()


def size(shapes: str) -> int:
    found = re.findall(r"[a-z]+?(\d*)\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(int(n) for n in sizes.split(",") if n) for bits, sizes in found)


def launches(text: str) -> Iterator[tuple[str, int]]:
    """Yield each kernel that one step launches, with the bytes of its operands and results, and each inner loop."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.DOTALL))

    def within(name: str) -> Iterator[tuple[str, int]]:
        instructions = INSTRUCTION.findall(bodies[name])
        shapes = {result: shape for result, shape, *_ in instructions}
        for _, shape, kind, operands, settings in instructions:
            if kind in KERNELS:
                yield "kernel", size(shape) + sum(size(shapes[each]) for each in re.findall(r"%([^\s,]+)", operands))
            elif kind == "while":
                yield "loop", 0
                yield from turn(settings) * int(re.findall(r'known_trip_count":\{"n":"(\d+)', settings)[0])
            elif kind == "conditional":  # The costlier branch is the one that updates the state.
                branches = [name for name in re.findall(r"%[^\s,}]+", settings) if name in bodies]
                yield from max((list(within(branch)) for branch in branches), key=len)

    def turn(settings: str) -> list[tuple[str, int]]:
        return [launch for name in re.findall(r"(?:body|condition)=(%[^\s,]+)", settings) for launch in within(name)]

    yield from turn(next(settings for *_, kind, _, settings in INSTRUCTION.findall(bodies["ENTRY"]) if kind == "while"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = WORKLOADS | LARGE_WORKLOADS | {"llama": LLAMA}
    parser.add_argument("workloads", nargs="*", choices=known, help="all by default")
    parser.add_argument("--out", type=Path, help="a folder for the optimised programs")
    args = parser.parse_args()
    card = Path(__file__).with_name("h100.txtpb").read_text("utf-8")
    devices = topologies.get_topology_desc("h100", "cuda", target_config=card, topology="1x1x1").devices
    placement = Imagined(jax.sharding.Mesh(devices, "data"))
    print(f"{'':10}{'kernels':>8}{'loops':>7}{'moved':>12}{'temporaries':>14}")
    for name in args.workloads or known:
        program = compiled(known[name], placement)
        kinds, moved = zip(*launches(program.as_text()), strict=True)
        memory = program.memory_analysis().temp_size_in_bytes
        counts = f"{name:10}{kinds.count('kernel'):8}{kinds.count('loop'):7}"
        print(f"{counts}{sum(moved) / 1e6:9,.0f} MB{memory / 1e6:11,.0f} MB", flush=True)
        if args.out:
            (args.out / f"{name}.txt").write_text(program.as_text(), "utf-8")


if __name__ == "__main__":
    main()
