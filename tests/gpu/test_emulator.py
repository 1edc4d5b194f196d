"""The emulator catches what it is trusted to catch."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import fastnorm
from fastnorm._gpu.compiler import kernel_source
from tests.gpu import emulator
from tests.gpu.emulator import FORWARD, REVERSED, KernelFault
from tests.support.problems import each

HERE = Path(__file__).parent
NAMES = "half_wait half_shuffle fill fill_shared copy_pack"
SCHEDULES = range(7)


@cache
def module():
    names = [*NAMES.split(), *(f"broadcast<{omitted}>" for omitted in range(3))]
    return emulator.Module((HERE / "broken.cu").read_text(), names)


def launch(name, y, *rest, blocks=1, threads=32, **options):
    """Run a kernel on a float32 array, or on that many zeros, and return it."""
    y = np.zeros(y, np.float32) if isinstance(y, int) else y
    values = [np.array(v.ctypes.data if np.ndim(v) else v) for v in (y, *rest)]
    addresses = np.array([value.ctypes.data for value in values])
    module().launch(name, blocks, (threads, 1), addresses.ctypes.data, **options)
    return y


def broadcast_is_right(omitted, schedule):
    x, name = np.float32([1, 2]), f"broadcast<{omitted}>"
    return (launch(name, 128, x, threads=128, shared_bytes=8, schedule=schedule) == 3).all()


def test_a_right_kernel_passes_in_every_order():
    assert all(broadcast_is_right(0, schedule) for schedule in SCHEDULES)


def test_a_missing_barrier_before_a_read_shows():
    assert not broadcast_is_right(1, REVERSED)


def test_a_missing_barrier_before_reuse_shows():
    assert not broadcast_is_right(2, FORWARD)


@each("barrier", [0, 1])
def test_neither_barrier_of_the_real_kernels_can_be_missed(barrier, emulated):
    x = emulated.put(np.random.default_rng(0).standard_normal((4, 4096), np.float32))
    right = emulated.get(fastnorm.layer_norm(x))
    first, second, third = kernel_source().split("__syncthreads();", 2)
    source = "".join([first, "__syncthreads();" * barrier, second])
    source += "__syncthreads();" * (1 - barrier) + third
    emulated.module = emulator.Module(source, ["forward_held<float>"])
    assert not np.allclose(emulated.get(fastnorm.layer_norm(x)), right, atol=1e-3)


def test_a_barrier_that_some_threads_skip_is_a_fault():
    with pytest.raises(KernelFault, match="different barriers"):
        launch("half_wait", 1, threads=64)


def test_a_shuffle_that_some_lanes_skip_is_a_fault():
    with pytest.raises(KernelFault, match="skipped a shuffle"):
        launch("half_shuffle", 32)


@each("options", [{"blocks": 0}, {"blocks": 2**31}, {"threads": 2048}, {"shared_bytes": 49 << 10}])
def test_a_launch_beyond_a_device_is_a_fault(options):
    with pytest.raises(KernelFault, match=r"grid|block size|shared memory"):
        launch("fill", 32, np.float32(1), **options)


def test_the_ends_of_a_grid_can_run_alone():
    y = launch("fill", 7 * 32, np.float32(1), blocks=7, ends=2)
    assert y[::32].tolist() == [1, 1, 0, 0, 0, 1, 1]


def under_sanitizers(statement):
    code = f"from tests.gpu.test_emulator import *; {statement}"
    environment = emulator.sanitized_environment()
    environment["PYTHONPATH"] = ":".join([str(HERE.parents[1]), *sys.path])
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("'fill', 32, np.float32(1)", "'fill', 31, np.float32(1)", "heap-buffer-overflow"),
        (
            "'fill_shared', 1, shared_bytes=256",
            "'fill_shared', 1, shared_bytes=248",
            "after-poison",
        ),
        ("'copy_pack', 8, 4", "'copy_pack', 8, 1", "misaligned address"),
    ],
    ids=["global_overrun", "shared_overrun", "misaligned_pack"],
)
def test_the_sanitizers_catch(right, wrong, report):
    run = under_sanitizers(f"launch({right}); print('right', flush=True); launch({wrong})")
    assert run.stdout == "right\n", run.stderr
    assert run.returncode != 0
    assert report in run.stderr


@pytest.mark.sanitize
def test_the_real_kernels_pass_under_the_sanitizers():
    """`make sanitize` also runs all the shared tests so. This needs no sanitized package."""
    tests = [str(HERE / "test_regimes.py"), "-q", "--capture=sys", "-p", "no:cacheprovider"]
    run = under_sanitizers(f"sys.exit(pytest.main({tests}))")
    assert run.returncode == 0, run.stdout + run.stderr
