from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxnet import losses, metrics
from jaxnet.errors import OutOfRange

rng = np.random.default_rng(0)
LOGITS = rng.normal(size=(4, 5, 3)).astype(np.float32)
LABELS = rng.integers(0, 3, (4, 5))
SOFT = rng.dirichlet(np.ones(3), (4, 5)).astype(np.float32)
LOG_P = special.log_softmax(LOGITS.astype(np.float64), -1)
ONE_HOT = np.eye(3)[LABELS]
GAP, SIGMOID = np.abs(LOGITS - SOFT), special.expit(LOGITS.astype(np.float64))

CASES = {
    "cross_entropy": (losses.cross_entropy, LABELS, -(ONE_HOT * LOG_P).sum(-1)),
    "smoothing": (partial(losses.cross_entropy, smoothing=0.3), LABELS, -((0.7 * ONE_HOT + 0.1) * LOG_P).sum(-1)),
    "soft": (losses.cross_entropy, SOFT, -(SOFT * LOG_P).sum(-1)),
    "binary": (losses.binary_cross_entropy, SOFT, -(SOFT * np.log(SIGMOID) + (1 - SOFT) * np.log1p(-SIGMOID)).mean(-1)),
    "squared": (losses.squared_error, SOFT, (GAP**2).mean(-1)),
    "absolute": (losses.absolute_error, SOFT, GAP.mean(-1)),
    "huber": (partial(losses.huber, delta=0.5), SOFT, special.huber(0.5, GAP).mean(-1)),
    "accuracy": (metrics.accuracy, LABELS, LOGITS.argmax(-1) == LABELS),
    "soft accuracy": (metrics.accuracy, SOFT, LOGITS.argmax(-1) == SOFT.argmax(-1)),
    "top_k": (metrics.top_k(2), LABELS, LOGITS.argmin(-1) != LABELS),
    "binary_accuracy": (metrics.binary_accuracy, ONE_HOT, ((LOGITS > 0) == ONE_HOT).mean(-1)),
}
ON_LABELS = [losses.cross_entropy, metrics.accuracy, metrics.top_k(2)]
ON_PAIRS = [
    losses.binary_cross_entropy,
    losses.squared_error,
    losses.absolute_error,
    losses.huber,
    metrics.binary_accuracy,
]


@pytest.mark.parametrize("name", CASES)
def test_values_follow_the_formula_under_jit_and_vmap(name):
    fn, targets, expected = CASES[name]
    for transformed in (jax.jit(fn), jax.jit(jax.vmap(fn))):
        np.testing.assert_allclose(transformed(LOGITS, targets), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["cross_entropy", "smoothing", "soft", "binary"])
def test_extreme_logits_stay_finite(name):
    fn, targets, _ = CASES[name]
    value, gradient = jax.jit(jax.value_and_grad(lambda logits: fn(logits, targets).mean()))(LOGITS * 1e30)
    assert np.isfinite(value) and np.isfinite(gradient).all()


def test_the_binary_gradient_is_right_at_a_logit_of_zero():
    gradient = jax.grad(lambda logits: losses.binary_cross_entropy(logits, np.array([True, False])).sum())
    np.testing.assert_allclose(gradient(jnp.zeros(2)), [-0.5, 0.5])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint32, np.int64, np.uint64])
def test_any_integer_dtype_gives_the_same_loss_with_more_classes_than_it_holds(dtype):
    logits, labels = np.linspace(0, 3, 600, dtype=np.float32).reshape(2, 300), np.array([5, 127], dtype)
    for fn in (losses.cross_entropy, jax.jit(losses.cross_entropy)):
        np.testing.assert_allclose(fn(logits, labels), -special.log_softmax(logits, 1)[[0, 1], [5, 127]], rtol=1e-5)


def test_class_weights_and_an_ignored_label_come_back_as_weights():
    fn = jax.jit(partial(losses.cross_entropy, class_weights=[1, 2, 5], ignore=-100))
    values, weights = fn(np.zeros((3, 3)), np.array([2, -100, 1]))
    np.testing.assert_allclose([values, weights], [[np.log(3), 0, np.log(3)], [5, 0, 2]], rtol=1e-6)


@pytest.mark.parametrize("fn", ON_LABELS)
def test_a_label_out_of_range_is_an_error_or_under_jit_nan(fn):
    for label in (-1, 3, 2**32):
        with pytest.raises(OutOfRange, match=f"label {label} is out of range"):
            fn(LOGITS[0, :2], np.array([0, label]))
    assert np.isnan(jax.jit(jax.vmap(fn))(LOGITS[0, :3], np.array([-1, 0, 3]))).tolist() == [True, False, True]


@pytest.mark.parametrize("fn", [losses.binary_cross_entropy, metrics.binary_accuracy])
def test_a_binary_target_out_of_range_is_an_error_or_under_jit_nan(fn):
    with pytest.raises(OutOfRange, match="label -1"):
        fn(np.zeros(2), np.array([1, -1]))
    assert np.isnan(jax.jit(fn)(np.zeros(2), np.array([1, 2]))).tolist() == [False, True]


@pytest.mark.parametrize("fn", ON_LABELS)
def test_labels_that_do_not_fit_say_what_to_use(fn):
    np.testing.assert_array_equal(fn(LOGITS[0], LABELS[0, :, None]), fn(LOGITS[0], LABELS[0]))
    with pytest.raises(TypeError, match="as_labels"):
        fn(LOGITS, LABELS.astype(float))
    for single in (np.zeros((4, 1)), np.zeros(4)):
        with pytest.raises(ValueError, match="binary"):
            fn(single, np.zeros(4, int))
    with pytest.raises(ValueError, match=r"\(4, 5, 3\).*\(4,\)"):
        fn(LOGITS, LABELS[:, 0])


@pytest.mark.parametrize("fn", ON_PAIRS)
def test_a_column_and_a_vector_are_matched_row_by_row(fn):
    outputs, targets = LOGITS[0, :, 0], np.array([0, 1, 1, 0, 1])
    expected = fn(outputs, targets)
    assert expected.shape == (5,)
    for pair in [(outputs[:, None], targets), (outputs, targets[:, None]), (outputs[:, None], targets[:, None])]:
        np.testing.assert_array_equal(fn(*pair), expected)
    with pytest.raises(ValueError, match=r"\(5, 3\).*\(5,\)"):
        fn(LOGITS[0], targets)


def test_regression_targets_neither_wrap_nor_truncate():
    assert losses.squared_error(np.array([1], np.uint8), np.array([200], np.uint8)) == 199**2
    assert losses.absolute_error(np.array([1]), np.array([1.5])) == 0.5
    assert losses.squared_error(jnp.zeros(1, jnp.bfloat16), np.array([257.0])) == 257**2


@pytest.mark.parametrize("fn", ON_LABELS)
def test_targets_of_the_logits_shape_must_be_probabilities(fn):
    logits, targets = np.zeros((3, 3)), np.array([[0, 0.5, 0.5], [0, 7, 2], [-1, 1, 1]])
    with pytest.raises(OutOfRange, match="do not sum to 1"):
        fn(logits, targets)
    assert np.isnan(jax.jit(jax.vmap(fn))(logits, targets)).tolist() == [False, True, True]


def test_equal_logits_earn_no_free_top_k():
    assert metrics.top_k(2)(np.zeros((3, 3)), np.arange(3)).tolist() == [1, 1, 0]


def test_whole_matches_a_column_with_a_vector():
    assert metrics.whole(lambda outputs, y: np.abs(outputs - y).sum())(np.arange(3)[:, None], np.arange(3)) == 0
