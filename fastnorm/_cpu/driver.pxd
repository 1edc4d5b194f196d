from fastnorm._call cimport Call

# Each is False, with nothing written, if it could not allocate its scratch.
cdef bint forward(const Call* call) noexcept nogil
cdef bint backward(const Call* call) noexcept nogil
# Reads x, weight (the scale) and bias (the shift), and writes y.
cdef bint requantize(const Call* call) noexcept nogil
