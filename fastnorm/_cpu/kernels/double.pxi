"""The kernels in float64 arithmetic, for float64 and for the extreme groups of other types.

This file is a whole module, built once for each instruction set.
"""

from fastnorm._cpu.job cimport ALL_REAL, GAPPED

include "tags.pxi"

ctypedef fused format_t:
    Real
    Gapped
    Mixed

include "table.pxi"
include "merging.pxi"

kernels.add_arrays = add_arrays
kernels.merge_moments = merge_moments
kernels.blend = blend


cdef void run_kernel(const Walk* walk, const Stretches* stretches) noexcept nogil:
    if walk.form == ALL_REAL:
        run_format(<Real*>NULL, walk, stretches)
    elif walk.form == GAPPED:
        run_format(<Gapped*>NULL, walk, stretches)
    else:
        run_format(<Mixed*>NULL, walk, stretches)
