from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnet import ops
from jaxnet.ops.cpu import lanes, matrices


@pytest.mark.parametrize("shape", [(3,), (2, 5, 3), (0, 3)])
def test_dense(agree, shape):
    agree(ops.dense, jnp.matmul, shape, (3, 4), second=True)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(8, 40, 33), (50, 40, 3), (50, 3, 40), (200, 5, 4)])
def test_dense_in_each_form_of_its_weight_gradient(agree, monkeypatch, rows, inputs, outputs):
    monkeypatch.setattr(lanes, "cores", lambda: 2)
    agree(ops.dense, jnp.matmul, (rows, inputs), (inputs, outputs), scale=0.3)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "outputs"), [(3, 50), (20, 50), (20, 600)], ids=["few rows", "whole", "in pieces"])
def test_dense_with_a_kernel_either_way_round(agree, monkeypatch, transposed, rows, outputs):
    monkeypatch.setattr(matrices, "REUSED_BYTES", 10_000)
    monkeypatch.setattr(matrices, "_PIECE_VALUES", 1)
    pair = partial(ops.dense, transposed=transposed), partial(jnp.einsum, "pi,oi->po" if transposed else "pi,io->po")
    agree(*pair, (rows, 7), (outputs, 7) if transposed else (7, outputs), scale=0.3)


def test_dense_in_bfloat16(agree):
    agree(ops.dense, jnp.matmul, (20, 30), (30, 40), dtype="bfloat16", tolerance=2e-2, scale=0.3)


def test_embed_gives_nan_outside_the_table():
    rows = ops.embed(np.arange(3.0)[:, None], jnp.array([-1, 0, 2, 3]))
    np.testing.assert_array_equal(rows.ravel(), [np.nan, 0, 2, np.nan])


def test_a_loop_does_not_store_its_kernel_at_every_step():
    def loss(kernel, x):
        return jax.lax.scan(lambda x, _: (ops.dense(x, kernel), None), x, length=100)[0].sum()

    kernel, x = (jax.ShapeDtypeStruct((rows, 64), "float32") for rows in (64, 2))
    compiled = jax.jit(jax.grad(loss)).lower(kernel, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50 * 4 * kernel.size
