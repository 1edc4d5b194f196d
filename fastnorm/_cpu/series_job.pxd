# What the driver and the series kernels share.

from fastnorm._cpu.thresholds cimport LONG_WINDOW
from fastnorm._series cimport SeriesCall

cdef enum:
    MOST_LANES = 8
    SCRATCH_VECTORS = 8 * (LONG_WINDOW + MOST_LANES)  # for each thread


cdef struct SeriesJob:
    const SeriesCall* call
    double* scratch  # aligned to a cache line
