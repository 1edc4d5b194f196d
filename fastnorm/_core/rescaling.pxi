# Applies known statistics, reading and writing arrays where they lie: a StridedCall needs no plan.
# It needs nothing from the includer.

from libc.float cimport DBL_MIN
from libc.stdint cimport uintptr_t

from fastnorm._arrays.views cimport HOST, MAX_AXES, Operands, View, as_tuple, view
from fastnorm._call cimport FLOAT64
from fastnorm._core.request cimport find_memory_order
from fastnorm._cpu cimport driver
from fastnorm._elementwise cimport Loop, StridedCall, add_loop, start_loops
from fastnorm._gpu cimport backend as gpu

import numpy

from fastnorm import _codes
from fastnorm._arrays import Arithmetic
from fastnorm._arrays.libraries import NUMPY
from fastnorm._arrays.views import share_elements

cdef object NUMPY_FLOAT64 = numpy.dtype(numpy.float64)


def rescale(x, mean, std, *, bint inverse=False, str order="K", dtype=None, out=None):
    """``(x - mean) / std``, or ``x * std + mean``. The statistics have x's rank."""
    cdef View source = view(x, "x"), target = None, y
    dtype = source.float_type if dtype is None else dtype
    if out is not None:
        target = Operands(source, "x").take_target(out, "out", source.rank, source.sizes, dtype)
    cdef View centre = beside(source, float64_copy(mean, "mean"), "mean")
    cdef View scale = beside(source, scales_of(std, inverse), "std")

    y = target
    if y is None or not y.native or not is_aligned(y):
        y = new_result(source, target or source, dtype, order)
    source = readable(source)
    if target and clobbers(y, source):
        source = copied(source)

    if source.start != source.stop:
        run_strided(source, y, centre, scale, inverse)
    return delivered(y, target, out)


cdef delivered(View y, View target, out):
    """`y` may stand in for the target, which is the view of `out`."""
    if target is None:
        return y.obj
    if y is not target:
        with target.library.activate(target.device):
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


cdef View readable(View x):
    cdef bint is_wide_integer = x.element.dtype > FLOAT64 and x.element.size > 2
    if x.native and (x.device == HOST or (is_aligned(x) and not is_wide_integer)):
        return x
    return copied(x)


cdef View copied(View x):
    return view(Arithmetic(x, "x").filled(x.shape, x.obj, x.float_type), "a copy")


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


cdef run_strided(View x, View y, View mean, View scale, bint inverse):
    cdef StridedCall call
    cdef Loop loop
    cdef int axes[MAX_AXES]
    cdef int i, axis
    call.data = [<char*>x.pointer, <char*>y.pointer, <char*>mean.pointer, <char*>scale.pointer]
    call.x_type = x.element.dtype
    call.x_item, call.y_item = x.element.size, y.element.size
    call.y_type, call.inverse = y.element.dtype, inverse
    start_loops(&call)
    find_memory_order(y.rank, y.sizes, y.steps, axes)
    for i in reversed(range(y.rank)):
        axis = axes[i]
        loop.size = y.sizes[axis]
        loop.step = [step_of(x, axis), step_of(y, axis), step_of(mean, axis), step_of(scale, axis)]
        add_loop(&call, loop)
    if x.device != HOST:
        return gpu.rescale(&call, x)
    with nogil:
        driver.rescale(&call)
