"""Models other than the five workloads, each built alike in jaxnet and PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import torch
from contenders.with_torch import Block, normalised
from torch import nn as tnn

import jaxnet as jn
from jaxnet import nn

Pair = tuple[list, list[tnn.Module]]


def conv(features: int, size: int, stride: int = 1, dilation: int = 1, groups: int = 1, norm: bool = False) -> Pair:
    settings = features, size, stride, dilation * (size // 2), dilation, groups
    norms = ([nn.BatchNorm()], [tnn.BatchNorm2d(features)]) if norm else ([], [])
    return [nn.Conv(*settings), *norms[0], jax.nn.relu], [tnn.LazyConv2d(*settings), *norms[1], tnn.ReLU(True)]


def pool() -> Pair:
    return [nn.MaxPool(2)], [tnn.MaxPool2d(2)]


def mean() -> Pair:
    return [nn.GlobalAvgPool()], [tnn.AdaptiveAvgPool2d(1)]


def enlarge(features: int) -> Pair:
    return [nn.ConvTranspose(features, 4, 2), jax.nn.relu], [tnn.LazyConvTranspose2d(features, 4, 2, 1), tnn.ReLU(True)]


def dense(features: int) -> Pair:
    return [nn.flatten, nn.Dense(features), jax.nn.relu], [tnn.Flatten(), tnn.LazyLinear(features), tnn.ReLU(True)]


def classifier(*pairs: Pair) -> tuple[nn.Layer, tnn.Module]:
    ours, theirs = ([layer for pair in pairs for layer in pair[side]] for side in (0, 1))
    return nn.Sequential(*ours, nn.flatten, nn.Dense(10)), tnn.Sequential(*theirs, tnn.Flatten(), tnn.LazyLinear(10))


def small_cnn() -> tuple[nn.Layer, tnn.Module]:
    return classifier(conv(32, 3), pool(), conv(64, 3), pool(), dense(128))


def separable() -> tuple[nn.Layer, tnn.Module]:
    normed = partial(conv, norm=True)
    return classifier(normed(32, 3, 2), normed(32, 3, groups=32), normed(64, 1), normed(64, 3, 2, groups=64))


def resnet18() -> tuple[nn.Layer, tnn.Module]:
    stages = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
    blocks = [block for stage in stages for block in (Block(*stage), Block(stage[1], stage[1], 1))]
    stem = normalised(3, 64, 7, 2), tnn.ReLU(True), tnn.MaxPool2d(3, 2, 1)
    head = tnn.AdaptiveAvgPool2d(1), tnn.Flatten(), tnn.Linear(512, 10)
    return jn.models.resnet(10, depth=18), tnn.Sequential(*stem, *blocks, *head)


class LastStep(tnn.Module):
    def forward(self, outputs: tuple[torch.Tensor, tuple]) -> torch.Tensor:
        return outputs[0][:, -1]


def recurrent(inputs: int, features: int) -> tuple[nn.Layer, tnn.Module]:
    theirs = [tnn.LSTM(inputs, features, batch_first=True), LastStep()]
    return classifier(([nn.LSTM(features), lambda x: x[:, -1]], theirs))


@dataclass(frozen=True)
class Case:
    build: Callable[[], tuple[nn.Layer, tnn.Module]]
    batch: tuple[int, ...]
    steps: int  # in an epoch: about half a second or more, so that steps are timed rather than the change of turns


CASES = {
    "mlp, batch 8": Case(lambda: classifier(dense(300), dense(100)), (8, 785), 2000),
    "mlp, batch 1024": Case(lambda: classifier(dense(300), dense(100)), (1024, 785), 60),
    "cnn, batch 8": Case(small_cnn, (8, 28, 28, 1), 400),
    "cnn, batch 1024": Case(small_cnn, (1024, 28, 28, 1), 4),
    "odd sizes": Case(lambda: classifier(conv(19, 3), conv(37, 3), pool(), dense(50)), (37, 31, 45, 3), 40),
    "5x5": Case(lambda: classifier(conv(32, 5), pool(), conv(64, 5), pool(), dense(100)), (50, 32, 32, 3), 40),
    "lenet": Case(lambda: classifier(conv(6, 5), pool(), conv(16, 5), pool(), dense(120)), (128, 28, 28, 1), 80),
    "7x7": Case(lambda: classifier(conv(32, 7), conv(32, 7), mean()), (16, 32, 32, 16), 24),
    "3x3 at 160": Case(lambda: classifier(conv(64, 3), conv(64, 3), pool(), conv(128, 3), mean()), (4, 160, 160, 3), 6),
    "strided at 256": Case(lambda: classifier(conv(32, 7, 2), conv(64, 3, 2), mean()), (8, 256, 256, 3), 16),
    "transposed": Case(lambda: classifier(enlarge(64), enlarge(32), mean()), (32, 8, 8, 128), 40),
    "strided": Case(lambda: classifier(conv(32, 5, 2), conv(64, 3, 2), conv(128, 3, 2)), (32, 64, 64, 3), 40),
    "dilated, grouped": Case(lambda: classifier(conv(32, 3, dilation=2), conv(64, 3, groups=4)), (32, 24, 24, 16), 40),
    "depthwise": Case(separable, (32, 64, 64, 3), 40),
    "lstm 200": Case(lambda: recurrent(20, 200), (50, 100, 20), 24),
    "lstm 512": Case(lambda: recurrent(128, 512), (16, 40, 128), 30),
    "resnet-18 at 224": Case(resnet18, (8, 224, 224, 3), 6),
}
