import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

import jaxnet as jn
from jaxnet.datasets import named


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        if not self.path.startswith("/cut/"):
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", "1000")
        self.end_headers()
        self.wfile.write(b"the start")


@pytest.fixture
def serve(tmp_path, monkeypatch, idx_files):
    """Point kmnist at mirrors on loopback: good, corrupt, cut (hangs up early) and gone."""
    files = {f"{name}.gz": gzip.compress(content) for name, content in idx_files.items()}
    for mirror in ("good", "corrupt"):
        (tmp_path / mirror).mkdir()
        for name, content in files.items():
            (tmp_path / mirror / name).write_bytes(content if mirror == "good" else b"<html>Sign in</html>")
    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    server.requests = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("JAXNET_DATA", str(tmp_path / "own"))

    def use(*mirrors):
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{mirror}/" for mirror in mirrors)
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        monkeypatch.setitem(named.DOWNLOADS, "kmnist", named.Download(urls, checksums, tuple("abcdefghij")))
        return server.requests

    yield use
    server.shutdown()
    server.server_close()


def test_a_download_goes_on_to_the_next_mirror_and_is_cached(serve):
    requests = serve("gone", "cut", "corrupt", "good")
    assert len(jn.datasets.load("kmnist").train) == 20
    assert len(requests) == 16
    assert jn.datasets.load("kmnist").classes[:2] == ("a", "b")
    assert len(requests) == 16


def test_a_failed_download_leaves_nothing_and_says_where_to_put_the_files(serve, tmp_path):
    serve("cut", "corrupt")
    with pytest.raises(OSError, match=f"wrong checksum.*train-images-idx3-ubyte.gz.*{tmp_path / 'own' / 'kmnist'}"):
        jn.datasets.load("kmnist")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_broken_off_download_fetches_only_what_it_lacks(serve, tmp_path):
    requests = serve("good")
    jn.datasets.load("kmnist")
    (tmp_path / "cache/kmnist/t10k-labels-idx1-ubyte.gz").unlink()
    assert len(jn.datasets.load("kmnist").test) == 10
    assert requests[4:] == ["/good/t10k-labels-idx1-ubyte.gz"]


def test_the_users_folder_comes_first(serve, tmp_path, idx_files):
    requests = serve("good")
    (tmp_path / "own/kmnist").mkdir(parents=True)
    for name, content in idx_files.items():
        (tmp_path / "own/kmnist" / name).write_bytes(content)
    assert len(jn.datasets.load("KMNIST").train) == 20
    assert requests == []


def test_digits_are_real_images_on_the_usual_scale():
    from sklearn.datasets import load_digits

    data = jn.datasets.load("digits", validation=0.1)
    x, y = (np.concatenate(arrays) for arrays in zip(*data.arrays.values(), strict=True))
    assert (x.dtype, y.dtype, x.shape) == (np.uint8, np.int32, (1797, 8, 8, 1))
    assert len(np.unique(x, axis=0)) == 1797
    np.testing.assert_allclose(jn.preprocess(x).mean(axis=0), load_digits().data.mean(axis=0) / 16, atol=2e-3)
    assert np.ptp(np.bincount(data.arrays["test"][1])) <= 3
    np.testing.assert_array_equal(data.arrays["test"][0], jn.datasets.load("digits").arrays["test"][0])
    assert not np.array_equal(data.arrays["test"][0], jn.datasets.load("digits", seed=1).arrays["test"][0])


def test_a_folder_that_a_name_hides_is_pointed_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits").mkdir()
    assert "./digits" in jn.datasets.load("digits").notes[0]


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("mnsit", {}, "'mnsit' does not exist.*mnist, fashion-mnist"),
        ("digits", {"target": "label"}, "no table"),
        ("digits", {"size": 32}, "folder of images"),
        ("digits", {"task": "ranking"}, "multiclass, binary, regression"),
        ("digits", {"task": "binary"}, "two classes, but there are 10"),
        ("digits", {"validation": 1}, "fraction"),
        (__file__, {}, "no format that jaxnet reads"),
    ],
)
def test_mistakes_in_the_call(source, options, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        jn.datasets.load(source, **options)


def test_a_download_shows_its_progress(serve, capsys):
    serve("good")
    jn.datasets.load("kmnist")
    assert "100%" in capsys.readouterr().err
