"""From a checkpoint of transformers or timm to a model and its params."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxnet import nn
from jaxnet.devices.placement import Devices, from_host, placed
from jaxnet.devices.sharding import Rules, shardings
from jaxnet.models.families import bert, dinov2, distilbert, gpt2, llama, resnet, roberta, vit
from jaxnet.models.families.encoders import Shift
from jaxnet.models.families.family import Config, Family, Head, Kind, Pretrained, nested, norm_digests, numbered
from jaxnet.models.hub import Source, Tensor, aligned, find, find_optional, is_folder, open_tensors, read_json
from jaxnet.models.language import Unembed
from jaxnet.models.splitting import rules_for
from jaxnet.nn.core.container import Node, child_key, infer_shapes
from jaxnet.nn.core.layer import altered, settle
from jaxnet.nn.replacing import walk
from jaxnet.tree import PyTree, named_leaves

type Shape = tuple[int | None, ...]
type Layout = Callable[[PyTree], PyTree]
"""From shapes to their shardings, or to None for the default device."""

FAMILIES = {
    "bert": bert.BERT,
    "distilbert": distilbert.DISTILBERT,
    "roberta": roberta.ROBERTA,
    "xlm-roberta": roberta.XLM_ROBERTA,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "gpt2": gpt2.GPT2,
    "vit": vit.VIT,
    "dinov2": dinov2.DINOV2,
    "resnet": resnet.RESNET,
    **dict.fromkeys(resnet.TIMM_BLOCKS, resnet.TIMM_RESNET),
}
PREPROCESSOR = "preprocessor_config.json"
# Counters, masks and tables that were never learned.
NO_WEIGHTS = r".*\.(num_batches_tracked|attn\.(masked_)?bias|position_ids|token_type_ids|rotary_emb\.inv_freq)"
# The weight of imported statistics: BatchNorm's count after many batches of 256.
IMPORTED_COUNT = 2560.0


def pretrained(
    name: Source,
    classes: int | Sequence[str] | None = None,
    *,
    per_token: bool | None = None,
    dtype: Any = None,
    devices: Devices = None,
    rules: Rules | None = None,
    fsdp: bool = False,
) -> tuple[Pretrained, PyTree]:
    """Return `(model, params)` for a name on the Hugging Face hub, or a folder that transformers or timm wrote.

    Text models take the output of `tokenizer(name)`. Image models take uint8, or floats in 0..1, and normalise them.

    Args:
        name: The name or the folder. The weights are safetensors, in one file or in shards.
        classes: None keeps the checkpoint's own head. A number, or a list of names, gives a new `head`, and 0 gives
            the features that a head reads.
        per_token: Whether that is for each token, or for each example. By default it is as in the checkpoint's own
            classifier, and otherwise for each example.
        dtype: That of the checkpoint's params, such as `jnp.bfloat16`. By default, and in a new head, it is float32.
        devices: A mesh or a list of devices, each of which gets only its own shards. By default, the mesh that is set.
        rules: As for `init_sharded`. On a mesh with an axis `model`, they are by default `tensor_parallel`'s.
        fsdp: As for `shard`.
    """
    config = read_json(find(name, "config.json"))
    family = family_of(config)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a type of floats, such as jnp.bfloat16, but got {dtype!r}.")
    if family.sees_images and "architecture" not in config:
        config["preprocessor"] = read_json(find_optional(name, PREPROCESSOR))
    source = str(Path(name).expanduser().resolve() if is_folder(name) else name)
    try:
        head = _chosen_head(family, _own_head(family, config), classes, per_token)
        family.build(config, head)  # to refuse a setting before the weights are downloaded
        tensors = {_plain(family, tensor.name): tensor for tensor in open_tensors(name)}
        model = family.build(config, head._replace(pooler="pooler.dense.weight" in tensors), source)
    except KeyError as error:
        raise ValueError(f"The configuration of {name} lacks {error}.") from error
    if devices is None and jax.sharding.get_mesh().empty and rules is None:
        return model, _load(family, model, tensors, dtype, lambda _: None)
    with placed(devices, {}) as placement:
        layout = partial(shardings, placement=placement, rules=rules_for(model, placement, rules), fsdp=fsdp)
        return model, _load(family, model, tensors, dtype, layout)


def family_of(config: Config) -> Family:
    kind = config.get("architecture") or config.get("model_type")
    if kind not in FAMILIES:
        known = ", ".join(name for name in FAMILIES if name not in resnet.TIMM_BLOCKS)
        raise ValueError(f"This is a {kind!r} model. jaxnet loads {known}, and timm's {', '.join(resnet.TIMM_BLOCKS)}.")
    return FAMILIES[kind]


class Slot(NamedTuple):
    """A leaf of a model and its tensor, whose `axes` are in the leaf's order. `shape` has None for an open size."""

    path: str
    shape: Shape
    name: str
    axes: tuple[int, ...]
    layer: nn.Layer


