"""examples/standardize_volume.py, run as a user runs it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fastnorm._data import plain
from tests.support import reference

pytest.importorskip("dask")

SCRIPT = str(Path(__file__).parents[2] / "examples" / "standardize_volume.py")


@pytest.fixture
def standardize(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *map(str, arguments)])
        try:
            runpy.run_path(SCRIPT, run_name="__main__")
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


def volume(dtype=np.float32):
    return np.random.default_rng(0).normal(1000, 20, (6, 5, 7, 9)).astype(dtype)


def files():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("channel_axis", [None, 0, 2, -1])
@pytest.mark.parametrize("chunk_mb", [0.0002, 0.002, 1])
def test_chunks_give_the_whole_arrays_result(standardize, order, channel_axis, chunk_mb):
    x = np.asarray(volume(), order=order)
    np.save("in.npy", x)
    per_channel = [] if channel_axis is None else ["--channel-axis", channel_axis]
    status, text = standardize("in.npy", "out.npy", "--chunk-mb", chunk_mb, *per_channel)
    assert status == 0
    assert "100%" in text
    axes = [axis for axis in range(4) if channel_axis not in (axis, axis - 4)]
    reference.mvn(x, axis=axes, eps=0).y.check(np.load("out.npy"))
    assert files().keys() == {"in.npy", "out.npy"}


@pytest.mark.parametrize(
    ("stored", "result"),
    [("f2", "f2"), (">f4", "f4"), ("f8", "f8"), ("u1", "f4"), (">i2", "f4"), ("i4", "f8")],
)
def test_types(standardize, stored, result):
    x = (volume() % 256).astype(stored)
    np.save("in.npy", x)
    assert standardize("in.npy", "out.npy", "--chunk-mb", 0.002)[0] == 0
    assert np.load("out.npy").dtype == result
    reference.mvn(x.astype(result), axis=None, eps=0).y.check(np.load("out.npy"))


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 3)])
def test_constant_and_empty_arrays_give_zeros(standardize, shape):
    np.save("in.npy", np.full(shape, 100.1))
    assert standardize("in.npy", "out.npy")[0] == 0
    np.testing.assert_array_equal(np.load("out.npy"), np.zeros(shape), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.npy in.npy --overwrite", "is the input"),
        ("in.npy link.npy --overwrite", "is the input"),
        ("in.npy old.npy", "--overwrite"),
        ("in.npy . --overwrite", "regular file"),
        ("in.npy nowhere/out.npy", "no folder"),
        ("missing.npy out.npy", "missing.npy"),
        ("cut.npy out.npy", "cut.npy"),
        ("old.npy out.npy", "old.npy"),
        ("complex.npy out.npy", "complex"),
        ("nan.npy old.npy --overwrite", "NaN"),
        ("in.npy out.npy --channel-axis 4", "--channel-axis"),
        ("in.npy out.npy --chunk-mb 0", "--chunk-mb"),
    ],
)
def test_a_refusal_changes_no_file(standardize, arguments, message):
    np.save("in.npy", volume())
    np.save("complex.npy", [1j])
    np.save("nan.npy", [1, np.nan])
    Path("link.npy").symlink_to("in.npy")
    Path("cut.npy").write_bytes(Path("in.npy").read_bytes()[:-4])
    Path("old.npy").write_text("an earlier result")
    before = files()
    status, text = standardize(*arguments.split())
    assert status == 1
    assert message in text
    assert files() == before


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError("No space left on device")])
def test_a_failure_while_writing_leaves_the_old_output(standardize, monkeypatch, failure):
    np.save("in.npy", volume())
    Path("out.npy").write_text("an earlier result")
    before, successes, rescale = files(), iter(range(3)), plain.rescale

    def fail_midway(*arguments, **options):
        if next(successes, None) is None:
            raise failure
        return rescale(*arguments, **options)

    monkeypatch.setattr(plain, "rescale", fail_midway)
    assert standardize("in.npy", "out.npy", "--overwrite", "--chunk-mb", 0.001)[0] != 0
    assert files() == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_does_not_grow_with_the_file(tmp_path):
    script = (
        f"import dask, runpy; dask.config.set(num_workers=2); runpy.run_path({SCRIPT!r}, "
        "run_name='__main__'); print(open('/proc/self/status').read())"
    )

    def peak_bytes(values):
        np.save(tmp_path / "in.npy", np.arange(values, dtype=np.float32)[None])
        paths = tmp_path / "in.npy", tmp_path / "out.npy"
        command = [sys.executable, "-c", script, *paths, "--chunk-mb", "2"]
        status = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        for path in paths:
            path.unlink()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    assert peak_bytes(17_000_000) - peak_bytes(1_000_000) < 16e6
