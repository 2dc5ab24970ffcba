"""The model behind each `--model`. A run folder keeps only the name, so a change here needs a new run format."""

import jax
import numpy as np

import jaxnet as jn
from jaxnet import nn
from jaxnet.datasets import Encoding


def suitable_models(encoding: Encoding) -> list[str]:
    """List the models that take this kind of input, with the default first."""
    if encoding.kind == "text":
        return ["gpt", "lstm"]
    return ["mlp", "linear", "cnn"]


def example_input(encoding: Encoding) -> np.ndarray:
    """Return a batch of one input, for `init`."""
    return np.zeros((1, *encoding.shape), {"images": np.uint8, "text": np.int32}.get(encoding.kind, np.float32))


def build(name: str, encoding: Encoding) -> nn.Layer:
    """Make the model, which takes inputs just as the readers give them."""
    first = jn.preprocess if encoding.kind == "images" else nn.flatten
    return nn.Sequential(
        first, nn.Dropout(0.15), nn.Dense(256), jax.nn.relu, nn.Dense(128), jax.nn.relu, head=nn.Dense(encoding.outputs)
    )
