"""Sampling by weight."""

import numpy as np
import pytest

from jaxnet import Dataset


def test_draws_follow_the_weights_and_are_an_index_plan():
    batches = Dataset.range(4).sample([1, 0, 3, 6], 100_000).batch(100_000)
    assert batches.source is not None
    draws, again = next(iter(batches)), next(iter(batches))
    np.testing.assert_allclose(np.bincount(draws) / 1e5, [0.1, 0, 0.3, 0.6], atol=0.005)
    assert 1 not in draws
    # Independent draws agree as often as the squares of the chances add up to.
    assert ((draws == again).mean(), (draws[1:] == draws[:-1]).mean()) == pytest.approx((0.46, 0.46), abs=0.007)
    np.testing.assert_array_equal(next(iter(batches.epoch(1))), again)


def test_each_lap_and_each_seed_draws_anew():
    def laps(seed):
        return [lap.tolist() for lap in Dataset.range(50).map(abs).sample(np.ones(50), seed=seed).repeat(2).batch(50)]

    assert laps(0) == laps(0) != laps(1)
    assert laps(0)[0] != laps(0)[1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: data.shuffle().sample([1, 2]), "no longer line up"),
        (lambda data: data.batch(1).sample([1, 2]), "before batch"),
        (lambda data: data.sample([1, 2, 3]), "each of 2 elements"),
        (lambda data: data.sample([-1, 2]), "at least 0"),
        (lambda data: data.sample([np.nan, 2]), "finite"),
        (lambda data: data.sample([1, 2]).split(0.5), "split before sample"),
    ],
)
def test_what_would_draw_wrongly_or_leak_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(Dataset.range(2))
