"""The GPU back end as devices for the shared tests: emulated, and real if there is one."""

import itertools
import re
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from fastnorm._gpu import backend, compiler, import_cupy
from tests.gpu import emulator
from tests.gpu.emulator import driver
from tests.support.devices import Device, exact_copy, extent

# Thresholds that put small inputs through what large ones meet.
SMALL = {"values": 2, "least_threads": 32, "stream_threads": 64, "column_items": 1}
TUNINGS = {
    "default": {},
    # Teams of several warps that hold a row, and blocks that keep column sums over many rows.
    "long": dict(SMALL, least_threads=64, busy_blocks=2, resident_threads=32, least_rows=3),
    # Nothing is held: chunks of a few tiles, whole runs for teams, and merges of many partials.
    "split": dict(SMALL, held_threads=0, stream_threads=32, busy_blocks=8, run_packs=1),
    # The same, with lanes along the columns wherever statistics interleave.
    "columns": dict(SMALL, values=4, held_threads=0, most_tiles=2, run_packs=999),
}
KERNELS = re.findall(r"^KERNEL (\w+)", compiler.kernel_source(), re.MULTILINE)
UNPLANNED = {"calibrate", "requantize", "rescale", "score_groups", "score_windows"}  # of no norm


@cache
def emulated_kernels():
    names = [f"{kernel}<{real}>" for kernel in KERNELS for real in ("float", "double")]
    return emulator.Module(compiler.kernel_source(), names)


def in_native_order(array):
    """Neither CuPy nor torch can compute with swapped bytes."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Gpu(Device):
    def __init__(self, kind, name, tuning):
        self.kind, self.name, self.tuning = kind, f"{name}-{tuning}", TUNINGS[tuning]

    @contextmanager
    def active(self):
        previous = backend.tune(**self.tuning)
        try:
            yield
        finally:
            backend.tune(**previous)


class Emulated(Gpu):
    """CuPy over the driver's double.

    Each launch takes the next schedule, so two runs with equal bits prove two orders.
    """

    slow = True
    ends = 0  # If not 0, only this many blocks run at each end of a grid.
    module = None  # to run instead of the true kernels

    def __init__(self, tuning="default"):
        super().__init__("emulator", "emulator", tuning)

    @property
    def xp(self):
        return driver.install()

    @contextmanager
    def active(self):
        self.schedules, self.launched = itertools.cycle(range(7)), []
        with super().active(), driver.listening(self.launch):
            yield

    def launch(self, made):
        self.launched.append(made)
        kernel, threads = made.kernel, made.block[0] * made.block[1]
        assert threads == kernel.threads if kernel.members else threads <= kernel.threads
        (self.module or emulated_kernels()).launch(
            *(kernel.name, made.blocks, made.block, made.arguments, made.shared_bytes),
            *(next(self.schedules), self.ends, kernel.constants),
        )

    def put(self, array):
        return driver.on_device(exact_copy(in_native_order(array))[0])

    def get(self, array):
        assert isinstance(array, self.xp.ndarray), f"{type(array)} is not a CuPy array"
        return driver.on_host(array).copy(order="K")


class Real(Gpu):
    """Chosen only by --device, since the shared tests compile thousands of kernels."""

    by_default = False

    def __init__(self, library, tuning="default"):
        super().__init__("cuda", library, tuning)
        self.slow = tuning != "default"  # Large inputs reach each regime without being forced.


class RealCuPy(Real):
    def __init__(self, tuning="default"):
        super().__init__("cupy", tuning)

    @property
    def xp(self):
        return import_cupy()

    def put(self, array):
        array = in_native_order(array)
        start = self.upload(exact_copy(array)[1]) + extent(array)[1]
        return self.xp.ndarray(array.shape, array.dtype, start, array.strides)

    def get(self, array):
        assert isinstance(array, self.xp.ndarray), f"{type(array)} is not a CuPy array"
        size, offset = extent(array)
        memory, strides = self.download(array.data - offset, size), array.strides if size else None
        return np.ndarray(array.shape, array.dtype, memory, offset, strides).copy(order="K")

    def upload(self, memory):
        return self.xp.asarray(memory).data

    def download(self, start, size):
        return self.xp.ndarray((size,), np.uint8, start).get()


class RealTorch(Real):
    """On the CPU it keeps this half of the harness in working order."""

    def __init__(self, place="cuda"):
        super().__init__("torch")
        self.place, self.slow = place, True
        if place == "cpu":
            self.kind = self.name = "torch-cpu"

    @property
    def xp(self):
        return import_module("torch")

    def put(self, array):
        """A tensor has no negative strides, so a reversed array becomes a plain one."""
        array = in_native_order(array)
        if min(array.strides, default=0) < 0:
            array = array.copy(order="K")
        dtype = getattr(self.xp, array.dtype.name)
        if array.size == 0:
            return self.xp.empty(array.shape, dtype=dtype, device=self.place)
        memory = self.xp.from_numpy(exact_copy(array)[1]).to(self.place).view(dtype)
        return memory.as_strided(array.shape, [s // array.itemsize for s in array.strides])

    def get(self, array):
        assert array.device.type == self.place, f"the tensor is on {array.device}"
        name = str(array.dtype).removeprefix("torch.")
        bits = array.view(getattr(self.xp, f"int{8 * array.itemsize}"))
        return bits.cpu().numpy().view(name).copy(order="K")


def gpu_count():
    """Of real ones. It does not import `cupy`, which would be too late for the double."""
    try:
        runtime = import_module("cupy_backends.cuda.api.runtime")
        return 0 if driver.is_installed() else runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        return 0


def gpu_devices(wanted):
    """A process has one driver: the real one if there is a GPU, unless the emulator is `wanted`."""
    real = [*map(RealCuPy, TUNINGS), RealTorch(), RealTorch("cpu")]
    if not find_spec("cupy") or (gpu_count() and not any("emulator" in name for name in wanted)):
        return real
    driver.install()
    return [*map(Emulated, TUNINGS), *real]
