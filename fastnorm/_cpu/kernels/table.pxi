# One build of the kernels, handed to the driver as a capsule.
#
# Needs tags.pxi, the fused types format_t and common_t, and `run_kernel` and `run_fused`, which
# turn a format into its tag.

from cpython.pycapsule cimport PyCapsule_New

from fastnorm._cpu.job cimport Kernels
from fastnorm._cpu.kernels.simd cimport finish_streaming

include "storage.pxi"
include "activations.pxi"
include "scratch.pxi"
include "formulas.pxi"
include "walk.pxi"
include "flow.pxi"
include "streaming.pxi"
include "rows_walk.pxi"
include "rows.pxi"
include "rows_backward.pxi"
include "rows_passes.pxi"
include "columns.pxi"
include "columns_walk.pxi"
include "pivots.pxi"
include "statistics.pxi"
include "dispatch.pxi"

cdef Kernels kernels
kernels.run_rows = run_rows
kernels.run = run
kernels.measure = measure
kernels.invert = invert
kernels.mark_extremes = mark_extremes
kernels.convert = convert
kernels.finish_streaming = finish_streaming
table = PyCapsule_New(&kernels, NULL, NULL)
