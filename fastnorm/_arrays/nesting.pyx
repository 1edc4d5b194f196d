"""Looks inside sequences, where NumPy would read an array with no check."""

from cpython.object cimport PyObject_TypeCheck, PyTypeObject

from collections.abc import Sequence

import numpy

cdef enum:
    DEEPEST = 64  # NumPy refuses a sequence that is nested further

cdef object ndarray = numpy.ndarray, generic = numpy.generic
cdef tuple FLAT = (str, bytes, memoryview, range)


def contents(obj, str name):
    """`obj` and all that it holds, but for lists, tuples, numbers and plain NumPy arrays."""
    found = []
    collect(obj, name, 0, found)
    return found


cdef int collect(obj, str name, int depth, list found) except -1:
    kind = type(obj)
    if kind is float or kind is int or kind is bool or kind is ndarray:
        return 0
    if depth > DEEPEST:
        raise ValueError(f"{name} is a {kind.__name__} nested more than {<int>DEEPEST} deep")
    if kind is not list and kind is not tuple:
        if PyObject_TypeCheck(obj, <PyTypeObject*>generic):
            return 0
        found.append(obj)
        if isinstance(obj, FLAT) or not isinstance(obj, Sequence):
            if hasattr(obj, "_meta"):  # Dask's empty example of a chunk
                found.append(obj._meta)
            return 0
    for item in obj:
        collect(item, name, depth + 1, found)
    return 0
