"""One host of the runs in test_hosts.py: host_program.py FOLDER STEPS [COORDINATOR PROCESS_ID]."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxnet as jn
from jaxnet import nn
from jaxnet.devices import placement
from jaxnet.devices.hosts import on_every_host


def main():
    folder, steps = Path(sys.argv[1]), int(sys.argv[2])
    if len(sys.argv) > 3:
        jn.join_hosts(sys.argv[3], 2, int(sys.argv[4]))

    rng = np.random.default_rng(0)
    x = rng.normal(size=(45, 4)).astype(np.float32)
    data = jn.Dataset.from_arrays((x, (x @ rng.normal(size=(4, 3))).argmax(1)))
    placement._CPU_ROOM = 0  # so that each host gathers its own rows
    batches, rows_read = data.shuffle().batch(15), set()
    gather = batches.source.gather
    object.__setattr__(batches.source, "gather", lambda arrays, rows: rows_read.add(len(rows)) or gather(arrays, rows))

    model = nn.Sequential(nn.Dense(8), nn.BatchNorm(), jax.nn.tanh, nn.Dropout(0.1), nn.Dense(3))
    objective = jn.supervised(model, jn.losses.cross_entropy)
    state, history = jn.fit(
        objective,
        model.init(jax.random.key(0), x),
        optax.sgd(0.01, momentum=0.5),
        batches,
        steps=steps,
        every=10,
        validation=[(x, np.zeros(45, int))],
        checkpoint=jn.Checkpoints(folder, every_seconds=0.05),
        devices=jax.devices(),
        fsdp=True,
    )
    outputs = jn.predict(model, state, x, devices=jax.devices())
    params = on_every_host(state.params)
    if jax.process_index() == 0:
        jn.save(folder / "result.safetensors", {"params": params, "outputs": outputs, "history": dict(history)})
        (folder / "rows.json").write_text(json.dumps(sorted(rows_read)))


if __name__ == "__main__":
    main()
