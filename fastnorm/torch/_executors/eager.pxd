cimport cython


@cython.final
@cython.no_gc
cdef class EagerCall:
    cdef object spec, mask, running
    cdef object x, weight, bias  # the tensors, or their views if the caller has read them
    cdef object stats, moments  # what forward found

    cdef compute(self, residual, bint return_stats)
    cdef run(self, x, weight, bias, residual, bint records)


cpdef bint is_unwatched() except -1
