"""The metrics that are no means, against scikit-learn on the whole data."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from sklearn import metrics as sk

import jaxnet as jn
from jaxnet import nn

RNG = np.random.default_rng(0)
LOGITS, LABELS, WEIGHTS = RNG.normal(size=(50, 5)).astype(np.float32), RNG.integers(4, size=50), RNG.random(50)
LOGITS[:, 4] = -9  # a class that neither occurs nor is predicted
REFERENCES = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score, "iou": sk.jaccard_score}
SAME = nn.Sequential(lambda x: x)
slow = pytest.mark.slow


def scores(metrics, *arrays, loss=jn.losses.cross_entropy):
    return jn.evaluate(jn.supervised(SAME, loss, metrics), {}, jn.Dataset.from_arrays(arrays).batch(25))


def test_scores_of_classes_cover_the_whole_weighted_set():
    report = scores({name: getattr(jn.metrics, name) for name in [*REFERENCES, "auc"]}, LOGITS, LABELS, WEIGHTS)
    for name, reference in REFERENCES.items():
        assert report[name] == pytest.approx(
            reference(LABELS, LOGITS.argmax(1), average="macro", sample_weight=WEIGHTS)
        )
    chances = np.exp(LOGITS.astype(float)) / np.exp(LOGITS.astype(float)).sum(1, keepdims=True)
    areas = [sk.roc_auc_score(np.equal(LABELS, each), chances[:, each], sample_weight=WEIGHTS) for each in range(4)]
    assert report["auc"] == pytest.approx(np.mean(areas))


@slow
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
def test_averages(average):
    several = RNG.random((50, 5)) < [0.5, 0.5, 0.1, 0.9, 0]
    for name, reference in REFERENCES.items():
        metric = partial(getattr(jn.metrics, name), average=average)
        np.testing.assert_allclose(
            metric(LOGITS[:, :4], LABELS), reference(LABELS, LOGITS.argmax(1), average=average), 1e-5
        )
        expected = reference(several, LOGITS > 0, average=average, zero_division=0)
        np.testing.assert_allclose(metric(LOGITS, several, multilabel=True), expected, 1e-5)


@slow
def test_two_classes_score_the_second_with_one_logit_or_two():
    y, gap = LABELS % 2, LOGITS[:, 1] - LOGITS[:, 0]
    for outputs, targets in [(LOGITS[:, :2], y), (gap, y * 1.0), (gap[:, None], y > 0), (gap[:, None], y[:, None])]:
        assert jn.metrics.f1(outputs, targets) == pytest.approx(sk.f1_score(y, gap > 0))
        assert jn.metrics.auc(outputs, targets) == pytest.approx(sk.roc_auc_score(y, gap))


@slow
def test_padding_and_ignored_pixels_do_not_count():
    logits, labels, mask = LOGITS.reshape(10, 5, 5), LABELS.reshape(10, 5), RNG.random((10, 5)) < 0.7
    expected = sk.jaccard_score(labels[mask], logits[mask].argmax(1), average="macro")
    metrics = {"iou": jn.metrics.iou, "auc": jn.metrics.auc, "perplexity": jn.metrics.perplexity}
    report = scores(metrics, nn.Padded(logits, mask), labels)
    assert report["iou"] == pytest.approx(expected)
    assert report["auc"] == pytest.approx(jn.metrics.auc(logits[mask], labels[mask]))
    assert report["perplexity"] == pytest.approx(np.exp(report["loss"]), 1e-5)
    loss, iou = partial(jn.losses.cross_entropy, ignore=255), partial(jn.metrics.iou, ignore=255)
    assert scores({"iou": iou}, logits, np.where(mask, labels, 255), loss=loss)["iou"] == pytest.approx(expected)


def test_r2_takes_steps_for_examples_and_keeps_its_digits():
    y = (1e5 + RNG.normal(size=(10, 5))).astype(np.float32)
    outputs = y + LOGITS[:10] / 16
    assert jn.metrics.r2(outputs[..., None], y) == pytest.approx(sk.r2_score(y.ravel() - 1e5, outputs.ravel() - 1e5))


def test_targets_with_two_readings_are_refused():
    with pytest.raises(ValueError, match="multilabel=False or True"):
        jn.metrics.f1(LOGITS, np.eye(5)[LABELS])


@slow
def test_training_reports_them_over_an_epoch_also_when_resumed(tmp_path):
    model = nn.Sequential(nn.LayerScale(1.0))
    objective = jn.supervised(model, jn.losses.cross_entropy, {"f1": jn.metrics.f1})
    batches, params = jn.Dataset.from_arrays((LOGITS, LABELS)).batch(10), model.init(jax.random.key(0), LOGITS)

    def cut():
        yield from batches.take(3)
        if not cut.done:
            cut.done = True
            raise KeyboardInterrupt
        yield from batches.skip(3)

    cut.done = False
    run = partial(jn.fit, objective, params, optax.sgd(0.0), jn.Dataset.from_generator(cut), epochs=1, microbatches=2)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=jn.Checkpoints(tmp_path, identity={"run": 1}))
    history = run(checkpoint=jn.Checkpoints(tmp_path, identity={"run": 1}))[1]
    assert history["f1"] == pytest.approx([sk.f1_score(LABELS, LOGITS.argmax(1), average="macro")])


def test_pos_weight_multiplies_the_positive_term():
    logits, y, weight = LOGITS[:, :2].astype(float), RNG.random((50, 2)), np.array([3.0, 0.5])
    chance = 1 / (1 + np.exp(-logits))
    expected = -(weight * y * np.log(chance) + (1 - y) * np.log(1 - chance)).mean(1)
    np.testing.assert_allclose(jn.losses.binary_cross_entropy(logits, y, pos_weight=weight), expected, 1e-5)
    with pytest.raises(ValueError, match="an example has 2 logits"):
        jn.losses.binary_cross_entropy(logits, y, pos_weight=np.ones(50))


def test_a_metric_within_a_users_function_still_covers_the_whole_set():
    own = {"f1": lambda outputs, y: jn.metrics.f1(-outputs[:, :4], y, average=None)}
    batches = jn.Dataset.from_arrays((LOGITS, LABELS)).batch(10)
    found = jn.evaluate(jn.supervised(SAME, jn.losses.cross_entropy, own), {}, batches)
    np.testing.assert_allclose(found["f1"], sk.f1_score(LABELS, LOGITS[:, :4].argmin(1), average=None), rtol=1e-6)
