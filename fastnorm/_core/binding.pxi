# Binds Python's arrays to a request: each is used where it lies, or else through a stand-in.
# It needs nothing from the includer.

cimport numpy as cnp
from libc.stdint cimport uintptr_t

from fastnorm._arrays.outputs cimport new_array
from fastnorm._arrays.views cimport HOST, Operands, View, as_tuple, view
from fastnorm._call cimport FLOAT64, Buffer, DType
from fastnorm._core.request cimport (
    FULL, MAX_RANK, Frame, Part, Request, Role, Span, claim, frame_of, has_part, shape_of,
)

from fastnorm import _codes
from fastnorm._arrays.libraries import NUMPY
from fastnorm._arrays.ndarrays import numpy_type
from fastnorm._core import staging

cnp.import_array()

cdef tuple DTYPES = tuple(_codes.DType)
cdef list numpy_types = [None] * len(DTYPES)
cdef double nowhere[2]


cdef inline Buffer buffer_at(uintptr_t address, DType dtype) noexcept:
    """An empty tensor's address is 0, which would read as absent."""
    return Buffer(<void*>(address or <uintptr_t>nowhere), dtype)


cdef bint lies_as(View array, const Frame* frame, DType dtype, bint anywhere) noexcept:
    """A model's parameters are often mapped from a file, so the CPU takes them `anywhere`."""
    cdef Py_ssize_t size = array.element.size
    cdef int i
    if frame.repeats or not array.native or array.element.dtype != dtype:
        return False
    if array.pointer & (size - 1) and not (anywhere and array.device == HOST):
        return False
    for i in range(frame.rank):
        if frame.shape[i] != 1 and array.steps[i] != frame.strides[i] * size:
            return array.start == array.stop
    return True


cdef class Binding(Operands):
    """Binding writes nothing of the caller's, so a check may still fail after it."""

    cdef Request request
    cdef list held  # what must outlive the kernels
    cdef list deliveries

    cdef View input(self, obj, str name, Role role):
        cdef Py_ssize_t shape[MAX_RANK]
        return self.take(obj, name, shape_of(&self.request, role, shape), shape)

    cdef View target(self, obj, str name, Role role, int dtype):
        cdef Py_ssize_t shape[MAX_RANK]
        return self.take_target(obj, name, shape_of(&self.request, role, shape), shape, dtype)

    cdef Buffer read(self, View array, Role role, DType dtype, bint anywhere=False) except *:
        """Bind all that is read before anything that is written."""
        cdef Frame frame
        frame_of(&self.request, role, &frame)
        if not lies_as(array, &frame, dtype, anywhere):
            array = staging.stand_in(self.x, array, self.layout(role, &frame), DTYPES[dtype], True)
        self.held.append(array)
        claim(&self.request, Span(array.start, array.stop, dtype, False, role == FULL))
        return buffer_at(array.pointer, dtype)

    cdef Buffer write(self, View array, Role role, bint updates=False) except *:
        """The kernels read an array that they update."""
        cdef DType dtype = array.element.dtype
        cdef Span span = Span(array.start, array.stop, dtype, True, role == FULL)
        cdef Frame frame
        frame_of(&self.request, role, &frame)
        if lies_as(array, &frame, dtype, updates) and claim(&self.request, span):
            return buffer_at(array.pointer, dtype)
        if frame.repeats:
            dtype = FLOAT64  # The repeats are summed before they are rounded.
        layout = self.layout(role, &frame)
        cdef View staged = staging.stand_in(self.x, array, layout, DTYPES[dtype], updates)
        self.deliveries = self.deliveries or []
        self.deliveries.append((array, layout, staged))
        return buffer_at(staged.pointer, dtype)

    cdef create(self, Role role, DType dtype, Buffer* buffer):
        """A new result. A full-size one has x's memory order."""
        cdef Frame frame
        cdef Py_ssize_t step = 1
        cdef int i, axis
        frame_of(&self.request, role, &frame)
        cdef bint staged = self.request.reordered if role == FULL else frame.repeats
        for i in reversed(range(frame.rank if staged else 0)):
            axis = self.request.memory_order[i] if role == FULL else i
            frame.strides[axis] = step
            step *= max(frame.shape[axis], 1)
        library = self.x.library
        if library is NUMPY:
            if numpy_types[dtype] is None:
                numpy_types[dtype] = numpy_type(dtype)
            result = new_array(frame.rank, frame.shape, frame.strides, numpy_types[dtype])
            buffer[0] = Buffer(cnp.PyArray_DATA(<cnp.ndarray>result), dtype)
        else:
            shape, strides = as_tuple(frame.rank, frame.shape), as_tuple(frame.rank, frame.strides)
            result = library.empty(shape, strides, DTYPES[dtype], self.x.device)
            buffer[0] = buffer_at(library.address(result), dtype)
        if staged:
            buffer[0] = self.write(view(result, "the result"), role)
        return result

    cdef output(self, given, str name, DType dtype, Buffer* buffer):
        """A full-size result: the caller's array, or a new one."""
        if given is None:
            return self.create(FULL, dtype, buffer)
        buffer[0] = self.write(self.target(given, name, FULL, dtype), FULL)
        return given

    cdef layout(self, Role role, const Frame* frame):
        cdef const Part* part
        cdef int axis, i
        own, repeated, strides = [], [], []
        for axis in range(self.request.rank):
            for i in range(self.request.part_count):
                part = &self.request.parts[i]
                if part.axis == axis and frame.steps[i] and part.size != 1:
                    own.append(part.size if has_part(&self.request, role, part) else 1)
                    repeated.append(part.size)
                    strides.append(frame.steps[i])
        return staging.Layout(tuple(own), tuple(repeated), tuple(strides))

    cdef deliver(self):
        """The step after the kernels."""
        cdef View array
        if self.deliveries:
            for delivery in self.deliveries:
                staging.deliver(self.x, *delivery)
        if self.targets:
            for _, array in self.targets:
                if array.library is not NUMPY:
                    array.library.note_write(array.obj)
