"""A trained model as one file that runs without jaxnet."""

from typing import Any

import jax
import jax.export

from jaxnet.batches import as_batch
from jaxnet.checkpoints.atomic import FilePath, write_atomically
from jaxnet.engine.state import weights_of
from jaxnet.errors import import_extra
from jaxnet.tree import PyTree


def export(path: FilePath, model: Any, state_or_params: PyTree, example: PyTree, *, buffers: PyTree = None) -> None:
    """Write `model.apply` and its weights as a serialised `jax.export` artefact, for any batch size.

    It runs on a CPU, a CUDA GPU or a TPU, in a process with only JAX and flatbuffers:
    `jax.export.deserialize(bytearray(path.read_bytes())).call(x)`.

    Args:
        path: The file to write.
        model: A layer, or anything else with `apply(params, x)`.
        state_or_params: A `TrainState`, or params.
        example: A batch of inputs, of which the dtypes and all sizes but the first are kept.
        buffers: The buffers that go with params.
    """
    import_extra("flatbuffers", "export")
    # On the host, the weights tie the artefact to none of the devices that they were trained on.
    params, buffers = jax.device_get(weights_of(state_or_params, buffers))

    def apply(x: PyTree) -> PyTree:
        weights, statistics = jax.tree.map(jax.numpy.asarray, (params, buffers))
        return model.apply(weights, x, statistics) if jax.tree.leaves(statistics) else model.apply(weights, x)

    (batch_size,) = jax.export.symbolic_shape("batch")

    def any_batch(leaf: Any) -> jax.ShapeDtypeStruct:
        if not leaf.shape:
            raise ValueError("example must be a batch of inputs, but it holds a scalar. Add a first axis.")
        return jax.ShapeDtypeStruct((batch_size, *leaf.shape[1:]), leaf.dtype)

    described = all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(example))
    inputs = jax.tree.map(any_batch, example if described else as_batch(example))
    with jax.set_mesh(None):  # A mesh that is set would tie the artefact to its number of devices.
        exported = jax.export.export(jax.jit(apply), platforms=("cpu", "cuda", "tpu"))(inputs)
    write_atomically(path, bytes(exported.serialize()))
