# Which groups need float64 arithmetic, and the last pass, which hands them to those kernels.
#
# Needs tiling.pxi and work.pxi.

from libc.math cimport INFINITY, fabsf, sqrt

from fastnorm._call cimport CHANNEL, GROUP, ROW, SAMPLE, UNSCALED, Call, Loops
from fastnorm._cpu.job cimport (
    Job, Pass, Piece, Sink, Tile, has_lane_weights, pass_groups, run_length,
)


cdef void set_limits(Job* job) noexcept nogil:
    """Within these x - head, and rstd times a tame weight, stay in float32's normal range.

    Backward's rstd has a lower one, since it multiplies what g * weight has lost to underflow.
    """
    cdef const Call* call = &job.call
    job.least_rstd, job.largest_mean = 2.0**-60, 2.0**100
    job.largest_rstd = 2.0**20 if call.dy.data else 2.0**60
    if call.weight.data or call.dy.data or call.given_var.data or call.scaling == UNSCALED:
        return
    # No value is more than sqrt(count) deviations from its own mean.
    job.least_rstd = 2.0**-126 * sqrt(<double>call.loops.size[<int>ROW] * job.tiling.width)
    job.largest_mean = INFINITY


cdef inline bint any_is_wild(const float* weights, Py_ssize_t count) noexcept nogil:
    """Whether a product with rstd, or with a gradient, might leave float32's normal range."""
    cdef int found = 0
    cdef float size
    cdef Py_ssize_t i
    for i in range(count):
        size = fabsf(weights[i])
        found |= (size > <float>2.0**40) | ((size < <float>2.0**-40) & (size > 0))
    return found


cdef bint has_wild_weights(const Work* work) noexcept nogil:
    """Only those count that the kernels multiply by rstd before they meet the data."""
    cdef const Call* call = &work.job.call
    cdef bint folded = (
        not call.loops.weight_stride[<int>ROW] if work.job.tiling.columns
        else not has_lane_weights(&call.loops)
    )
    return folded and work.job.single and call.weight.data != NULL and any_is_wild(
        <const float*>call.weight.data, call.loops.weight_size
    )


cdef void mark_extremes(Progress* progress) noexcept nogil:
    """A group's own statistics and weights decide, so that its bits depend on nothing else."""
    cdef const Work* work = progress.work
    cdef const Loops* loops = &work.job.call.loops
    cdef const Py_ssize_t* stride = &loops.weight_stride[0]
    cdef Tile* tile = &progress.workers.tile
    cdef Piece group = progress.whole
    cdef const float* weights
    cdef Py_ssize_t row
    progress.has_extremes = work.job.single and work.kernels.mark_extremes(
        &work.job, tile, group.groups
    )
    group.groups = 1
    while work.wild_weights and group.slot < progress.whole.groups:
        weights = <const float*>work.job.call.weight.data
        weights += group.sample * stride[<int>SAMPLE] + group.group * stride[<int>GROUP]
        for row in range(group.rows if stride[<int>ROW] else 1):
            if any_is_wild(
                weights + row * stride[<int>ROW],
                loops.size[<int>CHANNEL] if stride[<int>CHANNEL] else 1,
            ):
                tile.extreme[group.slot] = progress.has_extremes = True
        pass_groups(&group, loops)


cdef void run_by_precision(
    Pass step, const Progress* progress, const Piece* piece, const Sink* sink
) noexcept nogil:
    """Give the extreme groups to the float64 kernels, and leave their neighbours' bits alone."""
    cdef const Work* work = progress.work
    cdef const Tile* tile = &progress.workers.tile
    if not progress.has_extremes:
        work.kernels.run(step, &work.job, piece, tile, sink)
        return
    cdef Piece part = piece[0]
    cdef Py_ssize_t in_sample = work.job.call.loops.size[<int>GROUP]
    while part.slot < piece.groups:
        part.groups = run_length(tile.extreme, part.slot, piece.groups)
        if work.job.tiling.columns:
            part.groups = min(part.groups, in_sample - part.group)
        (work.wide if tile.extreme[part.slot] else work.kernels).run(
            step, &work.job, &part, tile, sink
        )
        pass_groups(&part, &work.job.call.loops)


cdef void write_chunks(
    Pass step, const Progress* progress, Py_ssize_t start, Py_ssize_t stop, int thread
) noexcept nogil:
    """The last pass. After a first, it starts on the chunks that are still in cache."""
    cdef const Work* work = progress.work
    cdef Sink sink = sink_of(progress.workers + thread, &progress.workers.tile, NULL)
    cdef Py_ssize_t i, chunk
    cdef Piece piece
    for i in range(start, stop):
        chunk = start + stop - 1 - i if work.two_passes else i
        piece = chunk_of(&work.job.tiling, &progress.whole, chunk)
        piece.ahead = work.writing_ahead
        if progress.weight_sums and not work.job.unweighted_sums:
            sink.weights = progress.weight_sums + chunk * work.chunk_table_step
        run_by_precision(step, progress, &piece, &sink)
    if work.job.stream and progress.threads > 1:
        work.kernels.finish_streaming()
