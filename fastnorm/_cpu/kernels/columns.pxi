# The columns family: a vector's lanes lie across groups. Each column gets its own coefficients,
# which stay in registers while the walk goes down a block of rows.

from libc.stdint cimport uint8_t, uintptr_t
from libc.string cimport memset

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, Buffer, Loops
from fastnorm._cpu.job cimport LINE, TILE_LIMIT, Job, Pair, Piece, Sink, Tile
from fastnorm._cpu.kernels.simd cimport LANES, load, real, splat, store, vec

cdef enum:
    BLOCK_ROWS = 8


# The piece as a matrix. A narrow one is folded: several rows side by side fill whole vectors.
cdef struct Matrix:
    Py_ssize_t columns, fold
    Py_ssize_t weight_at
    Py_ssize_t weight_repeat  # adjacent columns that share a weight


cdef struct Block:
    Py_ssize_t at, rows, stride
    Py_ssize_t weight_at, weight_stride  # where the weight belongs to the row
    const uint8_t* mask
    Py_ssize_t mask_stride


# One vector's width of columns, on its way down a block.
cdef struct Column:
    Coefficients c
    Sums sums


cdef inline void fill(real* columns, real value, Py_ssize_t count) noexcept nogil:
    """May overrun by less than a vector."""
    cdef Py_ssize_t i = 0
    while i < count:
        store(columns + i, splat(value), LANES, False)
        i += LANES


cdef inline void add_into(real* sums, vec v) noexcept nogil:
    store(sums, load(sums, LANES) + v, LANES, False)


cdef inline void repeat_for_folds(real* columns, const Matrix* matrix) noexcept nogil:
    """May overrun by less than a vector."""
    cdef Py_ssize_t i, done = matrix.columns
    while done < matrix.columns * matrix.fold:
        i = 0
        while i < done:
            store(columns + done + i, load(columns + i, LANES), LANES, False)
            i += LANES
        done *= 2


cdef inline void unfold(real* sums, const Matrix* matrix) noexcept nogil:
    """Add the copies of each column into the first, by halves."""
    cdef Py_ssize_t i, half = matrix.columns * matrix.fold // 2
    while half >= matrix.columns:
        i = 0
        while i < half:
            add_into(sums + i, load(sums + half + i, min(half - i, LANES)))
            i += LANES
        half //= 2


