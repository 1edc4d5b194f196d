# What the driver and the series kernels share.

from fastnorm._cpu.thresholds cimport SECTION
from fastnorm._series cimport SeriesCall

cdef enum:
    MOST_LANES = 8
    # A thread's scratch is this many vectors, and then five for each section of a window.
    SCRATCH_VECTORS = 10 * SECTION


cdef struct SeriesJob:
    const SeriesCall* call
    double* scratch  # aligned to a cache line
    Py_ssize_t scratch_values  # for each thread
