import io
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image
from sklearn.metrics import confusion_matrix

import jaxnet as jn
from jaxnet.landscapes import sphere

NAMES = [r"$\nonsense{$", "_private"]  # broken as mathematics; hidden from a legend
HISTORY = {"step": [10, 20], "accuracy": [0.5, 0.75], "loss": [2.0, 1.0], "val_loss": [3.0, 2.5]}
POINTS = np.array([[0.0, -1.0], [4.0, 1.0]])
PIXELS = np.arange(2 * 16, dtype=np.uint8).reshape(2, 4, 4, 1)
WITH_AXES = {
    "curves": lambda **options: jn.plot.curves({name: [1.0, 2.0] for name in NAMES}, NAMES, **options),
    "confusion": lambda **options: jn.plot.confusion([0, 1], [1, 1], classes=NAMES, **options),
    "regions": lambda **options: jn.plot.decision_regions(np.abs, POINTS, [0, 1], classes=NAMES, **options),
    "landscape": lambda **options: jn.plot.landscape(sphere, dict.fromkeys(NAMES, POINTS), **options),
}
PLOTS = WITH_AXES | {
    "images": lambda: jn.plot.images(PIXELS, [0, 1], classes=NAMES),
    "mistakes": lambda: jn.plot.mistakes(PIXELS, [0, 1], [[0, 1], [1, 0]], classes=NAMES),
}


def titles(figure):
    return [ax.get_title() for ax in figure.axes]


@pytest.mark.parametrize("name", PLOTS)
def test_names_stay_text_and_pyplot_holds_nothing(name):
    figure = PLOTS[name]()
    assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"
    assert figure.canvas.manager is None
    written = "\n".join(text.get_text() for text in figure.findobj(Text))
    assert all(name in written for name in NAMES)


@pytest.mark.parametrize("name", WITH_AXES)
def test_draws_on_the_axes_given(name):
    figure = Figure()
    left, right = figure.subfigures(1, 1).subplots(1, 2)
    assert WITH_AXES[name](ax=right) is figure
    assert right.has_data() and not left.has_data()


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[plot\]"):
        jn.plot.curves(HISTORY)


def test_curves_pair_each_quantity_with_its_validation():
    loss, accuracy = jn.plot.curves(HISTORY).axes
    assert [line.get_xydata().tolist() for line in loss.lines] == [[[10, 2], [20, 1]], [[10, 3], [20, 2.5]]]
    assert [line.get_ydata().tolist() for line in accuracy.lines] == [[0.5, 0.75]]


def test_confusion_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels, logits = rng.integers(0, 20, 300).astype(np.uint8), rng.normal(size=(300, 20))
    (ax,) = jn.plot.confusion(labels, logits).axes
    counts = np.zeros((20, 20), int)
    for text in ax.texts:
        counts[text.get_position()[::-1]] = int(text.get_text())
    np.testing.assert_array_equal(counts, confusion_matrix(labels, logits.argmax(1)))
    np.testing.assert_allclose(ax.images[0].get_array(), confusion_matrix(labels, logits.argmax(1), normalize="true"))


def test_a_single_logit_is_two_classes():
    assert titles(jn.plot.confusion([[0.0], [1.0], [1.0], [1.0]], [[-0.5], [0.2], [3.5], [-2]])) == [
        "75.00% of 4 correct"
    ]


def test_images_mark_mistakes_in_red():
    figure = jn.plot.images(PIXELS, [0, 1], [[5, 1], [5, 1]], classes=np.array(["cat", "dog"]))
    assert titles(figure) == ["true cat\npredicted cat", "true dog\npredicted cat"]
    assert [ax.title.get_color() == "tab:red" for ax in figure.axes] == [False, True]


def test_colour_images_keep_their_exposure():
    figure = jn.plot.images(np.full((40, 2, 2, 3), 51, np.uint8), count=3)
    assert len(figure.axes) == 3
    np.testing.assert_allclose(figure.axes[0].images[0].get_array(), 0.2)