cdef void spread(
    real* columns, const real* groups, Py_ssize_t width, const Matrix* matrix
) noexcept nogil:
    cdef Py_ssize_t i
    if width == 1:
        for i in range(matrix.columns):
            columns[i] = groups[i]
    else:
        for i in range(matrix.columns // width):
            fill(columns + i * width, groups[i], width)
    repeat_for_folds(columns, matrix)


cdef void spread_parameter(
    real* columns, Buffer parameter, real absent, const Matrix* matrix
) noexcept nogil:
    cdef Py_ssize_t i, repeat = matrix.weight_repeat if parameter.data else matrix.columns
    cdef real value
    if repeat == 1:
        for i in range(matrix.columns):
            columns[i] = read_parameter(parameter, matrix.weight_at + i, absent)
    else:
        for i in range(matrix.columns // repeat):
            value = read_parameter(parameter, matrix.weight_at + i, absent)
            fill(columns + i * repeat, value, repeat)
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


cdef inline const Statistics* spread_statistics(
    pass_t* step, Scratch* scratch, Py_ssize_t width, const Matrix* matrix
) noexcept nogil:
    if width == 1 and matrix.fold == 1:
        return &scratch.groups
    spread(scratch.columns.head, scratch.groups.head, width, matrix)
    if pass_t is not CentredSums:
        spread(scratch.columns.rstd, scratch.groups.rstd, width, matrix)
        spread(scratch.columns.shift, scratch.groups.shift, width, matrix)
    if pass_t is Gradient:
        spread(scratch.columns.gradient_mean, scratch.groups.gradient_mean, width, matrix)
        spread(scratch.columns.gradient_slope, scratch.groups.gradient_slope, width, matrix)
    return &scratch.columns


cdef void collect(
    Pair* totals, Scratch* scratch, Py_ssize_t repeat, const Matrix* matrix
) noexcept nogil:
    """Move the column sums into float64 totals, `repeat` adjacent columns to each."""
    cdef Py_ssize_t i, at = 0, stop
    cdef Sums sums
    cdef int n
    unfold(scratch.first, matrix)
    unfold(scratch.second, matrix)
    if repeat == 1:
        add_columns(totals, scratch.first, scratch.second, matrix.columns)
    for i in range(matrix.columns // repeat if repeat > 1 else 0):
        while at < (i + 1) * repeat:
            stop = min(at + BLOCK_ROWS * LANES, (i + 1) * repeat)
            clear(&sums)
            while at < stop:
                n = min(stop - at, LANES)
                sums.first[0] = sums.first[0] + load(scratch.first + at, n)
                sums.second[0] = sums.second[0] + load(scratch.second + at, n)
                at += n
            add_totals(totals + i, &sums, 1)
    clear_columns(scratch, matrix.columns * matrix.fold)


cdef void collect_counts(
    double* counts, Scratch* scratch, Py_ssize_t width, const Matrix* matrix
) noexcept nogil:
    cdef Py_ssize_t i, j
    unfold(scratch.count, matrix)
    for i in range(matrix.columns // width):
        for j in range(width):
            counts[i] += scratch.count[i * width + j]
    memset(scratch.count, 0, matrix.columns * matrix.fold * sizeof(real))


cdef inline bint in_pairs(format_t* form) noexcept nogil:
    """Whether two vectors go down a block side by side, to take more of a cache line at once."""
    if format_t is Float16 or format_t is BFloat16 or format_t is Quantized:
        return True
    return format_t is not Mixed and sizeof(vec) < LINE


cdef inline void start_column(
    pass_t* step, bint row_weights, Column* column, const Statistics* statistics,
    const Scratch* scratch, Py_ssize_t i, int n,
) noexcept nogil:
    load_statistics(step, &column.c, statistics, i, n)
    if pass_t is not CentredSums and not row_weights:
        column.c.weight = load(scratch.weight + i, n)
        column.c.bias = load(scratch.bias + i, n)
        if pass_t is Apply:
            fold_weight(&column.c)
    clear(&column.sums)


cdef inline void visit_cell(
    format_t* form, pass_t* step, bint row_weights, const Flow* flow, const Block* block,
    Column* column, Sums* row_sums, Py_ssize_t row, Py_ssize_t i, int n,
) noexcept nogil:
    cdef Py_ssize_t at = block.at + row * block.stride + i
    cdef const uint8_t* mask = block.mask + row * block.mask_stride + i
    if row_weights:
        splat_parameters(&column.c, flow, block.weight_at + row * block.weight_stride)
    if pass_t is Gradient and row_weights:
        visit(form, step, flow, &column.c, False, row_sums + row, 1, at, mask, n)
    else:
        visit(form, step, flow, &column.c, not row_weights, &column.sums, 1, at, mask, n)


cdef inline void finish_column(
    pass_t* step, const Flow* flow, const Column* column, Scratch* scratch, Py_ssize_t i
) noexcept nogil:
    add_into(scratch.first + i, column.sums.first[0])
    add_into(scratch.second + i, column.sums.second[0])
    if counts(step, flow):
        add_into(scratch.count + i, column.sums.count)


cdef inline void visit_columns(
    format_t* form, pass_t* step, bint row_weights, const Flow* flow, const Block* block,
    const Statistics* statistics, Scratch* scratch, Sums* row_sums, Py_ssize_t i, int n, bint pair,
) noexcept nogil:
    cdef Column left, right
    cdef Py_ssize_t row
    start_column(step, row_weights, &left, statistics, scratch, i, n)
    if pair:
        start_column(step, row_weights, &right, statistics, scratch, i + LANES, n)
    for row in range(block.rows):
        fetch_ahead(step, flow, block.at + row * block.stride + i)
        visit_cell(form, step, row_weights, flow, block, &left, row_sums, row, i, n)
        if pair:
            visit_cell(form, step, row_weights, flow, block, &right, row_sums, row, i + LANES, n)
    if pass_t is not Apply and not (pass_t is Gradient and row_weights):
        finish_column(step, flow, &left, scratch, i)
        if pair:
            finish_column(step, flow, &right, scratch, i + LANES)


cdef inline void visit_block(
    format_t* form, pass_t* step, bint row_weights, const Flow* flow, const Block* block,
    const Statistics* statistics, const Sink* sink, Py_ssize_t columns,
) noexcept nogil:
    cdef Scratch* scratch = <Scratch*>sink.scratch
    cdef bint summing_rows = pass_t is Gradient and row_weights, pair = in_pairs(form)
    cdef Sums row_sums[BLOCK_ROWS]
    cdef Py_ssize_t row, stop, column = 0
    while column < columns:
        stop = min(column + CHAIN * LANES, columns) if summing_rows else columns
        if summing_rows:
            for row in range(block.rows):
                row_sums[row].first[0] = row_sums[row].second[0] = splat(0)
        while column + (1 + pair) * LANES <= stop:
            visit_columns(
                form, step, row_weights, flow, block, statistics, scratch, row_sums, column, LANES,
                pair,
            )
            column += (1 + pair) * LANES
        while column < stop:
            visit_columns(
                form, step, row_weights, flow, block, statistics, scratch, row_sums, column,
                min(stop - column, LANES), False,
            )
            column += LANES
        if summing_rows and sink.weights:
            for row in range(block.rows):
                add_totals(
                    sink.weights + block.weight_at + row * block.weight_stride, row_sums + row, 1
                )


cdef Py_ssize_t fold_for(Py_ssize_t columns, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t fold = 1
    while fold * columns % max(LANES, 16) and 2 * fold * columns <= TILE_LIMIT:
        # A narrow matrix gains whole vectors; a wider one only its ragged end.
        if rows < fold * (16 if 2 * fold * columns <= LANES else 128):
            break
        fold *= 2
    return fold


cdef inline void walk_blocks(
    format_t* form, pass_t* step, bint row_weights,
    const Job* job, const Piece* piece, const Sink* sink,
) noexcept nogil:
    cdef const Loops* loops = &job.call.loops
    cdef Scratch* scratch = <Scratch*>sink.scratch
    cdef Flow flow = start_flow(form, job, piece)
    cdef bint counting = counts(step, &flow)
    cdef Py_ssize_t width = job.tiling.width, groups = loops.size[<int>GROUP]
    cdef Place place = first_place(job, piece, piece.first_row)
    cdef Py_ssize_t stride = groups * width, mask_stride = loops.mask_stride[<int>ROW]
    cdef bint mask_per_lane = (
        loops.mask_stride[<int>GROUP] + loops.mask_stride[<int>CHANNEL]
        + loops.mask_stride[<int>RUN]
    ) != 0

    cdef Matrix matrix
    matrix.columns = piece.groups * width
    matrix.fold = 1
    if matrix.columns == stride and not row_weights:
        if not mask_per_lane or mask_stride == stride:
            matrix.fold = fold_for(stride, piece.rows)
    matrix.weight_at = place.weight_at
    if loops.weight_stride[<int>CHANNEL]:
        matrix.weight_repeat = loops.size[<int>RUN]
    else:
        matrix.weight_repeat = width if loops.weight_stride[<int>GROUP] else matrix.columns

    cdef const Statistics* statistics = spread_statistics(step, scratch, width, &matrix)
    if pass_t is not CentredSums and not row_weights:
        spread_parameter(scratch.weight, flow.weight, 1, &matrix)
        spread_parameter(scratch.bias, flow.bias, 0, &matrix)
    if pass_t is not Apply:
        clear_columns(scratch, matrix.columns * matrix.fold)
        if counting:
            memset(scratch.count, 0, matrix.columns * matrix.fold * sizeof(real))

    cdef Block block
    block.at = place.at
    block.stride = stride * matrix.fold
    block.weight_at = matrix.weight_at
    block.weight_stride = loops.weight_stride[<int>ROW]
    block.mask = &scratch.mask[0]
    block.mask_stride = (mask_stride if mask_per_lane else matrix.columns) * matrix.fold

    cdef Py_ssize_t size = size_of(form, flow.output)
    # Lines that are streamed a part at a time, several rows at once, reach memory in pieces.
    flow.stream = job.stream and (1 + in_pairs(form)) * LANES * size >= LINE and (
        (<uintptr_t>flow.output.data + block.at * size | block.stride * size) % LINE == 0
    )

    cdef Py_ssize_t columns, rows, blocks = 0, left = piece.rows
    while left:
        block.rows = min(BLOCK_ROWS, max(left // matrix.fold, 1))
        columns = matrix.columns * min(left, matrix.fold)
        rows = block.rows * min(left, matrix.fold)
        if flow.masked and mask_per_lane:
            block.mask = job.call.mask + place.mask_at
        elif flow.masked:
            spread_mask(scratch, job.call.mask + place.mask_at, mask_stride, rows, matrix.columns)
        visit_block(form, step, row_weights, &flow, &block, statistics, sink, columns)
        left -= rows
        block.at += block.rows * block.stride
        block.weight_at += block.rows * block.weight_stride
        place.mask_at += rows * mask_stride
        blocks += 1
        if pass_t is Apply or (left and blocks % CHAIN):
            continue
        if pass_t is not Gradient:
            collect(sink.groups + piece.slot, scratch, width, &matrix)
            if counting:
                collect_counts(sink.count + piece.slot, scratch, width, &matrix)
        elif sink.weights and not row_weights:
            collect(sink.weights + matrix.weight_at, scratch, matrix.weight_repeat, &matrix)


cdef void walk_columns(
    format_t* form, pass_t* step,
    const Job* job, const Piece* piece, const Tile* tile, const Sink* sink,
) noexcept nogil:
    round_statistics(step, piece, tile, &(<Scratch*>sink.scratch).groups)
    if (
        pass_t is not CentredSums and format_t is not Quantized
        and job.call.loops.weight_stride[<int>ROW]
    ):
        walk_blocks(form, step, True, job, piece, sink)
    else:
        walk_blocks(form, step, False, job, piece, sink)
