"""A test double of CUDA beneath the real CuPy: two devices, whose memory is the host's.

CuPy links CUDA's runtime statically, and its modules reach it through a table of C pointers that
they read when they are imported. `install` rewrites that table, so it must come before CuPy does.
"""

import ctypes
import itertools
import os
import re
import sys
import threading
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

from fastnorm._gpu import compiler

ATTRIBUTES = {75: 9}  # compute capability 9.0; any other attribute is 0
C_TYPES = {"PyObject *": ctypes.py_object, "int": ctypes.c_int, "unsigned int": ctypes.c_uint}


class Kernel:
    """A variant: its name, such as "normalize<float>", and the constants compiled into it."""

    def __init__(self, name, constants):
        self.name, self.constants, self.kind = name, constants, name.partition("<")[0]
        self.ptr = next(handles)
        kernels[self.ptr] = self

    def __getattr__(self, constant):
        return self.constants[constant]

    def __repr__(self):
        return f"{self.name} {self.constants}"


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    block: tuple[int, int]
    shared_bytes: int
    device: int
    stream: int
    arguments: int  # an address, which is good only while the launch is being made


class Thread(threading.local):
    device, has_context = 0, False


thread, handles = Thread(), itertools.count(16)
kernels, memory, listeners = {}, {}, []
entered = []  # each device that was made current, which gives it a context


def set_device(device):
    thread.device, thread.has_context = device, True
    entered.append(device)


def allocate(size, *_):
    """Exactly this much, so that an overrun shows, and full of NaN, so that a gap does."""
    block = np.full(size, 0xFF, np.uint8) if size < 2**22 else np.empty(size, np.uint8)
    memory[block.ctypes.data] = block
    return block.ctypes.data


def launch(function, blocks, _y, _z, x, y, _depth, shared_bytes, stream, arguments, _extra):
    assert thread.has_context, "the driver refuses a launch from a thread without a context"
    made = Launch(kernels[function], blocks, (x, y), shared_bytes, thread.device, stream, arguments)
    listeners[-1](made)


DOUBLES = {
    "getDeviceCount": lambda: 2,
    "getDevice": lambda: thread.device,
    "setDevice": set_device,
    "ctxGetCurrent": lambda: thread.has_context,
    "deviceGetAttribute": lambda attribute, device: ATTRIBUTES.get(attribute, 0),
    "getDeviceProperties": lambda device: {"name": b"emulator", "major": 9, "minor": 0},
    "pointerGetMemoryType": lambda address: 2,  # on a device
    "launchKernel": launch,
    **dict.fromkeys(["malloc", "hostAlloc"], allocate),
    **dict.fromkeys(["free", "freeHost"], memory.pop),
    **dict.fromkeys(["memcpy", "memcpyAsync"], lambda *given: ctypes.memmove(*given[:3])),
    **dict.fromkeys(["memset", "memsetAsync"], lambda *given: ctypes.memset(*given[:3])),
    **dict.fromkeys(["runtimeGetVersion", "driverGetVersion"], lambda: 13000),
    **dict.fromkeys(
        [
            *("streamCreateWithFlags", "streamCreateWithPriority", "eventCreateWithFlags"),
            *("moduleLoadData", "moduleGetFunction"),
        ],
        lambda *_: next(handles),
    ),
    # Work is done as it is queued, so there is never anything to wait for.
    **dict.fromkeys(
        [
            *(
                "deviceSynchronize",
                "streamSynchronize",
                "streamWaitEvent",
                "streamIsCapturing",
                "streamDestroy",
            ),
            *("eventRecord", "eventQuery", "eventDestroy"),
            *("_ensure_context", "moduleUnload", "funcGetAttribute"),
        ],
        lambda *_: 0,
    ),
}


def is_installed():
    return install.cache_info().currsize > 0


@cache
def install():
    """Returns CuPy."""
    assert "cupy" not in sys.modules, "CuPy has already met the real driver"
    from cupy_backends.cuda.api import driver, runtime

    for module in (runtime, driver):
        for name in DOUBLES.keys() & module.__pyx_capi__.keys():
            redirect(module.__pyx_capi__[name], DOUBLES[name])
            setattr(module, name, DOUBLES[name])
    with mock.patch.dict(os.environ, CUPY_ACCELERATORS=""):  # CUB would go round the table.
        import cupy
    from tests.gpu.emulator import arithmetic

    arithmetic.install(cupy)
    cupy.cuda.set_allocator(None)  # The pool's spare room would hide an overrun.
    return cupy


def redirect(capsule, function):
    """Point a capsule of Cython's at a Python function. Its name is the C signature."""
    result, parameters = re.search(r'"(.*?) ?\((.*)\)"', repr(capsule)).groups()
    declared = re.sub(r"void|int __pyx_skip_dispatch.*", "", parameters).split(", ")
    types = [C_TYPES.get(name, ctypes.c_ssize_t) for name in (result, *declared) if name]
    callback = ctypes.PYFUNCTYPE(*types)(function)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # CuPy frees memory to the very end.
    ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), callback)


@contextmanager
def listening(listener):
    """Hand each launch to `listener`. Kernels are described, and not compiled."""
    install()
    listeners.append(listener)
    try:
        with mock.patch.object(compiler, "load", Kernel):
            yield
    finally:
        listeners.pop()


def launches_of(function, *arguments, **options):
    """What a call launches. No kernel is run."""
    made = []
    with listening(made.append):
        function(*arguments, **options)
    return made


def on_device(array):
    """A CuPy array on the current device, over a NumPy array's memory."""
    cupy = install()
    owned = cupy.cuda.UnownedMemory(array.ctypes.data, array.nbytes, array, thread.device)
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(owned, 0), array.strides)


def on_host(array):
    """A NumPy array over a CuPy array's memory."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    interface = {"version": 3, "data": (array.data.ptr, False), "typestr": f"|V{array.itemsize}"}
    interface |= {"shape": array.shape, "strides": array.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)