def test_mistakes_come_worst_first():
    logits = [[0, 1, 0], [9, 0, 0], [0, 0, 7], [0, 0, 0.5]]
    figure = jn.plot.mistakes(np.eye(4).reshape(4, 2, 2), [0, 0, 1, 0], logits, count=2)
    assert titles(figure) == ["true 1\npredicted 2", "true 0\npredicted 1"]
    assert figure.axes[0].images[0].get_array().tolist() == [[0, 0], [1, 0]]
    assert titles(jn.plot.mistakes(PIXELS, [0, 1], [[0.3], [0.4]])) == ["true 0\npredicted 1"]


def test_no_mistakes_says_so():
    assert jn.plot.mistakes(PIXELS, [0, 1], np.eye(2)).texts[0].get_text() == "No mistakes in 2 images"


def test_regions_lie_where_they_are_predicted():
    (ax,) = jn.plot.decision_regions(lambda p: (p[:, 0] > 2) & (p[:, 1] < 0), POINTS, [0, 1]).axes
    (image,) = ax.images
    corners = image.get_array()[[0, 0, -1, -1], [0, -1, 0, -1]]  # the bottom row first
    assert image.origin == "lower"
    np.testing.assert_allclose(corners, matplotlib.colormaps["tab10"]([0, 1, 0, 0]))


def test_a_diverged_path_does_not_set_the_view():
    (ax,) = jn.plot.landscape(sphere, {"good": POINTS, "bad": [[0, 0], [1, 1], [1e30, 1e30], [np.nan, np.nan]]}).axes
    assert -1 < ax.get_xlim()[0] < 0 and 4 < ax.get_xlim()[1] < 5


def test_a_flat_landscape():
    assert jn.plot.landscape(lambda x, y: 0 * x, POINTS).axes[0].lines


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: jn.plot.curves({"step": []}), ValueError, "nothing to draw"),
        (lambda: jn.plot.curves(HISTORY, "los"), ValueError, "no 'los'.*val_loss"),
        (lambda: jn.plot.confusion([0, 1], [0, 1, 1]), ValueError, r"each of 2 examples.*\(3,\)"),
        (lambda: jn.plot.confusion([], []), ValueError, "labels must hold"),
        (lambda: jn.plot.confusion([0, -1], [0, 1]), ValueError, "class -1"),
        (lambda: jn.plot.confusion([0, 10**12], [0, 1]), ValueError, "class ids run from"),
        (lambda: jn.plot.confusion([0, 9999], [0, 1]), ValueError, "there are 10,000"),
        (lambda: jn.plot.confusion([0.5, 2.5], [0, 1]), ValueError, "fractions"),
        (lambda: jn.plot.confusion([0, 1], [0.2, 0.9]), ValueError, "probabilities or logits"),
        (lambda: jn.plot.confusion([0, 1], [[np.nan, 0], [0, 1]]), ValueError, "NaN"),
        (lambda: jn.plot.confusion([0, 2], [0, 1], classes=NAMES), ValueError, "names only 2"),
        (lambda: jn.plot.confusion(["a", "b"], [0, 1]), TypeError, "classes="),
        (lambda: jn.plot.images(np.zeros((2, 784))), ValueError, "Reshape"),
        (lambda: jn.plot.images(np.zeros((2, 3, 8, 8))), ValueError, "channels last"),
        (lambda: jn.plot.images(PIXELS[:0]), ValueError, "no images"),
        (lambda: jn.plot.mistakes(PIXELS, [0, 2], np.eye(2)), ValueError, "only 2 classes"),
        (lambda: jn.plot.decision_regions(np.abs, np.zeros((2, 3)), [0, 1]), ValueError, r"\(N, 2\)"),
    ],
)
def test_bad_input_names_its_cause(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
