"""The kernels in float32 arithmetic, for float32 and everything narrower."""

from fastnorm._cpu.job cimport (
    ACTIVATED, ALL_BFLOAT16, ALL_FLOAT16, ALL_REAL, APPLY, CENTRED_SUMS, GAPPED, INTEGER, MASKED,
    QUANTIZED, Format, Job, Pass, Piece, Sink, Tile,
)

include "tags.pxi"

ctypedef fused format_t:
    Float16
    BFloat16
    Real
    Masked
    Activated
    Gapped
    Integer
    Quantized
    Mixed

include "table.pxi"


cdef void run(
    Pass step, const Job* job, const Piece* piece, const Tile* tile, const Sink* sink
) noexcept nogil:
    cdef Format form = job.source_format if step == CENTRED_SUMS else job.format
    if form == ALL_REAL:
        run_as(<Real*>NULL, step, job, piece, tile, sink)
    elif form == ALL_FLOAT16:
        run_as(<Float16*>NULL, step, job, piece, tile, sink)
    elif form == ALL_BFLOAT16:
        run_as(<BFloat16*>NULL, step, job, piece, tile, sink)
    elif form == MASKED:
        run_as(<Masked*>NULL, step, job, piece, tile, sink)
    elif form == ACTIVATED:
        run_as(<Activated*>NULL, step, job, piece, tile, sink)
    elif form == GAPPED:
        walk(<Gapped*>NULL, <CentredSums*>NULL, job, piece, tile, sink)
    elif form == INTEGER and step == CENTRED_SUMS:
        walk(<Integer*>NULL, <CentredSums*>NULL, job, piece, tile, sink)
    elif form == INTEGER and step == APPLY:
        walk(<Integer*>NULL, <Apply*>NULL, job, piece, tile, sink)
    elif form == QUANTIZED:
        walk(<Quantized*>NULL, <Apply*>NULL, job, piece, tile, sink)
    else:
        run_as(<Mixed*>NULL, step, job, piece, tile, sink)
