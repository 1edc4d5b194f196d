# The forward pass of one tile: measure its chunks, merge, publish the statistics, apply.
#
# Needs tiling.pxi, memory.pxi, work.pxi, extremes.pxi and planning.pxi.

from libc.string cimport memcpy, memset

from fastnorm._call cimport Buffer, Call, given_count_at
from fastnorm._cpu.job cimport ADD, APPLY, Piece, Sink, Tile, from_index, pass_groups, run_length


cdef void measure_chunk(
    const Progress* progress, const Piece* piece, Worker* worker
) noexcept nogil:
    cdef const Work* work = progress.work
    cdef Tile* tile = &worker.tile
    cdef Sink sink = sink_of(worker, tile, NULL)
    cdef Piece part = piece[0]
    if work.job.call.residual.data and progress.added < piece.groups:
        part.groups = progress.added
        pass_groups(&part, &work.job.call.loops)
        part.groups = piece.groups - progress.added
        work.kernels.run(ADD, &work.job, &part, tile, &sink)
    if work.kernels.measure(&work.job, piece, tile, &sink):
        measure_extremes(work, piece, worker)


cdef void measure_extremes(const Work* work, const Piece* piece, Worker* worker) noexcept nogil:
    """Again, in float64: each run of them in the rows family, and in the columns family all."""
    cdef Tile* tile = &worker.tile
    cdef Sink sink = sink_of(worker, &worker.spare, NULL)
    cdef Piece part = piece[0]
    cdef bint columns = work.job.tiling.columns
    cdef Py_ssize_t i
    while part.slot < piece.groups:
        part.groups = piece.groups if columns else run_length(tile.extreme, part.slot, piece.groups)
        if columns or tile.extreme[part.slot]:
            work.wide.measure(&work.job, &part, &worker.spare, &sink)
        pass_groups(&part, &work.job.call.loops)
    for i in range(piece.groups):
        if tile.extreme[i]:
            tile.mean[i], tile.var[i] = worker.spare.mean[i], worker.spare.var[i]


cdef void measure_chunks(
    void* context, Py_ssize_t start, Py_ssize_t stop, int thread
) noexcept nogil:
    cdef const Progress* progress = <const Progress*>context
    cdef const Work* work = progress.work
    cdef Worker* worker = progress.workers + thread
    cdef Py_ssize_t chunk, groups = progress.whole.groups
    cdef Piece piece
    for chunk in range(start, stop):
        piece = chunk_of(&work.job.tiling, &progress.whole, chunk)
        piece.ahead = work.summing_ahead
        measure_chunk(progress, &piece, worker)
        if work.job.tiling.chunks > 1:
            memcpy(partial_of(progress, chunk), worker.tile.count, groups * sizeof(double))
            memcpy(partial_of(progress, chunk) + groups, worker.tile.mean, groups * sizeof(double))
            memcpy(
                partial_of(progress, chunk) + 2 * groups, worker.tile.var, groups * sizeof(double)
            )


cdef void measure_tile(Progress* progress) noexcept nogil:
    cdef Tile* tile = &progress.workers.tile
    cdef Py_ssize_t groups = progress.whole.groups, size = groups * sizeof(double)
    cdef Py_ssize_t chunks = progress.work.job.tiling.chunks
    cdef double* merged = progress.workers.partials
    for_chunks(measure_chunks, progress)
    if not progress.work.values:
        memset(tile.count, 0, size)
        memset(tile.mean, 0, size)
        memset(tile.var, 0, size)
    elif chunks > 1:
        merge_pairwise(progress.work.wide.merge_moments, merged, chunks, 3 * groups, groups)
        memcpy(tile.count, merged, size)
        memcpy(tile.mean, merged + groups, size)
        memcpy(tile.var, merged + 2 * groups, size)


cdef void adopt_given(const Work* work, const Piece* whole, Tile* tile) noexcept nogil:
    cdef const Call* call = &work.job.call
    cdef Py_ssize_t i
    work.wide.convert(from_index(call.given_mean, whole.first), doubles(tile.mean), whole.groups)
    work.wide.convert(from_index(call.given_var, whole.first), doubles(tile.var), whole.groups)
    for i in range(whole.groups):
        tile.count[i] = 1
    if call.given_count.data:
        for i in range(whole.groups):
            tile.count[i] = given_count_at(call, whole.first + i)
            if tile.count[i] == 0:
                tile.mean[i] = tile.var[i] = 0


cdef void update_running(
    const Work* work, const Piece* whole, Worker* worker, Buffer running, const double* batch,
    bint unbiased,
) noexcept nogil:
    cdef double* blended = worker.spare.mean
    running = from_index(running, whole.first)
    work.wide.convert(running, doubles(blended), whole.groups)
    work.wide.blend(
        blended, batch, worker.tile.count, whole.groups, work.job.call.momentum, unbiased
    )
    work.wide.convert(doubles(blended), running, whole.groups)


cdef void publish(const Work* work, const Piece* whole, Worker* worker) noexcept nogil:
    cdef const Call* call = &work.job.call
    cdef const Tile* tile = &worker.tile
    cdef Py_ssize_t size = whole.groups * sizeof(double)
    if call.mean:
        memcpy(call.mean + whole.first, tile.mean, size)
    if call.var:
        memcpy(call.var + whole.first, tile.var, size)
    if call.rstd:
        memcpy(call.rstd + whole.first, tile.rstd, size)
    publish_counts(call, whole, tile)
    if call.running_mean.data:
        update_running(work, whole, worker, call.running_mean, tile.mean, False)
    if call.running_var.data:
        update_running(work, whole, worker, call.running_var, tile.var, call.unbiased)


cdef void apply_chunks(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    write_chunks(APPLY, <const Progress*>context, start, stop, thread)


cdef void forward_rows(Progress* progress) noexcept nogil:
    """From the first block that float32 cannot do, the tile goes on a pass at a time."""
    cdef const Work* work = progress.work
    cdef Sink sink = sink_of(progress.workers, &progress.workers.tile, NULL)
    cdef Piece done = progress.whole
    done.groups = work.kernels.run_rows(&work.job, &done, &progress.workers.tile, &sink)
    publish(work, &done, progress.workers)
    if done.groups < progress.whole.groups:
        leave_out(progress, done.groups)
        progress.added = work.job.block_rows
        forward_tile(progress)


cdef void forward_tile(Progress* progress) noexcept nogil:
    cdef const Work* work = progress.work
    cdef Tile* tile = &progress.workers.tile
    if work.two_passes:
        measure_tile(progress)
    else:
        adopt_given(work, &progress.whole, tile)
    work.kernels.invert(&work.job, tile, progress.whole.groups)
    if progress.whole.first_row == 0:
        publish(work, &progress.whole, progress.workers)
    if work.job.output.data:
        mark_extremes(progress)
        for_chunks(apply_chunks, progress)


cdef bint forward(const Call* call) noexcept nogil:
    cdef Work work
    plan_work(&work, call, call.y, 1, call.given_var.data and not call.running_var.data)
    work.two_passes = call.given_var.data == NULL
    work.job.tiny_var_matters = call.eps < 2.0**-36 or call.var or call.running_var.data
    work.job.fused &= work.two_passes and call.eps < 2.0**100 and (
        call.centred or not work.job.centred
    )
    if not equip(&work):
        return False
    run_tiles(&work, forward_rows if work.job.fused else forward_tile)
    give_back(work.memory, work.memory_size)
    return True
