"""What a layer is, and how plain functions become one."""

import copy
import dataclasses
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxnet.batches import Padded
from jaxnet.devices.explicit import under_auto_axes
from jaxnet.tree import PyTree

type Key = jax.Array


class Layer:
    """An immutable description of a computation, whose weights live outside it.

    A new layer writes `init` and `forward`, and `init_buffers` if it keeps anything that is not learned:

    >>> import jax.numpy as jnp
    >>> class Gain(Layer):
    ...     def init(self, key, x):
    ...         return {"gain": jnp.full(x.shape[-1], 2.0)}
    ...     def forward(self, params, buffers, x, *, key, train):
    ...         return x * params["gain"], buffers
    >>> x = jnp.ones((1, 2))
    >>> Gain().apply(Gain().init(jax.random.key(0), x), x).tolist()
    [[2.0, 2.0]]

    Attributes:
        reads_mask: Whether `forward` wants its input as `Padded` where there is a padding mask. An output
            `(batch, time, ...)` keeps that mask, unless it is `Padded` itself.
        reads_context: Whether it also takes a `Context` in the mask's place, and keeps packed segments apart.
        stepwise: Whether it treats each time step alone. That is otherwise found out from a trace. A container says
            this of its `combine`, whatever its children do.
        postponable: Whether it is stepwise and without noise or buffers, so that `supervised` may run it in pieces.
    """

    reads_mask: ClassVar[bool] = False
    reads_context: ClassVar[bool] = False
    stepwise: ClassVar[bool] = False
    postponable: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A dataclass leaves a class's own `__eq__` alone. The one that it writes would see only its fields.
        cls.__eq__ = cls.__eq__  # type: ignore[method-assign]
        if "forward" in vars(cls) and cls.__module__.startswith("jaxnet."):
            cls.forward = under_auto_axes(cls.forward)  # type: ignore[method-assign]

    def __eq__(self, other: object) -> bool:
        # Every attribute counts, or `jit` would take two different models for one.
        return self is other or (isinstance(other, Layer) and _identity(self) == _identity(other))

    def __hash__(self) -> int:
        return hash(_identity(self))

    def init(self, key: Key, x: PyTree) -> PyTree:
        """Return new params for inputs like `x`, of which only shape and dtype are read."""
        return {}

    def init_buffers(self, x: PyTree) -> PyTree:
        """Return the first values of what is updated but not learned, such as BatchNorm's statistics."""
        return {}

    def init_cache(self, x: PyTree, capacity: int) -> PyTree | None:
        """Return buffers with which `forward` goes on from the steps so far, up to `capacity`, or None if it cannot."""
        return None

    def forward(self, params: PyTree, buffers: PyTree, x: PyTree, *, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        """Return the output and the new buffers."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(params, buffers, x, *, key, train).")

    def forward_with_masks(self, params: PyTree, buffers: PyTree, x: PyTree, *, key: Key, train: bool) -> PyTree:
        """`forward`, with each padded sequence in the output as `Padded`. This tells `supervised` which steps count.

        The logits of a large vocabulary come as `Postponed`.
        """
        from jaxnet.nn.core.container import run_model  # It stands on this module.

        return run_model(self, params, buffers, x, key, train)

    def apply(self, params: PyTree, x: PyTree, buffers: PyTree = None) -> PyTree:
        """Return the output in inference mode."""
        x = jax.tree.map(from_foreign, x)
        y = run_forward(self, params, {} if buffers is None else buffers, x, jax.random.key(0), False)[0]
        return y.values if isinstance(y, Padded) else y

    @property
    def kind(self) -> str:
        """What a container calls this layer when it has no keyword: `batch_norm` for `batch_norm_0`."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__).lower()

    def __repr__(self) -> str:
        shown: list[str] = []
        fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        for field in fields:
            value = getattr(self, field.name)
            text = function_name(value) if hasattr(value, "__name__") else repr(value)
            if field.repr and field.default is dataclasses.MISSING:
                shown.append(text)
            elif field.repr and value != field.default:
                shown.append(f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


type LayerLike = Layer | Callable[[Any], Any]


class Cache(NamedTuple):
    """What a sequence layer knows of the steps so far. Given as its buffers, it makes the layer go on from there."""

    state: PyTree


@dataclass(frozen=True, repr=False)
class Lambda(Layer):
    """A function of one array as a layer. Containers wrap functions in this by themselves."""

    fn: Callable[[Any], Any]

    def forward(self, params: PyTree, buffers: PyTree, x: PyTree, *, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        return self.fn(x), buffers

    @property
    def kind(self) -> str:
        return function_name(self.fn)

    def __repr__(self) -> str:
        return self.kind


@dataclass(frozen=True, repr=False)
class Custom(Layer):
    """A layer made of two functions, `init_fn(key, x) -> params` and `apply_fn(params, x) -> output`.

    >>> import jax.numpy as jnp
    >>> shift = Custom(lambda key, x: {"bias": jnp.ones(x.shape[-1])}, lambda params, x: x + params["bias"])
    >>> x = jnp.zeros((1, 2))
    >>> shift.apply(shift.init(jax.random.key(0), x), x).tolist()
    [[1.0, 1.0]]
    """

    init_fn: Callable[[Key, Any], PyTree]
    apply_fn: Callable[[PyTree, Any], Any]

    def init(self, key: Key, x: PyTree) -> PyTree:
        return self.init_fn(key, x)

    def forward(self, params: PyTree, buffers: PyTree, x: PyTree, *, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        return self.apply_fn(params, x), buffers


@dataclass(frozen=True)
class Deferred:
    """An output not yet computed. The next layer calls `finish`, with its own share of the work."""

    shape: tuple[int, ...]
    dtype: Any
    finish: Callable[[Any], jax.Array]


def run_forward(
    layer: Layer, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool
) -> tuple[PyTree, PyTree]:
    """Call `forward`, and refuse a bare output, whose first row would pass for the whole."""
    result = layer.forward(params, buffers, x, key=key, train=train)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{type(layer).__name__}.forward must return a pair. End it with: return output, buffers")
    return result


def declares(layer: Layer, trait: str) -> bool:
    """Tell whether a layer has a trait, such as `reads_mask`. A subclass that computes otherwise inherits none."""
    for cls in type(layer).__mro__:
        if trait in vars(cls):
            return bool(getattr(layer, trait))
        if vars(cls).keys() & {"forward", "combine", "scan"}:
            break
    return False


def _identity(value: Any) -> object:
    if not isinstance(value, Layer):
        return (type(value), value) if isinstance(value, Hashable) else id(value)
    leaves, structure = jax.tree.flatten(object.__getstate__(value))
    return type(value), structure, tuple(map(_identity, leaves))


def as_layer(value: LayerLike) -> Layer:
    """Return a layer as it is, and a function of one array as a layer."""
    if isinstance(value, Layer):
        return value
    if isinstance(value, type):
        raise TypeError(f"{value.__name__} is a class, not a layer. Call it: {value.__name__}(...).")
    if isinstance(value, list | tuple):
        raise TypeError("Layers are given one by one, not as a list. Unpack it: Sequential(*layers).")
    if not callable(value):
        raise TypeError(f"Expected an instance of a subclass of nn.Layer or a function of one array, not {value!r}.")
    return Lambda(value)


def from_foreign(value: Any) -> Any:
    """Return another library's array, such as a PyTorch tensor or a pandas frame, as NumPy, and the rest as it is."""
    return np.asarray(value) if hasattr(value, "__array__") and not isinstance(value, jax.Array) else value


def function_name(fn: Any) -> str:
    """The name of a function, or of the one inside a `functools.partial`."""
    name = getattr(fn, "__name__", None) or getattr(getattr(fn, "func", None), "__name__", type(fn).__name__)
    return name.strip("<>")


def settle(layer: Layer, /, **fields: Any) -> None:
    """Set fields of a frozen layer while it is being built."""
    for name, value in fields.items():
        object.__setattr__(layer, name, value)


def altered[L: Layer](layer: L, /, **fields: Any) -> L:
    """Return a copy of a layer with these fields set. `dataclasses.replace` would call a container's `__init__`."""
    twin = copy.copy(layer)
    settle(twin, **fields)
    return twin
