import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy

import jaxnet as jn
from jaxnet.checkpoints import atomic, storage, tensors

DTYPES = ["bool", "uint8", "int16", "int32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
DTYPES += ["complex64", "complex128", "float8_e4m3fn"]


class Pair(NamedTuple):
    first: object
    second: object


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(got) is type(wanted)
        if isinstance(wanted, jax.Array) and jax.dtypes.issubdtype(wanted.dtype, jax.dtypes.prng_key):
            assert got.dtype == wanted.dtype
            got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def random_leaf(rng):
    dtype, shape = np.dtype(rng.choice(DTYPES)), rng.integers(0, 5, rng.integers(4))
    bits = rng.integers(2 if dtype.kind == "b" else 256, size=shape.prod() * dtype.itemsize, dtype=np.uint8)
    array = bits.view(dtype).reshape(shape)
    match rng.integers(5):
        case 0:
            return array.T
        case 1 if array.ndim:
            return array[::-2]
        case 2 if dtype.itemsize <= 4:
            return jax.device_put(array)
        case 3:
            return [3, 0.1, True, "text", 2**40][rng.integers(5)]
    return array


def random_tree(rng, depth=3):
    kind = rng.integers(6) if depth else 0
    if kind < 2:
        return None if rng.random() < 0.1 else random_leaf(rng)
    children = [random_tree(rng, depth - 1) for _ in range(rng.integers(4))]
    if kind < 4:
        return (list, tuple)[kind - 2](children)
    keys = rng.permutation(["a", "b", "a/a", "a/b", "", "0", "é", "__metadata__"] if kind == 4 else 5).tolist()
    return dict(zip(keys, children, strict=False))


def test_random_trees_come_back_bit_for_bit(path):
    rng = np.random.default_rng(0)
    for _ in range(150):
        tree = random_tree(rng)
        jn.save(path, tree)
        assert_identical(jn.load(path), tree)
        assert_identical(jn.load(path, like=tree), tree)


def test_leaves_with_one_path_stay_apart(path):
    tree = {"a/b": np.array(1), "a": {"b": np.array(2)}, "c": {("x", "y"): np.array(3)}}
    jn.save(path, tree)
    assert_identical(jn.load(path), tree)
    assert_identical(jn.load(path, like=tree), tree)


def test_keys_and_optimiser_state_return_into_a_template_of_shapes(path):
    params = {"head": {"kernel": jax.device_put(np.ones((2, 3), np.float32))}}
    tree = {"state": jn.TrainState.create(params, optax.adam(1e-3), seed=7), "rbg": jax.random.key(1, impl="rbg")}
    jn.save(path, tree)
    assert_identical(jn.load(path, like=tree), tree)
    assert_identical(jn.load(path, like=jax.eval_shape(lambda: tree)), tree)
    plain = jn.load(path)
    assert_identical([plain["state"]["params"], plain["state"]["key"]], [params, tree["state"].key])


def test_other_nodes_return_as_dicts_without_a_template(path):
    jn.save(path, Pair(np.array(1), [{}, (), None]))
    assert_identical(jn.load(path), {"first": np.array(1), "second": [{}, (), None]})


def test_wide_values_survive_a_template_of_shapes(path):
    jn.save(path, np.array([0.1]))
    assert_identical(jn.load(path, like=jax.ShapeDtypeStruct((1,), np.float64)), np.array([0.1]))


def test_loaded_arrays_do_not_depend_on_the_file(path):
    jn.save(path, [np.ones(4096), jax.device_put(np.ones(4096, np.float32))])
    loaded = jn.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert [np.asarray(leaf).sum() for leaf in loaded] == [4096, 4096]
    assert loaded[0].flags.writeable


def test_big_endian_arrays_keep_their_values(path):
    jn.save(path, np.array([1, 2], ">i4"))
    assert jn.load(path).tolist() == [1, 2]


def test_params_open_in_any_reader(path):
    kernel = np.arange(6, dtype=np.float32).reshape(2, 3)
    jn.save(path, {"head": {"kernel": kernel.T, "bias": jax.device_put(kernel[0])}})
    assert_identical(safetensors.numpy.load_file(path), {"head/kernel": kernel.T, "head/bias": kernel[0]})


def test_a_file_from_elsewhere_loads_flat_or_into_a_template(path):
    kernel, count = np.array([1.5, 2], jnp.bfloat16), np.array([2**40])
    safetensors.numpy.save_file({"head/kernel": kernel, "count": count}, path, metadata={"format": "pt"})
    assert_identical(jn.load(path), {"head/kernel": jax.device_put(kernel), "count": count})
    nested = {"head": {"kernel": kernel}, "count": count}
    assert_identical(jn.load(path, like=nested), nested)
    assert storage.read_metadata(path) == {"format": "pt"}


def write_by_hand(path, dtype, shape, data):
    header = {
        "scale": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
        "w": {"dtype": dtype, "shape": shape, "data_offsets": [4, 4 + len(data)]},
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + np.float32(3).tobytes() + data)


@pytest.mark.parametrize(
    ("dtype", "one_and_two"),
    [
        ("F8_E4M3", b"\x38\x40"),
        ("F8_E4M3FNUZ", b"\x40\x48"),
        ("F8_E5M2", b"\x3c\x40"),
        ("F8_E5M2FNUZ", b"\x40\x44"),
        ("F8_E8M0", b"\x7f\x80"),
    ],
)
def test_float8_from_elsewhere_loads(path, dtype, one_and_two):
    write_by_hand(path, dtype, [1, 2], one_and_two)
    loaded = jn.load(path)
    assert loaded["w"].dtype.itemsize == 1 and np.float32(loaded["w"]).tolist() == [[1, 2]] and loaded["scale"] == 3


def test_a_whole_file_of_packed_floats_is_not_called_damaged(path):
    write_by_hand(path, "F4", [2], b"\x42")
    with pytest.raises(NotImplementedError, match="holds F4 tensors"):
        jn.load(path)


def test_metadata_may_be_longer_than_a_header(path):
    metadata = {"notes": "x" * 101_000_000}
    jn.save(path, {"w": 1.5}, metadata)
    assert storage.read_metadata(path) == metadata
    assert jn.load(path) == jn.load(path, like={"w": 0.0}) == {"w": 1.5}


def test_the_fixture_of_format_2_loads():
    fixture = Path(__file__).parent / "fixtures" / "format-2.safetensors"
    assert jn.load(fixture) == {"w": 1.5} and storage.read_metadata(fixture) == {"step": 12}


def test_the_fixture_of_format_1_loads():
    fixture = Path(__file__).parent / "fixtures" / "format-1.safetensors"
    expected = {
        "head": {"kernel": jax.device_put(np.array([[1, 2], [3, 4]], jnp.bfloat16))},
        "a/b": np.array([0.1, 2**53]),
        "key": jax.random.key(5),
        "rest": [(), None, 3, np.array([1 + 2j])],
    }
    assert_identical(jn.load(fixture), expected)
    assert storage.read_metadata(fixture) == {"step": 12}


def test_equal_trees_give_equal_files(path):
    contents = set()
    for _ in range(5):
        jn.save(path, {"a": np.ones(2), "b": np.zeros(3)}, {"step": np.int32(1), "loss": float("nan")})
        contents.add(path.read_bytes())
    assert len(contents) == 1
    assert json.dumps(storage.read_metadata(path)) == '{"step": 1, "loss": NaN}'


def test_mutated_bytes_give_the_right_value_or_an_error_that_names_the_file(path):
    tree = {"w": (np.arange(3, dtype=np.float32), np.arange(3, dtype=np.int32)), "key": jax.random.key(0)}
    jn.save(path, tree, {"step": 5})
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    flipped = [whole[:at] + bytes([byte ^ 1 << rng.integers(8)]) + whole[at + 1 :] for at, byte in enumerate(whole)]
    cut = [whole[:at] for at in range(0, len(whole), 5)]
    refused = 0
    del flipped[whole.index(b'1, \\"tree')]  # the version number, which may turn into a newer one
    for content in [*flipped, *cut, whole + b"\0", b"<html>Not found</html>"]:
        path.write_bytes(content)
        try:
            loaded, metadata = jn.load(path), storage.read_metadata(path)
        except tensors.DamagedFile as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert_identical((loaded, metadata), (tree, {"step": 5}))
    assert refused >= len(flipped) + len(cut) - 8  # only white space may change unnoticed


def test_a_newer_format_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "FORMAT", 4)
        storage.begin_saving(path, np.ones(1), None, {"frozen": {"leaves": {}}})()
    with pytest.raises(ValueError, match="weights.safetensors has format 4.*Upgrade"):
        jn.load(path)


