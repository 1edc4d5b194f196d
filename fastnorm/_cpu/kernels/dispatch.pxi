# From a pass to its family's walk, and from the walk to the loop that is compiled for its format.
# Each loop is a function of its own, which keeps the compiler's time in bounds.
#
# Needs format_t, and every part that table.pxi includes before it.

from fastnorm._cpu.job cimport (
    ADD, APPLY, CENTRED_SUMS, GRADIENT, GRADIENT_SUMS, PIVOTS, Job, Pass, Piece, Sink, Tile,
    from_index,
)


cdef void run(
    Pass step, const Job* job, const Piece* piece, const Tile* tile, const Sink* sink
) noexcept nogil:
    cdef Walk walk
    cdef Py_ssize_t first = 0 if job.tiling.columns else piece.slot
    start_walk(&walk, step, job, piece, sink)
    if step == ADD:
        walk_residual(&walk, piece)
        return
    round_statistics(piece, tile, &walk.scratch.groups, first)
    if step == GRADIENT:
        round_gradient_means(job, piece, tile, &walk.scratch.groups, first)
    walk_piece(&walk, piece, tile)
    hand_in_weight_sums(&walk)


cdef Py_ssize_t run_rows(
    const Job* job, const Piece* rows, Tile* tile, const Sink* sink
) noexcept nogil:
    cdef Walk summing, writing
    start_walk(&summing, GRADIENT_SUMS if job.call.dy.data else CENTRED_SUMS, job, rows, sink)
    start_walk(&writing, GRADIENT if job.call.dy.data else APPLY, job, rows, sink)
    summing.ahead, writing.ahead = 0, job.block_ahead
    stage_parameters(&writing, 0, rows.stop)
    return run_fused(&summing, &writing, rows, tile)


cdef Py_ssize_t fuse_passes(
    common_t* form, Walk* summing, Walk* writing, const Piece* rows, Tile* tile
) noexcept nogil:
    if writing.step == APPLY and writing.job.centred:
        return forward_rows(form, summing, writing, rows, tile, True)
    if writing.step == APPLY:
        return forward_rows(form, summing, writing, rows, tile, False)
    if writing.job.centred:
        return backward_rows(form, summing, writing, rows, tile, True)
    return backward_rows(form, summing, writing, rows, tile, False)


cdef inline void walk_piece(Walk* walk, const Piece* piece, const Tile* tile) noexcept nogil:
    if walk.job.tiling.columns:
        walk_columns(walk, piece)
    else:
        walk_rows(walk, piece)


cdef inline void loop_rows(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* rows, bint lane_weights,
    bint centred,
) noexcept nogil:
    if pass_t is CentredSums:
        sum_stretches(form, walk, rows, centred)
    elif pass_t is Apply:
        write_stretches(form, walk, rows, lane_weights, centred)
    else:
        sweep_stretches(form, step, walk, rows, lane_weights)


cdef void with_lanes_alike(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* rows
) noexcept nogil:
    loop_rows(form, step, walk, rows, False, True)


cdef void with_own_weights(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* rows
) noexcept nogil:
    loop_rows(form, step, walk, rows, True, True)


cdef void with_no_mean(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* rows
) noexcept nogil:
    loop_rows(form, step, walk, rows, True, False)


cdef void with_own_statistics(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* rows
) noexcept nogil:
    loop_columns(form, step, OWN_STATISTICS, walk, rows)


cdef void with_own_both(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* rows
) noexcept nogil:
    loop_columns(form, step, OWN_BOTH, walk, rows)


cdef inline void run_pass(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* rows
) noexcept nogil:
    cdef bint common = format_t is Real or format_t is Float16 or format_t is BFloat16
    cdef bint weighted = pass_t is not CentredSums
    if walk.lanes == OWN_BOTH:
        with_own_both(form, step, walk, rows)
    elif weighted and walk.lanes == OWN_STATISTICS:
        with_own_statistics(form, step, walk, rows)
    elif common and not walk.job.centred and (
        pass_t is CentredSums or (pass_t is Apply and walk.lanes == OWN_WEIGHTS)
    ):
        with_no_mean(form, step, walk, rows)
    elif weighted and walk.lanes == OWN_WEIGHTS:
        with_own_weights(form, step, walk, rows)
    else:
        with_lanes_alike(form, step, walk, rows)


cdef inline void run_format(format_t* form, const Walk* walk, const Stretches* rows) noexcept nogil:
    """Only the passes that the driver gives to this format are compiled."""
    cdef bint goes_forward = not is_activated(form)
    cdef bint integers = is_integer(form)
    cdef Py_ssize_t row
    if format_t is Gapped or (goes_forward and walk.step == CENTRED_SUMS):
        run_pass(form, <CentredSums*>NULL, walk, rows)
    elif goes_forward and format_t is not Masked and walk.step == PIVOTS:
        guess_pivots(
            form, walk, from_index(walk.job.source, rows.first.at),
            walk.scratch.groups.head + rows.first.slot, rows.count, rows.step.at,
        )
    elif goes_forward and not integers and walk.step == ADD:
        for row in range(rows.count):
            add_residual(form, &walk.job.call, rows.first.at + row * rows.step.at, rows.length)
    elif integers or (goes_forward and walk.step == APPLY):
        run_pass(form, <Apply*>NULL, walk, rows)
    elif walk.step == GRADIENT_SUMS:
        run_pass(form, <GradientSums*>NULL, walk, rows)
    else:
        run_pass(form, <Gradient*>NULL, walk, rows)
