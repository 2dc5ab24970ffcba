"""Time a sweep of 32 runs beside PyTorch, one run after another and under torch.vmap, on the CPU and taking turns.

python experiments/benchmarks/sweep.py [tiny mlp thin cnn] [--rounds 3]

The runs are 8 learning rates times 4 seeds, with Adam at batch 64. All contenders start from the same weights and read
the same batches. jaxnet's time is that of a whole call of `jn.sweep`, which also builds and traces, but finds its
programs compiled by the first call, whose time is shown too. PyTorch's is that of its first steps alone, since it has
no such cost to spread.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch
from torch.nn import functional

import jaxnet as jn
from jaxnet import nn

RATES, SEEDS, BATCH = np.geomspace(1e-4, 3e-3, 8).tolist(), 4, 64
EPOCH = 938  # steps, as on MNIST

type Weights = list[torch.Tensor]


def dense(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    return functional.linear(functional.linear(x, *weights[:2]).relu_(), *weights[2:])


def convolved(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    x = x.permute(0, 3, 1, 2)  # channels-last in memory
    for at in (0, 2):  # Pooling first gives the same, and leaves a quarter of the values for the ReLU.
        x = functional.max_pool2d(functional.conv2d(x, *weights[at : at + 2], padding=1), 2).relu_()
    return functional.linear(x.permute(0, 2, 3, 1).flatten(1), *weights[4:])


class Workload(NamedTuple):
    title: str
    model: nn.Layer
    forward: Callable[[Weights, torch.Tensor], torch.Tensor]
    example: tuple[int, ...]
    steps: int
    peers_steps: int
    goals: tuple[int, int]


def mlp(width: int) -> nn.Layer:
    return nn.Sequential(nn.Dense(width), jax.nn.relu, nn.Dense(10))


def cnn(*channels: int) -> nn.Layer:
    pooled = [layer for count in channels for layer in (nn.Conv(count, 3), jax.nn.relu, nn.MaxPool(2))]
    return nn.Sequential(*pooled, nn.flatten, nn.Dense(10))


WORKLOADS = {
    "tiny": Workload("64-64-10", mlp(64), dense, (64,), 6566, 100, (10, 4)),
    "mlp": Workload("784-128-10", mlp(128), dense, (784,), 938, 60, (2, 2)),
    "thin": Workload("conv 8, 16", cnn(8, 16), convolved, (28, 28, 1), 100, 5, (2, 2)),
    "cnn": Workload("conv 16, 32", cnn(16, 32), convolved, (28, 28, 1), 80, 5, (2, 2)),
}


def first_weights(workload: Workload, x: np.ndarray, seed: int) -> Weights:
    """Return jaxnet's, in PyTorch's layout."""
    weights = []
    for layer in workload.model.init(jax.random.key(seed), x).values():
        kernel, bias = torch.tensor(np.asarray(layer["kernel"])), torch.tensor(np.asarray(layer["bias"]))
        if kernel.ndim == 4:
            weights += [kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last), bias]
        else:
            weights += [kernel.T.contiguous(), bias]
    return weights


def with_jaxnet(workload: Workload, x: np.ndarray, batches: jn.Dataset, steps: int) -> list[float]:
    def build(key: jax.Array, rate: float) -> tuple[Any, ...]:
        return jn.supervised(workload.model, jn.losses.cross_entropy), workload.model.init(key, x), optax.adam(rate)

    runs = jn.sweep(build, batches, {"rate": RATES}, seeds=SEEDS, steps=steps, progress=False)
    return [run.history["loss"][0] for run in runs]


def one_by_one(
    workload: Workload, starts: list[Weights], x: torch.Tensor, y: torch.Tensor, order: torch.Tensor
) -> list[float]:
    losses = []
    for rate in RATES:
        for start in starts:
            weights, total = [weight.clone().requires_grad_() for weight in start], torch.zeros(())
            optimizer = torch.optim.Adam(weights, rate, fused=True)
            for rows in order:
                optimizer.zero_grad()
                loss = functional.cross_entropy(
                    workload.forward(weights, x.index_select(0, rows)), y.index_select(0, rows)
                )
                loss.backward()
                optimizer.step()
                total += loss.detach()
            losses.append(total.item() / len(order))
    return losses


def under_vmap(
    workload: Workload, starts: list[Weights], x: torch.Tensor, y: torch.Tensor, order: torch.Tensor
) -> list[float]:
    # Kernels lie in memory as their gradients come out. Fused Adam assumes so, and a copy at each step is slow.
    orders = [{1: [0], 2: [1, 0], 4: [0, 2, 3, 1]}[weight.ndim] for weight in starts[0]]
    columns = zip(*(map(torch.permute, start, orders) for start in starts * len(RATES)), strict=True)
    stacks = [torch.stack(column).contiguous().requires_grad_() for column in columns]
    back = [np.argsort(axes).tolist() for axes in orders]
    # A group of parameters has one rate, so each rate gets views of its seeds' rows.
    views = [stack.detach().split(SEEDS) for stack in stacks]
    groups = [{"params": list(own), "lr": rate} for rate, own in zip(RATES, zip(*views, strict=True), strict=True)]
    optimizer, total = torch.optim.Adam(groups, fused=True), torch.zeros(len(RATES) * SEEDS)

    @partial(torch.vmap, in_dims=(0, None, None))
    def losses_of(stored: Weights, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(workload.forward(list(map(torch.permute, stored, back)), x), y)

    for rows in order:
        losses = losses_of(stacks, x.index_select(0, rows), y.index_select(0, rows))
        for parts, grad in zip(views, torch.autograd.grad(losses.sum(), stacks), strict=True):
            for part, rows_of_grad in zip(parts, grad.contiguous().split(SEEDS), strict=True):
                part.grad = rows_of_grad
        optimizer.step()
        total += losses.detach()
    return (total / len(order)).tolist()


def timed(train: Callable[[], list[float]]) -> tuple[float, list[float]]:
    began, losses = time.perf_counter(), train()
    return time.perf_counter() - began, losses


def race(workload: Workload, rounds: int) -> None:
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=min(workload.steps, EPOCH) * BATCH)
    x = rng.standard_normal((len(y), *workload.example), "f4")
    x += 0.2 * rng.standard_normal((10, *workload.example), "f4")[y]
    batches = jn.Dataset.from_arrays((x, y)).shuffle(seed=0).batch(BATCH)
    order = np.concatenate(list(batches.row_blocks(0)))[: workload.peers_steps]
    starts = [first_weights(workload, x[:1], seed) for seed in range(SEEDS)]
    tensors = [torch.from_numpy(array) for array in (x, y, order)]
    peers = [partial(train, workload, starts, *tensors) for train in (one_by_one, under_vmap)]
    sweep = partial(with_jaxnet, workload, x[:1], batches)

    first_call, losses = timed(partial(sweep, workload.peers_steps))  # This round compiles and warms up.
    for peer in peers:
        np.testing.assert_allclose(peer(), losses, rtol=1e-3, err_msg="The contenders' losses differ.")
    seconds = np.median(
        [[timed(train)[0] for train in (partial(sweep, workload.steps), *peers)] for _ in range(rounds)], 0
    )
    ours, *theirs = 1e6 * seconds / len(losses) / [workload.steps, workload.peers_steps, workload.peers_steps]
    goals = zip(theirs, workload.goals, strict=True)
    columns = [f"{peer:8,.0f} µs {peer / ours:5.1f}× of {goal:<2}" for peer, goal in goals]
    calls = f"{seconds[0]:.1f} s for {workload.steps:,} steps; the first, {first_call:.1f} s for {workload.peers_steps}"
    print(f"{workload.title:12}{ours:7,.0f} µs", *columns, calls, sep="   ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", choices=list(WORKLOADS), help="all by default")
    parser.add_argument("--rounds", type=int, default=3, help="a time is the median of so many")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}. A step of one run, with the speed and its goal.")
    print(f"{'jaxnet':>22}   {'PyTorch, one by one':>24}   {'torch.vmap':>24}   jaxnet's call")
    for name in flags.workloads or WORKLOADS:
        race(WORKLOADS[name], flags.rounds)


if __name__ == "__main__":
    main()
