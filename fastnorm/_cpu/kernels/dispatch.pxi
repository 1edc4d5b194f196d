# From a pass to its family's walk, and from the walk to the kernel that is compiled for its pass
# and lanes. Each kernel is a function of its own, which keeps the compiler's time in bounds.
#
# Needs format_t, and every part that table.pxi includes before it.

from fastnorm._call cimport Call
from fastnorm._cpu.job cimport (
    ADD, APPLY, CENTRED_SUMS, GRADIENT_SUMS, PIVOTS, Job, Pass, Piece, Sink, Tile,
)


cdef void with_lanes_alike(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* stretches
) noexcept nogil:
    visit_stretches(form, step, ALIKE, walk, stretches, False)


cdef void with_own_weights(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* stretches
) noexcept nogil:
    visit_stretches(form, step, OWN_WEIGHTS, walk, stretches, False)


cdef void with_own_statistics(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* stretches
) noexcept nogil:
    if pass_t is GradientSums:
        visit_blocks(form, step, OWN_STATISTICS, walk, stretches)
    else:
        visit_stretches(form, step, OWN_STATISTICS, walk, stretches, False)


cdef void with_own_both(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* stretches
) noexcept nogil:
    if pass_t is CentredSums or pass_t is GradientSums:
        visit_blocks(form, step, OWN_BOTH, walk, stretches)
    else:
        visit_stretches(form, step, OWN_BOTH, walk, stretches, False)


cdef inline Lanes lean_lanes(pass_t* step) noexcept nogil:
    return OWN_BOTH if pass_t is Gradient else OWN_WEIGHTS if pass_t is Apply else ALIKE


cdef inline bint may_be_lean(format_t* form, pass_t* step, const Walk* walk) noexcept nogil:
    """RMS norm has no mean or bias, and channels-last batch norm's last pass no weights to sum.

    Leaving those out changes no bit, and takes a fifth off RMS norm in bfloat16 (Zen 5).
    """
    cdef const Call* call = &walk.job.call
    if not (format_t is Real or format_t is Float16 or format_t is BFloat16):
        return False
    if pass_t is GradientSums or walk.lanes != lean_lanes(step):
        return False
    return not walk.weight_sums if pass_t is Gradient else not (call.centred or call.bias.data)


cdef void with_lean_terms(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* stretches
) noexcept nogil:
    visit_stretches(form, step, lean_lanes(step), walk, stretches, True)


cdef inline void run_pass(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* stretches
) noexcept nogil:
    if may_be_lean(form, step, walk):
        with_lean_terms(form, step, walk, stretches)
    elif walk.lanes == ALIKE:
        with_lanes_alike(form, step, walk, stretches)
    elif walk.lanes == OWN_BOTH or pass_t is CentredSums or format_t is Quantized:
        with_own_both(form, step, walk, stretches)
    elif walk.lanes == OWN_WEIGHTS:
        with_own_weights(form, step, walk, stretches)
    else:
        with_own_statistics(form, step, walk, stretches)


cdef inline void run_format(
    format_t* form, const Walk* walk, const Stretches* stretches
) noexcept nogil:
    """Only the passes that the driver gives to this format are compiled."""
    cdef bint measures = not is_activated(form) and format_t is not Quantized
    cdef bint integers = format_t is Bytes or format_t is Shorts or format_t is Quantized
    if format_t is Gapped or (measures and walk.step == CENTRED_SUMS):
        run_pass(form, <CentredSums*>NULL, walk, stretches)
    elif measures and format_t is not Masked and walk.step == PIVOTS:
        average_picks(form, walk, stretches)
    elif not integers and walk.step == ADD:
        add_residual(form, walk, stretches)
    elif integers or walk.step == APPLY:
        run_pass(form, <Apply*>NULL, walk, stretches)
    elif walk.step == GRADIENT_SUMS:
        run_pass(form, <GradientSums*>NULL, walk, stretches)
    else:
        run_pass(form, <Gradient*>NULL, walk, stretches)


cdef void run(
    Pass step, const Job* job, const Piece* piece, const Tile* tile, const Sink* sink
) noexcept nogil:
    cdef Walk walk
    start_walk(&walk, step, job, piece, sink)
    if step == ADD:
        walk_residual(&walk, piece)
    elif step == PIVOTS:
        walk_picks(&walk, piece)
    elif job.tiling.columns:
        walk_columns(&walk, piece, tile)
    else:
        walk_rows(&walk, piece, tile)
