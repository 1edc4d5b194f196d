# The kernels that go along memory: every pass of the rows family, and those of the columns family
# that write.
#
# A round of a main loop takes several vectors, each with sums of its own. They lie either *along*
# one stretch, or *across* several, which then share what they load for each lane and the steps
# between stretches. Both ways give a group the same bits, so its place in a batch cannot matter.
#
# Needs format_t, tags.pxi, storage.pxi, scratch.pxi, walk.pxi and visit.pxi.

from libc.stdint cimport uint8_t

from fastnorm._call cimport Buffer
from fastnorm._cpu.job cimport LINE, Pair
from fastnorm._cpu.kernels.simd cimport (
    DOUBLE_PRECISION, LANES, REGISTERS, add_lane_sums, lane_sum, load, store, vec,
)

cdef enum:
    SHORT_STRETCH = 128  # values. Across saves 20% at 96, and costs 10% at 384 (Zen 5).
    OUTPUT_AHEAD = 256  # values. Fetching the output saves 10% of a layer norm in cache.

# One vector's worth of a mask that is false, and of one that is true.
cdef const char* UNIFORM_MASKS[2]
UNIFORM_MASKS[:] = [b"\0" * 16, b"\1" * 16]


# The stretches in hand. The flow's arrays start where the first does.
cdef struct Hand:
    Lanes lanes
    bint across
    Coefficients c[4]
    Sums sums[4]
    Scratch* scratch
    Py_ssize_t column, stride, output_ahead
    const uint8_t* mask
    Py_ssize_t mask_moves  # all ones, or 0 where the mask is the same all along


cdef inline void visit_round(
    format_t* form, pass_t* step, const Flow* flow, Hand* hand, int ways, Py_ssize_t start, int n
) noexcept nogil:
    """All loads come first: a store stalls a later load that is a multiple of 4 KiB away."""
    cdef Scratch* scratch = hand.scratch
    cdef Lanes lanes = hand.lanes
    cdef bint across = hand.across
    cdef bint sums_columns = pass_t is Gradient and lanes & OWN_WEIGHTS and not flow.lean
    cdef Py_ssize_t gap = hand.stride if across else LANES, i, column
    cdef Py_ssize_t passed = start * ways if across else start
    cdef const uint8_t* mask
    cdef Coefficients c
    cdef Sums* sums
    cdef vec[4] results
    cdef int turn
    fetch_inputs(form, step, flow, passed, ways)
    for turn in range(ways):
        i = start if across else start + turn * LANES
        column = hand.column + i
        c = hand.c[turn if across else 0]
        sums = &hand.sums[0 if sums_columns else turn]
        mask = hand.mask + (i & hand.mask_moves) if flow.masked else NULL
        if lanes & OWN_STATISTICS:
            load_statistics(step, &c, &scratch.columns, column, n)
        if lanes == OWN_BOTH:
            c.weight, c.bias = load(scratch.weight + column, n), load(scratch.bias + column, n)
        elif lanes == OWN_WEIGHTS:
            c.weight = read_parameters(form, flow.weight, i, n)
            c.bias = read_parameters(form, flow.bias, i, n)
        if sums_columns and (turn == 0 or not across):  # The lanes beyond n gain 0.
            sums.first = load(scratch.first + column, LANES)
            sums.second = load(scratch.second + column, LANES)
        results[turn] = visit(
            form, step, flow, &c, lanes == ALIKE or lanes == OWN_BOTH, sums, start + turn * gap,
            mask, n,
        )
        if sums_columns and (turn == ways - 1 or not across):
            store(scratch.first + column, sums.first, LANES, False)
            store(scratch.second + column, sums.second, LANES, False)
    if flow.stream:
        for turn in range(ways):
            write(form, flow.output, start + turn * gap, results[turn], n, True)
    elif flow.writes:
        for turn in range(ways):
            write(form, flow.output, start + turn * gap, results[turn], n, False)
        if ways > 1 or (ways_of(form, step, False) == 1 and n == LANES):  # not at a stretch's end
            fetch(flow.output.data, output_size(form, flow), passed + hand.output_ahead, ways)


cdef inline int ways_of(format_t* form, pass_t* step, bint across) noexcept nogil:
    """Vectors in a round: more where a vector's own work is slight, as far as registers allow."""
    if format_t is Mixed or is_activated(form):
        return 1
    if format_t is Masked:
        return 4 if pass_t is CentredSums and not across else 1
    return 4 if pass_t is CentredSums or (pass_t is Apply and (REGISTERS > 16 or not across)) else 2


