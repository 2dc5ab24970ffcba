"""One of the two hosts of a test in test_sharding.py: sharding_program.py COORDINATOR PROCESS_ID."""

import sys
from pathlib import Path

import jax
import numpy as np

import jaxnet as jn
from jaxnet.devices import placement
from jaxnet.engine.feed import Feed


def assert_split(split, whole):
    for part, leaf in zip(jax.tree.leaves(split), jax.tree.leaves(whole), strict=True):
        for shard in part.addressable_shards:
            np.testing.assert_allclose(shard.data, np.asarray(leaf)[shard.index], atol=1e-6)
            assert leaf.ndim < 2 or shard.data.size <= leaf.size / 2


def main():
    jn.join_hosts(sys.argv[1], 2, int(sys.argv[2]))
    mesh = jax.sharding.Mesh(
        np.reshape(jax.devices(), (2, 2)), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2
    )
    folder = Path(__file__).parents[1] / "models/checkpoints/LlamaForCausalLM"
    assert_split(*(jn.models.pretrained(folder, 2, **how)[1] for how in ({"devices": mesh, "fsdp": True}, {})))
    x, model, key = np.arange(180, dtype=np.float32).reshape(45, 4), jn.nn.Dense(6), jax.random.key(0)
    assert_split(jn.init_sharded(model, key, x, mesh, fsdp=True), model.init(key, x))

    batches = jn.Dataset.from_arrays(x).shuffle().batch(15)
    expected = sum(0.5 ** (2 - number) * batch for number, batch in enumerate(batches.epoch(0)))
    # The host with less room decides for both: all rows on each device, a share of them, or none.
    for room, rows in [(4000, 45), (1000, 12), (10, None)]:
        placement._CPU_ROOM = room if jax.process_index() else 4000
        block = next(Feed(batches, placement.Placement.of(mesh, {}), resident=True).blocks(0))
        assert (None if block.stored is None else len(block.stored.addressable_data(0))) == rows
        total, _ = jn.loop(lambda total, batch: (total / 2 + batch, {}), 0 * expected, batches, devices=mesh)
        np.testing.assert_allclose(total, expected)
        assert total.sharding.mesh == mesh


if __name__ == "__main__":
    main()
