"""A padded batch gives what its examples give alone, in values, statistics and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet import nn
from jaxnet.devices.target import Target, targeting
from jaxnet.nn.core import stepwise, unaware

KEY = jax.random.key(0)
# Padding on the right, on the left, and on both sides and between. The last example is all padding.
MASK = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 1, 0, 1, 0], [0] * 6], bool)
GROUPS = [np.array([0, 2]), np.array([1])]  # the examples of each length
RNG = np.random.default_rng(0)
STEPS, FRAMES, IDS = RNG.normal(size=(4, 6, 4)), RNG.normal(size=(4, 6, 3, 2)), RNG.integers(1, 5, (4, 6))


class Gated(nn.Container):
    def combine(self, call, x):
        return call("value", jnp.sin(x)) * jax.nn.sigmoid(call("gate", x))


class Mixing(nn.Masked):
    def combine(self, call, x):
        return call("dense_0", x).cumsum(1)


class Positions(nn.Layer):
    def forward(self, params, buffers, x, *, key, train):
        return x + np.arange(x.shape[1])[:, None], buffers


class Total(nn.Layer):
    reads_mask = True

    def forward(self, params, buffers, x, *, key, train):
        return (x.values if isinstance(x, nn.Padded) else x).sum(1), buffers


class Centred(nn.Container):
    def combine(self, call, x):
        return call("dense_0", x - x.mean(0))


class Backwards(nn.RNN):
    def forward(self, params, buffers, x, *, key, train):
        return super().forward(params, buffers, x[:, ::-1], key=key, train=train)


ON_THE_WHOLE_BATCH = [
    (
        nn.Sequential(nn.Rescale(2, 1), nn.Dense(4), jax.nn.gelu, nn.Normalize(1, 2), nn.LayerNorm(), nn.RMSNorm()),
        STEPS,
    ),
    (nn.Conv(2, 3), STEPS),
    (nn.Conv(2, 2, padding=[(2, 0)], dilation=2), STEPS),
    (nn.Conv(2, 3, 2), FRAMES),
    (nn.Sequential(nn.Conv(2, 2, padding="VALID"), jax.nn.relu, nn.MaxPool(2)), STEPS),
    (nn.ConvTranspose(2, 3, 2, 1), STEPS),
    (nn.MaxPool(3, 2, "SAME"), STEPS),
    (nn.AvgPool(3, 2, 1), FRAMES),
    (nn.Parallel(nn.GlobalAvgPool(), nn.GlobalMaxPool()), FRAMES),
    (nn.Sequential(jnp.cos, Total()), STEPS),
    (nn.GroupNorm(2), STEPS),
    (nn.Sequential(nn.GatedMLP(2), nn.LayerScale(), nn.DropPath(0.5), nn.Bidirectional(nn.PositionEmbed(6))), STEPS),
    (nn.Bidirectional(nn.LastStep()), STEPS),
    (nn.PositionEmbed(6), STEPS),
    (nn.Parallel(nn.RNN(2), nn.GRU(2), nn.LSTM(2)), STEPS),
    (nn.Parallel(nn.MultiHeadAttention(2), nn.MultiHeadAttention(2, causal=True), merge=sum), STEPS),
    (nn.Residual(nn.Conv(2, 3, 2), shortcut=nn.Conv(2, 1, 2)), STEPS),
    (Gated(value=nn.Remat(nn.Conv(2, 2)), gate=nn.Dense(2)), STEPS),
    (nn.Custom(lambda key, x: {"w": jnp.ones(4)}, lambda p, x: p["w"] * jnp.log(x * x)), STEPS),
    (jn.models.lstm(5, 2, 2), IDS),
    (jn.models.gpt(5, 6, 1, 1, 4, classes=2), IDS),
]
ONE_BY_ONE = [
    (nn.Lambda(lambda x: x[:, -2]), STEPS),
    (nn.Masked(lambda x: jnp.diff(x, axis=1), padding=np.nan), STEPS),  # a mask that is not known while tracing
    (Positions(), STEPS),
    (Backwards(2), STEPS),
    (Mixing(nn.Dense(2), padding=np.nan), STEPS),
    (nn.Resize(2), FRAMES),
]


def padded(x):
    return nn.Padded(np.where(MASK.reshape(4, 6, *[1] * (x.ndim - 2)), x, -1 if x is IDS else np.nan), MASK)


def real_steps(x, rows):
    return x[rows[:, None], np.nonzero(MASK[rows])[1].reshape(len(rows), -1)]


def computed(fn, *arguments):
    """The programs run once, so they are traced with the plain operations and compiled in haste."""
    with targeting(Target("any")):
        return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})(*arguments)


def agree(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4, equal_nan=False), found, expected)


def random_params(model, x):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape), jax.eval_shape(model.init, KEY, x))


@pytest.mark.parametrize(("layer", "x"), ON_THE_WHOLE_BATCH + ONE_BY_ONE, ids=lambda v: "" if np.ndim(v) else repr(v))
def test_values_and_gradients_are_those_of_the_examples_alone(layer, x, monkeypatch):
    if not any(layer is other for other, _ in ONE_BY_ONE):
        monkeypatch.delattr(unaware, "_shapes_by_length")
    model = nn.Sequential(layer)

    def together(params, values):
        y = model.apply(params, nn.Padded(values, MASK))
        return jnp.sin(y[:3]).sum(), y

    def alone(params, values):
        ys = [model.apply(params, real_steps(values, rows)) for rows in GROUPS]
        return sum(jnp.sin(y).sum() for y in ys), ys

    def both(params, values):
        return [jax.grad(fn, 0 if x is IDS else (0, 1), has_aux=True)(params, values) for fn in (together, alone)]

    (gradient, y), (expected_gradient, ys) = computed(both, random_params(model, padded(x)), padded(x).values)
    agree(gradient, expected_gradient)
    for rows, expected in zip(GROUPS, ys, strict=True):
        for row, one in zip(rows, np.asarray(expected), strict=True):
            found = np.array(y[row])
            if found.shape != one.shape:  # a sequence: in place, or else on the side where the input's steps were
                last = np.arange(len(found)) >= len(found) - len(one)
                real = MASK[row] if len(found) == 6 else last if MASK[row, -1] else last[::-1]
                assert not found[~real].any()
                found = found[real]
            agree(found, one)


def test_batch_norm_counts_the_real_steps_and_examples():
    layer, real = nn.BatchNorm(), STEPS[MASK]
    params, first = random_params(layer, STEPS), layer.init_buffers(padded(STEPS))

    def run(params, x):
        y, buffers = layer.forward(params, first, x, key=KEY, train=True)
        return jnp.sin(y if y.ndim == 2 else y[MASK]).sum(), buffers

    (gradient, buffers), (expected, _), (_, after_one_value) = computed(
        lambda: [
            jax.grad(run, has_aux=True)(params, x)
            for x in (padded(STEPS), real, nn.Padded(STEPS, np.arange(24).reshape(4, 6) == 0))
        ]
    )
    agree((gradient, buffers), (expected, {"mean": real.mean(0), "variance": real.var(0), "count": 3}))
    agree(after_one_value, first)


@pytest.mark.parametrize("layer", [nn.GRU(2, stateful=True), nn.LSTM(2, stateful=True)], ids=repr)
def test_a_carried_state_is_that_of_the_last_real_step(layer):
    params, first = random_params(layer, STEPS), {name: STEPS[:, 0, :2].astype("f") for name in layer.state_names}

    def part(state, rows):
        return {name: value[rows] for name, value in state.items()}

    def both():
        state = layer.forward(params, first, padded(STEPS), key=KEY, train=True)[1]
        alone = [layer.scan(params, real_steps(STEPS, rows), part(first, rows))[1] for rows in GROUPS]
        return [part(state, rows) for rows in (*GROUPS, 3)], [*alone, part(first, 3)]

    agree(*computed(both))


def test_a_mask_follows_its_sequence_out_of_masked_and_through_a_tuple():
    pooled = nn.Sequential(nn.Masked(jnp.cos, padding=np.nan), nn.GlobalAvgPool())
    agree(pooled.apply({}, padded(STEPS).values)[0], np.cos(STEPS[0, :3]).mean(0))
    around = nn.Sequential(nn.Residual(nn.Masked(jnp.cos, padding=np.nan)), nn.GlobalAvgPool())
    agree(around.apply({}, padded(STEPS).values)[1], (STEPS + np.cos(STEPS))[1, 2:].mean(0))
    second = nn.Sequential(lambda pair: pair[1], nn.LastStep())
    agree(second.apply({}, (nn.Padded(STEPS, ~MASK), padded(STEPS)))[:3], STEPS[[0, 1, 2], [2, 5, 4]])


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (nn.flatten, STEPS, "^it ties its features to a length of 6"),
        (nn.Dense(2), STEPS[..., 0], "^it ties its features to a length of 6"),
        (lambda x: x - x.mean((0, 1)), STEPS, "^it takes statistics of the batch"),
        (lambda x: x - x.mean(0), STEPS, "^it takes statistics of the batch"),
        (lambda x: x - x.sum(0) / len(x), STEPS, "^it takes statistics of the batch"),
        (Centred(nn.Dense(2)), STEPS, "^it takes statistics of the batch"),
        (nn.Dense(2), STEPS[:, :5], "does not fit its input"),
    ],
)
def test_what_has_no_meaning_is_refused(layer, x, message):
    model = nn.Sequential(it=layer)
    with pytest.raises(ValueError, match=message):
        computed(model.apply, random_params(model, x), nn.Padded(x, MASK))


@pytest.mark.parametrize(
    ("fn", "alone"),
    [
        *((fn, True) for fn in (jax.nn.softmax, jax.nn.glu, jax.nn.mish, lambda x: x[..., ::-1], lambda x: x.var(-1))),
        (lambda x: x.reshape(*x.shape[:2], 2, 2).cumsum(2) @ np.ones((2, 3)), True),
        (lambda x: jax.nn.softmax(x, 1), False),
        (lambda x: x[:, ::-1], False),
        (lambda x: x.mT, False),
        (lambda x: jnp.flip(x, 1), False),
        (lambda x: jnp.roll(x, 1, 1), False),
        (lambda x: jnp.sort(x, 1), False),
        (lambda x: jax.lax.cummax(x, 1), False),
        (lambda x: x / x.shape[1], False),
        (lambda x: x + jnp.arange(x.shape[1])[:, None], False),
        (lambda x: x.at[:, 0].set(0), False),
        (lambda x: x @ x.mT @ x, False),
        (lambda x: x.reshape(4, 4, -1).mT, False),
        (lambda x: jax.lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), False),
        (lambda x: jnp.take_along_axis(x, x.astype(int), 1), False),
    ],
)
def test_only_functions_that_treat_each_step_alone_are_taken_to(fn, alone):
    assert (stepwise.output_masks(lambda _, x: fn(x), padded(STEPS)) is not None) == alone


@pytest.mark.parametrize("whole", [nn.Masked(nn.Dense(1), padding=np.nan), nn.Remat(nn.Dense(1)), nn.RNN(1)], ids=repr)
def test_supervised_scores_only_the_real_steps(whole):
    x, y = padded(STEPS), np.where(MASK, STEPS[..., 0], np.nan)
    params = random_params(whole, x)
    metrics = {"each": jn.losses.absolute_error, "all": jn.metrics.whole(lambda o, y: np.abs(o - y).mean())}
    objective = jn.supervised(whole, jn.losses.squared_error, metrics)

    def errors(params):
        each = [whole.apply(params, real_steps(STEPS, rows))[..., 0] - real_steps(y, rows) for rows in GROUPS]
        return jnp.concatenate([error.ravel() for error in each])

    def both(params):
        found = jax.grad(lambda p: objective(p, {}, (x, y), KEY, True)[0])(params)
        return found, jax.grad(lambda p: jnp.square(errors(p)).mean())(params), errors(params)

    found, expected, error = computed(both, params)
    agree(found, expected)
    absolute = np.abs(error).mean()
    agree(
        jn.evaluate(objective, params, [(x, y)]), {"loss": np.square(error).mean(), "each": absolute, "all": absolute}
    )


def test_supervised_masks_only_the_loss_of_the_padded_output():
    # The pooled output has as many features as the other has steps.
    model, x = nn.Parallel(jnp.sin, nn.GlobalAvgPool(), merge=tuple), RNG.normal(size=(4, 6, 6))
    objective = jn.supervised(model, lambda o, y: {"steps": o[0].sum(-1), "pooled": o[1]})
    found = computed(lambda: objective({}, {}, (padded(x), MASK), KEY, True)[1][1])
    agree(found["steps"].value, np.sin(x[MASK]).sum(-1).mean())
    agree(found["pooled"], sum(x[row, MASK[row]].mean() for row in range(3)) / 4)


def test_supervised_refuses_to_take_padded_steps_for_features():
    objective = jn.supervised(nn.Sequential(lambda x: x[..., 0]), jn.losses.squared_error)
    with pytest.raises(ValueError, match="would count the padding"):
        computed(lambda: objective({}, {}, (padded(STEPS), STEPS[..., 0]), KEY, True))


ENDING = np.array([[[1.0], [2.0], [0.0]], [[3.0], [4.0], [5.0]]], np.float32)


class Doubled(nn.Masked):
    def forward(self, params, buffers, x, *, key, train):
        y, buffers = super().forward(params, buffers, x, key=key, train=train)
        return 2 * y, buffers


class Averaged(nn.Sequential):
    def forward(self, params, buffers, x, *, key, train):
        y, buffers = super().forward(params, buffers, x, key=key, train=train)
        return y.mean(1), buffers


def test_a_mask_found_within_a_users_forward_comes_out_or_is_refused():
    objective = jn.supervised(Doubled(jnp.abs), jn.losses.absolute_error)
    assert computed(lambda: objective({}, {}, (ENDING, -np.ones((2, 3))), KEY, True)[0]) == pytest.approx(7)
    agree(computed(lambda: nn.Sequential(Doubled(jnp.abs), nn.GlobalAvgPool()).apply({}, ENDING)), np.array([[3], [8]]))
    with pytest.raises(ValueError, match="where the mask is lost"):
        computed(lambda: nn.Sequential(Averaged(nn.Masked(jnp.abs))).apply({}, ENDING))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda o, y: abs(o[..., 0] - y).sum(1), None),
        (lambda o, y: abs(o[:, :-1, 0] - y[:, 1:]), None),
        (lambda o, y: abs(o[..., 0] - y).ravel(), None),
        (lambda o, y: o[:, -1, 0], None),
        (lambda o, y: o.sum((1, 2)), 7.5),
        (lambda o, y: (o[:, :-1, 0], y[:, 1:] > 0), 8 / 3),
    ],
)
def test_a_loss_over_time_is_refused_only_if_it_counts_the_padding(loss, expected):
    objective, batches = jn.supervised(nn.Masked(nn.Dense(1, False)), loss), [(ENDING, np.array([[1, 1, -1], [1] * 3]))]
    params = {"dense_0": {"kernel": np.ones((1, 1), np.float32)}}
    if expected is None:
        with pytest.raises(ValueError, match="counts the padding"):
            jn.evaluate(objective, params, batches)
    else:
        assert jn.evaluate(objective, params, batches)["loss"] == pytest.approx(expected)


@pytest.mark.slow
def test_a_sum_over_time_whose_terms_cancel_is_not_refused():
    rng, mask = np.random.default_rng(0), np.arange(129) < np.array([[129], [124]])
    x, advantages = rng.normal(size=(2, 129, 50)).astype(np.float32), rng.normal(size=(2000, 2, 129))
    advantages = ((advantages - advantages.mean(2, where=mask, keepdims=True)) * mask).astype(np.float32)
    objective = jn.supervised(nn.Sequential(), lambda o, y: (jax.nn.log_softmax(o)[..., 0] * y).sum(1))
    found = jax.lax.map(lambda y: objective({}, {}, (nn.Padded(x, mask), y), KEY, True)[0], advantages)
    np.testing.assert_allclose(found, (jax.nn.log_softmax(x)[..., 0] * advantages).sum(2).mean(1), atol=1e-3)
