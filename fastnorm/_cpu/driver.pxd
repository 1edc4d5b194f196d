from fastnorm._call cimport Call
from fastnorm._elementwise cimport Calibration, StridedCall
from fastnorm._series cimport SeriesCall

# Each is False, with nothing written, if it could not allocate its scratch.
cdef bint forward(const Call* call) noexcept nogil
cdef bint backward(const Call* call) noexcept nogil
cdef bint requantize(const Call* call, const Calibration* calibration) noexcept nogil
cdef bint run_series(const SeriesCall* call) noexcept nogil

cdef void rescale(const StridedCall* call) noexcept nogil
