"""The kernels for groups, weights and windows. _series.pxd gives their contract.

This file is a whole module, built once for each instruction set. Each lane of a vector takes an
item of its own, so that every sum runs in the order of the positions, whatever the layout.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t, uintptr_t

from fastnorm._cpu.kernels.simd cimport (
    at_least, at_most, choose, first_lanes, flags, lane_sum, less, magnitude, multiply_add,
    numbers_among, only, prefetch, splat, square_root, trace_of, with_bits_of,
)
from fastnorm._cpu.series_job cimport MOST_LANES, SCRATCH_VECTORS, SeriesJob
from fastnorm._series cimport (
    ARRAYS, MOST_LEVELS, REMAINDERS, RESULTS, TABLE, VALID, VALUES, WEIGHTS, WINDOWS, Level,
    SeriesCall, Stretch,
)

# Values beyond 2^±400 are scaled by 2^∓600. Any variance then fits, down to that of two neighbours.
cdef double HUGE_VALUE = 2.0**400, TINY_VALUE = 2.0**-400, STEP = 2.0**600

include "elements.pxi"
include "series_lanes.pxi"
include "series_groups.pxi"
include "series_windows.pxi"


cdef inline void move_by(uintptr_t* at, const Level* level, Py_ssize_t turns) noexcept nogil:
    cdef int array
    for array in range(ARRAYS):
        at[array] += turns * level.step[array]


cdef void run_items(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const SeriesJob* job = <const SeriesJob*>context
    cdef const SeriesCall* call = job.call
    cdef real* scratch = job.scratch + thread * SCRATCH_VECTORS * MOST_LANES
    cdef Py_ssize_t index[MOST_LEVELS]
    cdef uintptr_t at[6]
    cdef Py_ssize_t rest = start, item
    cdef int level
    cdef Lanes lanes

    lanes.call, lanes.count = call, 0
    memcpy(at, call.data, sizeof(at))
    for level in range(call.rank):
        rest, index[level] = rest // call.levels[level].size, rest % call.levels[level].size
        move_by(at, &call.levels[level], index[level])

    for item in range(start, stop):
        add_lane(&lanes, at, call.stretches + index[call.stretch_level])
        if lanes.count == LANES or item + 1 == stop:
            if call.does == WINDOWS:
                run_windows(&lanes, scratch)
            else:
                run_groups(&lanes, scratch)
            lanes.count = 0
        for level in range(call.rank):
            if index[level] + 1 < call.levels[level].size:
                index[level] += 1
                move_by(at, &call.levels[level], 1)
                break
            move_by(at, &call.levels[level], -index[level])
            index[level] = 0


table = PyCapsule_New(<void*>run_items, NULL, NULL)
