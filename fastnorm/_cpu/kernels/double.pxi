"""The kernels in float64 arithmetic, for float64 and for the extreme groups of other types."""

from fastnorm._cpu.job cimport (
    ALL_REAL, CENTRED_SUMS, GAPPED, Format, Job, Pass, Piece, Sink, Tile,
)

include "tags.pxi"

ctypedef fused format_t:
    Real
    Gapped
    Mixed

include "table.pxi"


cdef void run(
    Pass step, const Job* job, const Piece* piece, const Tile* tile, const Sink* sink
) noexcept nogil:
    cdef Format form = job.source_format if step == CENTRED_SUMS else job.format
    if form == ALL_REAL and not job.single:
        run_as(<Real*>NULL, step, job, piece, tile, sink)
    elif form == GAPPED and not job.single:
        walk(<Gapped*>NULL, <CentredSums*>NULL, job, piece, tile, sink)
    else:
        run_as(<Mixed*>NULL, step, job, piece, tile, sink)
