import jax
import numpy as np
import pytest

from jaxnet import nn
from jaxnet.nn.fusing import fused

IMAGES = np.random.default_rng(0).standard_normal((2, 7, 6, 3), np.float32)
IDS = np.random.default_rng(0).integers(5, size=(2, 4), dtype=np.int32)
RANDOM_BIAS = {"bias_init": jax.nn.initializers.normal(1.0)}


class Unfused(nn.Sequential):
    def combine(self, call, x):
        return super().combine(call, x)


@pytest.mark.parametrize(
    ("layers", "x"),
    [
        ((nn.Conv(4, 3, **RANDOM_BIAS), jax.nn.relu, nn.MaxPool(2)), IMAGES),
        ((nn.Conv(4, 2, 2, bias=False), nn.MaxPool(3, 1, "SAME"), jax.nn.relu, nn.MaxPool(2)), IMAGES),
        ((nn.Embed(5, 3), nn.LSTM(4)), IDS),
        ((nn.Embed(50, 3), nn.GRU(4)), IDS),
    ],
)
def test_fused_layers_give_the_same_value_and_gradient(layers, x):
    model = nn.Sequential(*layers)
    assert fused(model.children) != model.children
    params = model.init(jax.random.key(0), x)
    found, expected = (
        jax.jit(jax.value_and_grad(lambda params, model=model: jax.numpy.sin(model.apply(params, x)).sum()))(params)
        for model in (model, Unfused(*layers))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_a_fused_pool_still_reports_its_own_faults():
    model = nn.Sequential(nn.Conv(4, 3, padding="VALID"), jax.nn.relu, shrink=nn.MaxPool(3))
    with pytest.raises(ValueError, match=r"^shrink .*\(2, 2, 2, 4\)"):
        model.apply(model.init(jax.random.key(0), IMAGES), IMAGES[:, :4, :4])
