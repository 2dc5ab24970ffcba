"""The settings of a run, and their defaults."""

import math
from dataclasses import dataclass

import jax
import optax

from jaxnet.cli.networks import suitable_models
from jaxnet.datasets import Data
from jaxnet.pipeline import Dataset


@dataclass(frozen=True)
class Recipe:
    """A model's defaults. A small data set gets more than the least epochs, to come near `steps`."""

    batch_size: int
    learning_rate: float
    least_epochs: int
    steps: int
    weight_decay: float = 0.1


_RECIPES = {
    "linear": Recipe(200, 5e-2, 5, 2000, weight_decay=0.0),
    "mlp": Recipe(200, 6e-3, 8, 2000),
    "lenet": Recipe(100, 6e-3, 6, 2000),
    "cnn": Recipe(100, 4e-3, 4, 1000),
    "resnet": Recipe(128, 5e-3, 10, 1000),
    "resnet18": Recipe(64, 2e-3, 10, 1000),
    "resnet50": Recipe(64, 1e-3, 10, 1000),
    "gpt": Recipe(16, 2e-3, 2, 500),
    "lstm": Recipe(32, 1e-2, 4, 500),
}
FORMAT = 2
"""Of new run folders. A run keeps its format, and is built and trained as runs of that format were."""
_MOST_EPOCHS = 40
_SGD_FACTOR = 15


@dataclass(frozen=True)
class Settings:
    """The flags that decide a run's result, with the defaults filled in."""

    model: str
    epochs: int
    batch_size: int
    learning_rate: float
    optimizer: str
    seed: int
    precision: str
    format: int = FORMAT

    def __str__(self) -> str:
        return (
            f"{self.epochs} epoch{'s' * (self.epochs > 1)}, batch size {self.batch_size}, {self.optimizer} with a "
            f"learning rate of up to {self.learning_rate:g}, {self.precision}"
        )

    @classmethod
    def suiting(
        cls,
        data: Data,
        model: str | None,
        epochs: int | None,
        batch_size: int | None,
        learning_rate: float | None,
        optimizer: str,
        seed: int,
        precision: str,
    ) -> "Settings":
        """Choose whatever is None by the kind and the size of the data."""
        models = suitable_models(data.encoding)
        model = models[0] if model is None else model.lower()
        if model not in models:
            raise ValueError(
                f"--model {model} is not one for {data.name} ({data.encoding.kind} of shape {data.encoding.shape}). "
                f"Choose from {', '.join(models)}."
            )
        recipe = _RECIPES[model]
        if learning_rate is None:
            learning_rate = recipe.learning_rate * (_SGD_FACTOR if optimizer == "sgd" else 1)
        if not 0 < learning_rate < math.inf:
            raise ValueError(f"--learning-rate must be a number above 0, but got {learning_rate}.")
        if batch_size is None:
            batch_size = min(recipe.batch_size, _batch_size_for(len(data.train)))
        batch_size = min(batch_size, len(data.train))
        if epochs is None:
            epochs = min(
                max(round(recipe.steps / len(training_batches(data, batch_size))), recipe.least_epochs), _MOST_EPOCHS
            )
        return cls(model, epochs, batch_size, learning_rate, optimizer, seed, precision)

    def optax_optimizer(self, steps: int) -> optax.GradientTransformation:
        """Make the optimiser, with a rate that rises over the first tenth of the steps and then falls to zero."""
        warmup, peak = steps // 10, self.learning_rate
        rise, fall = optax.linear_schedule(peak / 25, peak, warmup), optax.linear_schedule(peak, 0, steps - warmup)
        rate = optax.join_schedules([rise, fall], [warmup]) if warmup else fall
        if self.optimizer == "sgd":
            return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate, momentum=0.9))
        if self.optimizer == "rmsprop":
            return optax.rmsprop(rate)
        if self.optimizer == "adam":
            return optax.adam(rate, b2=0.99)
        return optax.adamw(rate, b2=0.99, weight_decay=_RECIPES[self.model].weight_decay, mask=_matrices)


def training_batches(data: Data, batch_size: int, seed: int = 0) -> Dataset:
    """Batch an epoch. A text's windows overlap, so its epoch is a fresh draw of as many characters as it has."""
    shuffled = data.train.shuffle(seed=seed)
    if data.encoding.kind != "text":
        return shuffled.batch(batch_size)
    return shuffled.repeat().batch(batch_size).take(math.ceil(len(data.train) / (batch_size * data.encoding.shape[0])))


def _batch_size_for(examples: int) -> int:
    """Give an epoch about 50 steps; where that makes batches under 32, about 8."""
    return max(examples // 50, min(32, examples // 8), 8)


def _matrices(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
