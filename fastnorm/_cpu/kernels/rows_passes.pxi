# The loops of rows.pxi and rows_backward.pxi, for one pass over stretches of any spacing.

from fastnorm._cpu.job cimport Pair
from fastnorm._cpu.kernels.simd cimport LANES
from fastnorm._cpu.thresholds cimport SHORT_ROW


cdef inline Hand hand_for(const Stretches* rows, bint lane_weights) noexcept nogil:
    cdef Hand hand
    hand.length, hand.stride = rows.length, rows.step.at
    hand.lane_weights, hand.mask = lane_weights, Mask(ANY_MASK, 0)
    return hand


cdef inline bint may_share_rounds(
    format_t* form, const Flow* flow, const Walk* walk, const Stretches* rows, const Hand* hand,
    int vectors,
) noexcept nogil:
    return (
        is_light(form) and format_t is not Masked and may_interleave(form, flow, vectors)
        and not hand.lane_weights
        and not (walk.ahead and rows.step.at != rows.length)  # The prefetches go straight on.
    )


cdef inline void take_rows(
    pass_t* step, const Flow* flow, const Walk* walk, const Stretches* rows, Place* place,
    Hand* hand, int count,
) noexcept nogil:
    """`place` moves on past them."""
    cdef Coefficients* c
    cdef int k
    hand.mask = mask_at(&flow.terms, walk, place)
    if hand.lane_weights:
        hand.weight = values_at(&walk.weight, place) + rows.column
        hand.bias = values_at(&walk.bias, place) + rows.column
    for k in range(count):
        c = &hand.c[k]
        take_statistics(step, c, &walk.scratch.groups, place.slot)
        if pass_t is not CentredSums and not hand.lane_weights:
            c.weight, c.bias = splat_at(&walk.weight, place), splat_at(&walk.bias, place)
            if pass_t is Apply:
                fold_weight(c)
        advance(place, &rows.step, 1)


cdef inline void sum_some(
    format_t* form, Flow* flow, const Walk* walk, const Stretches* rows, Place* place, Hand* hand,
    int count, bint bursts,
) noexcept nogil:
    cdef CentredSums* step = NULL
    cdef Pair* totals = walk.group_sums + place.slot
    cdef double* counted = walk.counts + place.slot
    cdef Py_ssize_t i = 0, gap = rows.step.slot
    cdef Sums[4] sums
    take_rows(step, flow, walk, rows, place, hand, count)
    while i < hand.length:
        i = sum_chain(form, flow, hand, sums, count, bursts, i)
        add_totals(step, flow, totals, counted, gap, sums, min(count, 2))
        if count == 4:
            add_totals(step, flow, totals + 2 * gap, counted + 2 * gap, gap, sums + 2, 2)
    move_flow(form, flow, count * hand.stride)


cdef inline void sum_stretches(
    format_t* form, const Walk* walk, const Stretches* given, bint centred
) noexcept nogil:
    cdef Stretches rows = given[0]
    cdef Flow flow = start_flow(form, <CentredSums*>NULL, walk, False)
    cdef Hand hand = hand_for(&rows, False)
    cdef Place place = rows.first
    cdef bint chained = rows.length <= CHAIN * LANES or (
        walk.job.tiling.whole_rows and not flow.terms.masked
    )
    flow.terms.centred = centred
    move_flow(form, &flow, place.at)
    while rows.count >= 4 and chained and is_light(form) and format_t is not Masked:
        sum_some(form, &flow, walk, &rows, &place, &hand, 4, False)
        rows.count -= 4
    while rows.count:
        sum_some(form, &flow, walk, &rows, &place, &hand, 1, is_light(form) and not chained)
        rows.count -= 1


cdef inline void write_stretches(
    format_t* form, const Walk* walk, const Stretches* given, bint lane_weights, bint centred
) noexcept nogil:
    cdef Apply* step = NULL
    cdef Stretches rows = given[0]
    cdef Flow flow = start_flow(form, step, walk, rows.stream)
    cdef Hand hand = hand_for(&rows, lane_weights)
    cdef Place place = rows.first
    cdef int together = rows_together()
    flow.terms.centred = centred
    move_flow(form, &flow, place.at)
    if rows.length <= SHORT_ROW and may_share_rounds(form, &flow, walk, &rows, &hand, 1):
        while rows.count >= together:
            take_rows(step, &flow, walk, &rows, &place, &hand, together)
            write_rows(form, &flow, &hand, together)
            rows.count -= together
    while rows.count:
        take_rows(step, &flow, walk, &rows, &place, &hand, 1)
        write_rows(form, &flow, &hand, 1)
        rows.count -= 1


cdef inline void sweep_some(
    format_t* form, pass_t* step, Flow* flow, const Walk* walk, const Stretches* rows, Place* place,
    Hand* hand, int count,
) noexcept nogil:
    cdef Ledger ledger = ledger_for(walk, rows.column)
    if pass_t is GradientSums:
        ledger.totals, ledger.counts = walk.group_sums + place.slot, walk.counts + place.slot
        ledger.gap = rows.step.slot
    elif walk.weight_sums and not hand.lane_weights:
        ledger.totals, ledger.gap = walk.weight_sums + place.weight_at, rows.step.weight_at
    take_rows(step, flow, walk, rows, place, hand, count)
    sweep(form, step, flow, hand, &ledger, count)


cdef inline void sweep_stretches(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* given, bint lane_weights
) noexcept nogil:
    """Two at a time where each is one chain, so that no sum is reordered."""
    cdef Stretches rows = given[0]
    cdef Flow flow = start_flow(form, step, walk, rows.stream)
    cdef Hand hand = hand_for(&rows, lane_weights)
    cdef Place place = rows.first
    move_flow(form, &flow, place.at)
    if rows.length <= CHAIN * LANES and may_share_rounds(form, &flow, walk, &rows, &hand, 2):
        while rows.count >= 2:
            sweep_some(form, step, &flow, walk, &rows, &place, &hand, 2)
            rows.count -= 2
    while rows.count:
        sweep_some(form, step, &flow, walk, &rows, &place, &hand, 1)
        rows.count -= 1
