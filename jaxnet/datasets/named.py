"""Data sets known by name: where they are looked for, and where they are downloaded from."""

import importlib.metadata
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxnet.datasets.examples import Examples
from jaxnet.datasets.readers import cifar
from jaxnet.datasets.readers.idx import find_idx_files


@dataclass(frozen=True)
class Download:
    """Base URLs in the order to try them, each file's SHA-256, and the names of the classes."""

    mirrors: tuple[str, ...]
    files: dict[str, str]
    classes: tuple[str, ...] = ()


def _idx_files(*checksums: str) -> dict[str, str]:
    names = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
    return {f"{name}-ubyte.gz": checksum for name, checksum in zip(names, checksums, strict=True)}


DOWNLOADS = {
    "mnist": Download(
        ("https://storage.googleapis.com/cvdf-datasets/mnist/", "https://ossci-datasets.s3.amazonaws.com/mnist/"),
        _idx_files(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion-mnist": Download(
        (
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        _idx_files(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "kmnist": Download(
        ("http://codh.rois.ac.jp/kmnist/dataset/kmnist/",),
        _idx_files(
            "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
        ),
        ("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"),
    ),
    "cifar10": Download(
        ("https://www.cs.toronto.edu/~kriz/",),
        {cifar.ARCHIVE: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
    "tinyshakespeare": Download(
        ("https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/",),
        {"input.txt": "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"},
    ),
}
NAMES = ("digits", *DOWNLOADS)


def read_digits() -> Examples:
    """Read scikit-learn's 1,797 handwritten digits of 8×8 pixels, stretched from 0..16 to 0..255."""
    # Straight from its file: importing scikit-learn takes longer than training on the digits does.
    file = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), np.int32, delimiter=",")
    images = np.round(rows[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8)
    return Examples({"train": (images, rows[:, -1])}, "multiclass")


def cache_folder() -> Path:
    """Return jaxnet's folder in the user's cache."""
    import platformdirs  # as pooch below: training from arrays works without either

    return platformdirs.user_cache_path("jaxnet")


def locate(name: str) -> Path:
    """Find a named data set in `$JAXNET_DATA`, then in the user's cache, and download it if neither has it."""
    own = [Path(root).expanduser()] if (root := os.environ.get("JAXNET_DATA")) else []
    for folder in (*own, cache_folder()):
        if found := _found(folder, name, whole=folder not in own):
            return found
    for file in DOWNLOADS[name].files:
        _download(name, file, own)
    return _found(cache_folder(), name, whole=True) or cache_folder() / name


def _found(root: Path, name: str, whole: bool) -> Path | None:
    """Look under `root`. Half a set in the cache is a broken-off download; in the user's folder, a fault to report."""
    if name == "tinyshakespeare":
        return next(
            (path for path in (root / name / "input.txt", root / "text" / f"{name}.txt") if path.exists()), None
        )
    if not (root / name).is_dir():
        return None
    if name == "cifar10":
        return cifar.find_cifar(root / name)
    return root / name if len(find_idx_files(root / name)) >= (len(DOWNLOADS[name].files) if whole else 1) else None


def _download(name: str, file: str, own: list[Path]) -> None:
    import pooch  # slow to import, and seldom needed

    download, failures = DOWNLOADS[name], []
    for mirror in download.mirrors:
        try:
            pooch.retrieve(
                mirror + file, f"sha256:{download.files[file]}", file, cache_folder() / name, progressbar=True
            )
            return
        except OSError as error:
            failures.append(f"{mirror}{file} ({error.strerror or type(error).__name__})")
        except ValueError:
            failures.append(f"{mirror}{file} (wrong checksum)")
    raise OSError(
        f"Could not download {name} from {' or '.join(failures)}. Without a network, put {', '.join(download.files)} "
        f"into {(own or [cache_folder()])[0] / name}, or into a folder {name} under the one that JAXNET_DATA names."
    )
