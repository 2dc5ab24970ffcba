import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.landscapes import goldstein_price, matyas, minimize, rosenbrock, sphere


@pytest.fixture(params=["float64", "float32"])
def assert_close(request):
    """Run the test in one precision, and compare to eight decimals or to float32 rounding."""

    def check(actual, expected):
        assert np.asarray(actual).dtype == request.param
        np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0 if request.param == "float64" else 5e-6)

    with jax.enable_x64(request.param == "float64"):
        yield check


@pytest.mark.parametrize(
    ("f", "point", "value", "gradient"),
    [
        (lambda x: (x + 3) ** 2, (1.0,), 16, (8,)),
        (sphere, (1.0, 1.0), 2, (2, 2)),
        (matyas, (1.0, 1.0), 0.04, (0.04, 0.04)),
        (goldstein_price, (1.0, 1.0), 1876, (-5376, 8064)),
        (goldstein_price, (0.0, -1.0), 3, (0, 0)),
        (rosenbrock, (0.0, 2.0), 401, (-2, 400)),
    ],
)
def test_values_and_gradients(f, point, value, gradient, assert_close):
    actual, slopes = jax.jit(jax.value_and_grad(lambda point: f(*point)))(point)
    assert_close(actual, value)
    assert_close(slopes, gradient)


def test_plain_steps_on_rosenbrock(assert_close):
    path = minimize(rosenbrock, (0, 2), optax.sgd(0.001), steps=1000)
    assert path.shape == (1001, 2)
    assert_close(path[0], (0, 2))
    assert_close(path[-1], (0.68371186, 0.46595268))


def test_newton_on_a_quartic(assert_close):
    path = minimize(lambda x: x**4 - 2 * x**2, 2, "newton", steps=10)
    assert_close(path[:4], (2, 1.45454545, 1.15104679, 1.02532593))
    assert_close(path[-1], 1)


def test_newton_solves_a_quadratic_in_one_step():
    np.testing.assert_allclose(minimize(matyas, (3, -7), "newton", steps=1)[-1], (0, 0), atol=1e-4)


def test_newton_stays_at_a_flat_minimum():
    assert minimize(lambda x: x**4, 0, "newton", steps=2).tolist() == [0, 0, 0]


def test_an_optimiser_with_a_line_search():
    np.testing.assert_allclose(minimize(rosenbrock, (0, 2), optax.lbfgs(), steps=60)[-1], (1, 1), atol=1e-3)


def test_many_starts_under_vmap():
    paths = jax.vmap(lambda start: minimize(sphere, start, optax.sgd(0.25), steps=1))(jnp.array([[2.0, 4], [6, 8]]))
    assert paths[:, -1].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("start", "optimizer", "steps", "error", "message"),
    [
        ((0, 1), optax.adam, 5, TypeError, "Optax optimiser"),
        ((0, 1), "adam", 5, TypeError, "newton"),
        ((0, 1), "newton", 0, ValueError, "steps"),
        ([(0, 1), (2, 3)], "newton", 5, ValueError, "one point"),
    ],
)
def test_minimize_refuses(start, optimizer, steps, error, message):
    with pytest.raises(error, match=message):
        minimize(sphere, start, optimizer, steps)


def sine_with_slope_scaled(factor, dtype=None):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (factor * cotangent * jnp.cos(x),))
    return lambda x: sine(x if dtype is None else x.astype(dtype))


@pytest.mark.parametrize(("dtype", "wrong"), [(None, 1.001), (jnp.float32, 1.2)])
def test_check_gradients_tells_a_right_rule_from_a_wrong_one(dtype, wrong):
    x = np.linspace(-1, 1, 5, dtype=np.float32)
    jn.check_gradients(sine_with_slope_scaled(1, dtype), x)
    with pytest.raises(AssertionError):
        jn.check_gradients(sine_with_slope_scaled(wrong, dtype), x)
    assert not jax.config.jax_enable_x64


def test_check_gradients_passes_float32_where_rounding_would_fail_it():
    def f(x):
        return 1e4 + x**2

    with pytest.raises(AssertionError):
        jax.test_util.check_grads(f, (jnp.float32(1),), order=1)
    jn.check_gradients(f, jnp.float32(1), modes=("fwd", "rev"))


def test_check_gradients_holds_labels_and_keys_fixed():
    seen = []

    def loss(params, labels, key):
        seen.append(labels.tolist())
        return (params["w"][labels] * jax.random.normal(key, (2,))).sum()

    jn.check_gradients(loss, {"w": jnp.ones(3)}, np.array([0, 2]), jax.random.key(0))
    assert seen and all(labels == [0, 2] for labels in seen)


def test_check_gradients_never_passes_for_want_of_anything_to_compare():
    with pytest.raises(TypeError, match="floating-point"):
        jn.check_gradients(sphere, 1, 1)
    with pytest.raises(AssertionError, match="not finite"):
        jn.check_gradients(jnp.log, -1.0)


def test_minimize_takes_accumulated_steps():
    path = minimize(sphere, (4, 8), optax.MultiSteps(optax.sgd(0.25), 2), steps=2)
    assert path.tolist() == [[4, 8], [4, 8], [2, 4]]


def test_check_gradients_explains_a_failure_that_float32_params_cause():
    layer, x = jn.nn.Residual(jn.nn.Dense(3)), np.ones((2, 3), np.float32)
    params = layer.init(jax.random.key(0), x)
    with pytest.raises(AssertionError, match="Pass those params as arguments"):
        jn.check_gradients(lambda x: layer.apply(params, x), x)
    jn.check_gradients(layer.apply, params, x)
    jn.check_gradients(lambda x: layer.apply(params, x), x, step=1e-3, tolerance=1e-2)
