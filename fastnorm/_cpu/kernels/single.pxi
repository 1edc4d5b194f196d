"""The kernels in float32 arithmetic, for float32 and everything narrower.

This file is a whole module, built once for each instruction set.
"""

from fastnorm._cpu.job cimport (
    ACTIVATED_BFLOAT16, ACTIVATED_FLOAT16, ACTIVATED_REAL, ALL_BFLOAT16, ALL_FLOAT16, ALL_REAL,
    BYTES, GAPPED, MASKED, SHORTS,
)

include "tags.pxi"

ctypedef fused format_t:
    Float16
    BFloat16
    Real
    ActivatedFloat16
    ActivatedBFloat16
    ActivatedReal
    Masked
    Gapped
    Bytes
    Shorts
    Mixed

ctypedef fused common_t:
    Float16
    BFloat16
    Real

include "table.pxi"


cdef Py_ssize_t run_fused(
    Walk* summing, Walk* writing, const Piece* rows, Tile* tile
) noexcept nogil:
    if writing.form == ALL_REAL:
        return fuse_passes(<Real*>NULL, summing, writing, rows, tile)
    if writing.form == ALL_FLOAT16:
        return fuse_passes(<Float16*>NULL, summing, writing, rows, tile)
    return fuse_passes(<BFloat16*>NULL, summing, writing, rows, tile)


cdef void run_kernel(const Walk* walk, const Stretches* stretches) noexcept nogil:
    if walk.form == ALL_REAL:
        run_format(<Real*>NULL, walk, stretches)
    elif walk.form == ALL_FLOAT16:
        run_format(<Float16*>NULL, walk, stretches)
    elif walk.form == ALL_BFLOAT16:
        run_format(<BFloat16*>NULL, walk, stretches)
    elif walk.form == ACTIVATED_REAL:
        run_format(<ActivatedReal*>NULL, walk, stretches)
    elif walk.form == ACTIVATED_FLOAT16:
        run_format(<ActivatedFloat16*>NULL, walk, stretches)
    elif walk.form == ACTIVATED_BFLOAT16:
        run_format(<ActivatedBFloat16*>NULL, walk, stretches)
    elif walk.form == MASKED:
        run_format(<Masked*>NULL, walk, stretches)
    elif walk.form == GAPPED:
        run_format(<Gapped*>NULL, walk, stretches)
    elif walk.form == BYTES:
        run_format(<Bytes*>NULL, walk, stretches)
    elif walk.form == SHORTS:
        run_format(<Shorts*>NULL, walk, stretches)
    else:
        run_format(<Mixed*>NULL, walk, stretches)
