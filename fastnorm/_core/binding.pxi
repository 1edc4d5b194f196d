# Binds Python's arrays to a request: each is used where it lies, or else through a stand-in.
# It needs nothing from the includer.

cimport cython
from libc.stdint cimport uintptr_t

from fastnorm._arrays.views cimport HOST, Operands, View, allocate, view
from fastnorm._call cimport FLOAT64, Buffer, DType
from fastnorm._core.request cimport (
    FULL, MAX_RANK, Frame, Part, Request, Role, Span, claim, frame_of, has_part, shape_of,
)

from fastnorm import _codes
from fastnorm._containers.fields import operand_in_order
from fastnorm._core import staging

cdef tuple DTYPES = tuple(_codes.DType)
cdef double nowhere[2]


cdef inline Buffer buffer_at(uintptr_t address, DType dtype) noexcept:
    """An empty tensor's address is 0, which would read as absent."""
    return Buffer(<void*>(address or <uintptr_t>nowhere), dtype)


cdef bint lies_as(View array, const Frame* frame, DType dtype, bint anywhere) noexcept:
    """A model's parameters are often mapped from a file, so the CPU takes them `anywhere`."""
    cdef bint aligned = array.pointer & (array.element.size - 1) == 0
    return (
        not frame.repeats and array.native and array.element.dtype == dtype
        and (aligned or (anywhere and array.device == HOST)) and array.has_strides(frame.strides)
    )


@cython.no_gc
cdef class Binding(Operands):
    """Binding writes nothing of the caller's, so a check may still fail after it."""

    cdef Request request
    cdef object held  # what must outlive the kernels, as nested pairs
    cdef list deliveries
    cdef object container  # x as it was given, if that was no array

    cdef in_order_of_x(self, obj, str name, Role role):
        cdef int axis
        if self.container is None:
            return obj
        kept = [self.request.axes[<int>role] >> axis & 1 for axis in range(self.x.rank)]
        return operand_in_order(self.container, obj, name, kept)

    cdef View input(self, obj, str name, Role role):
        cdef Py_ssize_t shape[MAX_RANK]
        obj = self.in_order_of_x(obj, name, role)
        cdef View array = self.take(obj, name, shape_of(&self.request, role, shape), shape)
        self.held = array, self.held
        return array

    cdef View target(self, obj, str name, Role role, int dtype):
        cdef Py_ssize_t shape[MAX_RANK]
        return self.take_target(obj, name, shape_of(&self.request, role, shape), shape, dtype)

    cdef Buffer read(self, View array, Role role, DType dtype, bint anywhere=False) except *:
        """Bind all that is read before anything that is written."""
        cdef Frame frame
        frame_of(&self.request, role, &frame)
        if not lies_as(array, &frame, dtype, anywhere):
            array = staging.stand_in(self.x, array, self.layout(role, &frame), DTYPES[dtype], True)
            self.held = array, self.held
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

    cdef create(self, Role role, DType dtype, Buffer* buffer, View like=None):
        """A new result, of x's library or else `like`'s. A full-size one has x's memory order."""
        cdef Frame frame
        cdef Py_ssize_t step = 1
        cdef uintptr_t address
        cdef int i, axis
        frame_of(&self.request, role, &frame)
        cdef bint staged = self.request.reordered if role == FULL else frame.repeats
        for i in reversed(range(frame.rank if staged else 0)):
            axis = self.request.memory_order[i] if role == FULL else i
            frame.strides[axis] = step
            step *= max(frame.shape[axis], 1)
        like = self.x if like is None else like
        result = allocate(like, frame.rank, frame.shape, frame.strides, dtype, &address)
        buffer[0] = buffer_at(address, dtype)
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
                array.library.note_write(array.obj)