def shapes(family: Family, model: Pretrained) -> Node:
    """Trace a model on the smallest input that it takes, and a block that it repeats only once."""
    config, x = family.defaults | model.config, jax.ShapeDtypeStruct((1, 1), np.int32)
    if family.sees_images:
        side = config.get("patch_size", 32)
        x = jax.ShapeDtypeStruct((1, side, side, config["num_channels"]), np.uint8)
    seen: dict[int, str] = {}
    first = {name: seen.setdefault(id(layer), name) for name, layer in model.children if name.startswith("block_")}
    distinct = tuple((name, layer) for name, layer in model.children if first.get(name, name) == name)
    root = infer_shapes(altered(model, children=distinct), x)
    root.children = {name: root.children[first.get(name, name)] for name, _ in model.children}
    root.params = root.collect(lambda _, child: child.params)
    return root


def slots(family: Family, model: Pretrained) -> Iterator[Slot]:
    """Pair each of a model's params and statistics with its tensor. Loading and saving both go by this."""
    for owner, layer in walk(model):
        for leaf, shape in {} if owner in dict(model.tied) else _leaves(layer).items():
            path, axes = f"{owner}/{leaf}", tuple(range(len(shape)))
            if len(shape) == 4:
                axes = (2, 3, 1, 0)
            elif isinstance(layer, nn.Dense) and (family.transposed or owner == "head"):
                axes = axes[::-1]
            yield Slot(path, shape, family.tensor_name(path), axes, layer)


def _leaves(layer: nn.Layer) -> dict[str, Shape]:
    """A layer's weights, with the sizes that it knows without an input. It checks the others when it runs.

    Tracing `init` would give them all, but takes longer than reading a small model does.
    """
    match layer:
        case nn.Dense() | nn.Conv() | nn.PatchEmbed():
            inputs = (None,) * (1 if isinstance(layer, nn.Dense) else 3)
            return {"kernel": (*inputs, layer.features)} | ({"bias": (layer.features,)} if layer.bias else {})
        case nn.BatchNorm():
            return dict.fromkeys(("scale", "bias", "mean", "variance"), (None,))
        case nn.LayerNorm():
            return {"scale": (None,), "bias": (None,)}
        case nn.RMSNorm() | nn.LayerScale():
            return {"scale": (None,)}
        case Shift():
            return {"bias": (None,)}
        case nn.Embed():
            return {"kernel": (layer.vocabulary, layer.features)}
        case Unembed():
            return {"kernel": (layer.vocabulary, None)}
        case nn.PositionEmbed():
            return {"kernel": (getattr(layer, "unused", 0) + layer.context, None)}
        case vit.GridPositions():
            return {"token": (1, 1, None), "kernel": (1, 1 + layer.side**2, None)}
    return {}


def is_statistic(slot: Slot) -> bool:
    return slot.path.endswith(("/mean", "/variance"))


def own_biases(family: Family, model: Pretrained) -> list[tuple[str, str]]:
    """The two names of the logits' bias, of which an untied model in transformers reads only the first."""
    untied = "logits" in dict(model.children) and not model.tied
    return [names for names in family.copies.items() if untied and names[0].endswith(".bias")]


def _own_head(family: Family, config: Config) -> Head:
    if "architecture" in config:  # timm
        names, count = config.get("label_names") or (), config.get("num_classes", 1000)
        return Head.of(names if isinstance(names, list) and len(names) == count else count)._replace(new=False)
    named = [name.replace("ForPreTraining", "ForMaskedLM") for name in config.get("architectures") or ()]
    kinds: list[Kind] = [kind for kind, name in family.architectures.items() if name in named]
    kind = [*kinds, *family.architectures][0]
    if kind not in ("classes", "tags"):
        return Head(kind)
    names = config.get("id2label") or dict(enumerate(numbered(config.get("num_labels", 2))))
    return Head(kind, tuple(str(names[index]) for index in sorted(names, key=int)))


def _chosen_head(family: Family, own: Head, classes: int | Sequence[str] | None, per_token: bool | None) -> Head:
    if classes is None:
        if per_token is not None:
            raise ValueError("per_token goes with classes. Pass classes=0 for features, or classes=N for a new head.")
        return own
    head = Head.of(classes)
    if own.kind == "tags" if per_token is None else per_token:
        head = head._replace(kind="tags" if head.labels else "states")
        if head.kind not in family.architectures:
            raise ValueError("This family has no output for each token of that kind. Leave per_token out.")
    return head


