"""The model behind each `--model`. A run folder keeps only the name, so a change here needs a new run format."""

from typing import NamedTuple

import jax
import numpy as np

from jaxnet import models, nn
from jaxnet.cli.ensembles import ensemble
from jaxnet.datasets import Encoding
from jaxnet.tree import PyTree

_SMALL_SIDE = 32
_LEAST_SIDES = {"cnn": 4, "lenet": 12, "resnet": 4, "resnet18": 32, "resnet50": 32}
_RESNET_DEPTHS = {"resnet": 8, "resnet18": 18, "resnet50": 50}
BUILT_IN = ("ensemble", "mlp", "linear", *_LEAST_SIDES, "gpt", "lstm")


class Start(NamedTuple):
    """What training begins with."""

    model: nn.Layer
    params: PyTree
    buffers: PyTree
    frozen: tuple[str, ...] = ()
    augmentation: nn.Layer | None = None


def start(name: str, encoding: Encoding, seed: int) -> Start:
    """Make a model with random weights. An ensemble has only their shapes, since its sweep draws them."""
    model, x = build(name, encoding), example_input(encoding)
    draw = jax.jit(lambda key: (model.init(key, x), model.init_buffers(x)))
    return Start(model, *(draw.eval_shape if name == "ensemble" else draw)(jax.random.key(seed)))


def suitable_models(encoding: Encoding) -> list[str]:
    """List the models that take this kind of input, with the default first."""
    if encoding.kind == "text":
        return ["gpt", "lstm"]
    if encoding.kind == "table":  # A sweep runs on one host.
        return ["ensemble"] * (jax.process_count() == 1) + ["mlp", "linear"]
    shape = encoding.shape
    side = min(shape[:2]) if len(shape) in (2, 3) else 0
    convolutional = [name for name, least in _LEAST_SIDES.items() if side >= least]
    if convolutional and len(shape) == 3 and not _is_small_and_grey(shape):
        return [*convolutional, "mlp", "linear"]
    return ["mlp", "linear", *convolutional]


def example_input(encoding: Encoding) -> np.ndarray:
    """Return a batch of one input, for `init`."""
    return np.zeros((1, *encoding.shape), {"images": np.uint8, "text": np.int32}.get(encoding.kind, np.float32))


def build(name: str, encoding: Encoding) -> nn.Layer:
    """Make the model, which takes inputs just as the readers give them."""
    outputs, shape = encoding.outputs, encoding.shape
    if name == "ensemble":
        return ensemble(encoding)
    if name == "gpt":
        return models.gpt(outputs, context=shape[0], layers=4, heads=4, width=128, bias=False)
    if name == "lstm":
        return models.lstm(outputs)
    if name == "linear":
        return models.mlp(outputs, hidden=())
    if name == "mlp" and encoding.kind == "table":
        return models.mlp(outputs, hidden=(128, 64), dropout=0.3)
    if name == "mlp":
        return models.mlp(outputs, hidden=(256, 128))
    if name == "cnn":
        stages = max(2, (min(shape[:2]) // 4).bit_length() - 1)  # until 4 to 7 pixels are left of a side
        first = 16 if _is_small_and_grey(shape) else 32
        return models.cnn(outputs, [min(first << at, 128) for at in range(stages)], dropout=0.15, batch_norm=True)
    if name == "lenet":
        return models.lenet(outputs)
    if name in _RESNET_DEPTHS:
        return models.resnet(outputs, _RESNET_DEPTHS[name])
    raise ValueError(f"This jaxnet has no model named {name!r}. Upgrade jaxnet.")


def _is_small_and_grey(shape: tuple[int, ...]) -> bool:
    return max(shape[:2]) <= _SMALL_SIDE and shape[2:] in ((), (1,))
