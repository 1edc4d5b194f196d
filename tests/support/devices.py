"""Where the shared tests run: each CPU instruction set, and the devices of gpu/devices.py."""

from contextlib import contextmanager, nullcontext

import numpy as np


def extent(array):
    """The bytes that an array spans, and the offset of its first element among them."""
    if array.size == 0:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    return sum(map(abs, reaches)) + array.itemsize, -sum(r for r in reaches if r < 0)


def exact_copy(array, allocate=lambda size: np.empty(size, np.uint8)):
    """Copy an array, strides and all, into just the bytes it spans, so that overruns show.

    Returns the copy and those bytes. Gaps between the elements hold NaN in any float type.
    """
    size, offset = extent(array)
    memory = allocate(size)
    if size > array.nbytes:
        memory[:] = 0xFF
    copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides if size else None)
    copy[...] = array
    return copy, memory


class Device:
    """An array module, and the way to and from it."""

    name: str  # in test ids, and for --device
    kind: str  # for --device
    by_default = True  # used when there is no --device
    slow = False  # leaves out the tests marked large, and runs fewer random examples
    xp = np

    def active(self):
        """A context in which the test runs."""
        return nullcontext()

    def put(self, array):
        """A copy of a NumPy array on this device, with the same strides."""
        raise NotImplementedError

    def get(self, array):
        """A NumPy copy in the same memory order. Fails if the array is not this device's."""
        raise NotImplementedError


class Cpu(Device):
    kind = "cpu"

    def __init__(self, instruction_set):
        self.name = instruction_set

    @contextmanager
    def active(self):
        from fastnorm._cpu import driver

        previous = driver.current_isa()
        driver.use_isa(self.name)
        try:
            yield
        finally:
            driver.use_isa(previous)

    def put(self, array):
        return exact_copy(array)[0]

    def get(self, array):
        assert isinstance(array, np.ndarray), f"{type(array)} is not a NumPy array"
        return array.copy(order="K")


def cpu_devices():
    from fastnorm._cpu import isa

    return [Cpu(name) for name in isa.built() if name in isa.supported()]
