# Works out each channel's scale and shift, and shares the values among threads.
# From the includer: memory.pxi and `requantizing_kernels`.

from libc.stdint cimport uint8_t

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, SAMPLE, UINT8, Call
from fastnorm._cpu.requantizing cimport Requantizing
from fastnorm._cpu.threads cimport parallel_for, threads_for
from fastnorm._cpu.thresholds cimport FOLDED_BELOW
from fastnorm._elementwise cimport Calibration

cdef enum:
    WHOLE_VECTORS = 16  # so many of any length are whole vectors


cdef void fold_factors(Requantizing* r) noexcept nogil:
    """Short rows would leave most lanes idle, so several become one, with factors for each."""
    cdef Py_ssize_t at, row = r.channels * r.run
    for at in reversed(range(row)):
        r.scale[at], r.shift[at] = r.scale[at // r.run], r.shift[at // r.run]
    for at in range(row, row * WHOLE_VECTORS):
        r.scale[at], r.shift[at] = r.scale[at - row], r.shift[at - row]
    r.channels, r.run = row * WHOLE_VECTORS, 1


cdef void requantize_share(
    void* context, Py_ssize_t start, Py_ssize_t stop, int thread
) noexcept nogil:
    requantizing_kernels.run(<const Requantizing*>context, start, stop)


cdef bint requantize(const Call* call, const Calibration* calibration) noexcept nogil:
    cdef const Py_ssize_t* size = &call.loops.size[0]
    cdef Py_ssize_t run = size[<int>CHANNEL] * size[<int>RUN], channels = calibration.channels
    cdef Py_ssize_t values = size[<int>ROW] * channels * run
    if values == 0:
        return True
    if size[<int>GROUP] == 1:  # The channels are the samples, so each holds its rows.
        run = values // size[<int>SAMPLE]
    cdef Py_ssize_t factors = max(channels, WHOLE_VECTORS * FOLDED_BELOW)
    cdef float* memory = <float*>borrow(2 * factors * sizeof(float))
    if memory == NULL:
        return False
    cdef Requantizing r = Requantizing(
        <const uint8_t*>call.x.data, <uint8_t*>call.y.data, call.x.dtype == UINT8, memory,
        memory + factors, channels, run,
    )
    requantizing_kernels.calibrate(calibration, r.scale, r.shift)
    if channels * run < FOLDED_BELOW:
        fold_factors(&r)
    parallel_for(requantize_share, &r, values, threads_for(values, values))
    give_back(memory, 2 * factors * sizeof(float))
    return True
