# The rows family: a vector's lanes all belong to one group. It handles any geometry.
#
# Needs storage.pxi, scratch.pxi, walk.pxi, streaming.pxi, and CHAIN from visit.pxi.

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, SAMPLE, Buffer, Loops
from fastnorm._cpu.job cimport (
    CENTRED_SUMS, GRADIENT, QUANTIZED, TILE_LIMIT, Job, Piece, Tile, from_index, pass_groups,
    shares_lane_weights,
)
from fastnorm._cpu.kernels.simd cimport real


cdef void walk_groups(const Walk* walk, const Piece* piece) noexcept nogil:
    """Each row of a group is one stretch."""
    cdef const Job* job = walk.job
    cdef bint down = piece.groups == 1
    cdef Py_ssize_t row, last = piece.first + piece.groups
    cdef Stretches stretches
    cdef Piece part
    stretches.step = step_along(job, ROW if down else GROUP)
    for row in range(piece.first_row, piece.first_row + (1 if down else piece.rows)):
        part = piece[0]
        while True:  # Weights and masks may jump between samples.
            part.groups = min(last - part.first, job.call.loops.size[<int>GROUP] - part.group)
            stretches.count = piece.rows if down else part.groups
            stretches.first, stretches.column = place_of(job, &part, row), 0
            trim(walk, &stretches, piece.start, piece.stop - piece.start)
            stretches.first.weight_at += piece.start if walk.lanes == OWN_WEIGHTS else 0
            stretches.column = 0
            hand_over(walk, &stretches)
            if part.first + part.groups == last:
                break
            pass_groups(&part, &job.call.loops)


cdef void walk_channels(const Walk* walk, const Piece* piece) noexcept nogil:
    """Each run is one stretch. A chunk may begin and end within one."""
    cdef const Job* job = walk.job
    cdef Py_ssize_t run = job.call.loops.size[<int>RUN], position = piece.start
    cdef Py_ssize_t channel = position // run if position else 0, skipped = position - channel * run
    cdef Py_ssize_t length, row, _
    cdef Stretches stretches
    cdef Piece part
    stretches.step = step_along(job, CHANNEL)
    while position < piece.stop:
        length = min(run - skipped, piece.stop - position)
        stretches.count = (piece.stop - position) // run if length == run else 1
        for row in range(piece.first_row, piece.first_row + piece.rows):
            part = piece[0]
            part.groups = 1
            for _ in range(piece.groups):
                stretches.first, stretches.column = place_of(job, &part, row), 0
                advance(&stretches.first, &stretches.step, channel)
                trim(walk, &stretches, skipped, length)
                hand_over(walk, &stretches)
                pass_groups(&part, &job.call.loops)
        position += stretches.count * length
        channel += stretches.count
        skipped = 0


cdef void walk_in_chains(const Walk* walk, const Piece* piece) noexcept nogil:
    """The Gradient pass, a few rows or groups at a time that share their weights' sums."""
    cdef const Loops* loops = &walk.job.call.loops
    cdef Py_ssize_t columns = piece.stop - piece.start, weight_at
    cdef Py_ssize_t last = piece.first + piece.groups, last_row = piece.first_row + piece.rows
    cdef bint rows_share = piece.rows > 1 and loops.weight_stride[<int>ROW] == 0
    cdef bint groups_share = not (
        rows_share or loops.weight_stride[<int>GROUP] or loops.weight_stride[<int>SAMPLE]
    )
    cdef Piece chain = piece[0]
    while chain.first < last:
        chain.groups = min(CHAIN if groups_share else 1, last - chain.first)
        chain.first_row = piece.first_row
        while chain.first_row < last_row:
            chain.rows = min(CHAIN if rows_share else 1, last_row - chain.first_row)
            clear_columns(walk.scratch, columns)
            walk_groups(walk, &chain)
            if walk.weight_sums:
                weight_at = index(loops.weight_stride, chain.sample, chain.first_row, chain.group)
                add_columns(walk.weight_sums + weight_at + piece.start, walk.scratch, columns)
            chain.first_row += chain.rows
        pass_groups(&chain, loops)


cdef inline void widen(
    Parameter* parameter, Buffer given, real* space, const Piece* piece
) noexcept nogil:
    if given.data and given.dtype != reals(space).dtype:
        parameter[0] = Parameter(reals(space), 0)
        convert(from_index(given, piece.start), parameter.array, piece.stop - piece.start)


cdef void walk_with_lane_weights(Walk* walk, const Piece* piece) noexcept nogil:
    """A few weights at a time, which then stay in the first-level cache for all the groups."""
    cdef const Job* job = walk.job
    cdef Piece part = piece[0]
    walk.lanes = OWN_WEIGHTS
    while part.start < piece.stop:
        part.stop = min(part.start + TILE_LIMIT, piece.stop)
        if shares_lane_weights(&job.call.loops):
            widen(&walk.weight, job.call.weight, walk.scratch.weight, &part)
            widen(&walk.bias, job.call.bias, walk.scratch.bias, &part)
        if walk.step == GRADIENT:
            walk_in_chains(walk, &part)
        else:
            walk_groups(walk, &part)
        part.start = part.stop


cdef void walk_rows(Walk* walk, const Piece* piece, const Tile* tile) noexcept nogil:
    cdef const Loops* loops = &walk.job.call.loops
    cdef bint weighted = walk.step != CENTRED_SUMS and loops.weight_stride[<int>CHANNEL] != 0
    cdef bint runs = loops.size[<int>RUN] > 1
    walk.lanes = ALIKE
    walk.mask_per_lane = loops.mask_stride[<int>(RUN if runs else CHANNEL)] != 0
    round_statistics(walk.step, piece, tile, &walk.scratch.groups, piece.slot)
    if weighted and not runs and walk.form != QUANTIZED:
        walk_with_lane_weights(walk, piece)
    elif runs and loops.size[<int>CHANNEL] > 1 and (weighted or walk.mask):
        walk_channels(walk, piece)
    else:
        walk_groups(walk, piece)