cdef inline bint is_usual(pass_t* step, const Flow* flow) noexcept nogil:
    """Whether a main loop, which tests for none of these, may run."""
    return pass_t is not Gradient or (flow.writes and not flow.adds_dtotal)


cdef inline Flow as_usual(pass_t* step, Flow flow) noexcept nogil:
    flow.writes = pass_t is Apply or pass_t is Gradient
    flow.adds_dtotal = False
    return flow


cdef inline bint has_totals(pass_t* step, Lanes lanes, const Walk* walk) noexcept nogil:
    """Whether each stretch's lanes are summed."""
    if pass_t is Gradient:
        return not lanes & OWN_WEIGHTS and walk.weight_sums != NULL
    return pass_t is not Apply


cdef inline void add_totals(
    pass_t* step, const Flow* flow, const Walk* walk, const Place* place, Sums* sums
) noexcept nogil:
    cdef Pair* totals = walk.weight_sums + place.weight_at if pass_t is Gradient else (
        walk.group_sums + place.slot
    )
    sound_alarm(step, sums)
    add_lane_sums(&totals.first, sums.first, sums.second)
    if counts(step, flow):
        walk.counts[place.slot] += lane_sum(sums.count)


cdef inline void take_stretch(
    pass_t* step, const Flow* flow, const Walk* walk, const Place* place, Hand* hand, int turn
) noexcept nogil:
    cdef Coefficients* c = &hand.c[turn]
    if flow.masked:
        hand.mask = walk.mask + place.mask_at
        if not hand.mask_moves:
            hand.mask = <const uint8_t*>UNIFORM_MASKS[hand.mask[0] != 0]
    if not hand.lanes & OWN_STATISTICS:
        splat_statistics(step, c, &hand.scratch.groups, place.slot)
    if pass_t is not CentredSums and not hand.lanes & OWN_WEIGHTS:
        c.weight = splat_parameter(walk.weight.array, place.weight_at & walk.weight.moves)
        c.bias = splat_parameter(walk.bias.array, place.weight_at & walk.bias.moves)
    if pass_t is Apply and hand.lanes == ALIKE:
        fold_weight(c)


cdef inline void aim(
    Buffer* array, const Parameter* parameter, const Place* place, const Hand* hand
) noexcept nogil:
    array[0] = parameter.array
    if DOUBLE_PRECISION:
        move(<Mixed*>NULL, array, (place.weight_at & parameter.moves) + hand.column)
    else:
        move(<Real*>NULL, array, (place.weight_at & parameter.moves) + hand.column)


cdef inline bint fills_lines(format_t* form, const Flow* flow) noexcept nogil:
    """Lines that are streamed a part at a time, several at once, reach memory in pieces."""
    return LANES * output_size(form, flow) == LINE


cdef inline void visit_across(
    format_t* form, pass_t* step, const Walk* walk, const Stretches* stretches, Flow* flow,
    Hand* hand, Place* place, Py_ssize_t rounds,
) noexcept nogil:
    cdef int ways = ways_of(form, step, True), n = stretches.length & (LANES - 1), turn
    cdef Py_ssize_t whole = stretches.length - n, i, _
    cdef bint totals = has_totals(step, hand.lanes, walk)
    cdef Flow usual
    cdef Place[4] places
    hand.across, hand.output_ahead = True, max(ways * hand.stride, OUTPUT_AHEAD)
    for _ in range(rounds, 0, -1):
        usual = as_usual(step, flow[0])
        usual.stream &= fills_lines(form, flow)
        for turn in range(ways):
            places[turn] = place[0]
            take_stretch(step, &usual, walk, place, hand, turn)
            clear(&hand.sums[turn])
            advance(place, &stretches.step, 1)
        i = 0
        while i < whole:
            visit_round(form, step, &usual, hand, ways, i, LANES)
            i += LANES
        if n:
            visit_round(form, step, &usual, hand, ways, whole, n)
        if totals:
            for turn in range(ways):
                add_totals(step, &usual, walk, &places[turn], &hand.sums[turn])
        move_flow(form, flow, ways * hand.stride)


