# Shares the items of a SeriesCall among threads.
# From the includer: `series_kernel`, which runs a range of them.

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc

from fastnorm._cpu.job cimport LINE
from fastnorm._cpu.series_job cimport MOST_LANES, SCRATCH_VECTORS, SeriesJob
from fastnorm._cpu.threads cimport parallel_for, threads_for
from fastnorm._series cimport SeriesCall


cdef bint run_series(const SeriesCall* call) noexcept nogil:
    cdef Py_ssize_t series = call.items // call.levels[call.stretch_level].size
    cdef int threads = threads_for(series * call.length, call.items)
    cdef size_t each = SCRATCH_VECTORS * MOST_LANES * sizeof(double)
    cdef char* memory = <char*>malloc(threads * each + LINE)
    if memory == NULL:
        return False
    cdef SeriesJob job = SeriesJob(call, <double*>(memory + -<uintptr_t>memory % LINE))
    parallel_for(series_kernel, &job, call.items, threads)
    free(memory)
    return True
