import subprocess
import sys

import numpy as np
import pytest

import jaxnet as jn

DIAGONAL = np.eye(2)


@pytest.mark.parametrize(
    "image",
    [
        DIAGONAL,
        DIAGONAL.astype(bool),
        (16 * DIAGONAL).astype(np.uint8)[..., None],
        4 * DIAGONAL - 2,
        1e-3 * (DIAGONAL - 0.5),
        np.stack([255 * DIAGONAL] * 3, axis=-1).astype(np.uint8),
        np.where(DIAGONAL, 1, np.nan),
    ],
)
def test_any_range_gives_the_same_drawing(image):
    assert jn.ascii_image(image) == "@@  \n  @@"


def test_a_blank_image_is_blank():
    assert jn.ascii_image(np.zeros((1, 3))) == " " * 6


def test_large_images_are_averaged_down():
    image = np.zeros((300, 300))
    image[:150, :150] = 1
    image[150:, ::3] = 1
    assert jn.ascii_image(image, width=4) == "@@  \n----"


@pytest.mark.slow
def test_needs_no_matplotlib():
    program = "import sys; sys.modules['matplotlib'] = None; import jaxnet; print(jaxnet.ascii_image([[1]]))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "@@\n"
