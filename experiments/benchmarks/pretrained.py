"""Time pretrained models beside transformers and PEFT on PyTorch, on the CPU and in float32, taking turns.

python experiments/benchmarks/pretrained.py [encoder lora generate load]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
import optax
import peft
import torch
import transformers

import jaxnet as jn
from jaxnet import nn
from jaxnet.models.hub import find
from jaxnet.tree import named_leaves

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAMW = {"eps": 1e-8, "weight_decay": 0.01}
RANK, NEW_TOKENS, ROUNDS = 8, 32, 5
TOPICS = ("rain", "bread", "the moon", "chess", "rivers", "sleep", "glass", "the old city of Rome")


def timed(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


@cache
def peaks() -> tuple[float, float]:
    """The most operations, and bytes read from memory, per second that either library reaches in one product."""

    def fastest(rows: int, side: int) -> float:
        a, b = np.ones((rows, side), np.float32), np.ones((side, side), np.float32)
        ours, theirs = jax.device_put((a, b)), (torch.from_numpy(a), torch.from_numpy(b))
        multiply = jax.jit(lambda a, b: a @ b.T)
        ways = (lambda: multiply(*ours), lambda: theirs[0] @ theirs[1].T, lambda: theirs[0] @ theirs[1])
        return min(timed(way) for _ in range(6) for way in ways)

    return 2 * 2048**3 / fastest(2048, 2048), 4 * 12288**2 / fastest(1, 12288)


def show(what: str, ours: list[float], theirs: list[float], floor: float, count: int = 1) -> None:
    """Print the medians of all but the first times, for one of `count` repeats."""
    own, other = (statistics.median(times[1:]) / count for times in (ours, theirs))
    times = "".join(f"{1e3 * seconds:9.1f} ms" for seconds in (own, other, floor))
    first = max(0, ours[0] - own * count)
    print(f"{what:38}{times}{other / own:7.2f} x{other / floor:7.2f} x   first call +{first:.1f} s", flush=True)


def beside_fit(objective: Any, params: Any, rate: float, batches: Any, peer: Any, inputs: list, **options: Any) -> Any:
    """Train both, an epoch each in turn. Return the times and the mean losses of the epochs, jaxnet's first."""
    optimizer = torch.optim.AdamW([p for p in peer.train().parameters() if p.requires_grad], rate, fused=True, **ADAMW)
    ours, theirs, losses = [], [], []

    def peer_epoch() -> None:
        total = 0.0
        for batch in inputs:
            optimizer.zero_grad()
            loss = peer(**batch).loss
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / len(inputs))

    def take_turns(*_: Any) -> None:
        nonlocal began
        ours.append(time.perf_counter() - began)
        theirs.append(timed(peer_epoch))
        began = time.perf_counter()

    began = time.perf_counter()
    options |= {"epochs": ROUNDS + 1, "progress": False, "callbacks": [take_turns]}
    _, history = jn.fit(objective, params, optax.adamw(rate, **ADAMW), batches, **options)
    return (ours, theirs), (history["loss"], losses)


def weights_in_products(peer: Any, named: str = "") -> int:
    layers = (layer for name, layer in peer.named_modules() if named in name and type(layer) is torch.nn.Linear)
    return sum(layer.weight.numel() for layer in layers)


def attention_operations(config: Any, length: int) -> int:
    """For one token that sees `length` others, forwards."""
    return 4 * config.num_hidden_layers * config.hidden_size * length


