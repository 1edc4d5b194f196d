# The rows family, forward: a vector's lanes all belong to one group.
#
# `forward_rows` is layer and RMS norm. It measures and writes a block of rows that fits the
# first-level cache before it reads the next. Other groups, which are long, masked or spread over
# several rows, meet the same loops a pass at a time, in rows_passes.pxi.
#
# A round of a loop takes one vector from each of four rows, or four neighbours of a single row. A
# row gets the same bits with or without others, so its batch cannot matter.
#
# What a round does to each vector is in formulas.pxi, and `judge` is in statistics.pxi.

from libc.stdint cimport uint8_t

from fastnorm._call cimport Buffer, Call
from fastnorm._cpu.job cimport Job, Piece, Tile
from fastnorm._cpu.kernels.simd cimport (
    LANES, REGISTERS, both, equal, four, four_of, lane_sums, load, load_reals, rarely, real, splat,
    store_four, store_reals, vec,
)
from fastnorm._cpu.thresholds cimport BLOCK_FOURS, SHORT_ROW


# The rows that a loop has in hand.
cdef struct Hand:
    Py_ssize_t length, stride
    Coefficients c[4]
    bint lane_weights
    const real* weight
    const real* bias
    Mask mask


cdef inline Py_ssize_t forward_rows(
    common_t* form, Walk* summing, const Walk* writing, const Piece* rows, Tile* tile, bint centred
) noexcept nogil:
    """Returns how many rows it has done. It stops at a block that needs float64 arithmetic."""
    cdef const Job* job = writing.job
    cdef Statistics* rounded = &writing.scratch.groups
    cdef Hand hand = hand_for_layer(writing, rows.stop)
    cdef Py_ssize_t length = hand.length, start = 0, stop, row
    cdef Flow flow = start_flow(form, <Apply*>NULL, writing, job.stream)
    cdef four count = four_of(length), share = four_of(1.0 / length), tiny = four_of(tiny_var(job))
    cdef Spread spread = spread_for(&job.call, count)
    cdef FourSums[BLOCK_FOURS] sums
    cdef four pivot, rstd
    cdef Verdict verdict
    flow.terms.centred = centred
    move_flow(form, &flow, rows.first * length)
    plan_picks(summing, rows)

    while start < rows.groups:
        stop = min(start + job.block_rows, rows.groups)
        if job.call.residual.data:
            add_residual(form, &job.call, (rows.first + start) * length, (stop - start) * length)
        if centred:
            guess_pivots(form, summing, flow.x, rounded.head + start, stop - start, length)
        for row in range(start, stop - 3, 4):
            sums[(row - start) // 4] = sum_four(form, flow, &hand, rounded.head + row, row - start)
        for row in range(start, stop, 4):  # Apart, so that several square roots overlap.
            verdict.trusted = 0
            if row + 4 <= stop:
                pivot = load_reals(rounded.head + row) if centred else four_of(0)
                verdict = judge(pivot, sums[(row - start) // 4], share, tiny)
            if rarely(verdict.trusted != 15):
                if not settle_apart(summing, rows[0], row, tile):
                    return start
                continue
            rstd = four_of(1) / divisor_of(&spread, verdict.var)
            round_four(rounded, row, verdict.mean, rstd)
            store_four(tile.count + row, count)
            store_four(tile.mean + row, verdict.mean)
            store_four(tile.var + row, verdict.var)
            store_four(tile.rstd + row, rstd)
        write_block(form, &flow, &hand, rounded, start, stop)
        start = stop
    return start


cdef inline Hand hand_for_layer(const Walk* walk, Py_ssize_t length) noexcept nogil:
    cdef Hand hand
    hand.length = hand.stride = length
    hand.lane_weights, hand.mask = True, Mask(ANY_MASK, 0)
    hand.weight, hand.bias = <real*>walk.weight.array.data, <real*>walk.bias.array.data
    return hand


cdef void add_residual(
    format_t* form, const Call* call, Py_ssize_t at, Py_ssize_t count
) noexcept nogil:
    """Apart from the sums, because those may be repeated, and total may be x."""
    cdef Buffer x = call.x, residual = call.residual, total = call.total
    cdef int n = count % LANES
    cdef Py_ssize_t stop = at + count - n
    cdef vec added
    while at < stop:
        added = read(form, x, at, LANES) + read(form, residual, at, LANES)
        write(form, total, at, added, LANES, False)
        at += LANES
    if n:
        write(form, total, at, read(form, x, at, n) + read(form, residual, at, n), n, False)


cdef void guess_pivots(
    format_t* form, const Walk* walk, Buffer x, real* pivots, Py_ssize_t rows, Py_ssize_t stride
) noexcept nogil:
    """A first guess at each mean, from a few vectors of the group itself. It is finite."""
    if walk.pick_lanes == LANES:
        average_picks(form, walk, x, pivots, rows, stride, LANES)
    else:
        average_picks(form, walk, x, pivots, rows, stride, walk.pick_lanes)


cdef inline void average_picks(
    format_t* form, const Walk* walk, Buffer x, real* pivots, Py_ssize_t rows, Py_ssize_t stride,
    int n,
) noexcept nogil:
    cdef Py_ssize_t[4] starts
    cdef vec[4] sums
    cdef four mean, share = four_of(walk.pick_share)
    cdef int i, k, picks = walk.picks
    for k in range(4):
        starts[k] = k * stride
    while rows > 0:
        if rarely(rows < 4):
            for k in range(4):
                starts[k] = min(k, rows - 1) * stride
        for k in range(4):
            sums[k] = read_number(form, x, starts[k] + walk.pick_at[0], n)
        for i in range(1, picks):
            for k in range(4):
                sums[k] = sums[k] + read_number(form, x, starts[k] + walk.pick_at[i], n)
        mean = lane_sums(sums[0], sums[1], sums[2], sums[3]) * share
        store_reals(pivots, both(equal(mean - mean, four_of(0)), mean))
        move(form, &x, 4 * stride)
        pivots, rows = pivots + 4, rows - 4


cdef inline FourSums sum_four(
    common_t* form, Flow flow, Hand* hand, const real* pivots, Py_ssize_t row
) noexcept nogil:
    cdef FourSums total = FourSums(four_of(0), four_of(0))
    cdef Sums[4] s
    cdef Py_ssize_t i = 0
    cdef int k
    flow.fetches = False
    move(form, &flow.x, row * hand.stride)
    for k in range(4):
        hand.c[k].head = splat(pivots[k])
    while True:
        i = sum_chain(form, &flow, hand, s, 4, False, i)
        total.squares += lane_sums(s[0].second, s[1].second, s[2].second, s[3].second)
        if flow.terms.centred:
            total.deviations += lane_sums(s[0].first, s[1].first, s[2].first, s[3].first)
        if i == hand.length:
            return total


cdef inline Py_ssize_t sum_chain(
    format_t* form, const Flow* flow, const Hand* hand, Sums* sums, int rows, bint bursts,
    Py_ssize_t i,
) noexcept nogil:
    """Sum as far from `i` as reals can be trusted to, and return where that is.

    A single row may go in `bursts` of four vectors, each with a chain of its own.
    """
    cdef int n = hand.length & (LANES - 1), k
    cdef Py_ssize_t whole = hand.length - n
    cdef Py_ssize_t stop = min(i + CHAIN * LANES * (4 if bursts else 1), whole)
    for k in range(4):
        clear(&sums[k])
    if bursts:
        while i + 4 * LANES <= stop:
            sum_round(form, flow, hand, sums, 1, 4, i, LANES)
            i += 4 * LANES
        add_sums(&sums[0], &sums[1])
        add_sums(&sums[2], &sums[3])
        add_sums(&sums[0], &sums[2])
    while comes_in_twos(form, 2) and i + 2 * LANES <= stop:
        sum_round(form, flow, hand, sums, rows, 2, i, LANES)
        i += 2 * LANES
    while i < stop:
        sum_round(form, flow, hand, sums, rows, 1, i, LANES)
        i += LANES
    if i == whole and n:
        sum_round(form, flow, hand, sums, rows, 1, i, n)
        i += n
    return i


cdef inline void sum_round(
    format_t* form, const Flow* flow, const Hand* hand, Sums* sums, int rows, int vectors,
    Py_ssize_t i, int n,
) noexcept nogil:
    cdef vec[4] x
    cdef int row, k
    if n == LANES:
        fetch_inputs(form, flow, rows * i, rows * vectors)
    for row in range(rows):
        read_vectors(form, flow.x, row * hand.stride + i, x, vectors, n)
        for k in range(vectors):
            add_deviations(
                &flow.terms, &sums[k if vectors == 4 else row], x[k], hand.c[row].head,
                lanes_of(hand.mask, i) + k * LANES, n,
            )


cdef inline void take_statistics(
    pass_t* step, Coefficients* c, const Statistics* groups, Py_ssize_t slot
) noexcept nogil:
    c.head, c.rstd = splat(groups.head[slot]), splat(groups.rstd[slot])
    c.shift = splat(groups.shift[slot])
    if pass_t is Gradient:
        c.gradient_mean = splat(groups.gradient_mean[slot])
        c.gradient_slope = splat(groups.gradient_slope[slot])


cdef inline void write_block(
    common_t* form, Flow* flow, Hand* hand, const Statistics* rounded, Py_ssize_t row,
    Py_ssize_t stop,
) noexcept nogil:
    """Short rows share the steps between them, and half types the loads of the weights."""
    cdef int together = rows_together(), k
    cdef bint shares = hand.length <= SHORT_ROW or not (
        common_t is Real or crowds_a_set(form, flow, hand.stride)
    )
    if shares and may_interleave(form, flow, vectors_together(form)):
        while row + together <= stop:
            for k in range(together):
                take_statistics(<Apply*>NULL, &hand.c[k], rounded, row + k)
            write_rows(form, flow, hand, together)
            row += together
    while row < stop:
        take_statistics(<Apply*>NULL, hand.c, rounded, row)
        write_rows(form, flow, hand, 1)
        row += 1


cdef inline int rows_together() noexcept nogil:
    return 4 if REGISTERS > 16 else 2


cdef inline int vectors_together(format_t* form) noexcept nogil:
    return 2 if comes_in_twos(form, 2) else 1


cdef inline void write_rows(format_t* form, Flow* flow, const Hand* hand, int rows) noexcept nogil:
    """Write y, and move the flow on past the rows."""
    cdef int n = hand.length & (LANES - 1)
    cdef int vectors = 4 if rows == 1 and is_light(form) else vectors_together(form)
    cdef Py_ssize_t whole = hand.length - n, i = 0
    while vectors > 1 and i + vectors * LANES <= whole:
        output_round(form, flow, hand, rows, vectors, i, LANES)
        i += vectors * LANES
    while i < whole:
        output_round(form, flow, hand, rows, 1, i, LANES)
        i += LANES
    if n:
        output_round(form, flow, hand, rows, 1, whole, n)
    move_flow(form, flow, rows * hand.stride)


cdef inline void output_round(
    format_t* form, const Flow* flow, const Hand* hand, int rows, int vectors, Py_ssize_t i, int n
) noexcept nogil:
    cdef Coefficients c
    cdef vec[8] values
    cdef Py_ssize_t lane
    cdef int row, k
    if n == LANES:
        fetch_inputs(form, flow, rows * i, rows * vectors)
    for row in range(rows):
        read_vectors(form, flow.x, row * hand.stride + i, values + row * vectors, vectors, n)
        for k in range(vectors):
            c, lane = hand.c[row], i + k * LANES
            if hand.lane_weights:
                c.weight, c.bias = load(hand.weight + lane, n), load(hand.bias + lane, n)
            values[row * vectors + k] = output_of(
                &flow.terms, &c, not hand.lane_weights, values[row * vectors + k],
                lanes_of(hand.mask, i) + k * LANES, n,
            )
    write_round(form, flow, values, rows, vectors, hand.stride, i, n)
