"""The one reader of arrays. Every argument of every call passes its checks."""

cimport cython
cimport numpy as cnp

from fastnorm._arrays.outputs cimport new_array
from fastnorm._call cimport FLOAT64, DType, item_size

from types import SimpleNamespace

import numpy

from fastnorm import _codes
from fastnorm._arrays.base import type_name
from fastnorm._arrays.libraries import LIBRARIES, adopt, library_of, refuse_extras
from fastnorm._arrays.ndarrays import CuPy, numpy_type

cnp.import_array()

cdef object NUMPY = LIBRARIES[numpy.ndarray]
cdef tuple CODES = tuple(_codes.DType)
cdef list numpy_elements = [None] * 512  # by NumPy's number for the type
cdef list numpy_types = [None] * len(CODES)


@cython.final
cdef class Element:
    """A type of element that fastnorm accepts."""

    def __init__(self, spelling, bits):
        self.spelling, self.size, self.dtype = spelling, bits // 8, _codes.DType[spelling.upper()]
        widened = _codes.DType[f"FLOAT{32 if bits <= 16 else 64}"]
        self.float_type = self.dtype if "float" in spelling else widened


cdef dict ELEMENTS = {
    spelling: Element(spelling, bits)
    for spelling, bits in [
        ("bool", 8), ("bfloat16", 16), ("float16", 16), ("float32", 32), ("float64", 64),
        *[(f"{sign}int{bits}", bits) for sign in ("", "u") for bits in (8, 16, 32, 64)],
    ]
}


cdef Element element_called(str spelling, str name):
    if spelling in ELEMENTS:
        return ELEMENTS[spelling]
    if spelling.startswith("complex"):
        raise TypeError(f"{name} is {spelling}, but must be real: complex norms are not supported")
    raise TypeError(
        f"{name} is {spelling}, but must be float16, bfloat16, float32, float64, integer or bool"
    )


cdef tuple as_tuple(int count, const Py_ssize_t* values):
    return tuple([values[i] for i in range(count)])


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class View:
    """An array's address, type, shape and strides."""

    @property
    def shape(self):
        return as_tuple(self.rank, self.sizes)

    @property
    def strides(self):
        return as_tuple(self.rank, self.steps)

    @property
    def spelling(self):
        return self.element.spelling

    @property
    def itemsize(self):
        return self.element.size

    @property
    def dtype(self):
        return CODES[self.element.dtype]

    @property
    def float_type(self):
        return CODES[self.element.float_type]

    cdef bint has_shape(self, int rank, const Py_ssize_t* shape) noexcept:
        cdef int i
        for i in range(min(rank, self.rank)):
            if self.sizes[i] != shape[i]:
                return False
        return rank == self.rank

    cdef bint has_strides(self, const Py_ssize_t* strides) noexcept:
        """Whether it lies as these strides, in elements, say."""
        cdef int i
        for i in range(self.rank):
            if self.sizes[i] != 1 and self.steps[i] != strides[i] * self.element.size:
                return self.start == self.stop
        return True


cdef void find_extent(View array) noexcept:
    cdef Py_ssize_t reach
    cdef int i
    array.start, array.stop = array.pointer, array.pointer + array.element.size
    for i in range(array.rank):
        if array.sizes[i] == 0:
            array.start = array.stop = 0
            return
        reach = (array.sizes[i] - 1) * array.steps[i]
        array.start += min(reach, 0)
        array.stop += max(reach, 0)


cdef Element element_of(cnp.dtype dtype, str name):
    cdef int number = dtype.type_num
    cdef bint is_listed = 0 <= number < len(numpy_elements)
    element = numpy_elements[number] if is_listed else None
    if element is None:
        element = element_called((<object>dtype).name, name)
        if is_listed:
            numpy_elements[number] = element
    return <Element>element


cdef cnp.dtype numpy_type_of(DType dtype):
    if numpy_types[dtype] is None:
        numpy_types[dtype] = numpy_type(dtype)
    return <cnp.dtype>numpy_types[dtype]


cdef int read_ndarray(View array, cnp.ndarray obj, str name) except -1:
    cdef int i
    element = element_of(<cnp.dtype>cnp.PyArray_DESCR(obj), name)
    array.obj, array.library, array.element = obj, NUMPY, element
    array.pointer, array.device = <uintptr_t>cnp.PyArray_DATA(obj), HOST
    array.native = cnp.PyArray_ISNOTSWAPPED(obj)
    array.writable = cnp.PyArray_ISWRITEABLE(obj)
    array.rank = cnp.PyArray_NDIM(obj)
    for i in range(array.rank):
        array.sizes[i], array.steps[i] = cnp.PyArray_DIM(obj, i), cnp.PyArray_STRIDE(obj, i)
    find_extent(array)
    return 0


cdef int read_description(View array, str name) except -1:
    spelling, shape, strides, array.pointer, array.device, plain = (
        array.library.describe(array.obj, name)
    )
    if len(shape) > MAX_AXES:
        raise ValueError(f"{name} has {len(shape)} axes, but may have at most {<int>MAX_AXES}")
    array.element = element_called(spelling, name)
    array.native, array.rank = plain, len(shape)
    for i in range(array.rank):
        array.sizes[i], array.steps[i] = shape[i], strides[i]
    find_extent(array)
    return 0


include "tensors.pxi"
include "cupy.pxi"


