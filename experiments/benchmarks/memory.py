"""Measure peak memory on the CPU, beside a plain donated JAX step and PyTorch, each case in a process of its own.

python experiments/benchmarks/memory.py [--megabytes 100 1000] [--cases train resume] [--contenders jaxnet]

The model is a stack of square dense layers under Adam. A figure is the growth of the process's peak resident memory
from before the params were made, as a multiple of their size, so it includes the caller's copy and the compiler.

train       three steps
checkpoint  the same, with a checkpoint and a best state written on the way
resume      a fourth step from that checkpoint, in a process that has made fresh params first
save, load  the params alone, to and from a file
lora        three steps of rank-8 adapters on frozen layers, with a checkpoint
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

CASES = ("train", "checkpoint", "resume", "save", "load", "lora")
LAYERS, ROWS, RANK, STEPS, RATE = 8, 8, 8, 3, 1e-5


def batch(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((ROWS, width), np.float32)


def jax_params(width: int, adapters: bool) -> dict[str, Any]:
    import jax.numpy as jnp

    shapes = {"kernel": (width, width)} | ({"lora_a": (width, RANK), "lora_b": (RANK, width)} if adapters else {})
    filled = partial(jnp.full, fill_value=1 / width, dtype="float32")
    return {f"dense_{n}": {name: filled(shape) for name, shape in shapes.items()} for n in range(LAYERS)}


def jax_loss(params: dict[str, Any], x: Any) -> Any:
    import jax.numpy as jnp

    for layer in params.values():
        x = jnp.tanh(x @ layer["kernel"] + (x @ layer["lora_a"] @ layer["lora_b"] if "lora_a" in layer else 0))
    return ((x - 1) ** 2).mean()


def jaxnet(case: str, width: int, folder: Path) -> None:
    import optax

    import jaxnet as jn

    if case == "load":
        jn.load(folder / "params")
        return
    params = jax_params(width, case == "lora")
    if case == "save":
        jn.save(folder / "params", params)
        return
    # A report at the second step has a best state kept while training goes on.
    options = {"steps": STEPS + (case == "resume"), "every": 2, "freeze": "*/kernel" if case == "lora" else ()}
    checkpoint = None if case == "train" else jn.Checkpoints(folder / ("lora" if case == "lora" else "run"), keep=1)
    jn.fit(jax_loss, params, optax.adam(RATE), [batch(width)], checkpoint=checkpoint, progress=False, **options)


def plain_jax(case: str, width: int, folder: Path) -> None:
    """The least that JAX needs. The step uses up the caller's params, and files are NumPy's, one per leaf."""
    import jax
    import optax

    def save(name: str, tree: Any) -> None:
        for number, leaf in enumerate(jax.tree.leaves(tree)):
            np.save(folder / f"{name}{number}.npy", leaf)

    def load(name: str, like: Any) -> Any:
        leaves, structure = jax.tree.flatten(like)
        files = (folder / f"{name}{number}.npy" for number in range(len(leaves)))
        return jax.tree.unflatten(structure, [jax.device_put(np.load(file)).block_until_ready() for file in files])

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, frozen: Any, x: Any) -> Any:
        grads = jax.grad(lambda own: jax_loss({name: frozen[name] | own[name] for name in own}, x))(state[0])
        updates, moments = optimizer.update(grads, state[1])
        return optax.apply_updates(state[0], updates), moments

    optimizer = optax.adam(RATE)
    if case == "load":
        load("params", [0] * LAYERS)
        return
    params = jax_params(width, case == "lora")
    if case == "save":
        save("params", params)
        return
    frozen = {name: {"kernel": layer.pop("kernel")} if case == "lora" else {} for name, layer in params.items()}
    state = (params, jax.eval_shape(optimizer.init, params) if case == "resume" else optimizer.init(params))
    del params
    if case == "resume":
        state = load("run", state)
    for _ in range(1 if case == "resume" else STEPS):
        state = jax.block_until_ready(step(state, frozen, batch(width)))
    if case in ("checkpoint", "lora"):
        save("lora" if case == "lora" else "run", state)


def pytorch(case: str, width: int, folder: Path) -> None:
    import torch

    if case == "load":
        torch.load(folder / "params")
        return
    shapes = [(width, width), *([(width, RANK), (RANK, width)] if case == "lora" else [])]
    layers = [[torch.full(shape, 1 / width) for shape in shapes] for _ in range(LAYERS)]
    if case == "save":
        torch.save(layers, folder / "params")
        return
    trained = [leaf.requires_grad_() for layer in layers for leaf in (layer[1:] or layer)]
    optimizer = torch.optim.Adam(trained, RATE, fused=True)
    if case == "resume":
        values, moments = torch.load(folder / "run")
        for leaf in trained:
            leaf.detach().copy_(values.pop(0).detach())
        optimizer.load_state_dict(moments)
        del moments
    for _ in range(1 if case == "resume" else STEPS):
        x = torch.from_numpy(batch(width))
        for kernel, *adapter in layers:
            x = torch.tanh(x @ kernel + (x @ adapter[0] @ adapter[1] if adapter else 0))
        ((x - 1) ** 2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if case in ("checkpoint", "lora"):
        torch.save([trained, optimizer.state_dict()], folder / ("lora" if case == "lora" else "run"))


CONTENDERS: dict[str, Callable[[str, int, Path], None]] = {"jaxnet": jaxnet, "jax": plain_jax, "pytorch": pytorch}


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(contender: str, case: str, megabytes: int, folder: Path) -> float:
    run, width = CONTENDERS[contender], round((megabytes * 1e6 / 4 / LAYERS) ** 0.5)
    with tempfile.TemporaryDirectory() as scratch:  # A tiny run first, so that loading the libraries does not count.
        for warm_up in ("save", "load") if case in ("save", "load") else ("train",):
            run(warm_up, 16, Path(scratch))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    run(case, width, folder)
    return (resident("VmHWM") - before) / (4 * LAYERS * width**2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("This reads the peak from /proc, which only Linux has.")
    if args.folder:
        print(measure(args.contenders[0], args.cases[0], args.megabytes[0], args.folder))
        return
    needed = {*args.cases, *({"resume": "checkpoint", "load": "save"}.get(case) for case in args.cases)}
    cases = [case for case in CASES if case in needed]
    print("| Params | Contender | " + " | ".join(cases) + " |\n|---|---|" + "---:|" * len(cases))
    for megabytes in args.megabytes:
        for contender in args.contenders:
            with tempfile.TemporaryDirectory() as folder:
                options = ["--megabytes", str(megabytes), "--contenders", contender, "--folder", folder, "--cases"]
                command, environment = [sys.executable, __file__, *options], os.environ | {"JAX_PLATFORMS": "cpu"}
                peaks = [float(subprocess.check_output([*command, case], env=environment)) for case in cases]
            print(
                f"| {megabytes:,} MB | {contender} | " + " | ".join(f"{peak:.2f}" for peak in peaks) + " |", flush=True
            )


if __name__ == "__main__":
    main()
