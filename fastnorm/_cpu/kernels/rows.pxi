# The rows family: a vector's lanes all belong to one group. It walks memory in stretches, each
# with one weight or with a weight for every value, and handles any geometry.

from libc.stdint cimport uint8_t, uintptr_t

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, SAMPLE, Loops
from fastnorm._cpu.job cimport (
    LINE, TILE_LIMIT, Job, Pair, Piece, Sink, Tile, has_lane_weights, pass_groups,
)
from fastnorm._cpu.kernels.simd cimport LANES, add_lane_sums, load, splat, store, vec

cdef enum:
    CUT_STRETCH = 1024  # bytes; below this, ragged ends cost more than whole lines save


# One vector's worth of a mask that is false, and of one that is true.
cdef const char* UNIFORM_MASKS[2]
UNIFORM_MASKS[:] = [b"\0" * 16, b"\1" * 16]


# Whether each lane has its own weight, and in which type.
cdef enum Weights:
    SHARED, WIDENED, STORED


cdef struct Stretch:
    Py_ssize_t at, length, weight_at
    const uint8_t* mask
    Py_ssize_t mask_step  # 1, or 0 where the mask is the same all along
    Py_ssize_t column  # where its weights' sums go in the scratch, or -1


# Where a group's row starts.
cdef struct Place:
    Py_ssize_t at, weight_at, mask_at
    Py_ssize_t groups_left  # in its sample


cdef inline void visit_stretch_at(
    format_t* form, pass_t* step, const Flow* flow, Coefficients* c, Weights lane_weights,
    Sums* sums, int ways, Scratch* scratch, const Stretch* stretch, Py_ssize_t i, int n,
) noexcept nogil:
    cdef Py_ssize_t at = stretch.at + i, column = stretch.column + i
    cdef const uint8_t* mask = stretch.mask + i * stretch.mask_step if flow.masked else NULL
    cdef bint stored = lane_weights == STORED
    if lane_weights:
        if flow.weight.data:
            c.weight = read_parameters(form, flow.weight, stored, stretch.weight_at + i, n)
        if (pass_t is Apply or format_t is Activated or format_t is Mixed) and flow.bias.data:
            c.bias = read_parameters(form, flow.bias, stored, stretch.weight_at + i, n)
    if not (pass_t is Gradient and lane_weights):
        visit(form, step, flow, c, not lane_weights, sums, ways, at, mask, n)
        return
    if stretch.column >= 0:
        sums.first[0] = load(scratch.first + column, n)
        sums.second[0] = load(scratch.second + column, n)
    visit(form, step, flow, c, False, sums, 1, at, mask, n)
    if stretch.column >= 0:
        store(scratch.first + column, sums.first[0], n, False)
        store(scratch.second + column, sums.second[0], n, False)


