"""Joining hosts, and two real processes on loopback."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxnet as jn
from jaxnet.devices import hosts as joining


@pytest.fixture
def start():
    started = []

    def start(folder, steps, hosts, program="host_program.py"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        command = [sys.executable, Path(__file__).with_name(program), folder, str(steps)]
        options = {"env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}, "text": True}
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        for index in range(hosts):
            started.append(subprocess.Popen(command + ([address, str(index)] if hosts > 1 else []), **options))
        return started[-hosts:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(processes):
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [out for out, _ in outputs]


def wait_for(pattern, folder, processes):
    deadline = time.monotonic() + 300
    while not list(folder.glob(pattern)):
        assert time.monotonic() < deadline
        assert not [process.communicate() for process in processes if process.poll() is not None]
        time.sleep(0.002)


def wait_for_a_second_save(folder, processes):
    wait_for("step-*", folder, processes)
    wait_for("shards-*tmp*", folder, processes)


@pytest.mark.slow
def test_two_hosts_train_as_one_does(start, same, tmp_path):
    first, second = finish(start(tmp_path / "two", 20, hosts=2))
    finish(start(tmp_path / "one", 20, hosts=1))
    same(jn.load(tmp_path / "two/result.safetensors"), jn.load(tmp_path / "one/result.safetensors"), 1e-5)
    assert "step 20" in first and "step" not in second
    assert 8 in json.loads((tmp_path / "two/rows.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_lost_host_ends_the_other_and_one_process_resumes(start, same, tmp_path, victim):
    hosts = start(tmp_path / "broken", 10**6, hosts=2)
    wait_for_a_second_save(tmp_path / "broken", hosts)
    hosts.pop(victim).kill()
    _, message = hosts[0].communicate(timeout=15)
    assert hosts[0].returncode != 0
    assert "Lost contact with another host" in message or (victim == 0 and "Terminating process" in message)

    steps = int(jn.load(jn.Checkpoints(tmp_path / "broken").latest())["step"]) + 10
    resumed, _ = finish(start(tmp_path / "broken", steps, hosts=1) + start(tmp_path / "whole", steps, hosts=1))
    assert "Resuming" in resumed
    same(jn.load(tmp_path / "broken/result.safetensors"), jn.load(tmp_path / "whole/result.safetensors"), 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_hosts_save_and_read_their_own_shards_and_survive_a_kill_during_a_save(start, same, tmp_path):
    folder, program = jn.Checkpoints(tmp_path / "run"), "large_host_program.py"
    hosts = start(folder.folder, 30, 2, program)
    wait_for_a_second_save(folder.folder, hosts)
    for host in hosts:
        host.kill()
        host.wait()
    (unfinished,) = folder.folder.glob("shards-*tmp*")
    steps = int(folder.latest().stem[5:]) + 1

    outputs = finish(start(folder.folder, steps, 2, program))
    assert "Resuming" in outputs[0] and not unfinished.exists()
    for found in (json.loads(output.splitlines()[-1]) for output in outputs):
        # Half of the state, and half of the caller's params.
        assert found["arrays"] < 0.7 and found["save"] < 0.7 and found["resume"] < 0.7
    for shards in folder.folder.glob("shards-*"):
        first, second = (sum(f.stat().st_size for f in own.glob("d/*")) for own in shards.glob("ocdbt.process_*"))
        assert first == pytest.approx(second, rel=0.01)

    # A hand-written loop gives the values.
    large = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name(program))))
    params, adam = {f"layer_{n}": large.first_kernel(n) for n in range(large.LAYERS)}, optax.adam(1e-4)

    @jax.jit
    def step(params, moments, x):
        loss, grads = jax.value_and_grad(large.loss)(params, x)
        updates, moments = adam.update(grads | {"layer_0": 0 * grads["layer_0"]}, moments)
        return optax.apply_updates(params, updates), moments, loss

    jn.consolidate(folder.latest(), tmp_path / "whole.safetensors")
    plain, moments, losses = safetensors.numpy.load_file(tmp_path / "whole.safetensors"), adam.init(params), []
    for number in range(steps + 1):
        if number == steps:
            same({name: plain[f"params/{name}"] for name in params}, params, 1e-5)
        params, moments, loss = step(params, moments, large.ROWS[2 * number : 2 * number + 2])
        losses.append(float(loss))

    copy = shutil.copytree(folder.folder, tmp_path / "copy")
    (output,) = finish(start(folder.folder, steps + 1, 1, program))
    assert "Resuming" in output and json.loads(output.splitlines()[-1])["loss"] == pytest.approx(losses, rel=1e-4)

    for file in copy.glob("shards-*/ocdbt.process_1/d/*"):
        if (size := file.stat().st_size) > 10**6:
            np.memmap(file, mode="r+")[size // 2] ^= 1
    with pytest.raises(ValueError, match="shards-.* is damaged"):
        jn.load(jn.Checkpoints(copy).latest())


@pytest.mark.slow
def test_sigterm_to_one_host_stops_both_at_one_checkpoint(start, tmp_path):
    hosts = start(tmp_path, 10**6, hosts=2)
    wait_for("step-*", tmp_path, hosts)
    hosts[1].send_signal(signal.SIGTERM)
    assert [host.wait(timeout=30) for host in hosts] == [143, 143]


@pytest.mark.slow
def test_sigterm_ends_a_host_that_has_joined_but_does_not_train_yet():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = f"import jaxnet, signal; jaxnet.join_hosts({address!r}, 1, 0); signal.raise_signal(signal.SIGTERM)"
    assert subprocess.run([sys.executable, "-c", code], timeout=100, check=False).returncode == -signal.SIGTERM


@pytest.fixture
def addresses(monkeypatch):
    """Join on a made-up network, and return the addresses to which JAX would connect and on which it would listen."""
    calls, names = [], {"debian": "127.0.1.1", "localhost": "127.0.0.1", "other": "10.0.0.7"}
    monkeypatch.setattr(socket, "gethostbyname", lambda name: names.get(name, name))
    monkeypatch.setattr(joining, "_outward_address", lambda: "10.0.0.5")
    monkeypatch.setattr(jax.distributed, "initialize", lambda to, *_, **options: calls.append((to, options)))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def join(coordinator):
        jn.join_hosts(coordinator, 2, 0)
        return calls[-1][0], calls[-1][1]["coordinator_bind_address"]

    return join


@pytest.mark.parametrize(
    ("name", "used"), [("debian", "10.0.0.5"), ("other", "other"), ("localhost", "localhost"), ("127.0.0.1",) * 2]
)
def test_the_coordinator_listens_on_one_address_that_the_others_reach(addresses, monkeypatch, name, used):
    assert addresses(f"{name}:9000") == (f"{used}:9000",) * 2
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", f"{name}:9000")
    assert addresses(None) == (f"{used}:9000",) * 2
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "[::]:9001")
    assert addresses(f"{name}:9000") == (f"{name}:9000", "[::]:9001")


def test_a_name_that_no_other_host_can_reach_is_refused(addresses, monkeypatch):
    monkeypatch.setattr(joining, "_outward_address", Mock(side_effect=OSError("Network is unreachable")))
    with pytest.raises(ValueError, match="debian is 127.0.1.1"):
        addresses("debian:9000")
