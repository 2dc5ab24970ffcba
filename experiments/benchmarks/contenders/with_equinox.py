"""Equinox with a jitted step over flattened state, as its guide to low overhead advises."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox import nn
from jax import Array
from workloads import CLASSES, CONTEXT, VOCABULARY, Tick, Workload

from contenders.common import cross_entropy, optimizer_for, size, step_by_step

Keys = Iterator[Array]
RELU, CHANNELS_FIRST = nn.Lambda(jax.nn.relu), nn.Lambda(lambda x: x.transpose(2, 0, 1))


def mlp(keys: Keys, inputs: int = 784) -> eqx.Module:
    hidden, head = nn.Linear(inputs, 128, key=next(keys)), nn.Linear(128, CLASSES, key=next(keys))
    return nn.Sequential([nn.Lambda(jnp.ravel), hidden, RELU, head])


def cnn(keys: Keys) -> eqx.Module:
    first, second = (nn.Conv2d(*channels, 3, padding=1, key=next(keys)) for channels in [(1, 32), (32, 64)])
    pool = nn.MaxPool2d(2, 2)
    return nn.Sequential([CHANNELS_FIRST, first, RELU, pool, second, RELU, pool, mlp(keys, 7 * 7 * 64)])


def normalised(keys: Keys, inputs: int, outputs: int, size: int, stride: int = 1) -> eqx.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, use_bias=False, key=next(keys))
    return nn.Sequential([conv, nn.BatchNorm(outputs, "batch", mode="batch")])


class Block(nn.StatefulLayer):
    body: nn.Sequential
    shortcut: nn.Sequential

    def __init__(self, keys: Keys, inputs: int, outputs: int, stride: int) -> None:
        first, second = normalised(keys, inputs, outputs, 3, stride), normalised(keys, outputs, outputs, 3)
        self.body = nn.Sequential([first, RELU, second])
        self.shortcut = nn.Sequential([] if stride == 1 else [normalised(keys, inputs, outputs, 1, stride)])

    def __call__(self, x: Array, state: nn.State, *, key: None = None) -> tuple[Array, nn.State]:
        body, state = self.body(x, state)
        shortcut, state = self.shortcut(x, state)
        return jax.nn.relu(body + shortcut), state


def resnet(keys: Keys) -> eqx.Module:
    blocks = Block(keys, 16, 16, 1), Block(keys, 16, 32, 2), Block(keys, 32, 64, 2)
    head = nn.Lambda(lambda x: x.mean((1, 2))), nn.Linear(64, CLASSES, key=next(keys))
    return nn.Sequential([CHANNELS_FIRST, normalised(keys, 3, 16, 3), RELU, *blocks, *head])


class LSTM(eqx.Module):
    embed: nn.Embedding
    cell: nn.LSTMCell
    head: nn.Linear

    def __init__(self, keys: Keys) -> None:
        self.embed = nn.Embedding(VOCABULARY, 64, key=next(keys))
        self.cell, self.head = nn.LSTMCell(64, 128, key=next(keys)), nn.Linear(128, VOCABULARY, key=next(keys))

    def __call__(self, tokens: Array, state: nn.State) -> tuple[Array, nn.State]:
        def step(carry: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
            carry = self.cell(x, carry)
            return carry, carry[0]

        _, outputs = jax.lax.scan(step, (jnp.zeros(128), jnp.zeros(128)), jax.vmap(self.embed)(tokens))
        return jax.vmap(self.head)(outputs), state


class Layer(eqx.Module):
    norm: nn.LayerNorm
    attention: nn.MultiheadAttention
    mlp: nn.Sequential

    def __init__(self, keys: Keys) -> None:
        biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
        self.norm, self.attention = nn.LayerNorm(128), nn.MultiheadAttention(4, 128, **biases, key=next(keys))
        self.mlp = nn.Sequential([nn.LayerNorm(128), nn.MLP(128, 128, 512, 1, jax.nn.gelu, key=next(keys))])

    def __call__(self, x: Array) -> Array:
        normal = jax.vmap(self.norm)(x)
        x = x + self.attention(normal, normal, normal, jnp.tri(CONTEXT, dtype=bool))
        return x + jax.vmap(self.mlp)(x)


class GPT(eqx.Module):
    tokens: Array
    positions: Array
    layers: list[Layer]
    norm: nn.LayerNorm

    def __init__(self, keys: Keys) -> None:
        self.tokens, self.positions = (0.02 * jax.random.normal(next(keys), (n, 128)) for n in (VOCABULARY, CONTEXT))
        self.layers, self.norm = [Layer(keys) for _ in range(4)], nn.LayerNorm(128)

    def __call__(self, tokens: Array, state: nn.State) -> tuple[Array, nn.State]:
        x = self.tokens[tokens] + self.positions
        for layer in self.layers:
            x = layer(x)
        return jax.vmap(self.norm)(x) @ self.tokens.T, state


def train(workload: Workload, tick: Tick) -> None:
    build = {"mlp": mlp, "cnn": cnn, "resnet": resnet, "lstm": LSTM, "gpt": GPT}[workload.name]
    model, statistics = nn.make_with_state(build)(iter(jax.random.split(jax.random.key(0), 32)))
    params, static = eqx.partition(model, eqx.is_inexact_array)
    optimizer = optimizer_for(workload)
    state, structure = jax.tree.flatten((params, statistics, optimizer.init(params)))

    def loss_of(params: Any, statistics: nn.State, x: Array, y: Array) -> tuple[Array, nn.State]:
        logits, statistics = jax.vmap(eqx.combine(params, static), (0, None), (0, None), "batch")(x, statistics)
        return cross_entropy(logits, y), statistics

    @partial(jax.jit, donate_argnums=0)
    def step(state: list[Array], x: Array, y: Array) -> tuple[list[Array], Array]:
        params, statistics, moments = structure.unflatten(state)
        (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params, statistics, x, y)
        updates, moments = optimizer.update(grads, moments, params)
        return jax.tree.leaves((eqx.apply_updates(params, updates), statistics, moments)), loss

    step_by_step(workload, tick, size(params), step, [jnp.array(leaf) for leaf in state])