cdef inline int burst_of(format_t* form, pass_t* step, int ways) noexcept nogil:
    """Vectors in a round of the main loop: more where a vector's own work is slight."""
    if pass_t is CentredSums and format_t is not Mixed:
        return ways
    if format_t is Real or format_t is Float16 or format_t is BFloat16:
        return min(ways, LINE // <int>(LANES * (sizeof(real) if format_t is Real else 2)))
    return 1


cdef inline void visit_stretch(
    format_t* form, pass_t* step, const Flow* flow, Weights lane_weights, int ways,
    const Sink* sink, Py_ssize_t slot, Py_ssize_t group, const Stretch* s,
) noexcept nogil:
    """`group` counts from the piece's first, whose slot is given."""
    cdef Scratch* scratch = <Scratch*>sink.scratch
    cdef Coefficients c
    cdef Sums sums
    cdef Py_ssize_t i = 0
    cdef int turn, burst = burst_of(form, step, ways)
    splat_statistics(step, &c, &scratch.groups, group)
    if pass_t is CentredSums or lane_weights:
        c.weight, c.bias = splat(1), splat(0)
    else:
        splat_parameters(&c, flow, s.weight_at)
        if pass_t is Apply:
            fold_weight(&c)
    clear(&sums)

    while burst > 1 and i + burst * LANES <= s.length:
        for turn in range(burst):
            if turn * LANES * flow.first_size % LINE == 0:
                fetch_ahead(step, flow, s.at + i)
            visit_stretch_at(form, step, flow, &c, lane_weights, &sums, ways, scratch, s, i, LANES)
            i += LANES
    while i + LANES <= s.length:
        fetch_ahead(step, flow, s.at + i)
        visit_stretch_at(form, step, flow, &c, lane_weights, &sums, ways, scratch, s, i, LANES)
        i += LANES
    if i < s.length:
        fetch_ahead(step, flow, s.at + i)
        visit_stretch_at(
            form, step, flow, &c, lane_weights, &sums, ways, scratch, s, i, s.length - i
        )

    if pass_t is CentredSums or pass_t is GradientSums:
        add_totals(sink.groups + slot + group, &sums, ways)
        if counts(step, flow):
            add_count(sink.count + slot + group, &sums)
    elif pass_t is Gradient and sink.weights and not lane_weights:
        add_totals(sink.weights + s.weight_at, &sums, ways)


cdef inline void add_count(double* count, const Sums* sums) noexcept nogil:
    cdef Pair counted = Pair(0, 0)
    add_lane_sums(&counted.first, sums.count, sums.count)
    count[0] += counted.first


cdef inline bint cut_to_lines(
    format_t* form, const Flow* flow, Stretch* stretch, bint may_cut
) noexcept nogil:
    """Shorten a long stretch to its output's first partial line, or else to its whole lines.

    True if it is then whole lines, which can be streamed.
    """
    cdef Py_ssize_t size = size_of(form, flow.output), length = stretch.length * size
    cdef Py_ssize_t to_line = -(<uintptr_t>flow.output.data + stretch.at * size) & (LINE - 1)
    if may_cut and length >= CUT_STRETCH:
        length = to_line if to_line else length & -LINE
        stretch.length = length // size
    return to_line == 0 and length % LINE == 0


cdef inline bint has_long_stretches(const Job* job) noexcept nogil:
    return not job.tiling.columns and job.tiling.width > CHAIN * LANES


cdef inline Place first_place(const Job* job, const Piece* piece, Py_ssize_t row) noexcept nogil:
    cdef const Loops* loops = &job.call.loops
    return Place(
        ((piece.sample * loops.size[<int>ROW] + row) * loops.size[<int>GROUP] + piece.group)
        * job.tiling.width,
        index(loops.weight_stride, piece.sample, row, piece.group),
        index(loops.mask_stride, piece.sample, row, piece.group),
        loops.size[<int>GROUP] - piece.group,
    )


cdef inline void next_group(Place* place, const Job* job) noexcept nogil:
    """Only tiles of one row cross samples, so the next group's values always follow these."""
    cdef const Loops* loops = &job.call.loops
    place.at += job.tiling.width
    place.weight_at += loops.weight_stride[<int>GROUP]
    place.mask_at += loops.mask_stride[<int>GROUP]
    place.groups_left -= 1
    if place.groups_left == 0:
        place.groups_left = loops.size[<int>GROUP]
        place.weight_at += index(loops.weight_stride, 1, 0, -place.groups_left)
        place.mask_at += index(loops.mask_stride, 1, 0, -place.groups_left)


cdef inline void walk_short_groups(
    format_t* form, pass_t* step, Weights lane_weights,
    const Job* job, const Piece* piece, Sink sink,
) noexcept nogil:
    """Each group's row is one stretch of a few vectors, so the steps between them must be few."""
    cdef Flow flow = start_flow(form, job, piece)
    cdef Py_ssize_t row, i, width = job.tiling.width, slot = piece.slot
    cdef Stretch stretch = Stretch(0, width, 0, NULL, 0, 0 if sink.weights else -1)
    cdef Place place
    flow.masked = False
    flow.stream = job.stream and (
        (<uintptr_t>flow.output.data | width * size_of(form, flow.output)) % LINE == 0
    )
    for row in range(piece.first_row, piece.first_row + piece.rows):
        place = first_place(job, piece, row)
        for i in range(piece.groups):
            stretch.at, stretch.weight_at = place.at, place.weight_at
            visit_stretch(form, step, &flow, lane_weights, 1, &sink, slot, i, &stretch)
            next_group(&place, job)


cdef inline void walk_stretches(
    format_t* form, pass_t* step, Weights lane_weights,
    const Job* job, const Piece* piece, Sink sink,
) noexcept nogil:
    cdef const Loops* loops = &job.call.loops
    cdef bint masked = is_masked(form, job)
    cdef bint stream = job.stream and (pass_t is Apply or pass_t is Gradient)
    # A cut depends on the output's address, so it must not reorder a sum.
    cdef bint may_cut = lane_weights or sink.weights == NULL
    cdef Py_ssize_t width = job.tiling.width, start = piece.start, stop = piece.stop
    cdef int ways = 4 if pass_t is CentredSums else 2
    cdef Py_ssize_t longest = CHAIN * ways * LANES
    if pass_t is Apply or (pass_t is Gradient and may_cut):
        longest = width

    # A stretch ends where the weight or the mask's address jumps.
    cdef Py_ssize_t period = loops.size[<int>RUN]
    cdef Py_ssize_t weight_step = loops.weight_stride[<int>CHANNEL]
    cdef Py_ssize_t mask_step = loops.mask_stride[<int>CHANNEL]
    cdef bint mask_per_lane = (loops.mask_stride[<int>RUN] if period > 1 else mask_step) != 0
    if period == 1 or not (masked or (weight_step and pass_t is not CentredSums)):
        period = width
    if period == width and not (masked or has_long_stretches(job)):
        walk_short_groups(form, step, lane_weights, job, piece, sink)
        return

    cdef Flow flow = start_flow(form, job, piece)
    cdef const Scratch* scratch = <const Scratch*>sink.scratch
    cdef Py_ssize_t first_channel = start // period if start else 0
    cdef Py_ssize_t row, i, channel, position, end
    cdef Stretch stretch = Stretch(0, 0, 0, NULL, mask_per_lane, 0)
    cdef Place place
    for row in range(piece.first_row, piece.first_row + piece.rows):
        place = first_place(job, piece, row)
        for i in range(piece.groups):
            position = stop if pass_t is CentredSums and scratch.settled[i] else start
            channel = first_channel
            end = (first_channel + 1) * period
            while position < stop:
                stretch.at = place.at + position
                stretch.length = min(min(end, stop) - position, longest)
                stretch.weight_at = place.weight_at + (
                    position if lane_weights else channel * weight_step
                )
                if masked:
                    stretch.mask = job.call.mask + place.mask_at + channel * mask_step
                    if mask_per_lane:
                        stretch.mask += position - (end - period)
                    else:
                        stretch.mask = <const uint8_t*>UNIFORM_MASKS[stretch.mask[0] != 0]
                stretch.column = position - start if sink.weights else -1
                if stream:
                    flow.stream = cut_to_lines(form, &flow, &stretch, may_cut)
                visit_stretch(form, step, &flow, lane_weights, ways, &sink, piece.slot, i, &stretch)
                position += stretch.length
                if position == end:
                    channel += 1
                    end += period
            next_group(&place, job)


cdef void walk_with_lane_weights(
    format_t* form, pass_t* step, const Job* job, const Piece* piece, const Sink* sink
) noexcept nogil:
    if (format_t is Float16 or format_t is BFloat16) and job.stored_weights:
        walk_stretches(form, step, STORED, job, piece, sink[0])
    else:
        walk_stretches(form, step, WIDENED, job, piece, sink[0])


cdef void walk_in_weight_blocks(
    format_t* form, const Job* job, const Piece* piece, const Tile* tile, const Sink* sink
) noexcept nogil:
    """The Gradient pass in blocks whose rows or groups share weights, summed in the scratch."""
    cdef const Loops* loops = &job.call.loops
    cdef Scratch* scratch = <Scratch*>sink.scratch
    cdef Py_ssize_t weight_at
    cdef bint rows_share = piece.rows > 1 and loops.weight_stride[<int>ROW] == 0
    cdef bint groups_share = not (
        rows_share or loops.weight_stride[<int>GROUP] or loops.weight_stride[<int>SAMPLE]
    )
    cdef Py_ssize_t last = piece.first + piece.groups, last_row = piece.first_row + piece.rows
    cdef Piece block = piece[0]
    while block.first < last:
        block.groups = min(CHAIN if groups_share else 1, last - block.first)
        round_statistics(<Gradient*>NULL, &block, tile, &scratch.groups)
        block.first_row = piece.first_row
        while block.first_row < last_row:
            block.rows = min(CHAIN if rows_share else 1, last_row - block.first_row)
            weight_at = index(loops.weight_stride, block.sample, block.first_row, block.group)
            block.start = piece.start
            while block.start < piece.stop:
                block.stop = min(block.start + TILE_LIMIT, piece.stop)
                clear_columns(scratch, block.stop - block.start)
                walk_with_lane_weights(form, <Gradient*>NULL, job, &block, sink)
                add_columns(
                    sink.weights + weight_at + block.start,
                    scratch.first, scratch.second, block.stop - block.start,
                )
                block.start = block.stop
            block.first_row += block.rows
        pass_groups(&block, loops)


cdef void walk_rows(
    format_t* form, pass_t* step,
    const Job* job, const Piece* piece, const Tile* tile, const Sink* sink,
) noexcept nogil:
    cdef bint lane_weights = (
        pass_t is not CentredSums and format_t is not Quantized
        and has_lane_weights(&job.call.loops)
    )
    if pass_t is Gradient and lane_weights and sink.weights:
        walk_in_weight_blocks(form, job, piece, tile, sink)
        return
    round_statistics(step, piece, tile, &(<Scratch*>sink.scratch).groups)
    if lane_weights:
        walk_with_lane_weights(form, step, job, piece, sink)
    else:
        walk_stretches(form, step, SHARED, job, piece, sink[0])
