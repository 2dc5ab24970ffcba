"""Analyse a training step of a Llama of eight billion parameters on eight devices, without allocating it.

    python experiments/benchmarks/large_llama.py [--tensor 1 4]

The step is lowered for `cuda` and `tpu`, and compiled for eight virtual CPU devices. The figures are that compiler's
analysis, and no measurement. The blocks are one `nn.Repeat`, which keeps compiling short.
"""

import argparse

import jax
import numpy as np
import optax

import jaxnet as jn
from jaxnet import nn
from jaxnet.batches import bytes_in
from jaxnet.devices.target import Target, targeting

DEVICES, CONTEXT, DEPTH = 8, 4096, 32


def llama() -> nn.Sequential:
    """The sizes of Llama 3 8B."""
    layers = dict(jn.models.llama(128_256, CONTEXT, 1, 32, 4096, kv_heads=8, hidden=14_336, tied=False).children)
    blocks = nn.Repeat(nn.Remat(layers["block_0"]), DEPTH)
    return nn.Sequential(tokens=layers["tokens"], blocks=blocks, norm=layers["norm"], logits=layers["logits"])


def analyse(tensor: int) -> dict[str, float]:
    """Return the number of params, and the bytes of the state and of one device's arguments and temporaries."""
    mesh = jax.make_mesh((DEVICES // tensor, tensor), ("data", "model"))
    model, optimizer = llama(), optax.adamw(1e-5)
    ids = jax.ShapeDtypeStruct((DEVICES // tensor, CONTEXT), np.int32, sharding=jax.NamedSharding(mesh, jax.P("data")))
    params = jax.eval_shape(model.init, jax.random.key(0), ids)
    params = jn.shard(params, mesh, rules=jn.models.tensor_parallel(model, mesh), fsdp=True)
    with jax.set_mesh(mesh):
        state = jax.eval_shape(lambda params: jn.TrainState.create(params, optimizer), params)
        step = jn.make_step(jn.supervised(model, jn.losses.cross_entropy), optimizer, precision="bfloat16")
        for platform in ("cuda", "tpu", "cpu"):
            with targeting(Target(platform)):
                traced = jax.jit(step, donate_argnums=0).trace(state, (ids, ids))
            lowered = traced.lower(lowering_platforms=(platform,))
            assert f"mhlo.num_partitions = {DEVICES}" in lowered.as_text()
    memory = lowered.compile().memory_analysis()
    return {
        "params": sum(leaf.size for leaf in jax.tree.leaves(params)),
        "state": bytes_in((state.params, state.opt_state)),
        "arguments": memory.argument_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensor", type=int, nargs="+", default=[1, 4], choices=[1, 2, 4, 8], help="the model axis")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(f"{'data × model':14}{'params':>10}{'state / 8':>12}{'arguments':>12}{'temporaries':>13}")
    for tensor in args.tensor:
        found = {name: value / 1e9 for name, value in analyse(tensor).items()}
        sizes = f"{found['state'] / DEVICES:9.2f} GB{found['arguments']:9.2f} GB{found['temporaries']:10.2f} GB"
        print(f"{f'{DEVICES // tensor} × {tensor}':14}{found['params']:8.2f} B{sizes}", flush=True)


if __name__ == "__main__":
    main()
