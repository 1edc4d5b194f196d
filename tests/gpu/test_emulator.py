"""The emulator catches what it is trusted to catch."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.gpu import emulator
from tests.gpu.devices import Emulated
from tests.gpu.emulator import FORWARD, REVERSED, KernelFault, Pointer
from tests.support.problems import each, make

HERE = Path(__file__).parent
NAMES = "half_wait half_shuffle fill fill_shared copy_pack double_up"
SCHEDULES = range(7)


@cache
def module():
    names = [*NAMES.split(), *(f"broadcast<{omitted}>" for omitted in range(3))]
    return emulator.Module((HERE / "broken.cu").read_text(), names)


def launch(name, size, *rest, blocks=1, threads=32, **options):
    """Run a kernel on `size` float32 zeros, and return them."""
    y = np.zeros(size, np.float32)
    module().launch(name, (blocks,), (threads,), (Pointer(y), *rest), **options)
    return y


def broadcast_is_right(omitted, schedule):
    x, y = np.float32([1, 2]), np.zeros(128, np.float32)
    arguments = Pointer(x), Pointer(y)
    name = f"broadcast<{omitted}>"
    module().launch(name, (1,), (128,), arguments, shared_mem=8, schedule=schedule)
    return (y == 3).all()


def test_a_right_kernel_passes_in_every_order():
    assert all(broadcast_is_right(0, schedule) for schedule in SCHEDULES)


def test_a_missing_barrier_before_a_read_shows():
    assert not broadcast_is_right(1, REVERSED)


def test_a_missing_barrier_before_reuse_shows():
    assert not broadcast_is_right(2, FORWARD)


@each("barrier", [0, 1])
def test_the_shared_tests_miss_neither_barrier_of_the_real_kernels(barrier):
    device = Emulated("long")
    parts = device.source.split("__syncthreads();")
    assert len(parts) == 3
    device.source = parts[0] + "__syncthreads();" * barrier + parts[1]
    device.source += "__syncthreads();" * (1 - barrier) + parts[2]
    with device.active(), pytest.raises(AssertionError, match="out of bounds"):
        make("layer", "last").check(device)


def test_a_barrier_that_some_threads_skip_is_a_fault():
    with pytest.raises(KernelFault, match="different barriers"):
        launch("half_wait", 1, threads=64)


def test_a_shuffle_that_some_lanes_skip_is_a_fault():
    with pytest.raises(KernelFault, match="skipped a shuffle"):
        launch("half_shuffle", 32)


@each("value", [1.5, np.float64(1.5), np.int32(1), np.float16(1.5), np.zeros(2, np.float32)])
def test_a_wrong_scalar_type_is_a_fault(value):
    assert (launch("fill", 32, np.float32(1.5)) == 1.5).all()
    with pytest.raises(KernelFault, match=r"takes \['P8', 'f4'\]|one element"):
        launch("fill", 32, value)


@each("options", [{"blocks": 0}, {"blocks": 2**31}, {"threads": 2048}, {"shared_mem": 49 << 10}])
def test_a_launch_beyond_a_device_is_a_fault(options):
    with pytest.raises(KernelFault, match=r"grid|block size|shared memory"):
        launch("fill", 32, np.float32(1), **options)


def test_subnormals_are_flushed_in_a_kernel_alone():
    y = np.full(32, 1e-40, np.float32)
    module().launch("double_up", (1,), (32,), (Pointer(y),))
    assert not y.any()
    assert np.float32(1e-40) * np.float32(2) > 0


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
        ("'fill_shared', 1, shared_mem=256", "'fill_shared', 1, shared_mem=248", "after-poison"),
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
