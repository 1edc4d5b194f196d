# The columns family: a vector's lanes lie across groups, so each column has coefficients and sums
# of its own in the scratch.
#
# The summing passes go down a block of a few rows, with their sums in registers. The passes that
# write go along the rows.

from libc.stdint cimport uint8_t

from fastnorm._call cimport ROW
from fastnorm._cpu.kernels.simd cimport LANES, load, rarely, real, store, vec


cdef inline void loop_columns(
    format_t* form, pass_t* step, Lanes lanes, const Walk* walk, const Stretches* given
) noexcept nogil:
    cdef Stretches rows = given[0]
    cdef Flow flow = start_flow(form, step, walk, rows.stream)
    cdef Py_ssize_t _
    for _ in range(walk.samples):
        if pass_t is CentredSums or pass_t is GradientSums:
            sum_columns(form, step, lanes, &flow, walk, &rows)
        else:
            write_columns(form, step, lanes, flow, walk, &rows)
        rows.first.at += walk.job.call.loops.size[<int>ROW] * rows.length
        rows.column += rows.length


cdef inline Coefficients column_coefficients(
    const Scratch* scratch, Py_ssize_t i, int n
) noexcept nogil:
    """Those that a pass does not use are never loaded."""
    cdef const Statistics* columns = &scratch.columns
    return Coefficients(
        load(columns.head + i, n), load(columns.rstd + i, n), load(columns.shift + i, n),
        load(scratch.weight + i, n), load(scratch.bias + i, n),
        load(columns.gradient_mean + i, n), load(columns.gradient_slope + i, n),
    )


cdef inline void sum_block(
    format_t* form, pass_t* step, Lanes lanes, const Flow* flow, const Walk* walk,
    const Stretches* block, bint fresh, Py_ssize_t i, int vectors, int n,
) noexcept nogil:
    cdef Scratch* scratch = walk.scratch
    cdef Coefficients[4] c
    cdef Sums[4] sums
    cdef vec[4] x, dy
    cdef Place row = block.first
    cdef const uint8_t* mask = ANY_MASK
    cdef Py_ssize_t column = block.column + i, _
    cdef int k
    for k in range(vectors):
        c[k] = column_coefficients(scratch, column + k * LANES, n)
        clear(&sums[k])
    for _ in range(block.count):
        fetch_inputs(form, flow, row.at + i, vectors)
        read_vectors(form, flow.x, row.at + i, x, vectors, n)
        if pass_t is GradientSums:
            read_vectors(form, flow.dy, row.at + i, dy, vectors, n)
        for k in range(vectors):
            if flow.terms.masked:
                mask = walk.mask + row.mask_at + i + k * LANES
            if lanes == OWN_STATISTICS:
                c[k].weight, c[k].bias = splat_at(&walk.weight, &row), splat_at(&walk.bias, &row)
            if pass_t is CentredSums:
                add_deviations(&flow.terms, &sums[k], x[k], c[k].head, mask, n)
            else:
                gradient_of(step, &flow.terms, &c[k], &sums[k], x[k], dy[k], mask, n)
        advance(&row, &block.step, 1)
    for k in range(vectors):
        sound_alarm(step, &sums[k])
        deposit(scratch.first + column + k * LANES, sums[k].first, fresh)
        deposit(scratch.second + column + k * LANES, sums[k].second, fresh)
        if counts(step, &flow.terms):
            deposit(scratch.count + column + k * LANES, sums[k].count, fresh)


cdef inline void deposit(real* sums, vec v, bint fresh) noexcept nogil:
    """A load would wait for the store of the sample before, which it overlaps."""
    store(sums, v if rarely(fresh) else load(sums, LANES) + v, LANES, False)


cdef inline void sum_columns(
    format_t* form, pass_t* step, Lanes lanes, const Flow* flow, const Walk* walk,
    const Stretches* rows,
) noexcept nogil:
    cdef bint plain = pass_t is CentredSums and not (format_t is Masked or format_t is Gapped)
    cdef int vectors = (4 if plain else 2) if is_light(form) else 1
    cdef Stretches block = rows[0]
    cdef Py_ssize_t i, left = rows.count
    cdef bint fresh = walk.samples > 1
    while left:
        block.count = min(left, walk.job.block_rows)
        i = 0
        while vectors > 1 and i + vectors * LANES <= block.length:
            sum_block(form, step, lanes, flow, walk, &block, fresh, i, vectors, LANES)
            i += vectors * LANES
        while i + LANES <= block.length:
            sum_block(form, step, lanes, flow, walk, &block, fresh, i, 1, LANES)
            i += LANES
        if i < block.length:
            sum_block(form, step, lanes, flow, walk, &block, fresh, i, 1, block.length - i)
        advance(&block.first, &block.step, block.count)
        left, fresh = left - block.count, False


