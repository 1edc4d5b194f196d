"""A test that takes `device` runs on each device chosen by --device, and is marked `kernel`.

The emulator's tunings are slow, so they share out a test's cases, unless --grid is given.
"""

import gc
import zlib
from collections import Counter
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from tests.gpu.devices import gpu_devices
from tests.support.devices import cpu_devices

pytest.register_assert_rewrite(*[f"tests.support.{n}" for n in ("bounds", "problems", "reference")])

MARKERS = {
    "kernel": "runs the kernels in this process; automatic for a test that takes `device`",
    "large": "too much data for a slow device, such as the GPU emulator",
    "huge": "gigabytes of data; runs only with --huge",
    "cpu_only": "takes `device`, but concerns the CPU alone",
    "gpu_only": "takes `device`, but concerns the GPU kernels alone",
}

FEW_CASES = 8  # A test with fewer runs whole on every device.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        default=[],
        help="run the shared tests on this device or kind of device (cpu, avx2, ...); repeatable",
    )
    parser.addoption("--grid", action="store_true", help="run every case on every device")
    parser.addoption("--huge", action="store_true", help="also run the tests over 2^31 elements")
    parser.addoption(
        "--shard", default="0/1", metavar="I/N", help="run every Nth test, from the Ith"
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    chosen_devices(config)  # before any test imports CuPy


@cache
def chosen_devices(config):
    wanted = set(config.getoption("--device"))
    devices = cpu_devices() + gpu_devices(wanted)
    known = {label for device in devices for label in (device.name, device.kind)}
    if wanted - known:
        raise pytest.UsageError(f"--device takes {sorted(known)}, not {sorted(wanted - known)}")
    return [d for d in devices if (wanted & {d.name, d.kind} if wanted else d.by_default)]


def suits(device, test):
    if device.kind != "cpu" and test.get_closest_marker("cpu_only"):
        return False
    if device.kind not in ("emulator", "cuda") and test.get_closest_marker("gpu_only"):
        return False
    return not (device.slow and any(map(test.get_closest_marker, ("large", "huge"))))


def is_in_turn(device, test, cases):
    """A case goes to one tuning. A hash, unlike a count, cannot fall in step with a parameter."""
    sharing = [each for each in chosen_devices(test.config) if each.kind == "emulator"]
    if device not in sharing or test.config.getoption("--grid") or cases < FEW_CASES:
        return True
    case = test.name.replace(device.name, "")
    return device is sharing[zlib.crc32(case.encode()) % len(sharing)]


@pytest.hookimpl(trylast=True)  # The device varies fastest, so that one reference serves them all.
def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = [
            pytest.param(device, id=device.name, marks=pytest.mark.kernel)
            for device in chosen_devices(metafunc.config)
        ]
        metafunc.parametrize("device", devices, indirect=True)


@pytest.hookimpl(trylast=True)  # after -m and -k, so that the shards are even
def pytest_collection_modifyitems(config, items):
    def device_of(test):
        return test.callspec.params.get("device") if hasattr(test, "callspec") else None

    cases = Counter((test.nodeid.partition("[")[0], device_of(test)) for test in items)

    def wanted(test):
        if test.get_closest_marker("huge") and not config.getoption("--huge"):
            return False
        device = device_of(test)
        count = cases[test.nodeid.partition("[")[0], device]
        return device is None or (suits(device, test) and is_in_turn(device, test, count))

    config.hook.pytest_deselected(items=[test for test in items if not wanted(test)])
    items[:] = filter(wanted, items)
    # Neighbouring shards would otherwise compile the same kernel at once, one for each library.
    items.sort(key=lambda test: getattr(device_of(test), "name", "") == "torch-default")
    first, step = map(int, config.getoption("--shard").split("/"))
    items[:] = items[first::step]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection of garbage walks through every collected test.


@pytest.fixture
def device(request):
    with request.param.active():
        yield request.param
