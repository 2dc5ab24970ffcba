"""One epoch of MNIST to about 99% in jaxnet or PyTorch, from a cold start. `wide.py` times the whole process.

The recipe is that of `experiments/mnist_one_epoch.py`. Both read the four IDX files in the folder that is given.
"""

import gzip
import sys
from functools import partial
from pathlib import Path

import numpy as np

BATCH, PEAK_RATE, BETAS, SMOOTHING = 256, 0.01, (0.7, 0.9), 0.1
Split = tuple[np.ndarray, np.ndarray]


def read(folder: Path, split: str) -> Split:
    def values(kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images = values("images-idx3", 16).reshape(-1, 28, 28, 1)
    return (images / np.float32(255) - 0.1307) / 0.3081, values("labels-idx1", 8).astype(np.int32)


def with_jaxnet(train: Split, test: Split) -> float:
    import jax
    import optax

    import jaxnet as jn
    from jaxnet import nn

    model = nn.Sequential(
        *(nn.Conv(24, 5, padding="VALID"), nn.MaxPool(2), jax.nn.relu),
        *(nn.Conv(32, 3, padding="VALID"), nn.MaxPool(2), jax.nn.relu),
        *(nn.flatten, nn.Dense(256), jax.nn.relu, nn.Dense(10)),
    )
    batches = jn.Dataset.from_arrays(train).shuffle(seed=0).batch(BATCH, drop_remainder=True)
    objective = jn.supervised(model, partial(jn.losses.cross_entropy, smoothing=SMOOTHING))
    optimizer = optax.adam(optax.cosine_onecycle_schedule(len(batches), PEAK_RATE), *BETAS)
    state, _ = jn.fit(objective, model.init(jax.random.key(0), train[0][:1]), optimizer, batches)
    return float((jn.predict(model, state, test[0], batch_size=500).argmax(-1) == test[1]).mean())


def with_torch(train: Split, test: Split) -> float:
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 24, 5), nn.MaxPool2d(2), nn.ReLU(True)),
        *(nn.Conv2d(24, 32, 3), nn.MaxPool2d(2), nn.ReLU(True)),
        *(nn.Flatten(), nn.Linear(800, 256), nn.ReLU(True), nn.Linear(256, 10)),
    ).to(memory_format=torch.channels_last)
    x, y, steps = torch.from_numpy(train[0]), torch.from_numpy(train[1]).long(), len(train[1]) // BATCH
    optimizer = torch.optim.Adam(model.parameters(), betas=BETAS, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, steps, cycle_momentum=False)
    for rows in torch.randperm(len(y)).split(BATCH)[:steps]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows].permute(0, 3, 1, 2)), y[rows], label_smoothing=SMOOTHING).backward()
        optimizer.step()
        schedule.step()
    with torch.inference_mode():
        logits = torch.cat([model(images.permute(0, 3, 1, 2)) for images in torch.from_numpy(test[0]).split(500)])
    return float((logits.argmax(-1).numpy() == test[1]).mean())


if __name__ == "__main__":
    run, folder = {"jaxnet": with_jaxnet, "torch": with_torch}[sys.argv[1]], Path(sys.argv[2])
    print(f"{run(read(folder, 'train'), read(folder, 't10k')):.2%}")
