import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import jaxnet as jn
from jaxnet.datasets import files, load_inputs
from jaxnet.datasets.readers.images import read_images


@pytest.fixture
def save(tmp_path):
    def write(name, image=None, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("L", (6, 4), 7)).save(tmp_path / name, **options)
        return tmp_path / name

    return write


def test_one_class_map_for_all_parts_and_nothing_hidden(tmp_path, save):
    for name in ("train/ant/1.png", "train/bee/deep/1.PNG", "train/cat/1.bmp", "Test/cat/1.png", "val/bee/1.png"):
        save(name)
    for name in ("train/.ipynb_checkpoints/1.png", "__MACOSX/train/ant/1.png", "train/ant/.hidden/1.png"):
        save(name)
    for name in ("train/ant/._1.png", "train/.DS_Store", "train/ant/Thumbs.db"):
        (tmp_path / name).write_text("no image")
    data = jn.datasets.load(tmp_path, validation=0.1)
    assert data.classes == ("ant", "bee", "cat")
    assert {name: y.tolist() for name, (_, y) in data.arrays.items()} == {
        "train": [0, 1, 2],
        "validation": [1],
        "test": [2],
    }
    np.testing.assert_array_equal(data.arrays["train"][0], np.full((3, 4, 6, 1), 7, np.uint8), strict=True)
    assert "Thumbs.db" in data.notes[0]


def test_mixed_sizes_and_a_held_out_test_part(tmp_path, save):
    for number in range(20):
        image = Image.new("RGB" if number % 3 else "L", (10 + number, 12), "white" if number % 2 else "black")
        save(f"{10 if number % 2 else 2}/{number}.png", image)
    data = jn.datasets.load(tmp_path, size=(5, 8))
    x, y = data.arrays["test"]
    assert (data.classes, x.shape, y.dtype, sorted(y)) == (("2", "10"), (4, 5, 8, 3), np.int32, [0, 0, 1, 1])
    np.testing.assert_array_equal(x[:, 0, 0, 0], 255 * y)
    unsized = jn.datasets.load(tmp_path)
    assert unsized.encoding.shape == (12, 12, 3)
    assert "12×12" in unsized.notes[0]
    inputs, origins = load_inputs(tmp_path / "10", data.encoding)
    assert (inputs.shape, inputs.min(), origins[0]) == ((10, 5, 8, 3), 255, (str(tmp_path / "10/1.png"), None))


@pytest.mark.parametrize(
    ("name", "image", "pixel"),
    [
        ("a.png", Image.new("1", (3, 3), 1), [255, 255, 255]),
        ("a.png", Image.new("RGB", (3, 3), (255, 0, 0)).convert("P"), [255, 0, 0]),
        ("a.png", Image.new("RGBA", (3, 3), (0, 0, 0, 0)), [255, 255, 255]),
        ("a.png", Image.new("LA", (3, 3), (9, 255)), [9, 9, 9]),
        ("a.png", Image.new("I;16", (3, 3), 100 * 257), [100, 100, 100]),
        ("a.tif", Image.new("CMYK", (3, 3), (255, 0, 0, 0)), [0, 255, 255]),
    ],
)
def test_modes(save, name, image, pixel):
    assert read_images([save(name, image)], (2, 2, 3))[0, 0, 0].tolist() == pixel


def test_exif_rotation(tmp_path, save):
    stored = np.zeros((16, 32), np.uint8)
    stored[:, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view, so the left half goes to the top
    for name in ("a/1.jpg", "b/1.jpg"):
        save(name, Image.fromarray(stored), exif=exif)
    image = jn.datasets.load(tmp_path).arrays["train"][0][0]
    assert image.shape == (32, 16, 1)
    assert image[:16].min() > 250
    assert image[16:].max() < 5


@pytest.mark.parametrize("keep", [0, 20, 400])
def test_an_unreadable_image_is_named(tmp_path, save, keep):
    save("a/good.png")
    path = save("b/bad.png", Image.effect_noise((40, 40), 50))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match="bad.png cannot be read as an image"):
        jn.datasets.load(tmp_path)


def test_folders_and_sizes_that_cannot_work(tmp_path, save, monkeypatch):
    save("loose.png")
    with pytest.raises(ValueError, match="one sub-folder per class"):
        jn.datasets.load(tmp_path)
    save("a/1.png")
    with pytest.raises(ValueError, match="size must be"):
        jn.datasets.load(tmp_path, size=0)
    monkeypatch.setattr(files, "MAX_BYTES", 99)
    with pytest.raises(ValueError, match="over the limit.*smaller size"):
        jn.datasets.load(tmp_path, size=10)


def test_a_class_may_be_named_train(tmp_path, save):
    for name in ("train/1.png", "car/1.png", "test tube/1.png"):
        save(name)
    assert jn.datasets.load(tmp_path).classes == ("car", "test tube", "train")


@pytest.mark.parametrize(("train", "test"), [("seg_train", "seg_test"), ("Training set", "val_data")])
def test_parts_and_classes_however_spelled(tmp_path, save, train, test):
    for name in (f"{train}/cat/1.png", f"{train}/dog/1.png", f"{test}/Dog/1.png", f"{test}/eel/1.png"):
        save(name)
    data = jn.datasets.load(tmp_path)
    assert (data.classes, data.arrays["test"][1].tolist()) == (("cat", "dog", "eel"), [1, 2])
    assert "no training images: eel" in data.notes[-1]


@pytest.mark.parametrize(
    "folders", [("train", "test"), ("cat/train", "cat/test", "dog/train"), ("all/train/cat", "all/val/cat")]
)
def test_parts_out_of_place_are_neither_classes_nor_mixed(tmp_path, save, folders):
    for folder in folders:
        save(f"{folder}/1.png")
    with pytest.raises(ValueError, match="train/CLASS/IMAGE"):
        jn.datasets.load(tmp_path)


def test_a_run_inside_the_folder_is_no_class(tmp_path, save):
    for name in ("cat/1.png", "toy_train/old/1.png", "runs/pets-cnn-1/curves.png"):
        save(name)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "runs/pets-cnn-1" / name).touch()
    assert jn.datasets.load(tmp_path).classes == ("cat", "toy_train")


def test_few_bits_in_wide_files_keep_their_shades(tmp_path):
    for name, value in (("dark", 100), ("bright", 1023)):
        (tmp_path / name).mkdir()
        for number in range(3):
            Image.new("I;16", (2, 2), value).save(tmp_path / name / f"{number}.tif")
    data = jn.datasets.load(tmp_path)
    assert set(data.arrays["train"][0].flat) == {25, 255}
    assert jn.datasets.load_inputs(tmp_path / "dark/0.tif", data.encoding)[0].max() == 25


@pytest.mark.parametrize("alpha", [(), (65535,)])
def test_few_bits_in_wide_colour_files_keep_their_shades(tmp_path, alpha):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 1, 1, 16, 6 if alpha else 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"\0" + np.array([100, 600, 1023, *alpha], ">u2").tobytes()),
        b"IEND": b"",
    }
    png = b"".join(struct.pack(f">I4s{len(c)}sI", len(c), k, c, zlib.crc32(k + c)) for k, c in chunks.items())
    for name in ("a/1", "a/2", "b/1", "b/2"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + png)
    assert jn.datasets.load(tmp_path).arrays["train"][0][0].tolist() == [[[25, 150, 255]]]


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_turned_images_keep_their_shape(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a/1", "a/2", "b/1", "b/2"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (32, 16)).save(tmp_path / f"{name}.{suffix}", exif=exif)
    assert jn.datasets.load(tmp_path).encoding.shape == (32, 16, 1)
