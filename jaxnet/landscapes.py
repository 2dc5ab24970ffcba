"""Test functions for optimisers, a compiled minimiser that keeps its path, and a gradient checker."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import test_util
from jax.typing import ArrayLike

from .errors import positive_int
from .tree import PyTree


def sphere(x: Any, y: Any) -> Any:
    """A round bowl, with its minimum of 0 at (0, 0).

    >>> [float(slope) for slope in jax.grad(sphere, argnums=(0, 1))(1.0, 1.0)]
    [2.0, 2.0]
    """
    return x**2 + y**2


def matyas(x: Any, y: Any) -> Any:
    """A long, shallow trough along the diagonal, with its minimum of 0 at (0, 0)."""
    return 0.26 * (x**2 + y**2) - 0.48 * x * y


def goldstein_price(x: Any, y: Any) -> Any:
    """A steep surface with four minima, the lowest of them 3 at (0, -1)."""
    first = 1 + (x + y + 1) ** 2 * (19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2)
    second = 30 + (2 * x - 3 * y) ** 2 * (18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2)
    return first * second


def rosenbrock(x: Any, y: Any) -> Any:
    """A narrow, curved valley, with its minimum of 0 at (1, 1)."""
    return 100 * (y - x**2) ** 2 + (x - 1) ** 2


def minimize(
    f: Callable[..., Any],
    start: ArrayLike | Sequence[float],
    optimizer: optax.GradientTransformation | Literal["newton"],
    steps: int = 100,
) -> jax.Array:
    """Take `steps` steps on `f` in one compiled loop, and return every point visited, `start` first.

    Args:
        f: A scalar function with one argument per coordinate, such as `f(x)` or `f(x, y)`.
        start: A number, or one number per argument of `f`.
        optimizer: Any Optax optimiser, those with a line search too, or `"newton"`. Newton's method heads for the
            nearest point where the gradient vanishes, which may be a saddle or a maximum.
        steps: The number of updates.

    Returns:
        An array of shape `(steps + 1, coordinates)`, or `(steps + 1,)` where `start` is a number.

    >>> minimize(sphere, (4, 8), optax.sgd(0.25), steps=2).tolist()
    [[4.0, 8.0], [2.0, 4.0], [1.0, 2.0]]
    """
    steps = positive_int("steps", steps)
    first = jnp.asarray(start, dtype=float)
    if first.ndim > 1:
        raise ValueError(f"start must be one point, but has shape {first.shape}. For many, jax.vmap over minimize.")

    def value_at(point: jax.Array) -> jax.Array:
        return f(*jnp.atleast_1d(point))

    if isinstance(optimizer, str) and optimizer == "newton":
        optimizer = _newton(value_at)
    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError(f'optimizer must be an Optax optimiser, as in optax.sgd(0.1), or "newton", not {optimizer!r}.')
    rule = optax.with_extra_args_support(optimizer)

    def step(carry: tuple[jax.Array, PyTree], _: None) -> tuple[tuple[Any, PyTree], Any]:
        point, state = carry
        value, grad = jax.value_and_grad(value_at)(point)
        update, state = rule.update(grad, state, point, value=value, grad=grad, value_fn=value_at)
        moved = optax.apply_updates(point, update)
        return (moved, state), moved

    @jax.jit
    def run(point: jax.Array) -> jax.Array:
        _, visited = jax.lax.scan(step, (point, rule.init(point)), length=steps)
        return jnp.concatenate([point[None], visited])

    return run(first)


def _newton(f: Callable[[jax.Array], jax.Array]) -> optax.GradientTransformation:
    def update(grad: Any, point: Any) -> jax.Array:
        hessian = jax.hessian(f)(point).reshape(point.size, point.size)
        move = jnp.linalg.solve(hessian, grad.ravel()).reshape(point.shape)
        return jnp.where(grad.any(), -move, 0)  # a flat minimum would give 0 / 0

    return optax.stateless(update)


def check_gradients(
    f: Callable[..., PyTree],
    *args: PyTree,
    order: int = 1,
    modes: Sequence[Literal["fwd", "rev"]] = ("rev",),
    step: float | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise `AssertionError` unless the derivatives of `f` at `args` agree with finite differences.

    This is `jax.test_util.check_grads`, run in float64 whatever the arguments' precision, since in float32 rounding
    fails correct gradients. Only floating-point leaves are varied, so labels and keys may be among the arguments.

    Args:
        f: A function of `args` that returns an array or a pytree of arrays.
        args: Pytrees, such as params and a batch.
        order: Derivatives up to this order are checked.
        modes: `"rev"` checks what `jax.grad` uses, and `"fwd"` what `jax.jvp` uses, which a `custom_vjp` lacks.
        step: The step of the differences: 1e-6, or 1e-3 if the result of `f` is narrower than float64.
        tolerance: Relative and absolute: 1e-5, or 1e-2 for such a result.

    >>> check_gradients(rosenbrock, 0.0, 2.0, order=2)
    """
    leaves, structure = jax.tree.flatten(args)
    varied = {i: np.asarray(leaf, np.float64) for i, leaf in enumerate(leaves) if _is_float(leaf)}
    if not varied:
        raise TypeError("check_gradients needs a floating-point argument to vary: write 1.0 rather than 1.")

    def of_varied(values: dict[int, Any]) -> PyTree:
        given = [jnp.asarray(values[i]) if i in values else leaf for i, leaf in enumerate(leaves)]
        return f(*jax.tree.unflatten(structure, given))

    with jax.enable_x64(True):
        outputs = jax.tree.leaves(of_varied(varied))
        if not all(np.isfinite(output).all() for output in outputs):  # JAX's checker finds NaN equal to NaN
            raise AssertionError("f is not finite at these arguments, so it has no gradient to check.")
        narrows = any(_is_float(output) and np.asarray(output).itemsize < 8 for output in outputs)
        step, tolerance = step or (1e-3 if narrows else 1e-6), tolerance or (1e-2 if narrows else 1e-5)
        order = positive_int("order", order)
        try:
            test_util.check_grads(of_varied, (varied,), order, modes, tolerance, tolerance, step)
        except AssertionError as error:
            error.add_note(
                "If part of f computes in float32, as a layer does whose params f closes over, rounding fails right "
                "gradients too. Pass those params as arguments, or give step=1e-3 and tolerance=1e-2."
            )
            raise


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jnp.floating)))
