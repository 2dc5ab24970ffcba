import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.dtypes import narrow


@pytest.mark.parametrize(("fn", "kind"), [(jn.preprocess, np.ndarray), (jax.jit(jn.preprocess), jax.Array)])
def test_preprocess_flattens_and_scales_once(fn, kind):
    images = (np.arange(2 * 28 * 28) % 256).astype(np.uint8).reshape(2, 28, 28)
    rows = fn(images)
    assert isinstance(rows, kind) and rows.dtype == np.float32 and rows.max() == 1
    np.testing.assert_allclose(rows, images.reshape(2, 784) / 255, rtol=2e-7)
    with pytest.raises(TypeError, match="Rescale"):
        fn(rows)


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_features_and_labels_get_their_dtypes(array):
    assert jn.as_features({"a": array([1, 2])})["a"].dtype == np.float32
    converted = {task: jn.as_labels(array([0.0, 1.0]), task) for task in ("multiclass", "binary", "regression")}
    assert [labels.dtype for labels in converted.values()] == [np.int32, np.float32, np.float32]
    assert jn.as_labels(array([2.5]), "regression") == 2.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.as_labels([0, 1.5], "multiclass"), "whole numbers.*1.5"),
        (lambda: jn.as_labels([np.nan], "multiclass"), "whole numbers.*nan"),
        (lambda: jn.as_labels([2**31], "multiclass"), "2147483648, which does not fit int32"),
        (lambda: jn.as_labels([1e10], "multiclass"), "does not fit int32"),
        (lambda: jn.as_labels(["cat"], "multiclass"), "numbers only"),
        (lambda: jn.as_labels([1], "ranking"), "task must be"),
        (lambda: jn.as_features({"mass": np.array([1e39])}), "'mass' holds 1e.39, which does not fit float32"),
        (lambda: narrow({"a": (np.array([-(2**31) - 1]),)}), "'a/0' holds -2147483649"),
        (lambda: narrow(np.array([2**32], np.uint64)), "does not fit uint32"),
    ],
)
def test_values_that_would_not_survive_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_narrowing_keeps_what_fits():
    ints, floats, swapped = narrow((np.array([-(2**31), 2**31 - 1]), np.array([np.inf, 0.5]), np.array([258], ">i2")))
    assert (ints.dtype, floats.dtype, swapped.dtype) == (np.int32, np.float32, np.int16)
    assert (ints.tolist(), floats.tolist(), swapped.tolist()) == ([-(2**31), 2**31 - 1], [np.inf, 0.5], [258])


def test_under_x64_nothing_is_narrowed():
    with jax.enable_x64(True):
        assert jn.as_features(np.array([1e39]))[0] == 1e39
        assert jn.as_labels(np.array([2**40]), "multiclass")[0] == 2**40
