# The kernels that go down memory: the summing passes of the columns family. A vector of columns
# keeps its sums in registers for a block of rows, and then adds them to the scratch.
#
# Needs format_t, tags.pxi, storage.pxi, scratch.pxi, walk.pxi and visit.pxi.

from libc.stdint cimport uint8_t

from fastnorm._cpu.kernels.simd cimport LANES, load

cdef enum:
    BLOCK_ROWS = 8  # 2 take 10% longer, and 16 gain nothing (Zen 5)


cdef struct Column:
    Coefficients c
    Sums sums


cdef inline void start_column(
    pass_t* step, Lanes lanes, Column* column, const Scratch* scratch, Py_ssize_t i, int n
) noexcept nogil:
    load_statistics(step, &column.c, &scratch.columns, i, n)
    if pass_t is GradientSums and lanes == OWN_BOTH:
        column.c.weight = load(scratch.weight + i, n)
        column.c.bias = load(scratch.bias + i, n)
    clear(&column.sums)


cdef inline void visit_cell(
    format_t* form, pass_t* step, Lanes lanes, const Flow* flow, const Walk* walk, Column* column,
    const Place* row, Py_ssize_t i, int n,
) noexcept nogil:
    cdef const uint8_t* mask = walk.mask + row.mask_at + i if flow.masked else NULL
    if lanes == OWN_STATISTICS:
        column.c.weight = splat_parameter(walk.weight.array, row.weight_at & walk.weight.moves)
        column.c.bias = splat_parameter(walk.bias.array, row.weight_at & walk.bias.moves)
    visit(form, step, flow, &column.c, False, &column.sums, row.at + i, mask, n)


cdef inline void finish_column(
    pass_t* step, const Flow* flow, Column* column, Scratch* scratch, Py_ssize_t i
) noexcept nogil:
    sound_alarm(step, &column.sums)
    add_into(scratch.first + i, column.sums.first)
    add_into(scratch.second + i, column.sums.second)
    if counts(step, flow):
        add_into(scratch.count + i, column.sums.count)


cdef inline int abreast(format_t* form, pass_t* step) noexcept nogil:
    """Vectors that go down a block side by side, as far as registers allow."""
    if format_t is Mixed or is_activated(form):
        return 1
    return 4 if pass_t is CentredSums and not (format_t is Masked or format_t is Gapped) else 2


cdef inline void visit_columns(
    format_t* form, pass_t* step, Lanes lanes, const Flow* flow, const Walk* walk,
    const Stretches* block, Py_ssize_t i, int vectors, int n,
) noexcept nogil:
    cdef Scratch* scratch = walk.scratch
    cdef Column[4] columns
    cdef Place row = block.first
    cdef Py_ssize_t _
    cdef int turn
    for turn in range(vectors):
        start_column(step, lanes, &columns[turn], scratch, i + turn * LANES, n)
    for _ in range(block.count):
        fetch_inputs(form, step, flow, row.at + i, vectors)
        for turn in range(vectors):
            visit_cell(form, step, lanes, flow, walk, &columns[turn], &row, i + turn * LANES, n)
        advance(&row, &block.step, 1)
    for turn in range(vectors):
        finish_column(step, flow, &columns[turn], scratch, i + turn * LANES)


cdef inline void visit_blocks(
    format_t* form, pass_t* step, Lanes lanes, const Walk* walk, const Stretches* rows
) noexcept nogil:
    cdef Flow flow = start_flow(form, walk)
    cdef Stretches block = rows[0]
    cdef Py_ssize_t i, left = rows.count
    cdef int vectors = abreast(form, step)
    while left:
        block.count = min(left, BLOCK_ROWS)
        i = 0
        while vectors > 1 and i + vectors * LANES <= block.length:
            visit_columns(form, step, lanes, &flow, walk, &block, i, vectors, LANES)
            i += vectors * LANES
        while i + LANES <= block.length:
            visit_columns(form, step, lanes, &flow, walk, &block, i, 1, LANES)
            i += LANES
        if i < block.length:
            visit_columns(form, step, lanes, &flow, walk, &block, i, 1, block.length - i)
        advance(&block.first, &block.step, block.count)
        left -= block.count
