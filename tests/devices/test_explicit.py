"""JAX's default mesh, whose axes are Explicit. Run with JAX_NUM_CPU_DEVICES=8, as `make test` does."""

import runpy
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaxnet as jn
from jaxnet import nn

fit, loop = partial(jn.fit, progress=False), partial(jn.loop, progress=False)
pytestmark = pytest.mark.usefixtures("unoptimised")
slow = partial(pytest.param, marks=pytest.mark.slow)
CASES = [case[:2] for case in runpy.run_path(Path(__file__).parents[1] / "nn/test_table.py")["CASES"]]
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def on_one(toy):
    return fit(toy.loss, toy.w, optax.adam(0.05), toy.even, validation=toy.even)


def meshes(tree):
    return {leaf.sharding.mesh for leaf in jax.tree.leaves(tree)}


def split_batch(mesh, tree):
    return jax.device_put(tree, NamedSharding(mesh, P("data")))


def value_and_gradients(layer, params, x):
    def total(params, x):
        y = layer.forward(params, layer.init_buffers(x), x, key=KEY, train=True)[0]
        return jnp.sin(y).sum(), y

    return jax.grad(total, (0, 1), has_aux=True)(params, x)


def drawn(layer, shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, *shape[1:])).astype(np.float32)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape), jax.eval_shape(layer.init, KEY, x)), x


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "shape"), CASES, ids=[repr(layer) for layer, _ in CASES])
def test_every_layer_takes_a_split_batch(mesh, same, layer, shape):
    params, x = drawn(layer, shape)
    run = jax.jit(partial(value_and_gradients, layer))
    split = jn.shard(params, mesh, fsdp=True), split_batch(mesh, x)
    with jax.set_mesh(mesh):
        assert run.eval_shape(*split)[1].sharding.spec[0] == "data"
    # Explicit axes fail while tracing. Compiling is slow, so only a few kinds of layer are run as well.
    if isinstance(layer, nn.BatchNorm | nn.Dropout | nn.RandomCrop | nn.PatchEmbed | nn.Sequential):
        same(run(*split), run(params, x), 1e-4)


@pytest.mark.parametrize("inside", [True, slow(False)])
def test_a_model_runs_eagerly_on_a_split_batch(mesh, same, inside):
    model, ids = nn.Sequential(nn.Embed(6, 4), nn.Conv(2, 2)), np.arange(12).reshape(4, 3) % 6
    params = model.init(KEY, ids)
    expected = model.apply(params, ids)
    with jax.set_mesh(mesh) if inside else nullcontext():
        found = model.apply(jn.shard(params, mesh, fsdp=True), split_batch(mesh, ids))
        with pytest.raises(jn.errors.OutOfRange):
            model.apply(params, split_batch(mesh, ids + 1))
    same(found, expected, 1e-6)
    assert found.sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 3) and meshes(found) == {mesh}


@pytest.mark.parametrize("way", ["set", slow("devices"), slow("params"), slow("set and listed"), slow("one device")])
def test_results_come_back_on_the_users_mesh(toy, same, mesh, on_one, way):
    mesh = jax.make_mesh((1,), ("data",)) if way == "one device" else mesh
    devices = {"devices": mesh, "set and listed": list(mesh.devices.flat)[::-1]}.get(way)
    params, seen = jn.shard(toy.w, mesh) if way == "params" else toy.w, []

    def callback(state, report):
        seen.append((meshes(state), jax.sharding.get_mesh(), float((state.params["w"] * 2).sum())))

    with nullcontext() if way in ("devices", "params") else jax.set_mesh(mesh):
        options = {"validation": toy.even, "callbacks": [callback], "devices": devices, "fsdp": True}
        state, history = fit(toy.loss, params, optax.adam(0.05), toy.even, **options)
        same(state.params["w"] * 2, np.asarray(on_one[0].params["w"]) * 2, 1e-5)
        assert seen[0][:2] == ({mesh}, jax.sharding.get_mesh())
    same((state, history), on_one, 1e-5)
    assert meshes(state) == {mesh}


def losses(toy, mesh):
    def per_example(logits, y):
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, 3)).sum(-1)

    def with_out_sharding(params, batch):
        return per_example(jnp.dot(batch[0], params["w"], out_sharding=P("data")), batch[1]).mean()

    def local(params, batch):
        return jax.lax.pmean(toy.loss(params, batch), "data")

    def mapped(**options):
        return lambda params, batch: jax.shard_map(local, out_specs=P(), **options)(jax.reshard(params, P()), batch)

    zeros = jax.device_put(np.zeros((4, 3), np.float32), NamedSharding(mesh, P("model")))
    return {
        "out_sharding": with_out_sharding,
        "shard_map": mapped(mesh=mesh, in_specs=(P(), P("data"))),
        "shard_map that infers": mapped(),
        "shard_map of no mesh": jax.shard_map(local, in_specs=(P(), P("data")), out_specs=P()),
        "closure": lambda params, batch: toy.loss(params, batch) + (zeros * zeros).sum(),
    }


@pytest.mark.parametrize(
    "kind", ["out_sharding", "shard_map", *map(slow, ["shard_map that infers", "shard_map of no mesh", "closure"])]
)
def test_a_loss_may_name_the_axes(toy, same, mesh, on_one, kind):
    loss = losses(toy, mesh)[kind]
    state, history = fit(loss, toy.w, optax.adam(0.05), toy.even, validation=toy.even, devices=mesh, fsdp=True)
    same((state, history), on_one, 1e-5)
    assert jn.evaluate(loss, state, toy.even)["loss"] == pytest.approx(on_one[1]["val_loss"][-1], abs=1e-5)


