# The forward pass of one tile: measure its chunks, merge, publish the statistics, apply.

from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from fastnorm._call cimport Buffer, Call
from fastnorm._cpu.job cimport ADD, APPLY, QUANTIZED, Piece, Tile


cdef void measure_chunk(const Work* work, const Piece* piece, Worker* worker) noexcept nogil:
    cdef Tile* tile = &worker.tile
    cdef Py_ssize_t i
    if work.job.call.residual.data:
        work.kernels.run(ADD, &work.job, piece, NULL, NULL)
    if work.kernels.measure(&work.job, piece, tile, worker.scratch):
        work.wide.measure(&work.job, piece, &worker.spare, worker.scratch)
        for i in range(piece.groups):
            if tile.extreme[i]:
                tile.mean[i] = worker.spare.mean[i]
                tile.var[i] = worker.spare.var[i]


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
        piece.ahead = work.near
        measure_chunk(work, &piece, worker)
        if work.job.tiling.chunks > 1:
            memcpy(partial_of(progress, chunk), worker.tile.count, groups * sizeof(double))
            memcpy(partial_of(progress, chunk) + groups, worker.tile.mean, groups * sizeof(double))
            memcpy(
                partial_of(progress, chunk) + 2 * groups, worker.tile.var, groups * sizeof(double)
            )


cdef void merge_moments(double* into, const double* other, Py_ssize_t groups) noexcept nogil:
    """Both hold the groups' counts, then their means, then their variances."""
    cdef Py_ssize_t i
    cdef double count, per_value, own_share, other_share, gap
    for i in range(groups):
        count = into[i] + other[i]
        per_value = 1 / max(count, 1.0)
        own_share = into[i] * per_value
        other_share = other[i] * per_value if into[i] else 1
        gap = other[groups + i] - into[groups + i]
        into[i] = count
        into[groups + i] += gap * other_share
        into[2 * groups + i] = (
            into[2 * groups + i] * own_share + other[2 * groups + i] * other_share
            + gap * own_share * gap * other_share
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
        merge_pairwise(merge_moments, merged, chunks, 3 * groups, groups)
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
    if call.given_count:
        for i in range(whole.groups):
            tile.count[i] = call.given_count[whole.first + i]
            if tile.count[i] == 0:
                tile.mean[i] = tile.var[i] = 0


cdef void blend(
    const Work* work, const Piece* whole, Worker* worker, Buffer running, const double* batch,
    bint unbiased,
) noexcept nogil:
    cdef double momentum = work.job.call.momentum, count
    cdef double* blended = worker.spare.mean
    cdef Py_ssize_t i
    running = from_index(running, whole.first)
    work.wide.convert(running, doubles(blended), whole.groups)
    for i in range(whole.groups):
        count = worker.tile.count[i]
        if count > unbiased:
            blended[i] = (1 - momentum) * blended[i] + momentum * batch[i] * (
                count / (count - unbiased)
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
        blend(work, whole, worker, call.running_mean, tile.mean, False)
    if call.running_var.data:
        blend(work, whole, worker, call.running_var, tile.var, call.unbiased)


cdef void apply_chunks(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    write_chunks(APPLY, <const Progress*>context, start, stop, thread)


cdef void forward_tile(Progress* progress) noexcept nogil:
    cdef const Work* work = progress.work
    cdef Tile* tile = &progress.workers.tile
    if work.two_passes:
        measure_tile(progress)
    else:
        adopt_given(work, &progress.whole, tile)
    work.kernels.invert(&work.job, tile, progress.whole.groups)
    publish(work, &progress.whole, progress.workers)
    if work.job.output.data:
        progress.has_extremes = work.job.single and work.kernels.mark_extremes(
            tile, progress.whole.groups
        )
        for_chunks(apply_chunks, progress)


cdef void requantize_tile(Progress* progress) noexcept nogil:
    cdef Tile* tile = &progress.workers.tile
    memset(tile.mean, 0, progress.whole.groups * sizeof(double))
    memset(tile.rstd, 0, progress.whole.groups * sizeof(double))
    progress.has_extremes = False
    for_chunks(apply_chunks, progress)


cdef bint run_forward(Work* work, TileStep step) noexcept nogil:
    if not equip(work):
        return False
    run_tiles(work, step)
    free(work.memory)
    return True


cdef bint forward(const Call* call) noexcept nogil:
    cdef Work work
    plan_work(&work, call, call.y, 1)
    work.two_passes = call.given_var.data == NULL
    work.job.tiny_var_matters = call.eps < 2.0**-36 or call.var or call.running_var.data
    return run_forward(&work, forward_tile)


cdef bint requantize(const Call* call) noexcept nogil:
    cdef Work work
    plan_work(&work, call, call.y, 1)
    work.two_passes = work.job.stream = False
    work.job.format = QUANTIZED
    return run_forward(&work, requantize_tile)
