"""From a model and its params to a folder that transformers or timm loads."""

import json
import warnings
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxnet import nn
from jaxnet.checkpoints.atomic import write_atomically
from jaxnet.checkpoints.tensors import Spec, write_plain
from jaxnet.devices.hosts import on_host
from jaxnet.engine.state import weights_of
from jaxnet.models.families.family import Config, Family, Head, Pretrained, nested
from jaxnet.models.families.gpt2 import GPT2
from jaxnet.models.hub import INDEX, WEIGHTS, Source, find
from jaxnet.models.importing import PREPROCESSOR, Slot, family_of, is_statistic, own_biases, shapes, slots
from jaxnet.models.text.files import Files
from jaxnet.nn.core.container import Node
from jaxnet.nn.core.layer import altered
from jaxnet.tree import PyTree, named_leaves


class _Tensor(NamedTuple):
    """An array that stays on its devices until it is written, with the order of its axes in the file."""

    value: Any
    axes: list[int] | None = None

    @property
    def spec(self) -> Spec:
        shape = self.value.shape
        return Spec(self.value.dtype, tuple(shape[axis] for axis in self.axes or range(len(shape))))

    def read(self) -> np.ndarray:
        return on_host(self.value).transpose(self.axes)


def save_pretrained(folder: Source, model: nn.Layer, params: PyTree, buffers: PyTree = None) -> None:
    """Write a folder that `pretrained` and `tokenizer` load, and so do transformers, or timm for its ResNets.

    `model` comes from `pretrained`, `llama`, `bert` or `vit`, and any adapters are merged. `params` is a `TrainState`,
    or params with `buffers` if BatchNorm has been trained. Each tensor keeps its dtype.
    """
    if not isinstance(model, Pretrained):
        raise TypeError(
            "save_pretrained takes a model that pretrained, llama, bert or vit gave. If that is a layer of this one, "
            "pass it alone, with its part of the params. jn.save stores the weights of any other model."
        )
    (params, buffers), family = weights_of(params, buffers), family_of(model.config)
    leaves = dict(named_leaves(params))
    if any(path.endswith("/lora_a") for path in leaves):
        raise ValueError("The params hold adapters. First call model, params = nn.merge_lora(model, params).")
    root, head = shapes(family, model), model.origin.head
    if head.labels and model.labels not in (head.labels, ()):  # The head was replaced by hand.
        head = head._replace(labels=model.labels, new=True)
    _require_same_layers(root, shapes(family, family.build(model.config, head)))
    expected = {(path, like.shape) for path, like in named_leaves(root.params)}
    if wrong := sorted(expected ^ {(path, np.shape(leaf)) for path, leaf in leaves.items()}):
        raise ValueError(f"The params do not fit the model at {wrong[0][0]}. They were made for another model.")
    tensors = _tensors(model, list(slots(family, model)), leaves, buffers)
    dtype = jnp.result_type(*{value.dtype for value in leaves.values()})
    tensors = _as_architecture(family, model, head, tensors)
    settings = {
        "config.json": _config(family, model.config, head, dtype),
        PREPROCESSOR: model.config.get("preprocessor"),
    }
    files = {name: (json.dumps(value, indent=2) + "\n").encode() for name, value in settings.items() if value}
    folder = Path(folder).expanduser()
    if (folder / INDEX).exists():
        raise FileExistsError(f"{folder} holds a model in shards, which a loader might still take. Use a new folder.")
    specs = {name: tensor.spec for name, tensor in tensors.items()}
    write_plain(folder / WEIGHTS, {"format": "pt"}, specs, lambda name: tensors[name].read())
    (folder / PREPROCESSOR).unlink(missing_ok=True)  # That of an earlier model would pass for this one's.
    for name, content in files.items():
        write_atomically(folder / name, content)
    if model.origin.source and not family.sees_images:
        _copy_tokenizer(model.origin.source, folder)


def _require_same_layers(found: Node, expected: Node) -> None:
    """Refuse a model that computes otherwise than its configuration says."""

    def described(root: Node) -> dict[str, Any]:
        layers = {path: node.layer for path, node in root.walk() if path}
        return {path: _settings(layer) for path, layer in layers.items() if not isinstance(layer, nn.Dropout)}

    pairs = zip_longest(described(found).items(), described(expected).items())
    if changed := [(ours or theirs)[0] for ours, theirs in pairs if ours != theirs]:
        raise ValueError(
            f"The layer {changed[0]} has been changed, and config.json cannot say how. Merge adapters with "
            "nn.merge_lora, and get a new head from pretrained(name, classes=N). jn.save stores any weights."
        )


