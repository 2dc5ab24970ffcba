import tracemalloc
import unicodedata
import zlib

import numpy as np
import pytest

import jaxnet as jn
from jaxnet.checkpoints.fingerprints import digest, fingerprint
from jaxnet.datasets import files


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, **options):
        (tmp_path / "a.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return jn.datasets.load(tmp_path / "a.txt", **options)

    return save_and_load


def test_no_window_spans_two_parts(load):
    data = load("".join(map(chr, range(0x4E00, 0x4E00 + 200))), context=4, validation=0.25)
    seen = {}
    for name in ("train", "validation", "test"):
        x, y = next(iter(getattr(data, name).batch(1000)))
        np.testing.assert_array_equal(y, x + 1)
        seen[name] = (x.min(), y.max())
    assert seen == {"train": (0, 134), "validation": (135, 179), "test": (180, 196)}
    assert (x.dtype, x.shape) == (np.int32, (4, 4))


@pytest.mark.parametrize("saved", ["café 🙂\n", "café 🙂\r\n", "café 🙂\r", "cafe\u0301 🙂\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_encode_and_decode(load, saved, mark):
    data = load(mark + saved * 10, context=4)
    assert "".join(data.classes) == "\n acfé🙂"
    assert data.encode("face\u0301").tolist() == [4, 2, 3, 5]
    assert data.decode(np.concatenate(list(data.arrays.values()))) == "café 🙂\n" * 10
    with pytest.raises(ValueError, match="'z' does not occur"):
        data.encode("az")
    with pytest.raises(ValueError, match=r"0\.\.6"):
        data.decode([-1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("short", "needs at least 130"),
        ("<html>404</html>", "HTML"),
        (b"caf\x81 au lait", "UTF-8"),
        ("tea".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_bad_text(load, content, cause):
    with pytest.raises(ValueError, match=f"a.txt.*{cause}"):
        load(content)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_as_windows_saves_it(load, encoding):
    saved = "plain\r\n" * 20_000 + "“café” €\r\n"
    data = load(saved.encode(encoding))
    assert data.decode(np.concatenate(list(data.arrays.values()))) == saved.replace("\r", "")


def test_another_text_is_all_test(load):
    like = load("abcde" * 20, context=4).encoding
    assert len(load("abcde" * 20, like=like).arrays["test"]) == 10
    other = load("edcba" * 4, like=like)
    assert (len(other.train), other.decode(other.arrays["test"])) == (0, "edcba" * 4)


def test_tiny_shakespeare_by_name(real_data):
    real_data("text/tinyshakespeare.txt")
    data = jn.datasets.load("tinyshakespeare")
    assert (len(data.classes), *map(len, data.arrays.values())) == (65, 1_003_854, 111_540)  # as in nanoGPT
    assert data.decode(next(iter(data.train))[0]).startswith("First Citizen:\n")


def test_accents_and_syllables_are_composed_across_pieces(load, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", 3)
    saved = "e\u0301\u0323 \u1112\u1161\u11ab\u1100\u1173\u11af\u4e00=\u0338" * 7
    data = load(saved, context=2)
    assert data.decode(np.concatenate(list(data.arrays.values()))) == unicodedata.normalize("NFC", saved)


def test_a_long_text_takes_little_more_than_its_size_and_is_int32_to_a_run(load, tmp_path):
    load("ab" * 99)
    (tmp_path / "long.txt").write_text("abcdefg🙂\n" * 300_000, "utf-8")
    tracemalloc.start()
    data = jn.datasets.load(tmp_path / "long.txt", context=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * (tmp_path / "long.txt").stat().st_size
    tokens = np.tile(np.array([1, 2, 3, 4, 5, 6, 7, 8, 0], np.int32), 300_000)
    assert data.encoding.checksum == f"{zlib.crc32(tokens):08x}"
    plain = jn.Dataset.from_tokens(tokens[:2_430_000], 4)
    assert [*map(fingerprint, data.train.links())] == [*map(fingerprint, plain.links())]
    assert digest(data.train.stored_arrays()) == digest(plain.stored_arrays())
