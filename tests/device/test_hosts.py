"""Two real processes of two CPU devices each, on loopback. host_process.py has what they do and assert."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import xbuf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the processes count their reads in /proc")


@pytest.fixture
def stored(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {f"w.{layer}": rng.standard_normal((1024, 512), np.float32) for layer in range(3)}
    tensors["bias"] = np.arange(8, dtype=np.float32)
    (tmp_path / "source").mkdir()
    save_file(tensors, tmp_path / "source" / "model.safetensors")
    return tensors


def run_both(scenario, folder):
    """Return the exit status of each process, and all their output. A hang is a timeout."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script, environment = (
        Path(__file__).with_name("host_process.py"),
        {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
    )
    with open(folder / "log", "a") as log:
        commands = [[sys.executable, script, scenario, str(index), str(port), folder] for index in range(2)]
        both = [
            subprocess.Popen(each, env=os.environ | environment, stdout=log, stderr=log) for each in commands
        ]
    try:
        return [process.wait(180) for process in both], (folder / "log").read_text()
    finally:
        for process in both:
            process.kill()
            process.wait()


def test_load_save_and_shared_errors(stored, tmp_path):
    statuses, output = run_both("round_trip", tmp_path)
    assert statuses == [0, 0], output


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_process_ends_the_other_and_the_old_checkpoint_survives(stored, tmp_path, victim):
    statuses, output = run_both(str(victim), tmp_path)
    assert statuses[victim] == -signal.SIGKILL and statuses[1 - victim] != 0, output
    checkpoint = xbuf.open(tmp_path / "source")
    assert checkpoint.keys() == stored.keys()
    assert all(np.array_equal(checkpoint[key], value) for key, value in stored.items())