def _settings(layer: nn.Layer) -> Any:
    if type(layer) is nn.Dense:
        return layer.features, layer.bias
    if isinstance(layer, nn.Container):
        return altered(layer, children=())
    return layer


def _tensors(model: Pretrained, places: list[Slot], params: dict[str, Any], buffers: PyTree) -> dict[str, _Tensor]:
    statistics = dict(named_leaves(buffers))
    if not statistics and model.origin.statistics:
        if model.stale_statistics(nested(params)):
            raise ValueError(
                "BatchNorm has been trained, so its statistics are needed too. Pass the state in place of the params, "
                "or buffers=state.buffers. To keep the checkpoint's statistics, pass buffers=model.init_buffers(x)."
            )
        statistics = safetensors.numpy.load(model.origin.statistics)
    tensors = {}
    for slot in places:
        if (value := (statistics if is_statistic(slot) else params).get(slot.path)) is None:
            raise ValueError(f"The buffers lack {slot.path}. They were made for another model.")
        tensors[slot.name] = _Tensor(value, np.argsort(slot.axes).tolist())
        if slot.name.endswith(".running_var"):
            tensors[slot.name.replace("running_var", "num_batches_tracked")] = _Tensor(np.zeros((), np.int64))
    return tensors


def _as_architecture(family: Family, model: Pretrained, head: Head, tensors: dict[str, _Tensor]) -> dict[str, _Tensor]:
    """Give the tensors that transformers' class for this head expects, under its names."""
    headless = head.kind in ("states", "features")
    for name, value in (safetensors.numpy.load(model.origin.spare) if model.origin.spare else {}).items():
        if name.startswith("embeddings.") or (headless and name.startswith("pooler.")):
            tensors[family.prefix + name] = _Tensor(value)
    tensors |= {repeat: tensors[original] for repeat, original in own_biases(family, model)}
    if family is GPT2 and "score.bias" in tensors:
        # transformers' head has no bias, so the norm before it shifts the features to the same effect.
        kernel, bias = tensors["score.weight"].read().astype(float), tensors.pop("score.bias").read().astype(float)
        shift = np.linalg.lstsq(kernel, bias)[0]
        if not np.allclose(kernel @ shift, bias, atol=1e-6):
            raise ValueError("transformers' GPT-2 has no room for this head's bias. Train with freeze='head/bias'.")
        shifted = tensors["transformer.ln_f.bias"].read().astype(float) + shift
        tensors["transformer.ln_f.bias"] = _Tensor(shifted.astype(np.float32))
    return {name.removeprefix(family.prefix if headless else ""): value for name, value in tensors.items()}


def _config(family: Family, config: Config, head: Head, dtype: np.dtype) -> Config:
    stale = ["preprocessor", "torch_dtype"]
    if head.new:
        stale += ["id2label", "label2id", "num_labels", "_num_labels", "problem_type", "label_descriptions"]
    config = {name: value for name, value in config.items() if name not in stale}
    if "architecture" in config:  # timm
        if head.new:
            labels = {"num_classes": len(head.labels), "label_names": head.labels}
            config |= labels | {"pretrained_cfg": config["pretrained_cfg"] | labels}
        return config
    if head.labels:
        config["id2label"] = dict(enumerate(head.labels))
        config["label2id"] = {label: index for index, label in enumerate(head.labels)}
    name = family.architectures.get(head.kind) or family.architectures.get("states") or "GPT2Model"
    return config | {"architectures": [name], "dtype": dtype.name}


def _copy_tokenizer(source: str, folder: Path) -> None:
    try:
        find(source, "config.json")  # A checkpoint may have no tokenizer, but one that is gone deserves a warning.
        with suppress(FileNotFoundError):
            (files := Files.fetch(source)).save(folder)
            if generation := files.contents.get("generation_config.json"):
                write_atomically(folder / "generation_config.json", generation)
    except OSError as error:
        warnings.warn(f"The weights are saved, but the tokenizer's files could not be copied. {error}", stacklevel=3)