def test_a_missing_file_or_a_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match="weights.safetensors"):
        jn.load(path)
    path.mkdir()
    with pytest.raises(OSError, match="weights.safetensors"):
        jn.load(path)
    with pytest.raises(OSError, match="weights.safetensors: it is a folder"):
        jn.save(path, np.ones(1))


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"kernel": np.zeros((2, 4), np.float32)}, r"head/kernel is float32\[2, 3\] in .* but float32\[2, 4\]"),
        ({"kernel": np.zeros((2, 3), np.float16)}, r"head/kernel is float32\[2, 3\] in .* but float16\[2, 3\]"),
        ({"kernel": np.zeros((2, 3), np.float32), "bias": np.zeros(3)}, "has no head/bias"),
        ({}, "holds head/kernel, which the template lacks"),
    ],
)
def test_a_template_that_does_not_match_names_the_leaf(path, head, message):
    jn.save(path, {"head": {"kernel": np.zeros((2, 3), np.float32)}})
    with pytest.raises(ValueError, match=message):
        jn.load(path, like={"head": head})


def test_a_leaf_that_is_no_array_is_named(path):
    with pytest.raises(TypeError, match="model/activation"):
        jn.save(path, {"model": {"activation": len}})
    assert not path.exists()


def test_restore_takes_only_the_matching_leaves(path):
    jn.save(path, {"body": {"kernel": np.ones(2)}, "head": {"kernel": np.ones(10)}})
    fresh = {"body": {"kernel": np.zeros(2)}, "head": {"kernel": np.zeros(3)}, "adapter": np.zeros(1)}
    assert_identical(jn.restore(path, fresh, only="body"), {**fresh, "body": {"kernel": np.ones(2)}})
    assert not fresh["body"]["kernel"].any()
    for only, message in [("!adapter", "head/kernel is"), ("!head", "has no adapter"), ("bdy", "matches nothing")]:
        with pytest.raises(ValueError, match=message):
            jn.restore(path, fresh, only=only)


