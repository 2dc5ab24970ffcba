import jax
import jax.numpy as jnp
import numpy as np
import pytest


def _random_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape).astype(leaf.dtype), tree)


def _derivatives(fn, arrays, second):
    weights, tangents = _random_like(jax.eval_shape(fn, *arrays), 1), _random_like(arrays, 2)

    def dot(a, b):
        return sum(jnp.vdot(x, y) for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))

    def gradient(arrays):
        return jax.grad(lambda arrays: dot(jax.tree.map(jnp.sin, fn(*arrays)), weights))(arrays)

    def run(arrays):
        results = {"value": fn(*arrays), "gradient": gradient(arrays)}
        if second:
            results["jvp"] = jax.jvp(fn, arrays, tangents)[1]
            results["second"] = jax.grad(lambda arrays: dot(gradient(arrays), tangents))(arrays)
        return results

    # These run once on tiny arrays, so the time goes to compiling.
    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(arrays)


@pytest.fixture
def agree():
    """Check `fn` against `reference` on random arrays: value and gradient, and on request jvp and second derivative."""

    def check(fn, reference, *shapes, second=False, tolerance=3e-5, dtype="float32", scale=1.0):
        arrays = _random_like(tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes), 0)
        arrays = tuple((array * scale).astype(dtype) for array in arrays)
        found, expected = (_derivatives(f, arrays, second) for f in (fn, reference))
        for name in expected:
            for a, b in zip(jax.tree.leaves(found[name]), jax.tree.leaves(expected[name]), strict=True):
                assert (a.shape, a.dtype) == (b.shape, b.dtype), name
                a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
                np.testing.assert_allclose(
                    a, b, atol=tolerance * np.abs(b).max(initial=1), equal_nan=False, err_msg=name
                )

    return check
