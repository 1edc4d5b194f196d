from fastnorm._arrays.views cimport View
from fastnorm._call cimport Call
from fastnorm._elementwise cimport Calibration, StridedCall
from fastnorm._series cimport SeriesCall

# Each queues its kernels on x's device, in the current stream of x's library.
cdef int forward(const Call* call, View x) except -1
cdef int backward(const Call* call, View x) except -1
cdef int requantize(const Call* call, const Calibration* calibration, View x) except -1
cdef int rescale(const StridedCall* strided, View x) except -1
cdef int run_series(const SeriesCall* given, View x) except -1
