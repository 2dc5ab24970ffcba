"""An optimiser's state without moments for frozen leaves.

A frozen leaf's gradient is zero, and so its moments stay as they began. One scalar stands in for each. The optimiser
is handed whole arrays all the same, so that its masks and shapes fit, and the compiler drops the work on them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxnet.engine.state import TrainState
from jaxnet.engine.weights import live
from jaxnet.tree import PyTree, map_named, named_leaves, nodes_of

type _Fields = dict[str, tuple[str, ...]]
"""Fields of optimisers' states, by the name of the class, since Optax does not export them all."""

# Only these are known to do no harm at their first value. L-BFGS, for one, needs the last params.
_ZEROS: _Fields = {
    "ScaleByAdamState": ("mu", "nu"),
    "ScaleByAdaDeltaState": ("e_g", "e_x"),
    "ScaleByAdanState": ("m", "v", "n", "g"),
    "ScaleByAmsgradState": ("mu", "nu", "nu_max"),
    "ScaleByBeliefState": ("mu", "nu"),
    "ScaleByLionState": ("mu",),
    "ScaleByNovogradState": ("mu",),
    "ScaleBySM3State": ("nu",),
    "TraceState": ("trace",),
    "EmaState": ("ema",),
    "MultiStepsState": ("acc_grads",),
    "DAdaptAdamWState": ("exp_avg", "exp_avg_sq", "grad_sum"),
    "MuonState": ("mu",),
    "ProdigyState": ("exp_avg", "exp_avg_sq", "grad_sum"),
    "ScaleByAdemamixState": ("m1", "m2", "nu"),
}
_CONSTANTS: _Fields = {
    "ScaleByRmsState": ("nu",),
    "ScaleByRStdDevState": ("mu", "nu"),
    "ScaleByRmsWithCountState": ("nu",),
    "ScaleByRStdDevWithCountState": ("mu", "nu"),
    "ScaleByRssState": ("sum_of_squares",),
    "ScaleByRpropState": ("step_sizes", "prev_updates"),
}
_COPIES_OF_PARAMS: _Fields = {
    "AveragedState": ("average",),
    "ProdigyState": ("params0",),
    "ScheduleFreeState": ("z",),
}


class _Owner(NamedTuple):
    """The param that a moment belongs to, and the table that lists the moment."""

    path: str
    param: jax.Array
    kind: _Fields

    def stand_in(self, moment: jax.Array) -> jax.Array:
        if self.kind is _ZEROS or (self.kind is _COPIES_OF_PARAMS and self.param.ndim):
            return jnp.zeros((), moment.dtype)
        return moment.ravel()[:1].sum()

    def whole(self, moment: jax.Array) -> jax.Array:
        if moment.shape == self.param.shape:
            return moment
        if self.kind is _COPIES_OF_PARAMS:
            return jnp.asarray(self.param, moment.dtype)
        zeros = jnp.zeros_like(self.param, moment.dtype)
        return zeros if self.kind is _ZEROS else zeros + moment


def sparing(optimizer: optax.GradientTransformation, frozen: set[str]) -> optax.GradientTransformation:
    """Return the optimiser with an `init` that makes stand-ins for the moments of the `frozen` paths."""

    def init(params: PyTree) -> optax.OptState:
        def spare(owner: _Owner, moment: jax.Array) -> jax.Array:
            if owner.path in frozen:
                return owner.stand_in(moment)
            sharding = shardings[owner.path]
            return moment if sharding is None else jax.lax.with_sharding_constraint(moment, sharding)

        shardings = {path: getattr(leaf, "sharding", None) for path, leaf in named_leaves(live(params))}
        # Compiled, so that the whole moments never take up memory.
        return jax.jit(lambda params: _map_moments(spare, optimizer.init(params), params))(params)

    return optax.GradientTransformation(init, optimizer.update) if frozen else optimizer


def without_idle_moments(opt_state: optax.OptState, params: PyTree, frozen: set[str]) -> optax.OptState:
    """Put stand-ins in for the moments of `frozen` paths, unless those remember some training."""

    def untouched(opt_state: optax.OptState, params: PyTree) -> dict[str, Any]:
        leaves, found = dict(named_leaves(opt_state)), dict.fromkeys(asked, True)
        for at, owner in _owners(opt_state, params).items():
            if owner.path in asked:
                found[owner.path] &= (owner.whole(owner.stand_in(leaves[at])) == leaves[at]).all()
        return found

    leaves, owners = dict(named_leaves(opt_state)), _owners(opt_state, params)
    if not (asked := frozen & {owner.path for at, owner in owners.items() if leaves[at].ndim}):
        return opt_state
    idle = jax.device_get(jax.jit(untouched)(opt_state, params))
    return _map_moments(lambda owner, x: owner.stand_in(x) if idle.get(owner.path) else x, opt_state, params)


def spared(opt_state: optax.OptState, params: PyTree) -> set[str]:
    """Return the paths of the params whose moments are stand-ins."""
    return {path for _, path, _ in _stand_ins(opt_state, params)}


def with_moments(opt_state: optax.OptState, params: PyTree, but: set[str] | frozenset[str] = frozenset()) -> PyTree:
    """Replace the stand-ins with whole moments, except those of the paths in `but`."""
    return _map_moments(lambda owner, moment: moment if owner.path in but else owner.whole(moment), opt_state, params)


def keep_stand_ins(old: optax.OptState, new: optax.OptState, params: PyTree) -> optax.OptState:
    """Return `new` with the stand-ins that `old` has."""
    return map_named({place: leaf for place, _, leaf in _stand_ins(old, params)}.get, new)


def moments_in(tree: PyTree) -> dict[str, jax.Array]:
    """Map the path of each moment in a tree's training states, whole or not, to its param."""
    return {
        f"{path}/opt_state/{place}".lstrip("/"): owner.param
        for path, state in nodes_of(tree, TrainState)
        for place, owner in _owners(state.opt_state, state.params).items()
    }


def _stand_ins(opt_state: optax.OptState, params: PyTree) -> list[tuple[str, str, jax.Array]]:
    """List each stand-in's place in the state, its param's path, and itself."""
    leaves, owners = dict(named_leaves(opt_state)), _owners(opt_state, params)
    return [(at, path, leaves[at]) for at, (path, param, _) in owners.items() if leaves[at].shape != param.shape]


def _map_moments(fn: Callable[[_Owner, jax.Array], jax.Array], opt_state: optax.OptState, params: PyTree) -> PyTree:
    owners = _owners(opt_state, params)
    return map_named(lambda at, leaf: fn(owners[at], leaf) if at in owners else leaf, opt_state)


def _owners(opt_state: optax.OptState, params: PyTree) -> dict[str, _Owner]:
    """Map the place of each moment in the state to its owner."""
    leaves, owners = dict(named_leaves(live(params))), dict[str, _Owner]()
    for place, state in nodes_of(opt_state, tuple):
        for kind in (each for each in (_ZEROS, _CONSTANTS, _COPIES_OF_PARAMS) if type(state).__name__ in each):
            fields = {name: dict(named_leaves(getattr(state, name, None))) for name in kind[type(state).__name__]}
            for path, param in leaves.items():
                # Another optimiser may use these types for other shapes, such as one variance for a whole leaf.
                if {getattr(each.get(path), "shape", None) for each in fields.values()} in ({()}, {jnp.shape(param)}):
                    owners |= {f"{place}/{name}/{path}".strip("/"): _Owner(path, param, kind) for name in fields}
    return owners
