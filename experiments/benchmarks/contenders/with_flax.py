"""Flax NNX, split once and run under `jax.jit` as its performance guide advises; or that step inside `lax.scan`."""

from functools import partial
from typing import Any

import jax
import optax
from flax import nnx
from jax import Array
from workloads import CLASSES, CONTEXT, VOCABULARY, Tick, Workload

from contenders.common import cross_entropy, optimizer_for, size, step_by_step


def mlp(rngs: nnx.Rngs, inputs: int = 784) -> nnx.Module:
    hidden, head = nnx.Linear(inputs, 128, rngs=rngs), nnx.Linear(128, CLASSES, rngs=rngs)
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), hidden, nnx.relu, head)


def cnn(rngs: nnx.Rngs) -> nnx.Module:
    pool = partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
    first, second = nnx.Conv(1, 32, (3, 3), rngs=rngs), nnx.Conv(32, 64, (3, 3), rngs=rngs)
    return nnx.Sequential(first, nnx.relu, pool, second, nnx.relu, pool, mlp(rngs, 7 * 7 * 64))


def normalised(rngs: nnx.Rngs, inputs: int, outputs: int, size: int, stride: int = 1) -> nnx.Module:
    conv = nnx.Conv(inputs, outputs, (size, size), stride, use_bias=False, rngs=rngs)
    return nnx.Sequential(conv, nnx.BatchNorm(outputs, rngs=rngs))


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, inputs: int, outputs: int, stride: int) -> None:
        first, second = normalised(rngs, inputs, outputs, 3, stride), normalised(rngs, outputs, outputs, 3)
        self.body = nnx.Sequential(first, nnx.relu, second)
        self.shortcut = nnx.identity if stride == 1 else normalised(rngs, inputs, outputs, 1, stride)

    def __call__(self, x: Array) -> Array:
        return nnx.relu(self.body(x) + self.shortcut(x))


def resnet(rngs: nnx.Rngs) -> nnx.Module:
    blocks = Block(rngs, 16, 16, 1), Block(rngs, 16, 32, 2), Block(rngs, 32, 64, 2)
    head = nnx.Linear(64, CLASSES, rngs=rngs)
    return nnx.Sequential(normalised(rngs, 3, 16, 3), nnx.relu, *blocks, lambda x: x.mean((1, 2)), head)


class LSTM(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, 64, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.lstm = nnx.RNN(nnx.OptimizedLSTMCell(64, 128, rngs=rngs), rngs=False)
        self.head = nnx.Linear(128, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        zeros = jax.numpy.zeros((len(tokens), 128))
        return self.head(self.lstm(self.embed(tokens), initial_carry=(zeros, zeros)))


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(128, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 128, decode=False, keep_rngs=False, rngs=rngs)
        up, down = nnx.Linear(128, 512, rngs=rngs), nnx.Linear(512, 128, rngs=rngs)
        self.mlp = nnx.Sequential(nnx.LayerNorm(128, rngs=rngs), up, nnx.gelu, down)

    def __call__(self, x: Array) -> Array:
        x = x + self.attention(self.norm(x), mask=jax.numpy.tri(CONTEXT, dtype=bool)[None, None])
        return x + self.mlp(x)


class GPT(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, 128, embedding_init=nnx.initializers.normal(0.02), rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((CONTEXT, 128)))
        self.body = nnx.Sequential(*(Layer(rngs) for _ in range(4)), nnx.LayerNorm(128, rngs=rngs))

    def __call__(self, tokens: Array) -> Array:
        return self.tokens.attend(self.body(self.tokens(tokens) + self.positions[...]))


def train(workload: Workload, tick: Tick, *, scan: bool = False) -> None:
    model = {"mlp": mlp, "cnn": cnn, "resnet": resnet, "lstm": LSTM, "gpt": GPT}[workload.name](nnx.Rngs(0))
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optimizer_for(workload)

    def loss_of(params: Any, rest: Any, x: Array, y: Array) -> tuple[Array, Any]:
        model = nnx.merge(graph, params, rest, copy=True)
        return cross_entropy(model(x), y), nnx.split(model, nnx.Param, ...)[2]

    # Flat lists of arrays cross `jit` faster than NNX's nested states.
    state, structure = jax.tree.flatten((params, rest, optimizer.init(params)))

    def step(state: list[Array], x: Array, y: Array) -> tuple[list[Array], Array]:
        params, rest, moments = structure.unflatten(state)
        (loss, rest), grads = jax.value_and_grad(loss_of, has_aux=True)(params, rest, x, y)
        updates, moments = optimizer.update(grads, moments, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), rest, moments)), loss

    if not scan:
        step_by_step(workload, tick, size(params), jax.jit(step, donate_argnums=0), state)
        return

    @partial(jax.jit, donate_argnums=0)
    def run_epoch(state: list[Array], x: Array, y: Array, batches: Array) -> tuple[list[Array], Array]:
        state, losses = jax.lax.scan(lambda state, rows: step(state, x[rows], y[rows]), state, batches)
        return state, losses.mean()

    x, y = jax.device_put(workload.data())
    tick(size(params))
    for epoch in range(workload.epochs):
        state, loss = run_epoch(state, x, y, workload.batches(epoch))
        tick(float(loss))