cdef inline Py_ssize_t visit_bursts(
    format_t* form, pass_t* step, Flow flow, Hand* hand, Py_ssize_t i, Py_ssize_t stop
) noexcept nogil:
    cdef int ways = ways_of(form, step, False)
    hand.sums[1] = hand.sums[2] = hand.sums[3] = hand.sums[0]
    while i <= stop - ways * LANES:
        visit_round(form, step, &flow, hand, ways, i, LANES)
        i += ways * LANES
    add_sums(&hand.sums[0], &hand.sums[1])
    if ways == 4:
        add_sums(&hand.sums[2], &hand.sums[3])
        add_sums(&hand.sums[0], &hand.sums[2])
    return i


cdef inline void visit_along(
    format_t* form, pass_t* step, const Walk* walk, Py_ssize_t length, Flow* flow, Hand* hand,
    const Place* place,
) noexcept nogil:
    cdef int ways = ways_of(form, step, False), n = length & (LANES - 1)
    cdef bint totals = has_totals(step, hand.lanes, walk)
    cdef bint bursts = ways > 1 and is_usual(step, flow) and (length > CHAIN * LANES or not totals)
    cdef Py_ssize_t longest = CHAIN * LANES * (ways if bursts else 1)
    cdef Py_ssize_t whole = length - n, i = 0, stop
    hand.across, hand.output_ahead = False, OUTPUT_AHEAD
    take_stretch(step, flow, walk, place, hand, 0)
    while True:
        clear(&hand.sums[0])
        stop = min(i + longest, whole) if totals else whole
        if bursts:
            i = visit_bursts(form, step, as_usual(step, flow[0]), hand, i, stop)
        while i < stop:
            visit_round(form, step, flow, hand, 1, i, LANES)
            i += LANES
        if not totals or i == whole:
            break
        add_totals(step, flow, walk, place, &hand.sums[0])
    if n:
        visit_round(form, step, flow, hand, 1, whole, n)
    if totals:
        add_totals(step, flow, walk, place, &hand.sums[0])


cdef inline bint suits_across(
    format_t* form, pass_t* step, Lanes lanes, const Walk* walk, const Stretches* stretches,
    const Flow* flow,
) noexcept nogil:
    cdef Py_ssize_t length = stretches.length
    if not is_usual(step, flow) or (flow.stream and not fills_lines(form, flow)):
        return False
    if pass_t is CentredSums and walk.scratch.again:
        return False
    if walk.ahead and stretches.step.at != length:  # The prefetches go straight on.
        return False
    if lanes == OWN_WEIGHTS and stretches.step.weight_at:
        return False
    if has_totals(step, lanes, walk) and length > CHAIN * LANES:
        return False
    if pass_t is CentredSums or pass_t is GradientSums or length <= SHORT_STRETCH:
        return True
    # Shared loads save 10 to 25%. Where there are only two, a wide type loses as much by storing
    # to several places at once.
    if pass_t is Apply and lanes == OWN_WEIGHTS:
        return output_size(form, flow) == 2
    return lanes != ALIKE


cdef inline void visit_stretches(
    format_t* form, pass_t* step, Lanes lanes, const Walk* walk, const Stretches* stretches,
    bint lean,
) noexcept nogil:
    cdef Flow flow = start_flow(form, walk)
    cdef Place place = stretches.first
    cdef Py_ssize_t left = stretches.count
    cdef int ways = ways_of(form, step, True)
    cdef Hand hand
    hand.lanes, hand.scratch = lanes, walk.scratch
    hand.column, hand.stride = stretches.column, stretches.step.at
    hand.mask_moves = -<Py_ssize_t>walk.mask_per_lane
    flow.writes = pass_t is Apply or (pass_t is Gradient and flow.output.data != NULL)
    flow.stream, flow.lean = stretches.stream and flow.writes, lean
    move_flow(form, &flow, place.at)
    if ways > 1 and left >= ways and suits_across(form, step, lanes, walk, stretches, &flow):
        aim(&flow.weight, &walk.weight, &place, &hand)
        aim(&flow.bias, &walk.bias, &place, &hand)
        visit_across(form, step, walk, stretches, &flow, &hand, &place, left // ways)
        left %= ways
    while left:
        if not (pass_t is CentredSums and hand.scratch.again and hand.scratch.settled[place.slot]):
            aim(&flow.weight, &walk.weight, &place, &hand)
            aim(&flow.bias, &walk.bias, &place, &hand)
            visit_along(form, step, walk, stretches.length, &flow, &hand, &place)
        advance(&place, &stretches.step, 1)
        move_flow(form, &flow, hand.stride)
        left -= 1
