# One build of the kernels, handed to the driver as a capsule. Each part uses only those above it.
#
# Needs tags.pxi, the fused type format_t, and `run_kernel`, which calls `run_format` with a tag.

from cpython.pycapsule cimport PyCapsule_New

from fastnorm._cpu.job cimport Kernels
from fastnorm._cpu.kernels.simd cimport finish_streaming

include "storage.pxi"
include "activations.pxi"
include "scratch.pxi"
include "walk.pxi"
include "streaming.pxi"
include "visit.pxi"
include "stretches.pxi"
include "blocks.pxi"
include "rows.pxi"
include "columns.pxi"
include "residual.pxi"
include "pivots.pxi"
include "dispatch.pxi"
include "moments.pxi"

cdef Kernels kernels
kernels.run = run
kernels.measure = measure
kernels.invert = invert
kernels.mark_extremes = mark_extremes
kernels.convert = convert
kernels.finish_streaming = finish_streaming
table = PyCapsule_New(&kernels, NULL, NULL)