def time_encoder(size: int = 16, length: int = 64, steps: int = 6) -> None:
    rng = np.random.default_rng(0)
    ids, labels = rng.integers(1000, 30000, (size * steps, length)), rng.integers(2, size=size * steps)
    # Each batch has a text of the full length, so padding to the longest would save PyTorch nothing.
    mask = np.arange(length) < np.tile(np.linspace(length // 2, length, size), steps)[:, None]
    model, params = jn.models.pretrained(MINILM, classes=2)
    with tempfile.TemporaryDirectory() as folder:  # so that both have the same new head
        jn.models.save_pretrained(folder, model, params)
        peer = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    batches = jn.Dataset.from_arrays((nn.Padded(ids, mask), labels)).batch(size)
    keys = ("input_ids", "attention_mask", "labels")
    inputs = [dict(zip(keys, map(torch.from_numpy, (*x, y)), strict=True)) for x, y in batches]

    with torch.no_grad():  # Their dropout draws differ, so the two are compared without it.
        expected = peer(**inputs[0]).logits
    np.testing.assert_allclose(jn.predict(model, params, nn.Padded(ids[:size], mask[:size])), expected, atol=1e-3)

    times, _ = beside_fit(jn.supervised(model, jn.losses.cross_entropy), params, 2e-5, batches, peer, inputs)
    forwards = 2 * weights_in_products(peer, "encoder") + attention_operations(peer.config, length)
    show(f"MiniLM, a step of {size} x {length}", *times, 3 * forwards * size * length / peaks()[0], steps)


@cache
def smollm() -> tuple[Any, Any]:
    return jn.models.pretrained(SMOLLM)


def time_lora(size: int = 4, length: int = 64) -> None:
    model, params = nn.lora(*smollm(), jax.random.key(0), rank=RANK, where="block_*")
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, use_cache=False)
    frozen = weights_in_products(peer)
    peer = peft.get_peft_model(peer, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    theirs = {"query": "q", "key": "k", "value": "v", "out": "o"}
    for path, leaf in named_leaves(params):
        if path.endswith("lora_a"):
            block, *_, name, _ = path.split("/")
            layer = peer.get_base_model().model.layers[int(block.removeprefix("block_"))]
            dense = getattr(layer.self_attn if name in theirs else layer.mlp, f"{theirs.get(name, name)}_proj")
            dense.lora_A.default.weight.data.copy_(torch.tensor(np.array(leaf).T))

    ids = np.random.default_rng(0).integers(100, 40000, (size, length + 1))
    x, y = ids[:, :-1].copy(), ids[:, 1:].copy()
    inputs = [{"input_ids": torch.from_numpy(x), "labels": torch.from_numpy(y), "shift_labels": torch.from_numpy(y)}]
    objective = jn.supervised(model, jn.losses.cross_entropy)
    batches = jn.Dataset.from_arrays((x, y)).batch(size)
    times, losses = beside_fit(objective, params, 1e-4, batches, peer, inputs, freeze="!*/lora_*")
    np.testing.assert_allclose(*losses, atol=5e-3)

    # A frozen kernel needs two products, and an adapter three. Each token sees half of the others.
    operations = (
        4 * frozen + 6 * weights_in_products(peer, "lora_") + 3 * attention_operations(peer.config, length // 2)
    )
    show(f"SmolLM2, a LoRA step of {size} x {length}", *times, operations * size * length / peaks()[0])


def time_generation(size: int) -> None:
    (model, params), tokenize = smollm(), jn.models.tokenizer(SMOLLM)
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    peer.generation_config.eos_token_id = None  # Both write the same number of tokens.
    texts = [f"Here is a long essay about {topic}, written for a curious child." for topic in TOPICS[:size]]
    prompts = [tokenize.encode(text) for text in texts]
    padded = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")(texts, padding=True)
    inputs, written = {key: torch.tensor(value) for key, value in padded.items()}, {}

    def ours() -> None:
        outputs = jn.models.sample(model, params, prompts, NEW_TOKENS, temperature=0)
        written["ours"] = [np.asarray(ids)[-NEW_TOKENS:] for ids in outputs]

    @torch.inference_mode()
    def theirs() -> None:
        written["theirs"] = peer.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[:, -NEW_TOKENS:]

    times = zip(*((timed(ours), timed(theirs)) for _ in range(ROUNDS + 1)), strict=True)
    np.testing.assert_array_equal(written["ours"], written["theirs"])

    # Each pass reads all the weights. The first takes the prompts through the blocks, and each other one token a row.
    weights, (rate, bandwidth) = weights_in_products(peer), peaks()
    first = weights * size + weights_in_products(peer, "layers") * (sum(map(len, prompts)) - size)
    floor = sum(max(2 * each / rate, 4 * weights / bandwidth) for each in [first] + [weights * size] * (NEW_TOKENS - 1))
    show(f"SmolLM2, a token at batch {size}", *map(list, times), floor / NEW_TOKENS, NEW_TOKENS)


# A library may only map a file into memory, so loading ends when every weight has been read once.
LOADING = """
import json, re, sys, time
import numpy as np
def memory(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
{imports}
before, began = memory("VmRSS"), time.perf_counter()
arrays = {load}
for array in arrays:
    array.view(np.uint8).max()
print(json.dumps([time.perf_counter() - began, memory("VmHWM") - before, sum(array.nbytes for array in arrays)]))
"""
LOADERS = [
    LOADING.format(
        imports="import huggingface_hub.file_download, jax, jaxnet.models; jax.devices()",
        load="[np.asarray(leaf).ravel('K') for leaf in jax.tree.leaves(jaxnet.models.pretrained(sys.argv[1])[1])]",
    ),
    LOADING.format(
        imports="import torch; from transformers import AutoModel, BertModel, LlamaModel",
        load="[p.detach().numpy() for p in AutoModel.from_pretrained(sys.argv[1], dtype=torch.float32).parameters()]",
    ),
]


def time_loading(name: str) -> None:
    def load(program: str) -> list[float]:
        command = [sys.executable, "-c", program, str(find(name, "model.safetensors").parent)]
        return json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout)

    find(name, "config.json")
    results = np.median([[load(program) for program in LOADERS] for _ in range(3)], 0)
    for library, (seconds, peak, size) in zip(("jaxnet", "transformers"), results, strict=True):
        what = f"Loading {name.split('/')[1]}, {library}"
        print(f"{what:46}{seconds:6.2f} s, peak {peak / 1e6:5.0f} MB, {peak / size:.2f} x the weights", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all by default")
    parts = {
        "encoder": time_encoder,
        "lora": time_lora,
        "generate": lambda: [time_generation(size) for size in (1, 8)],
        "load": lambda: [time_loading(name) for name in (MINILM, SMOLLM)],
    }
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    jax.config.update("jax_platforms", "cpu")
    transformers.logging.disable_progress_bar()
    print(", ".join(f"{library.__name__} {library.__version__}" for library in (jax, torch, transformers, peft)))
    print(f"The floors are at {peaks()[0] / 1e9:.0f} GFLOP/s and {peaks()[1] / 1e9:.1f} GB/s.")
    print(f"{'jaxnet':>50}{'PyTorch':>12}{'floor':>12}{'speed':>9}{'at most':>9}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
