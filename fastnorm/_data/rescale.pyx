"""Applies known statistics to a plain array, reading and writing it where it lies."""

from libc.float cimport DBL_MIN
from libc.stdint cimport uintptr_t

from fastnorm._arrays.views cimport HOST, MAX_AXES, Operands, View, as_tuple, view
from fastnorm._call cimport INT64
from fastnorm._core.request cimport find_memory_order

from importlib import import_module

import numpy

from fastnorm import _codes
from fastnorm._arrays import Arithmetic
from fastnorm._arrays.libraries import NUMPY
from fastnorm._arrays.views import share_elements
from fastnorm._data import cpu

cdef object NUMPY_FLOAT64 = numpy.dtype(numpy.float64)


def rescale(x, mean, std, options, out=None):
    cdef View source = view(x, "x"), target = None, y
    inverse, order, dtype = options
    dtype = source.float_type if dtype is None else dtype
    if out is not None:
        target = Operands(source, "x").take_target(out, "out", source.rank, source.sizes, dtype)
    cdef View centre = beside(source, float64_copy(mean, "mean"), "mean")
    cdef View scale = beside(source, scales_of(std, inverse), "std")

    y = target
    if y is None or not y.native or not is_aligned(y):
        y = new_result(source, target or source, dtype, order)
    if not is_readable(source) or (target and clobbers(y, source)):
        copy = Arithmetic(source, "x").filled(source.shape, source.obj, source.float_type)
        source = view(copy, "a copy")

    if source.start != source.stop:
        backend = cpu if source.device == HOST else import_module("fastnorm._gpu.backend")
        backend.rescale(loops_of(source, y, centre, scale), (source, y, centre, scale), inverse)
    if target is None:
        return y.obj
    if y is not target:
        with source.library.activate(source.device):
            target.library.assign(target.obj, y.obj)
    target.library.note_write(target.obj)
    return out


cpdef View scales_of(std, bint inverse):
    """What to multiply by, where `std` lies. A std of 0 counts as 1."""
    cdef View scales = float64_copy(std, "std")
    cdef double* values = <double*>scales.pointer
    cdef double least = 0 if inverse else DBL_MIN  # A subnormal's reciprocal may overflow.
    cdef bint is_wrong = False
    cdef size_t i
    if scales.device == HOST:
        for i in range((scales.stop - scales.start) // sizeof(double)):
            values[i] += values[i] == 0
            is_wrong |= values[i] < least
            if not inverse:
                values[i] = 1 / values[i]
    else:
        with scales.library.activate(scales.device):
            divisor = scales.obj + (scales.obj == 0)
            is_wrong = (divisor < least).any().item()
            scales = view(divisor if inverse else 1 / divisor, "std")
    if is_wrong:
        tiny = "" if inverse else f", nor between 0 and {DBL_MIN:.1e}"
        raise ValueError(f"std must not be negative{tiny}")
    return scales


cdef View float64_copy(statistic, str name):
    """In C order, and overlapped by no result. On the CPU it is NumPy's."""
    cdef View array = view(statistic, name)
    if array.library is NUMPY:
        return view(array.obj.astype(NUMPY_FLOAT64, "C"), name)
    copy = Arithmetic(array, name).filled(array.shape, array.obj, _codes.DType.FLOAT64)
    return view(numpy.asarray(copy) if array.device == HOST else copy, name)


cdef View beside(View x, View array, str name):
    """A chunk of a Dask array may show its shape only now."""
    cdef bint fits = array.rank == x.rank
    cdef int axis
    for axis in range(x.rank if fits else 0):
        fits &= array.sizes[axis] == 1 or array.sizes[axis] == x.sizes[axis]
    if not fits:
        raise ValueError(f"{name} has shape {array.shape}, but the data {x.shape}")
    if array.device == x.device:
        return array
    if array.device != HOST:
        raise ValueError(f"{name} is on GPU {array.device}, but must be on the CPU or with x")
    return view(x.library.upload(array.obj, x.device), name)


cdef bint is_aligned(View array) noexcept:
    """As well as its device requires."""
    cdef uintptr_t offsets = array.pointer
    cdef int axis
    for axis in range(array.rank):
        offsets |= array.steps[axis]
    return array.device == HOST or offsets % array.element.size == 0


cdef bint is_readable(View x) except -1:
    if x.device != HOST:
        return x.native and x.element.dtype != INT64 and is_aligned(x)
    if x.spelling in cpu.EXTRA_TYPES:
        return x.obj.dtype.isnative if x.library is NUMPY else not x.obj.is_neg()
    return x.native


cdef bint clobbers(View y, View x) except -1:
    """The kernels may replace a value with its own result, but not with another's."""
    in_place = (y.pointer, y.strides, y.itemsize) == (x.pointer, x.strides, x.itemsize)
    return not in_place and share_elements(x, y)


cdef View new_result(View x, View like, dtype, str order):
    """Of x's shape, and `like`'s library."""
    cdef int axes[MAX_AXES]
    cdef Py_ssize_t strides[MAX_AXES]
    cdef Py_ssize_t step = 1
    cdef int i, axis
    find_memory_order(x.rank, x.sizes, &x.steps[0] if order == "K" else NULL, axes)
    for i in range(x.rank):
        axis = axes[i if order == "F" else x.rank - 1 - i]
        strides[axis] = step
        step *= max(x.sizes[axis], 1)
    return view(like.library.empty(x.shape, as_tuple(x.rank, strides), dtype, x.device), "y")


cdef inline Py_ssize_t step_of(View array, int axis) noexcept:
    return array.steps[axis] if array.sizes[axis] > 1 else 0


cdef list loops_of(View x, View y, View mean, View scale):
    """Each is a size, and the four arrays' strides in bytes. The innermost in y comes first."""
    cdef int axes[MAX_AXES]
    cdef Py_ssize_t[4] steps, inner
    cdef Py_ssize_t size = 1
    cdef list loops = []
    cdef bint continues
    cdef int i, axis, operand
    inner = [0, 0, 0, 0]
    find_memory_order(y.rank, y.sizes, y.steps, axes)
    for i in reversed(range(y.rank)):
        axis = axes[i]
        if y.sizes[axis] == 1:
            continue
        steps = [step_of(x, axis), step_of(y, axis), step_of(mean, axis), step_of(scale, axis)]
        continues = True
        for operand in range(4):
            continues &= steps[operand] == size * inner[operand]
        if not continues:
            if size > 1:
                loops.append((size, inner))
            size, inner = 1, steps
        size *= y.sizes[axis]
    loops.append((size, inner))
    return loops
