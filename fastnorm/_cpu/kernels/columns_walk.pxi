# Turns a piece of the columns family into stretches for its loops, spreads the groups' coefficients
# over their columns, and collects the columns' sums.
#
# Needs storage.pxi, scratch.pxi, formulas.pxi, walk.pxi, streaming.pxi and columns.pxi.

from libc.stdint cimport uint8_t
from libc.string cimport memset

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, Buffer, Loops, item_size
from fastnorm._cpu.job cimport APPLY, CENTRED_SUMS, GRADIENT, TILE_LIMIT, Pair, Piece, from_index
from fastnorm._cpu.kernels.simd cimport LANES, add_half, lane_sums, load, real, splat, store, vec
from fastnorm._cpu.thresholds cimport BLOCK_ROWS, FOLDED_ROWS, GRADIENT_COLUMNS, NARROW_BYTES


# The piece as a matrix. A narrow one is folded: several rows side by side fill whole vectors.
cdef struct Matrix:
    Py_ssize_t columns, fold
    Py_ssize_t weight_at
    Py_ssize_t weight_repeat  # adjacent columns that share a weight


cdef void repeat_for_folds(real* columns, const Matrix* matrix) noexcept nogil:
    """May overrun by less than a vector."""
    cdef Py_ssize_t i, done = matrix.columns
    while done < matrix.columns * matrix.fold:
        i = 0
        while i < done:
            store(columns + done + i, load(columns + i, LANES), LANES, False)
            i += LANES
        done *= 2


cdef void unfold(real* sums, const Matrix* matrix) noexcept nogil:
    """Add the copies of each column into the first, by halves."""
    cdef Py_ssize_t i, half = matrix.columns * matrix.fold // 2
    while half >= matrix.columns:
        i = 0
        while i < half:
            add_into(sums + i, load(sums + half + i, min(half - i, LANES)))
            i += LANES
        half //= 2


cdef void spread(
    real* columns, Buffer values, Py_ssize_t repeat, const Matrix* matrix
) noexcept nogil:
    """Give each value to `repeat` adjacent columns."""
    cdef Py_ssize_t i = 0, column = 0, count = matrix.columns
    if repeat == 1:
        convert(values, reals(columns), count)
    while repeat > 1 and column < count:
        fill(columns + column, splat_parameter(values, i), repeat)
        i += 1
        column += repeat
    repeat_for_folds(columns, matrix)