cdef View read(obj, str name, View x=None):
    if type(obj) is View:
        return <View>obj
    cdef View array = View.__new__(View)
    if isinstance(obj, cnp.ndarray):
        if type(obj) is not cnp.ndarray:
            refuse_extras(obj, name)
            obj = cnp.ndarray.view(obj, cnp.ndarray)
        read_ndarray(array, <cnp.ndarray>obj, name)
        return array
    array.obj, array.writable = obj, True
    array.library = (
        TORCH if is_plain_tensor(obj) else CUPY if type(obj) is cupy_array else library_of(obj)
    )
    if array.library is None:
        if x is None or x.device == HOST:
            return read(adopt(obj, name, view), name)
        with x.library.activate(x.device):  # The producer must wait on the call's stream.
            return read(adopt(obj, name, view), name)
    if array.library is not TORCH and isinstance(array.library, CuPy):
        read_cupy_array(array, name)
    else:
        read_tensor(array, name)
    return array


cpdef View view(obj, str name):
    """Read an argument. `name` is for errors."""
    cdef View array = read(obj, name)
    if array.library is not NUMPY and array is not obj:
        refuse_tracers(array, name)
    return array


cdef allocate(
    View x, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, DType dtype,
    uintptr_t* address,
):
    if x.library is NUMPY:
        result = new_array(rank, shape, strides, numpy_type_of(dtype))
        address[0] = <uintptr_t>cnp.PyArray_DATA(<cnp.ndarray>result)
        return result
    if x.library is CUPY and current_device() == x.device:
        result = new_cupy_array(rank, shape, strides, dtype)
    elif is_model_for(x, rank, shape, strides, dtype):
        result = empty_like(x.obj)
    else:
        sizes, steps = as_tuple(rank, shape), as_tuple(rank, strides)
        result = x.library.empty(sizes, steps, CODES[dtype], x.device)
    address[0] = address_of(result) if is_plain_tensor(result) else 0
    if not address[0]:
        address[0] = x.library.address(result)
    return result


cdef str place_of(View array):
    return "the CPU" if array.device == HOST else f"GPU {array.device}"


cdef bint overlaps_itself(View array) noexcept:
    """Whether some axis steps by less than what the axes inside it span."""
    cdef Py_ssize_t span, step, other
    cdef int i, j
    for i in range(array.rank):
        span, step = array.element.size, abs(array.steps[i])
        for j in range(array.rank):
            other = abs(array.steps[j])
            if other < step or (other == step and j < i):
                span += other * (array.sizes[j] - 1)
        if array.sizes[i] > 1 and step < span and array.start != array.stop:
            return True
    return False


cpdef bint share_elements(View a, View b) except -1:
    """Exact, so that two columns of one matrix count as apart."""
    return a.start < b.stop and b.start < a.stop and numpy.shares_memory(addresses(a), addresses(b))


cdef addresses(View array):
    """A NumPy array over the same addresses, on any device. It is never read."""
    interface = dict(
        version=3, data=(array.pointer, True), shape=array.shape, strides=array.strides,
        typestr=f"|V{array.itemsize}",
    )
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


@cython.no_gc
cdef class Operands:
    """The arrays of one call. `x` decides the device, and the library of the results."""

    def __init__(self, x, str name):
        self.x = view(x, name)

    cdef View take(self, obj, str name, int rank, const Py_ssize_t* shape):
        """An input on x's device, and of this shape unless it is NULL."""
        cdef View array = read(obj, name, self.x)
        if array.library is not self.x.library:
            refuse_tracers(array, name)
        if array.device != self.x.device:
            raise ValueError(
                f"{name} is on {place_of(array)}, but must be on {place_of(self.x)} "
                "with the other arrays"
            )
        if shape and not array.has_shape(rank, shape):
            wanted = as_tuple(rank, shape)
            raise ValueError(f"{name} has shape {array.shape}, but must have shape {wanted}")
        return array

    cdef View take_target(self, obj, str name, int rank, const Py_ssize_t* shape, int dtype):
        """An array to be written, of this type, or of any float type if that is negative."""
        cdef View other
        if not (type(obj) in (cnp.ndarray, View) or is_plain_tensor(obj) or library_of(obj)):
            raise TypeError(
                f"{name} is a {type(obj).__name__}, but is written in place, "
                "so it must be a NumPy, CuPy or torch array"
            )
        cdef View array = self.take(obj, name, rank, shape)
        cdef int own = array.element.dtype
        if not (own <= <int>FLOAT64 if dtype < 0 else own == dtype):
            wanted = "a float type" if dtype < 0 else type_name(CODES[dtype])
            raise TypeError(f"{name} is {array.spelling}, but must be {wanted}")
        if not array.writable:
            raise ValueError(f"{name} is read-only, but must be writable")
        if overlaps_itself(array):
            raise ValueError(f"{name} has elements that share memory, so it cannot be written")
        self.targets = self.targets or []
        for other_name, other in self.targets:
            if share_elements(array, other):
                raise ValueError(f"{name} shares memory with {other_name}, but both are written")
        self.targets.append((name, array))
        return array

    def accept(self, obj, str name, *shapes):
        """An input on x's device, with one of these shapes if there are any."""
        cdef View array = self.take(obj, name, 0, NULL)
        if shapes and array.shape not in shapes:
            wanted = " or ".join(map(str, shapes))
            raise ValueError(f"{name} has shape {array.shape}, but must have shape {wanted}")
        return array

    def accept_target(self, obj, str name, shape, dtype=None):
        cdef View array = self.take_target(obj, name, 0, NULL, -1 if dtype is None else dtype)
        return self.accept(array, name, shape)
