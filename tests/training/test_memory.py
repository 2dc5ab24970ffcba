import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import gc, os, pathlib, sys
import jax, numpy as np, optax
import jaxnet as jn
from jaxnet import nn

def megabytes():
    gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

def fit(**options):
    x = np.random.default_rng(0).normal(size=(4096, 64)).astype(np.float32)
    model = nn.Sequential(nn.Dense(32), jax.nn.relu, nn.Dense(2))
    objective, params = jn.supervised(model, jn.losses.cross_entropy), model.init(jax.random.key(0), x)
    batches = jn.Dataset.from_arrays((x, np.arange(4096) % 2)).shuffle().batch(16)
    jn.fit(objective, params, optax.adam(1e-3), batches, progress=False, **options)

sizes = []
if sys.argv[1] == "steps":
    fit(steps=100_000, every=10_000, callbacks=[lambda *_: sizes.append(megabytes())])
else:
    for call in range(200):
        fit(steps=2)
        if call % 20 == 19:
            sizes.append(megabytes())
print(sizes[-1] - sizes[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("over", ["steps", "calls"])
def test_memory_stays_flat_over_100_000_steps_and_200_calls(over):
    result = subprocess.run([sys.executable, "-c", PROGRAM, over], capture_output=True, text=True, check=True)
    assert float(result.stdout) < 15


LARGE_STEPS = """
import resource, sys
import jax.numpy as jnp, numpy as np, optax
import jaxnet as jn

def loss(kernels, x):
    for kernel in kernels:
        x = jnp.tanh(x @ kernel)  # each layer keeps an array like x for the gradient
    return x.mean()

def count_faults(*_):
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)

call, layers, megabytes = sys.argv[1], *map(int, sys.argv[2:])
kernels, x, faults, sgd = [jnp.eye(8)] * layers, jnp.ones((megabytes << 15, 8)), [], optax.sgd(0.1)
if call == "fit":
    jn.fit(loss, kernels, sgd, [x], epochs=12, progress=False, callbacks=[count_faults])
else:
    step, state = jn.make_step(loss, sgd), jn.TrainState.create(kernels, sgd)
    for _ in range(12):
        count_faults(float(step(state, x)[1]["loss"]))
print(np.median(np.diff(faults)) * resource.getpagesize() / 2**20)
"""


def large_steps(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-c", LARGE_STEPS, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or platform.libc_ver()[1] < "2.35", reason="needs glibc 2.35")
@pytest.mark.parametrize(("call", "layers", "megabytes"), [("fit", 8, 16), ("make_step", 9, 4)])
def test_large_temporaries_take_no_fresh_pages_at_each_call(call, layers, megabytes):
    assert float(large_steps(call, layers, megabytes).stdout) < 20


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts page faults")
def test_arrays_too_large_to_keep_draw_no_warning():
    assert "heap" not in large_steps("fit", 2, 64).stderr
