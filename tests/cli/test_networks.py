from pathlib import Path

import pytest

from jaxnet import nn
from jaxnet.cli import networks, recipes
from jaxnet.datasets import Encoding


@pytest.mark.parametrize(
    ("kind", "shape", "default", "count"),
    [
        ("table", (9,), "ensemble", 3),
        ("arrays", (12, 12), "mlp", 5),
        ("images", (3, 3, 3), "mlp", 2),
        ("images", (4, 9, 1), "mlp", 4),
        ("images", (32, 47, 3), "cnn", 7),
        ("text", (64,), "gpt", 2),
    ],
)
def test_each_model_on_offer_takes_the_data(kind, shape, default, count):
    encoding = Encoding(kind, shape, "multiclass", tuple("abcde"))
    names = networks.suitable_models(encoding)
    assert (names[0], len(names)) == (default, count)
    for name in names:
        outputs = nn.output_shape(networks.build(name, encoding), networks.example_input(encoding))
        assert outputs.shape == ((1, 64, 5) if kind == "text" else (1, 5))
        assert name in recipes._RECIPES


@pytest.mark.slow
def test_a_text_is_learned_and_continued(command, no_pictures):
    Path("rhyme.txt").write_text("one, two.\n" * 300)
    out = command("train", "rhyme.txt", "--model", "lstm", "--batch-size", 4, "--epochs", 4, "--out", "run").out
    assert "epoch 4  step 40 " in out  # 2,430 characters, 256 to a batch
    assert (
        command("sample", "run", "--prompt", "one, t", "--length", 12, "--temperature", 0).out
        == "one, two.\none, two\n"
    )
    assert "'x' does not occur" in command("sample", "run", "--prompt", "x", fails=True).err
    assert "jaxnet sample" in command("predict", "run", "rhyme.txt", fails=True).err
    assert out.splitlines()[-1] == command("evaluate", "run", "rhyme.txt").out.splitlines()[-1]
