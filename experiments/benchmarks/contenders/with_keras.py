"""Keras with `steps_per_execution`, on the back end that KERAS_BACKEND names."""

from typing import Any

import keras
from keras import layers
from workloads import CLASSES, CONTEXT, LEARNING_RATE, MOMENTUM, VOCABULARY, WEIGHT_DECAY, Tick, Workload


def mlp(x: Any) -> Any:
    return layers.Dense(CLASSES)(layers.Dense(128, "relu")(layers.Flatten()(x)))


def cnn(x: Any) -> Any:
    for features in (32, 64):
        x = layers.MaxPool2D(2)(layers.Conv2D(features, 3, padding="same", activation="relu")(x))
    return mlp(x)


def resnet(x: Any) -> Any:
    def normalised(x: Any, features: int, size: int, stride: int = 1) -> Any:
        return layers.BatchNormalization()(layers.Conv2D(features, size, stride, "same", use_bias=False)(x))

    x = layers.ReLU()(normalised(x, 16, 3))
    for features, stride in [(16, 1), (32, 2), (64, 2)]:
        body = normalised(layers.ReLU()(normalised(x, features, 3, stride)), features, 3)
        x = layers.ReLU()(body + (x if stride == 1 else normalised(x, features, 1, stride)))
    return layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x))


def lstm(tokens: Any) -> Any:
    x = layers.Embedding(VOCABULARY, 64, keras.initializers.RandomNormal(stddev=1))(tokens)
    return layers.Dense(VOCABULARY)(layers.LSTM(128, return_sequences=True)(x))


class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight((CONTEXT, 128), keras.initializers.RandomNormal(stddev=0.02))

    def call(self, x: Any) -> Any:
        return x + self.table


def gpt(tokens: Any) -> Any:
    embed = layers.ReversibleEmbedding(VOCABULARY, 128, embeddings_initializer=keras.initializers.RandomNormal(0, 0.02))
    x = Positions()(embed(tokens))
    for _ in range(4):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(normal, normal, use_causal_mask=True)
        x = x + layers.Dense(128)(layers.Dense(512, "gelu")(layers.LayerNormalization()(x)))
    return embed(layers.LayerNormalization()(x), reverse=True)


def train(workload: Workload, tick: Tick, *, bfloat16: bool = False) -> None:
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16" if bfloat16 else "float32")
    x, y = workload.data()
    inputs = keras.Input(workload.example, dtype=x.dtype.name)
    model = keras.Model(inputs, {f.__name__: f for f in (mlp, cnn, resnet, lstm, gpt)}[workload.name](inputs))
    kind, settings = {
        "adam": (keras.optimizers.Adam, {}),
        "adamw": (keras.optimizers.AdamW, {"weight_decay": WEIGHT_DECAY}),
        "sgd": (keras.optimizers.SGD, {"momentum": MOMENTUM}),
    }[workload.optimizer]
    # On JAX, steps_per_execution is a scan, in which a CPU's convolutions are tens of times slower.
    one_by_one = keras.backend.backend() == "jax" and workload.name in ("cnn", "resnet")
    model.compile(
        kind(LEARNING_RATE[workload.optimizer], **settings),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=1 if one_by_one else min(workload.steps, 32),
    )
    report = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: tick(float(logs["loss"])))
    tick(sum(int(keras.ops.size(weight)) for weight in model.trainable_weights))
    model.fit(x, y, batch_size=workload.batch, epochs=workload.epochs, verbose=0, callbacks=[report])
