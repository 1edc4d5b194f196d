# The rows family, backward: one sweep sums over each group, and a second writes dx and sums for
# each weight. `backward_rows` is layer and RMS norm, which have both while a block is in cache.

from fastnorm._cpu.job cimport Job, Pair, Piece, Tile
from fastnorm._cpu.kernels.simd cimport (
    LANES, add_half, four, four_of, lane_sum, lane_sums, load, rarely, real, store, vec,
)


# Where a sweep adds its sums.
cdef struct Ledger:
    Pair* totals  # of the first row's lanes, or NULL
    double* counts
    Py_ssize_t gap  # from there to the second row's
    real* first  # where each lane has a weight: its sums of g
    real* second  # and of g * h


cdef inline Py_ssize_t backward_rows(
    common_t* form, const Walk* summing, Walk* writing, const Piece* rows, Tile* tile, bint centred
) noexcept nogil:
    """Returns how many rows it has done. It stops at a block that needs float64 arithmetic."""
    cdef const Job* job = writing.job
    cdef Statistics* rounded = &writing.scratch.groups
    cdef Hand hand = hand_for_layer(writing, rows.stop)
    cdef Ledger ledger = ledger_for(writing, 0)
    cdef Py_ssize_t start = 0, stop, row
    cdef Flow flow = start_flow(form, <Gradient*>NULL, writing, job.stream), reading
    cdef four share = four_of(1.0 / hand.length)
    cdef int doubts = 0
    flow.terms.centred, flow.terms.variance_term, flow.writes = centred, True, True
    move_flow(form, &flow, rows.first * hand.length)
    round_statistics(rows, tile, rounded, 0)
    clear_sums(job, rows, tile)

    while start < rows.groups:
        stop = start + join_chain(writing, 0, hand.length, min(job.block_rows, rows.groups - start))
        reading = flow
        reading.fetches = reading.stream = False
        sweep_block(form, <GradientSums*>NULL, &reading, &hand, ledger, rounded, tile, start, stop)
        for row in range(start, stop, 4):
            doubts |= first_of_four(stop - row) & ~round_gradient_four(
                &job.call, rounded, row, tile.sums + row, tile.rstd + row, share
            )
        if rarely(doubts):
            break
        sweep_block(form, <Gradient*>NULL, &flow, &hand, ledger, rounded, tile, start, stop)
        start = stop
    hand_in_weight_sums(writing)
    return start


cdef inline Ledger ledger_for(const Walk* walk, Py_ssize_t column) noexcept nogil:
    cdef real* first = <real*>walk.lane_arrays.first
    cdef real* second = <real*>walk.lane_arrays.second
    return Ledger(NULL, NULL, 1, first + column, second + column)


cdef inline void sweep_block(
    common_t* form, pass_t* step, Flow* flow, Hand* hand, Ledger ledger, const Statistics* rounded,
    Tile* tile, Py_ssize_t row, Py_ssize_t stop,
) noexcept nogil:
    while row < stop:
        ledger.totals = tile.sums + row if pass_t is GradientSums else NULL
        take_statistics(step, &hand.c[0], rounded, row)
        if row + 2 <= stop and may_interleave(form, flow, 2):
            take_statistics(step, &hand.c[1], rounded, row + 1)
            sweep(form, step, flow, hand, &ledger, 2)
            row += 2
        else:
            sweep(form, step, flow, hand, &ledger, 1)
            row += 1


cdef inline void sweep(
    format_t* form, pass_t* step, Flow* flow, const Hand* hand, const Ledger* ledger, int rows
) noexcept nogil:
    """Over one row or two. The flow moves on past them."""
    cdef int n = hand.length & (LANES - 1), vectors = 2 if is_light(form) else 1, k
    cdef Py_ssize_t whole = hand.length - n, i = 0, stop
    cdef bint chained = pass_t is GradientSums or ledger.totals != NULL
    cdef Sums[2] sums
    while i < hand.length:
        for k in range(rows):
            clear(&sums[k])
        stop = min(i + CHAIN * LANES, whole) if chained else whole
        while vectors > 1 and i + vectors * LANES <= stop:
            gradient_round(form, step, flow, hand, ledger, sums, rows, vectors, i, LANES)
            i += vectors * LANES
        while i < stop:
            gradient_round(form, step, flow, hand, ledger, sums, rows, 1, i, LANES)
            i += LANES
        if i == whole and n:
            gradient_round(form, step, flow, hand, ledger, sums, rows, 1, i, n)
            i += n
        if chained:
            add_totals(step, flow, ledger.totals, ledger.counts, ledger.gap, sums, rows)
    move_flow(form, flow, rows * hand.stride)


cdef inline void gradient_round(
    format_t* form, pass_t* step, const Flow* flow, const Hand* hand, const Ledger* ledger,
    Sums* sums, int rows, int vectors, Py_ssize_t i, int n,
) noexcept nogil:
    cdef bint by_lane = pass_t is Gradient and hand.lane_weights
    cdef Coefficients c
    cdef Sums[2] lanes
    cdef vec[2] x, dy
    cdef vec[4] dx
    cdef Py_ssize_t lane
    cdef int row, k
    if n == LANES:
        fetch_inputs(form, flow, rows * i, rows * vectors)
    for k in range(vectors if by_lane else 0):
        lanes[k].first = load(ledger.first + i + k * LANES, LANES)
        lanes[k].second = load(ledger.second + i + k * LANES, LANES)
    for row in range(rows):
        read_vectors(form, flow.x, row * hand.stride + i, x, vectors, n)
        read_vectors(form, flow.dy, row * hand.stride + i, dy, vectors, n)
        for k in range(vectors):
            c, lane = hand.c[row], i + k * LANES
            if hand.lane_weights:
                c.weight, c.bias = load(hand.weight + lane, n), load(hand.bias + lane, n)
            dx[row * vectors + k] = gradient_of(
                step, &flow.terms, &c, &lanes[k] if by_lane else &sums[row], x[k], dy[k],
                lanes_of(hand.mask, i) + k * LANES, n,
            )
    if pass_t is Gradient:
        write_round(form, flow, dx, rows, vectors, hand.stride, i, n)
    for k in range(vectors if by_lane else 0):  # The lanes beyond n have gained 0.
        store(ledger.second + i + k * LANES, lanes[k].second, LANES, False)
        if flow.terms.centred:
            store(ledger.first + i + k * LANES, lanes[k].first, LANES, False)


cdef inline void add_totals(
    pass_t* step, const Flow* flow, Pair* totals, double* count, Py_ssize_t gap, Sums* sums,
    int rows,
) noexcept nogil:
    """Move the sums of one row, or of two whose totals are `gap` apart, on to float64."""
    cdef int row
    for row in range(rows):
        sound_alarm(step, &sums[row])
    cdef const Sums* last = &sums[rows - 1]
    cdef four pairs = lane_sums(sums.first, sums.second, last.first, last.second)
    for row in range(rows):
        add_half(&totals[row * gap].first, pairs, row)
        if counts(step, &flow.terms):
            count[row * gap] += lane_sum(sums[row].count)
