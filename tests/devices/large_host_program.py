"""One host of a run with a large state in test_hosts.py: large_host_program.py FOLDER STEPS [COORDINATOR PROCESS_ID].

Its last line of output is the most that it held in arrays, and the most that a save or resuming added to its memory,
as fractions of the whole state.
"""

import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnet as jn
from jaxnet.checkpoints.folder import CheckpointFolder
from jaxnet.training import in_place

LAYERS, WIDTH = 12, 1024
STATE_BYTES = (3 * LAYERS - 2) * WIDTH**2 * 4
ROWS = np.random.default_rng(0).random((64, WIDTH), np.float32)


def first_kernel(number):
    return jnp.cos(jnp.arange(WIDTH**2, dtype=np.float32).reshape(WIDTH, WIDTH) % 7) * number / 1000


def loss(params, x):
    return sum(jnp.square(x @ kernel - 1).mean() for kernel in params.values()) / LAYERS


def resident(name):
    return int(re.search(name + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def watch(method, found):
    """Measure a method of the folder, up to the end of what it leaves to a thread."""
    plain = getattr(CheckpointFolder, method)

    def watched(folder, *arguments, **options):
        Path("/proc/self/clear_refs").write_text("5")
        before, result = resident("VmRSS"), plain(folder, *arguments, **options)
        folder.wait()
        found[method] = max(found.get(method, 0), (resident("VmHWM") - before) / STATE_BYTES)
        arrays = [array for array in jax.live_arrays() if array.dtype == np.float32]
        held = {s.data.unsafe_buffer_pointer(): s.data.nbytes for array in arrays for s in array.addressable_shards}
        found["arrays"] = max(found.get("arrays", 0), sum(held.values()) / STATE_BYTES)
        return result

    setattr(CheckpointFolder, method, watched)


def stay_offline(event, arguments):
    """JAX's own connections are not Python's, so nothing here has a reason to use a socket."""
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        raise SystemExit(f"{event}{arguments}")


def main():
    folder, steps, found = Path(sys.argv[1]), int(sys.argv[2]), {}
    if len(sys.argv) > 3:
        jn.join_hosts(sys.argv[3], 2, int(sys.argv[4]))
    sys.addaudithook(stay_offline)
    in_place.LARGE_BYTES = STATE_BYTES // 2  # This state stands in for a large one, which would take long to test.
    watch("save", found)
    watch("resume", found)

    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
    make = jax.jit(first_kernel, out_shardings=rows)
    params = {f"layer_{number}": make(number) for number in range(LAYERS)}
    batches = jn.Dataset.from_arrays(ROWS).batch(2)
    options = {"steps": steps, "every": 1, "devices": jax.devices(), "fsdp": True, "freeze": "layer_0"}
    _, history = jn.fit(loss, params, optax.adam(1e-4), batches, checkpoint=jn.Checkpoints(folder, 0, 1), **options)
    print(json.dumps(found | {"loss": history["loss"]}))


if __name__ == "__main__":
    main()
