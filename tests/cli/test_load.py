import re

import numpy as np
import pytest

import xbuf


@pytest.mark.parametrize(
    ("options", "devices", "held"),
    [
        ("", "1 cpu device", "64 kB"),
        ("--platform cpu --dtype bfloat16", "1 cpu device", "32 kB"),
        ("--shard auto", "8 cpu devices", "8 kB"),
        ("--shard -1", "8 cpu devices", "8 kB"),
        ("--shard vocab", "8 cpu devices", "36 kB"),
    ],
)
def test_the_report(cli, options, devices, held):
    xbuf.save({"a": xbuf.HostBuffer.zeros({"vocab": 1000, "embed": 8}), "b": np.zeros(8000, "float32")}, "x")
    result = cli("load", "x", *options.split())
    assert (result.code, result.err) == (0, "")
    assert re.fullmatch(rf"Loaded 2 tensors onto {devices} in \d+\.\d\d s\.", result.lines[0])
    assert re.fullmatch(r"read 64 kB, at \S+ GB/s", result.lines[1])
    assert result.lines[2] == f"per device {held}"
    assert re.fullmatch(r"host peak [\d.]+ [MG]B", result.lines[4])


def test_a_warning_is_one_line(cli):
    np.savez("x.npz", w=np.zeros(2, "float64"))
    result = cli("load", "x.npz")
    [line] = result.err.splitlines()
    assert result.code == 0
    assert line.startswith("xbuf: warning: 'w': 64-bit floats are rounded")


def test_a_missing_platform_is_never_the_cpu(cli):
    np.savez("x.npz", w=np.zeros(2, "float32"))
    result = cli("load", "x.npz", "--platform", "rocm")
    assert (result.code, result.out) == (2, "")
    assert "pip install" in result.err