@pytest.mark.slow
def test_such_a_loss_takes_microbatches_and_checkpoints_and_says_when_a_batch_is_uneven(
    toy, same, mesh, on_one, tmp_path
):
    run = partial(fit, losses(toy, mesh)["out_sharding"], toy.w, optax.adam(0.05), microbatches=2)
    with jax.set_mesh(mesh):
        run(toy.even, steps=1, checkpoint=tmp_path)
        state, _ = run(toy.even, steps=3, checkpoint=tmp_path)
        with pytest.raises(ValueError, match="drop_remainder"):
            run(toy.data.batch(5))
    same(state.params, on_one[0].params, 1e-5)
    assert meshes(state) == {mesh}


def test_a_shard_map_never_sums_a_batch_that_stayed_whole(toy, mesh):
    def loss(params, batch):
        return jax.shard_map(lambda x: jax.lax.psum(x.sum(), "data"), out_specs=P())(batch) / len(batch)

    assert jn.evaluate(loss, {}, [toy.x[:6]], devices=mesh)["loss"] == pytest.approx(toy.x[:6].sum() / 6, abs=1e-5)
    with pytest.raises(ValueError, match="drop_remainder"):
        jn.evaluate(loss, {}, [toy.x[:5]], devices=mesh)


def test_a_plain_mistake_is_not_hidden_by_one_about_shardings(toy, mesh):
    def loss(params, batch):
        return params["w"][batch].mean() + params["missing"]

    optimizer, batch = optax.sgd(0.1), split_batch(mesh, toy.y[:4])
    with pytest.raises(KeyError, match="missing"):
        jn.evaluate(loss, toy.w, [toy.y[:4]], devices=mesh)
    with pytest.raises(KeyError, match="missing"):
        jn.make_step(loss, optimizer)(jn.TrainState.create(toy.w, optimizer), batch)


@pytest.mark.slow
def test_loop_and_predict_take_functions_that_name_the_axes(toy, same, mesh, on_one):
    def product(params, x):
        return jnp.dot(x, params["w"], out_sharding=P("data"))

    def step(total, batch):
        return total + product(toy.w, batch[0]).sum(0), {}

    optimizer = optax.adam(0.05)
    with jax.set_mesh(mesh):
        total, _ = loop(step, np.zeros(3, np.float32), toy.even)
        outputs = jn.predict(product, toy.w, toy.x)
        start = jn.TrainState.create(toy.w, optimizer)
        state, _ = loop(jn.make_step(losses(toy, mesh)["shard_map"], optimizer), start, toy.even)
    same((total, outputs), ((toy.x[:48] @ toy.w["w"]).sum(0), toy.x @ toy.w["w"]), 1e-5)
    same(state, on_one[0], 1e-5)
    assert meshes((total, state)) == {mesh}


@pytest.mark.slow
def test_a_layer_of_the_users_may_name_the_axes_among_jaxnets(toy, same, mesh):
    def trained(double, **options):
        model = nn.Sequential(nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.2), double=double, head=nn.Dense(3))
        objective = jn.supervised(model, jn.losses.cross_entropy, {"accuracy": jn.metrics.accuracy})
        state, history = fit(objective, model.init(KEY, toy.x), optax.sgd(0.05), toy.even, **options)
        return state, history, jn.predict(model, state, toy.x)

    expected = trained(lambda x: 2 * x)
    with jax.set_mesh(mesh):
        same(trained(lambda x: 2 * jax.reshard(x, P("data", "model")), fsdp=True), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("split", "inside"), [(True, True), (False, True), (False, False)])
def test_a_hand_written_loop_runs_on_the_mesh(toy, same, mesh, split, inside):
    model, optimizer = nn.Sequential(nn.Embed(3, 4), nn.Dense(3)), optax.sgd(0.05, momentum=0.9)
    step = jn.make_step(jn.supervised(model, jn.losses.cross_entropy), optimizer, microbatches=1 + split)
    params, batch = model.init(KEY, toy.y), (toy.y[:16], toy.y[16:32])
    expected = jn.TrainState.create(params, optimizer)
    state = jn.TrainState.create(jn.shard(params, mesh, fsdp=True), optimizer) if split else expected
    for _ in range(2):
        expected, _ = step(expected, batch)
        with jax.set_mesh(mesh) if inside else nullcontext():
            state, _ = step(state, split_batch(mesh, batch))
    same(state, expected, 1e-5)
    assert meshes(state.params) == {mesh}


@pytest.mark.slow
def test_a_loss_sees_the_arrays_on_the_mesh_that_it_closes_over_now(toy, mesh):
    teacher, held = nn.Dense(3, bias=False), {}
    through_layer = lambda params, batch: teacher.apply(held, batch[0]).mean()  # noqa: E731
    by_hand = lambda params, batch: (batch[0] @ held["kernel"]).mean()  # noqa: E731
    for value in (1.0, 2.0):
        held |= jn.shard({"kernel": np.full((4, 3), value, np.float32)}, mesh)
        for loss in (through_layer, by_hand):
            found = jn.evaluate(loss, toy.w, toy.even, devices=mesh)["loss"]
            assert found == pytest.approx(value * toy.x[:48].sum(1).mean(), abs=1e-5)


@pytest.mark.slow
def test_an_error_carries_the_state_on_the_users_mesh(toy, mesh):
    batches = [(toy.x[:10], np.where(np.arange(10) == 9, 7, toy.y[:10]))]
    with jax.set_mesh(mesh), pytest.raises(jn.Diverged, match="label 7") as caught:
        fit(toy.objective, toy.params, optax.sgd(0.1), batches)
    assert meshes(caught.value.state) == {mesh}
