"""The settings of a run, and their defaults."""

import math
from dataclasses import dataclass

import jax
import optax

from jaxnet import models, nn
from jaxnet.cli.networks import BUILT_IN, suitable_models
from jaxnet.datasets import Data, Encoding
from jaxnet.pipeline import Dataset


@dataclass(frozen=True)
class Recipe:
    """A model's defaults. A small data set gets more than the least epochs, to come near `steps`."""

    batch_size: int
    learning_rate: float
    least_epochs: int
    steps: int
    weight_decay: float = 0.1
    most_epochs: int = 40
    body_rate: float = 1.0  # that of all but the head, as a share of the learning rate


_RECIPES = {
    "ensemble": Recipe(128, 3e-3, 10, 2000, weight_decay=0.3, most_epochs=100),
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
_TUNING = {  # of a published model, by the kind of data
    "images": Recipe(16, 3e-3, 3, 55, weight_decay=0.01, most_epochs=10, body_rate=0.03),
    "table": Recipe(16, 1e-4, 3, 150, weight_decay=0.01, most_epochs=10),
    "answers": Recipe(4, 1e-3, 2, 60, weight_decay=0.0, most_epochs=10),
}
FORMAT = 2
"""Of new run folders. A run keeps its format, and is built and trained as runs of that format were."""
_SGD_FACTOR = 15
_WIDE = 256  # With more inputs than this, as text gives, an ensemble takes slower steps and fits in fewer.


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

    @property
    def published(self) -> bool:
        """Whether the model comes from the hub or from a folder."""
        return self.model not in BUILT_IN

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
        published: bool = False,
    ) -> "Settings":
        """Choose whatever is None by the kind and the size of the data."""
        names = suitable_models(data.encoding)
        model = names[0] if model is None else model if published else model.lower()
        if not published and model not in names:
            raise ValueError(
                f"--model {model} is not one for {data.name} ({data.encoding.kind} of shape {data.encoding.shape}). "
                f"Choose from {', '.join(names)}. A model on the Hugging Face hub is named OWNER/NAME."
            )
        recipe = _recipe(model, data.encoding)
        if learning_rate is None:
            learning_rate = recipe.learning_rate * (_SGD_FACTOR if optimizer == "sgd" else 1)
            if model == "ensemble" and any(column.get("terms") for column in data.encoding.columns):
                learning_rate /= 3  # or the words of the training texts are learnt by heart within two epochs
        if not 0 < learning_rate < math.inf:
            raise ValueError(f"--learning-rate must be a number above 0, but got {learning_rate}.")
        if batch_size is None:
            batch_size = min(recipe.batch_size, _batch_size_for(len(data.train)))
        batch_size = min(batch_size, len(data.train))
        if epochs is None:
            steps = recipe.steps * (min(1, _WIDE / _inputs(data.encoding)) if model == "ensemble" else 1)
            epochs = round(steps / len(training_batches(data, batch_size)))
            epochs = min(max(epochs, recipe.least_epochs), recipe.most_epochs)
        return cls(model, epochs, batch_size, learning_rate, optimizer, seed, precision)

    def optax_optimizer(self, steps: int, encoding: Encoding) -> optax.GradientTransformation:
        """Make the optimiser, with a rate that rises over the first tenth of the steps and then falls to zero."""
        recipe = _recipe(self.model, encoding)
        optimizer = self._at_one_rate(steps, recipe.weight_decay)
        if recipe.body_rate == 1:
            return optimizer
        return optax.chain(optimizer, optax.masked(optax.scale(recipe.body_rate), _body))

    def _at_one_rate(self, steps: int, weight_decay: float) -> optax.GradientTransformation:
        warmup, peak = steps // 10, self.learning_rate
        rise, fall = optax.linear_schedule(peak / 25, peak, warmup), optax.linear_schedule(peak, 0, steps - warmup)
        rate = optax.join_schedules([rise, fall], [warmup]) if warmup else fall
        if self.optimizer == "sgd":
            return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate, momentum=0.9))
        if self.optimizer == "rmsprop":
            return optax.rmsprop(rate)
        if self.optimizer == "adam":
            return optax.adam(rate, b2=0.99)
        return optax.adamw(rate, b2=0.99, weight_decay=weight_decay, mask=_matrices)


def training_batches(data: Data, batch_size: int, seed: int = 0) -> Dataset:
    """Batch an epoch. A text's windows overlap, so its epoch is a fresh draw of as many characters as it has."""
    shuffled = data.train.shuffle(seed=seed)
    if isinstance(data.arrays["train"][0], nn.Padded):  # A short last batch would be slow to compile.
        return trimmed(shuffled.batch(batch_size, drop_remainder=True))
    if data.encoding.kind != "text":
        return shuffled.batch(batch_size)
    return shuffled.repeat().batch(batch_size).take(math.ceil(len(data.train) / (batch_size * data.encoding.shape[0])))


def trimmed(batches: Dataset) -> Dataset:
    """Cut each batch of tokens and targets down to the length that its own texts need."""
    return batches.map(lambda x, y: (models.trim(x), y))


def _recipe(model: str, encoding: Encoding) -> Recipe:
    return _RECIPES.get(model) or _TUNING[encoding.kind]


def _inputs(encoding: Encoding) -> int:
    return encoding.shape[0] + sum(len(column.get("quantiles", ())) for column in encoding.columns)


def _body(params: dict[str, optax.Params]) -> dict[str, bool]:
    return {name: name != "head" for name in params}


def _batch_size_for(examples: int) -> int:
    """Give an epoch about 50 steps; where that makes batches under 32, about 8."""
    return max(examples // 50, min(32, examples // 8), 8)


def _matrices(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