cdef void spread_mask(
    Scratch* scratch, const uint8_t* mask, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    """Repeat each row's one value for all its columns. Each overrun is overwritten in turn."""
    cdef Py_ssize_t row, i
    for row in range(rows):
        i = 0
        while i < columns:
            memset(&scratch.mask[row * columns + i], mask[row * stride], 16)
            i += 16


cdef void spread_coefficients(
    const Walk* walk, const Matrix* matrix, const Matrix* weights
) noexcept nogil:
    cdef Scratch* scratch = walk.scratch
    cdef Statistics* groups = &scratch.groups
    cdef Statistics* columns = &scratch.columns
    cdef Py_ssize_t width = walk.job.tiling.width
    spread(columns.head, reals(groups.head), width, matrix)
    if walk.step == CENTRED_SUMS:
        return
    spread(columns.rstd, reals(groups.rstd), width, matrix)
    spread(columns.shift, reals(groups.shift), width, matrix)
    if walk.step == GRADIENT:
        spread(columns.gradient_mean, reals(groups.gradient_mean), width, matrix)
        spread(columns.gradient_slope, reals(groups.gradient_slope), width, matrix)
    if walk.lanes == OWN_BOTH:
        spread_parameter(scratch.weight, &walk.weight, weights)
        spread_parameter(scratch.bias, &walk.bias, weights)
        if walk.step == APPLY:
            fold_weights(scratch, matrix.columns * matrix.fold)


cdef inline void spread_parameter(
    real* columns, const Parameter* parameter, const Matrix* matrix
) noexcept nogil:
    cdef Buffer values = from_index(parameter.array, matrix.weight_at & parameter.moves)
    spread(columns, values, matrix.weight_repeat, matrix)


cdef void fold_weights(Scratch* scratch, Py_ssize_t columns) noexcept nogil:
    cdef Coefficients c
    cdef Py_ssize_t i = 0
    cdef int n
    while i < columns:
        n = min(columns - i, LANES)
        c = column_coefficients(scratch, i, n)
        fold_weight(&c)
        store(scratch.columns.rstd + i, c.rstd, LANES, False)
        store(scratch.columns.shift + i, c.shift, LANES, False)
        i += LANES


cdef void collect(
    Pair* totals, Scratch* scratch, Py_ssize_t repeat, const Matrix* matrix
) noexcept nogil:
    """Move the column sums into float64 totals, `repeat` adjacent columns to each."""
    cdef Py_ssize_t at = 0, end = 0, stop
    cdef vec first, second
    cdef int n
    unfold(scratch.first, matrix)
    unfold(scratch.second, matrix)
    if repeat == 1:
        add_columns(totals, scratch.first, scratch.second, matrix.columns)
    while repeat > 1 and at < matrix.columns:
        end += repeat
        while at < end:
            stop = min(at + BLOCK_ROWS * LANES, end)
            first = second = splat(0)
            while at < stop:
                n = min(stop - at, LANES)
                first = first + load(scratch.first + at, n)
                second = second + load(scratch.second + at, n)
                at += n
            add_half(&totals.first, lane_sums(first, second, first, second), 0)
        totals += 1


cdef void collect_counts(
    double* counts, Scratch* scratch, Py_ssize_t width, const Matrix* matrix
) noexcept nogil:
    cdef Py_ssize_t i, j
    unfold(scratch.count, matrix)
    for j in range(width):
        for i in range(matrix.columns // width):
            counts[i] += scratch.count[i * width + j]


cdef Py_ssize_t fold_for(Py_ssize_t columns, Py_ssize_t rows, Py_ssize_t item) noexcept nogil:
    """A narrow matrix gains long rows of whole vectors; a wider one only loses its ragged end."""
    cdef Py_ssize_t fold = 1
    cdef bint narrow
    while 2 * fold * columns <= TILE_LIMIT:
        narrow = fold * columns * item < NARROW_BYTES
        if rows < fold * FOLDED_ROWS * (1 if narrow else 2) or not (narrow or fold * columns % 64):
            break
        fold *= 2
    return fold


cdef void hand_over_rows(const Walk* walk, const Stretches* rows) noexcept nogil:
    cdef Py_ssize_t start = 0, most = GRADIENT_COLUMNS if walk.step == GRADIENT else TILE_LIMIT
    cdef Stretches part
    while start < rows.length:
        part = rows[0]
        trim(walk, &part, start, min(most, rows.length - start))
        hand_over(walk, &part)
        start += most


cdef void walk_chain(
    Walk* walk, const Matrix* matrix, Place place, const Place* row_step, Py_ssize_t rows
) noexcept nogil:
    """Rows whose sums stay in the scratch. The last few may not fill a folded row."""
    cdef const uint8_t* mask = walk.job.call.mask
    cdef bint spreads_mask = walk.mask != mask
    cdef Py_ssize_t side_by_side
    cdef Stretches folded
    folded.column = 0
    folded.step = Place(0, 0, 0, 0)
    advance(&folded.step, row_step, matrix.fold)
    while rows:
        side_by_side = min(rows, matrix.fold)
        folded.first = place
        folded.count = rows // side_by_side
        folded.length = matrix.columns // walk.samples * side_by_side
        if spreads_mask:
            folded.count = min(folded.count, BLOCK_ROWS)
            folded.first.mask_at, folded.step.mask_at = 0, folded.length
            spread_mask(
                walk.scratch, mask + place.mask_at, row_step.mask_at, folded.count * side_by_side,
                matrix.columns,
            )
        hand_over_rows(walk, &folded)
        advance(&place, row_step, folded.count * side_by_side)
        rows -= folded.count * side_by_side


cdef void walk_columns(Walk* walk, const Piece* piece) noexcept nogil:
    cdef const Loops* loops = &walk.job.call.loops
    cdef Scratch* scratch = walk.scratch
    cdef Py_ssize_t width = walk.job.tiling.width
    cdef Place place = place_of(walk.job, piece, piece.first_row)
    cdef Place row_step = Place(0, 0, 0, 0), next_row = step_along(walk.job, ROW)
    advance(&row_step, &next_row, piece.row_step)
    cdef bint row_weights = walk.step != CENTRED_SUMS and row_step.weight_at != 0
    cdef bint column_masks = (
        loops.mask_stride[<int>GROUP] + loops.mask_stride[<int>CHANNEL]
        + loops.mask_stride[<int>RUN]
    ) != 0
    walk.lanes = OWN_STATISTICS if row_weights else OWN_BOTH
    walk.mask_per_lane = True
    if walk.mask and not column_masks:
        walk.mask = &scratch.mask[0]

    cdef Matrix matrix = Matrix(piece.groups * width, 1, place.weight_at, loops.size[<int>RUN])
    if matrix.columns == row_step.at and not (row_weights or walk.job.tiling.joins_samples):
        if not column_masks or row_step.mask_at == row_step.at:
            matrix.fold = fold_for(matrix.columns, piece.rows, item_size(walk.job.call.x.dtype))
    if not loops.weight_stride[<int>CHANNEL]:
        matrix.weight_repeat = width if loops.weight_stride[<int>GROUP] else matrix.columns

    # Small samples lie side by side in the scratch. To the weights, they are like folded rows.
    cdef Matrix weights = matrix
    walk.samples = 1
    if piece.groups > loops.size[<int>GROUP]:
        walk.samples = piece.groups // loops.size[<int>GROUP]
        weights.columns = next_row.at
        weights.weight_repeat = min(weights.weight_repeat, weights.columns)
        while weights.fold < walk.samples:
            weights.fold *= 2
    spread_coefficients(walk, &matrix, &weights)
    if walk.step == APPLY:
        walk_chain(walk, &matrix, place, &row_step, piece.rows)
        return

    cdef bint counting = walk.job.counts and walk.step != GRADIENT
    cdef Py_ssize_t longest = CHAIN * matrix.fold * (
        1 if walk.step == GRADIENT else walk.job.block_rows
    )
    cdef Py_ssize_t rows, left = piece.rows
    if walk.step == GRADIENT and not walk.weight_sums:
        longest = left
    while left:
        rows = min(left, longest)
        clear_columns(scratch.first, scratch.second, weights.columns * weights.fold)
        if counting:
            memset(scratch.count, 0, matrix.columns * matrix.fold * sizeof(real))
        walk_chain(walk, &matrix, place, &row_step, rows)
        if walk.step != GRADIENT:
            collect(walk.group_sums + piece.slot, scratch, width, &matrix)
        elif walk.weight_sums and not row_weights:
            collect(walk.weight_sums + weights.weight_at, scratch, weights.weight_repeat, &weights)
        if counting:
            collect_counts(walk.counts + piece.slot, scratch, width, &matrix)
        advance(&place, &row_step, rows)
        left -= rows
