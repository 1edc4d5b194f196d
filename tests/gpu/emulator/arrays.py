"""A stand-in for the little of CuPy that fastnorm uses, over NumPy's memory.

It is as strict as CuPy about mixing host and device arrays, and stricter about reading a value
back, which on a device would wait for the stream and break the capture of a graph.
"""

from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace

import numpy as np

current_device = ContextVar("current_device", default=0)


@contextmanager
def on_device(number):
    token = current_device.set(number)
    try:
        yield
    finally:
        current_device.reset(token)


def unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array cannot be an operand on a device")
    if isinstance(value, list | tuple):
        return type(value)(map(unwrapped, value))
    if not isinstance(value, DeviceArray):
        return value
    if value.device.id != current_device.get():
        raise ValueError(f"the array is on device {value.device.id}, which is not current")
    return value.memory


def on_memory(function):
    """A NumPy function as one of device arrays. A device raises no floating-point warnings."""

    def wrapper(*args, **kwargs):
        with np.errstate(all="ignore"):
            result = function(*unwrapped(args), **{k: unwrapped(v) for k, v in kwargs.items()})
        return DeviceArray(np.asarray(result))

    return wrapper


def viewing(function):
    """A view runs no kernel, so any device may be current."""

    def method(self, *args):
        return DeviceArray(function(self.memory, *args), self.device.id)

    return method


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, memory, device=None):
        self.memory = np.asarray(memory)
        self.device = SimpleNamespace(id=current_device.get() if device is None else device)
        self.data = SimpleNamespace(ptr=self.memory.ctypes.data, owner=self.memory)
        for name in ("shape", "strides", "dtype", "itemsize", "ndim", "size", "nbytes"):
            setattr(self, name, getattr(self.memory, name))

    astype, copy, sum, any = map(on_memory, (np.ndarray.astype, np.ndarray.copy, np.sum, np.any))
    reshape, transpose, view = map(
        viewing, (np.ndarray.reshape, np.ndarray.transpose, np.ndarray.view)
    )
    __getitem__ = viewing(np.ndarray.__getitem__)

    def __setitem__(self, key, value):
        with np.errstate(all="ignore"):
            unwrapped(self)[key] = unwrapped(value)

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return on_memory(getattr(ufunc, method))(*inputs, **kwargs)

    def item(self):
        """The one way to wait for a value, so that no code does it by accident."""
        return unwrapped(self).item()

    def _refuse(self, *args, **kwargs):
        raise TypeError("this would copy from the device, and wait for it")

    __array__ = __bool__ = __float__ = __int__ = __iter__ = _refuse


class Namespace:
    """The module `cupy`."""

    cuda = SimpleNamespace(Device=on_device)

    @staticmethod
    def empty(size, dtype):
        """Exactly this much, so that an overrun shows, and full of NaN, so that a gap does."""
        return DeviceArray(np.full(size * dtype.itemsize, 0xFF, np.uint8).view(dtype))

    @staticmethod
    def array(values):
        return DeviceArray(np.array(values))

    @staticmethod
    def ndarray(shape, dtype, memptr, strides):
        return DeviceArray(np.ndarray(shape, dtype, memptr.owner.view(np.uint8), 0, strides))

    def __getattr__(self, name):
        value = getattr(np, name)
        return value if isinstance(value, type) or not callable(value) else on_memory(value)