def test_a_full_disk_leaves_the_old_file_and_no_litter(path, monkeypatch):
    jn.save(path, np.ones(2))

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left.*weights.safetensors"):
        jn.save(path, np.zeros(2))
    assert list(path.parent.iterdir()) == [path]
    assert jn.load(path).tolist() == [1, 1]


def test_what_a_killed_write_left_is_removed_and_nothing_else(path, monkeypatch):
    (path.parent / ".notes.tmp").touch()
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        atomic.write_atomically(path, b"abc")
    assert len(list(path.parent.iterdir())) == 2
    atomic.remove_unfinished(path.parent)
    assert [file.name for file in path.parent.iterdir()] == [".notes.tmp"]


def test_a_write_syncs_the_content_before_the_rename_and_the_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), path.exists())))
    atomic.write_atomically(path, b"abc")
    (file, visible_early), (folder, visible_late) = synced
    assert (file.st_size, visible_early) == (3, False)
    assert (folder.st_ino, visible_late) == (path.parent.stat().st_ino, True)


@pytest.mark.slow
def test_a_template_gives_its_sharding(path):
    program = """
import sys, jax, numpy as np, jaxnet as jn
jax.config.update("jax_num_cpu_devices", 2)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
array = jax.device_put(np.arange(4, dtype="float32"), sharding)
jn.save(sys.argv[1], array)
loaded = jn.load(sys.argv[1], like=array)
assert loaded.sharding == sharding and loaded.tolist() == [0, 1, 2, 3]
"""
    subprocess.run([sys.executable, "-c", program, path], check=True, env={**os.environ, "JAX_PLATFORMS": "cpu"})


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    jn.save("~/weights.safetensors", {"w": np.arange(2)})
    assert not (tmp_path / "~").exists()
    assert jn.load("~/weights.safetensors")["w"].tolist() == [0, 1]
