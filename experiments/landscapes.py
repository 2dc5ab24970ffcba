"""Five optimisers on four test functions, each from the same start, with their paths drawn over the contours."""

import optax
from _harness import Experiment
from matplotlib.figure import Figure

import jaxnet as jn
from jaxnet.landscapes import goldstein_price, matyas, minimize, rosenbrock, sphere

run = Experiment(__doc__)
steps = run.budget(1000, quick=3)

# Each function with its start, and a rate at which plain descent is stable on it.
cases = [
    (sphere, (-3.0, 1.5), 0.05),
    (matyas, (-3.0, 1.5), 0.2),
    (rosenbrock, (0.0, 2.0), 1e-3),
    (goldstein_price, (0.15, -1.1), 2e-5),
]

figure = Figure(figsize=(11, 9), layout="constrained")
for ax, (f, start, rate) in zip(figure.subplots(2, 2).flat, cases, strict=True):
    optimizers = {
        "descent": optax.sgd(rate),
        "momentum": optax.sgd(rate, momentum=0.9),
        "Adam": optax.adam(0.05),
        "L-BFGS": optax.lbfgs(),
        "Newton": "newton",
    }
    paths = {name: minimize(f, start, optimizer, steps) for name, optimizer in optimizers.items()}
    for name, path in paths.items():
        run.record(f"{f.__name__} after {name}", f(*path[-1]))
    jn.plot.landscape(f, paths, ax=ax)
    ax.set_title(f.__name__)

run.save("paths", figure)
run.finish()
