"""The kernels in float64 arithmetic, for float64 and for the extreme groups of other types.

This file is a whole module, built once for each instruction set.
"""

from fastnorm._cpu.job cimport ALL_REAL, GAPPED, INTS

include "tags.pxi"

ctypedef fused format_t:
    Real
    Gapped
    Ints
    Mixed

ctypedef fused common_t:
    Real

include "table.pxi"
include "merging.pxi"

kernels.add_arrays = add_arrays
kernels.merge_moments = merge_moments
kernels.blend = blend


cdef Py_ssize_t run_fused(
    Walk* summing, Walk* writing, const Piece* rows, Tile* tile
) noexcept nogil:
    return fuse_passes(<Real*>NULL, summing, writing, rows, tile)


cdef void run_kernel(const Walk* walk, const Stretches* stretches) noexcept nogil:
    if walk.form == ALL_REAL:
        run_format(<Real*>NULL, walk, stretches)
    elif walk.form == GAPPED:
        run_format(<Gapped*>NULL, walk, stretches)
    elif walk.form == INTS:
        run_format(<Ints*>NULL, walk, stretches)
    else:
        run_format(<Mixed*>NULL, walk, stretches)