def _plain(family: Family, name: str) -> str:
    """A tensor's name without the prefix, which only checkpoints with a head have, and without TensorFlow's words."""
    return name.removeprefix(family.prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _load(family: Family, model: Pretrained, tensors: dict[str, Tensor], dtype: Any, layout: Layout) -> PyTree:
    new = model.origin.head.new
    for repeat, original in own_biases(family, model):
        if repeat in tensors:
            tensors[original] = tensors.pop(repeat)
    places = [slot for slot in slots(family, model) if not (new and slot.path.startswith("head/"))]
    wanted = {_plain(family, slot.name): slot for slot in places}
    if missing := [name for name in wanted if name not in tensors]:
        advice = " Pass classes=N for a new head." * all(re.fullmatch(family.heads, name) for name in missing)
        raise ValueError(f"{model.origin.source} lacks {missing[0]!r}, which its configuration calls for.{advice}")
    spare = _spare_tensors(family, {name: tensors[name] for name in sorted(tensors.keys() - wanted)}, tensors, new)
    pairs = {slot.path: (tensors[name], slot) for name, slot in wanted.items()}
    sizes = {path: _checked_shape(*pair) for path, pair in pairs.items()}
    dtype, statistics, head = jnp.result_type(float) if dtype is None else dtype, {}, {}
    for slot in filter(is_statistic, places):
        statistics[slot.path] = _read(*pairs.pop(slot.path), jnp.result_type(float))
        statistics[f"{slot.path.rpartition('/')[0]}/count"] = np.array(IMPORTED_COUNT, np.float32)
    if new and model.labels:
        node = shapes(family, model).children["head"]
        head = dict(named_leaves({"head": node.layer.init(child_key(jax.random.key(0), "head"), node.input)}))
    where = layout({path: jax.ShapeDtypeStruct(sizes[path], dtype) for path in pairs} | head)
    leaves = _read_params(pairs, dtype, where)
    head = {path: from_host(np.asarray(leaf), where[path]) for path, leaf in head.items()} if where else head
    kept = [safetensors.numpy.save(some) if some else b"" for some in (statistics, spare)]
    params = nested(dict(sorted(leaves.items())) | head)
    norms = norm_digests(model, params).items() | norm_digests(model, params, jnp.bfloat16).items()
    settle(model, origin=model.origin._replace(statistics=kept[0], spare=kept[1], norms=frozenset(norms)))
    return params


def _read_params(pairs: dict[str, tuple[Tensor, Slot]], dtype: Any, where: PyTree) -> dict[str, jax.Array]:
    """Put tensors on their devices, two at a time. More at once would raise the peak of memory."""
    device, x64 = jax.config.jax_default_device, jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def put(path: str) -> tuple[str, jax.Array]:
        with jax.default_device(device), jax.enable_x64(x64):  # A new thread lacks the caller's settings.
            value = _read(*pairs[path], dtype)  # JAX transposes it faster than NumPy would.
            return path, (from_host(value, where[path]) if where else jax.device_put(value)).block_until_ready()

    with ThreadPoolExecutor(2) as pool:
        # The largest come first, so that their temporary copies lie in memory that the others fill later.
        return dict(pool.map(put, sorted(pairs, key=lambda path: -math.prod(pairs[path][0].entry["shape"]))))


def _checked_shape(tensor: Tensor, slot: Slot) -> tuple[int, ...]:
    shape = tuple(tensor.entry["shape"])
    shape = tuple(shape[axis] for axis in slot.axes) if len(shape) == len(slot.axes) else shape
    if len(shape) != len(slot.shape) or any(size not in (None, shape[i]) for i, size in enumerate(slot.shape)):
        expected = str(slot.shape).replace("None", "any")
        raise ValueError(f"The weights give {slot.path} the shape {shape}, but config.json says {expected}.")
    return shape


def _read(tensor: Tensor, slot: Slot, dtype: Any) -> np.ndarray:
    value = tensor.read()
    if value.dtype == jnp.bfloat16 and np.dtype(dtype) == np.float32:  # The same bits as `astype` gives, much sooner.
        wide = aligned(value.shape, np.uint32)
        value = np.left_shift(value.view(np.uint16), 16, dtype=np.uint32, out=wide).view(np.float32)
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise ValueError(f"The weights give {slot.path} as {value.dtype}. jaxnet reads no quantised weights.")
    return value.transpose(slot.axes).astype(dtype, copy=False)


def _spare_tensors(
    family: Family, unread: dict[str, Tensor], tensors: dict[str, Tensor], new_head: bool
) -> dict[str, np.ndarray]:
    """Return the family's spare tensors, and refuse any other that no layer reads."""

    def dispensable(name: str) -> bool:
        if re.fullmatch(f"{NO_WEIGHTS}|{family.spare}", name) or (new_head and re.fullmatch(family.heads, name)):
            return True
        original = tensors.get(_plain(family, family.copies.get(name, "")))
        return original is not None and np.array_equal(original.read(), unread[name].read())

    if unused := [name for name in unread if not dispensable(name)]:
        advice = " Pass classes=N to put a new head in its place." * all(re.fullmatch(family.heads, n) for n in unused)
        listed = ", ".join(unused[:4]) + f" and {len(unused) - 4} more" * (len(unused) > 4)
        raise ValueError(f"The weights hold {listed}, for which jaxnet's model has no layer.{advice}")
    return {name: tensor.read() for name, tensor in unread.items() if re.fullmatch(family.spare, name)}