cdef inline void write_cells(
    format_t* form, pass_t* step, Lanes lanes, const Flow* flow, const Hand* hand,
    Scratch* scratch, Py_ssize_t column, Sums* row_sums, bint sums_columns, int rows, int vectors,
    Py_ssize_t i, int n,
) noexcept nogil:
    """Gradient sums for each column's weight in the scratch, or for each row's in `row_sums`."""
    cdef Coefficients c
    cdef Sums[2] sums
    cdef vec[4] values, dy
    cdef const uint8_t* mask
    cdef int row, k, cell
    column += i
    if n == LANES:
        fetch_inputs(form, flow, rows * i, rows * vectors)
    for row in range(rows):
        cell = row * vectors
        read_vectors(form, flow.x, row * hand.stride + i, values + cell, vectors, n)
        if pass_t is Gradient:
            read_vectors(form, flow.dy, row * hand.stride + i, dy + cell, vectors, n)
    for k in range(vectors):
        c = column_coefficients(scratch, column + k * LANES, n)
        mask = lanes_of(hand.mask, i) + k * LANES
        if pass_t is Gradient:
            clear(&sums[k])
        for row in range(rows):
            cell = row * vectors + k
            if lanes == OWN_STATISTICS:
                c.weight, c.bias = hand.c[row].weight, hand.c[row].bias
            if pass_t is Apply:
                values[cell] = output_of(&flow.terms, &c, lanes == OWN_BOTH, values[cell], mask, n)
            else:
                if sums_columns and row == 0:
                    sums[k].first = load(scratch.first + column + k * LANES, LANES)
                    sums[k].second = load(scratch.second + column + k * LANES, LANES)
                values[cell] = gradient_of(
                    step, &flow.terms, &c, &sums[k] if lanes == OWN_BOTH else row_sums,
                    values[cell], dy[cell], mask, n,
                )
    write_round(form, flow, values, rows, vectors, hand.stride, i, n)
    for k in range(vectors if sums_columns else 0):  # The lanes beyond n have gained 0.
        store(scratch.first + column + k * LANES, sums[k].first, LANES, False)
        store(scratch.second + column + k * LANES, sums[k].second, LANES, False)


cdef inline void write_some(
    format_t* form, pass_t* step, Lanes lanes, Flow* flow, const Walk* walk, const Stretches* rows,
    Place* place, Hand* hand, bint sums_columns, int count, int vectors,
) noexcept nogil:
    cdef Scratch* scratch = walk.scratch
    cdef int n = rows.length & (LANES - 1), k
    cdef Py_ssize_t whole = rows.length - n, column = rows.column, i = 0, stop
    cdef bint sums_rows = pass_t is Gradient and lanes == OWN_STATISTICS and walk.weight_sums
    cdef Py_ssize_t weight_at = place.weight_at
    cdef Sums sums
    hand.mask = mask_at(&flow.terms, walk, place)
    for k in range(count):
        if lanes == OWN_STATISTICS:
            hand.c[k].weight = splat_at(&walk.weight, place)
            hand.c[k].bias = splat_at(&walk.bias, place)
        advance(place, &rows.step, 1)
    while i < rows.length:
        clear(&sums)
        stop = min(i + CHAIN * LANES, whole) if sums_rows else whole
        while vectors > 1 and i + vectors * LANES <= stop:
            write_cells(
                form, step, lanes, flow, hand, scratch, column, &sums, sums_columns, count,
                vectors, i, LANES,
            )
            i += vectors * LANES
        while i < stop:
            write_cells(
                form, step, lanes, flow, hand, scratch, column, &sums, sums_columns, count, 1, i,
                LANES,
            )
            i += LANES
        if i == whole and n:
            write_cells(
                form, step, lanes, flow, hand, scratch, column, &sums, sums_columns, count, 1, i, n
            )
            i += n
        if sums_rows:
            add_totals(step, flow, walk.weight_sums + weight_at, NULL, 0, &sums, 1)
    move_flow(form, flow, count * hand.stride)


cdef inline void write_columns(
    format_t* form, pass_t* step, Lanes lanes, Flow flow, const Walk* walk, const Stretches* rows
) noexcept nogil:
    """Rows in cache share their coefficients' loads. Others go one by one, in address order."""
    cdef Hand hand = hand_for(rows, False)
    cdef Place place = rows.first
    cdef Py_ssize_t left = rows.count
    cdef int together = rows_together() if pass_t is Apply else 2
    cdef int vectors = (4 if pass_t is Apply else 2) if is_light(form) else 1
    cdef bint sums_columns = pass_t is Gradient and lanes == OWN_BOTH and walk.weight_sums
    cdef bint shares = not crowds_a_set(form, &flow, hand.stride) if pass_t is Apply else (
        lanes == OWN_BOTH
    )
    move_flow(form, &flow, place.at)
    if shares and not flow.stream and may_share_rounds(form, &flow, walk, rows, &hand, 1):
        while left >= together:
            write_some(
                form, step, lanes, &flow, walk, rows, &place, &hand, sums_columns, together, 1
            )
            left -= together
    while left:
        write_some(form, step, lanes, &flow, walk, rows, &place, &hand, sums_columns, 1, vectors)
        left -= 1
