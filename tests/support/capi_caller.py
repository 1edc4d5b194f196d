"""Calls the C API through ctypes, by the argument names that capi.pxd gives."""

import ctypes
import re
from pathlib import Path

import numpy as np

import fastnorm
from fastnorm import capi

PXD = re.sub(r"#.*", "", Path(fastnorm.get_include(), "fastnorm/capi.pxd").read_text())
TYPES = {
    "void": None,
    "int": ctypes.c_int,
    "bint": ctypes.c_int,
    "double": ctypes.c_double,
    "Py_ssize_t": ctypes.c_ssize_t,
    "unsigned long long": ctypes.c_ulonglong,
    "const char*": ctypes.c_char_p,
}

# Each function's result type, and its arguments' types by name.
DECLARATIONS = {
    name: (result, {name: kind for kind, name in re.findall(r"(\w[\w *]*) (\w+)", arguments)})
    for result, name, arguments in re.findall(r"cdef (.*) (\w+)\(([^)]*)\) noexcept nogil", PXD)
}

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def bind(function, **arguments):
    """The C function, which releases the GIL, and its arguments. A pointer left out is NULL."""
    result, parameters = DECLARATIONS[function]
    capsule = capi.__pyx_capi__[function]
    types = [TYPES.get(kind, ctypes.c_void_p) for kind in parameters.values()]
    address = capsule_pointer(capsule, capsule_name(capsule))
    values = [arguments.get(name) for name in parameters]
    assert all(value.flags.c_contiguous for value in values if isinstance(value, np.ndarray))
    values = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in values]
    return ctypes.CFUNCTYPE(TYPES[result], *types)(address), values


def call(function, **arguments):
    """Arguments that the function does not have are ignored."""
    function, values = bind(function, **arguments)
    return function(*values)


def succeed(function, **arguments):
    status = call(function, **arguments)
    assert status == capi.SUCCESS, call("status_message", status=status)


def code(array):
    return -1 if array is None else getattr(capi, array.dtype.name.upper())


def sizes(*shape):
    return np.array(shape, np.intp)


def new_options(**setters):
    """`new_options(mask={...})` calls set_mask with those arguments, which must be kept alive."""
    options = np.full(32, 0xAB, np.uint64)
    call("init_options", options=options)
    for name, arguments in setters.items():
        call(f"set_{name}", options=options, **arguments)
    return options
