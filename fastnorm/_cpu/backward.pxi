# The backward pass of one tile: sum over each group, then write dx and sum for each weight.
#
# Needs tiling.pxi, memory.pxi, work.pxi, extremes.pxi and planning.pxi.

from libc.math cimport fabs
from libc.string cimport memcpy, memset

from fastnorm._call cimport CHANNEL, FLOAT32, GROUP, ROW, RUN, SAMPLE, Call, Loops, given_count_at
from fastnorm._cpu.job cimport (
    GRADIENT, GRADIENT_SUMS, TILE_LIMIT, Pair, Piece, Sink, Tile, from_index, has_lane_weights,
    huge_sum, pass_groups, shares_lane_weights,
)
from fastnorm._cpu.threads cimport threads_for
from fastnorm._cpu.thresholds cimport MOST_TASKS, SHARING_ROWS, TASK_VALUES


cdef inline bint is_huge(Pair sums) noexcept nogil:
    """Too near float32's limit to trust, or NaN."""
    return not fabs(sums.first) + fabs(sums.second) < huge_sum()


cdef void sum_chunks(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Progress* progress = <const Progress*>context
    cdef const Work* work = progress.work
    cdef Worker* worker = progress.workers + thread
    cdef Tile* tile = &progress.workers.tile
    cdef Py_ssize_t chunk, i, groups = progress.whole.groups
    cdef Sink sink = sink_of(worker, tile, NULL)
    cdef Sink wide_sink = sink_of(worker, &worker.spare, NULL)
    cdef Piece piece
    cdef double* overflows = tile.overflows
    cdef double overflowed
    for chunk in range(start, stop):
        piece = chunk_of(&work.job.tiling, &progress.whole, chunk)
        piece.ahead = work.summing_ahead
        if work.job.tiling.chunks > 1:
            sink.groups = <Pair*>partial_of(progress, chunk)
            sink.count = partial_of(progress, chunk) + 2 * groups
            overflows = partial_of(progress, chunk) + 3 * groups
        clear_sink(&sink, groups)
        work.kernels.run(GRADIENT_SUMS, &work.job, &piece, tile, &sink)
        overflowed = 0
        for i in range(groups):
            overflows[i] = work.job.single & is_huge(sink.groups[i])
            overflowed += overflows[i]
        if overflowed or progress.has_extremes:
            clear_sink(&wide_sink, groups)
            work.wide.run(GRADIENT_SUMS, &work.job, &piece, tile, &wide_sink)
            for i in range(groups):
                if tile.extreme[i] or overflows[i]:
                    sink.groups[i] = wide_sink.groups[i]


cdef inline void clear_sink(const Sink* sink, Py_ssize_t groups) noexcept nogil:
    memset(sink.groups, 0, groups * sizeof(Pair))
    memset(sink.count, 0, groups * sizeof(double))


cdef void sum_tile(Progress* progress) noexcept nogil:
    cdef const Work* work = progress.work
    cdef Tile* tile = &progress.workers.tile
    cdef Py_ssize_t i, groups = progress.whole.groups, size = work.partials * groups
    cdef double* merged = progress.workers.partials
    cdef double count = progress.whole.rows * progress.whole.stop
    if work.two_passes and work.values:
        for_chunks(sum_chunks, progress)
        if work.job.tiling.chunks > 1:
            merge_pairwise(work.wide.add_arrays, merged, work.job.tiling.chunks, size, size)
            memcpy(tile.sums, merged, groups * sizeof(Pair))
            memcpy(tile.count, merged + 2 * groups, groups * sizeof(double))
            memcpy(tile.overflows, merged + 3 * groups, groups * sizeof(double))
        if work.job.call.mask:
            return
    else:
        memset(tile.sums, 0, groups * sizeof(Pair))
        memset(tile.overflows, 0, groups * sizeof(double))
    for i in range(groups):
        tile.count[i] = count


cdef void adopt_given_sums(const Call* call, const Piece* whole, Tile* tile) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(whole.groups):
        tile.sums[i] = Pair(call.given_dy[whole.first + i], call.given_dy_xhat[whole.first + i])
        tile.count[i] = given_count_at(call, whole.first + i)


cdef void weigh_sums(const Call* call, Piece group, Pair* sums, Pair* weight_sums) noexcept nogil:
    """Where each group has one weight, the sums of g and g * h are that weight's as well."""
    cdef const Py_ssize_t* stride = &call.loops.weight_stride[0]
    cdef Py_ssize_t i, at, groups = group.groups
    cdef double weight = 1
    group.groups = 1
    for i in range(groups):
        at = group.sample * stride[<int>SAMPLE] + group.group * stride[<int>GROUP]
        if weight_sums:
            weight_sums[at].first += sums[i].first
            weight_sums[at].second += sums[i].second
        if call.weight.data and call.weight.dtype == FLOAT32:
            weight = (<const float*>call.weight.data)[at]
        elif call.weight.data:
            weight = (<const double*>call.weight.data)[at]
        sums[i] = Pair(sums[i].first * weight, sums[i].second * weight)
        pass_groups(&group, &call.loops)


cdef void mark_huge(Progress* progress) noexcept nogil:
    cdef Tile* tile = &progress.workers.tile
    cdef Py_ssize_t i
    if progress.work.job.single:
        for i in range(progress.whole.groups):
            if tile.overflows[i] or is_huge(tile.sums[i]):
                tile.extreme[i] = progress.has_extremes = True


cdef void gradient_chunks(
    void* context, Py_ssize_t start, Py_ssize_t stop, int thread
) noexcept nogil:
    write_chunks(GRADIENT, <const Progress*>context, start, stop, thread)


cdef void adopt_statistics(Progress* progress) noexcept nogil:
    cdef const Call* call = &progress.work.job.call
    cdef const Piece* whole = &progress.whole
    cdef Tile* tile = &progress.workers.tile
    memcpy(tile.rstd, call.rstd + whole.first, whole.groups * sizeof(double))
    if call.mean:
        memcpy(tile.mean, call.mean + whole.first, whole.groups * sizeof(double))
    else:
        memset(tile.mean, 0, whole.groups * sizeof(double))
    mark_extremes(progress)


cdef void backward_rows(Progress* progress) noexcept nogil:
    """From the first block that float32 cannot do, the tile goes on a pass at a time."""
    cdef const Work* work = progress.work
    cdef Tile* tile = &progress.workers.tile
    cdef Sink sink = sink_of(progress.workers, tile, progress.weight_sums)
    adopt_statistics(progress)
    if not progress.has_extremes:
        leave_out(progress, work.kernels.run_rows(&work.job, &progress.whole, tile, &sink))
    if progress.whole.groups:
        backward_tile(progress)


cdef void backward_tile(Progress* progress) noexcept nogil:
    cdef const Work* work = progress.work
    cdef const Call* call = &work.job.call
    cdef const Piece* whole = &progress.whole
    cdef Tile* tile = &progress.workers.tile
    adopt_statistics(progress)
    sum_tile(progress)
    publish_counts(call, whole, tile)
    mark_huge(progress)
    if call.given_dy:
        adopt_given_sums(call, whole, tile)
    if call.given_dy or work.job.unweighted_sums:
        weigh_sums(call, whole[0], tile.sums, NULL if call.given_dy else progress.weight_sums)
        mark_huge(progress)
    if call.dx.data or (progress.weight_sums and not work.job.unweighted_sums):
        for_chunks(gradient_chunks, progress)


cdef void plan_tables(Work* work) noexcept nogil:
    """Give tiles and chunks that share weights their own tables, within 2% of the input's size."""
    cdef const Loops* loops = &work.job.call.loops
    cdef Py_ssize_t tiles = work.job.tiling.tiles, chunks = work.job.tiling.chunks
    cdef Py_ssize_t size = table_size(work), uses, few, tasks = 1
    work.tables = 1
    if chunks > 1 and not (
        work.job.unweighted_sums or varies_everywhere(loops, loops.weight_stride, ROW, CHANNEL, RUN)
    ):
        work.tables = chunks
        work.chunk_table_step = size
    if tiles < 2 or varies_everywhere(loops, loops.weight_stride, SAMPLE, GROUP, GROUP):
        return
    uses = work.values // max(size * work.tables, 1)
    # Without chunks, tasks are the only work for threads, so a small input gets a few anyway.
    few = min(uses // SHARING_ROWS, max(work.values // TASK_VALUES, 2), 8) if chunks == 1 else 1
    while 2 * tasks <= min(tiles, MOST_TASKS, max(uses // 256, few)):
        tasks *= 2
    work.tasks = tasks
    work.task_table_step = work.tables * size
    work.tables *= work.tasks


cdef void merge_tables(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Work* work = <const Work*>context
    cdef const Call* call = &work.job.call
    cdef double* dbias = <double*>work.workers[thread].scratch
    cdef double* dweight = dbias + TILE_LIMIT
    cdef Py_ssize_t block, first, count, i
    cdef Pair* sums
    for block in range(start, stop):
        first = block * TILE_LIMIT
        count = min(call.loops.weight_size - first, TILE_LIMIT)
        sums = work.weight_sums + first
        merge_pairwise(
            work.wide.add_arrays, &sums.first, work.tables, 2 * table_size(work), 2 * count
        )
        for i in range(count):
            dbias[i], dweight[i] = sums[i].first, sums[i].second
        if call.dbias.data:
            work.wide.convert(doubles(dbias), from_index(call.dbias, first), count)
        if call.dweight.data:
            work.wide.convert(doubles(dweight), from_index(call.dweight, first), count)


cdef void clear_tables(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    memset((<const Work*>context).weight_sums + start, 0, (stop - start) * sizeof(Pair))


cdef void run_backward(Work* work) noexcept nogil:
    cdef Py_ssize_t pairs = work.tables * table_size(work)
    cdef Py_ssize_t blocks = divide_up(work.job.call.loops.weight_size, TILE_LIMIT)
    if work.tables and not work.task_table_step:
        share(clear_tables, work, pairs, min(work.threads, threads_for(pairs, pairs)))
    run_tiles(work, backward_rows if work.job.fused else backward_tile)
    if work.tables:
        share(merge_tables, work, blocks, min(work.threads, threads_for(4 * pairs, blocks)))


cdef bint any_weight_sum_is_huge(const Work* work) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(work.job.call.loops.weight_size):
        if is_huge(work.weight_sums[i]):
            return True
    return False


cdef bint backward(const Call* call) noexcept nogil:
    cdef bint wants_sums = call.dweight.data != NULL or call.dbias.data != NULL
    cdef bint lane_weights = has_lane_weights(&call.loops)
    cdef Work work
    plan_work(&work, call, call.dx, SHARING_ROWS if wants_sums and lane_weights else 1, False)
    cdef const Py_ssize_t* stride = &call.loops.weight_stride[0]
    work.job.call.frozen = call.frozen and call.given_dy == NULL
    work.job.unweighted_sums = not (
        stride[<int>ROW] or stride[<int>CHANNEL] or call.activation or call.frozen or call.given_dy
    )

    # Where dx needs no sums of its own, the first pass only serves to spot a dy that overflows
    # float32. The weights' sums spot that too, afterwards, provided that the inputs survive.
    cdef bint in_place = call.dx.data != NULL and (
        call.dx.data == call.dy.data or call.dx.data == call.x.data
        or call.dx.data == call.dtotal.data
    )
    work.two_passes = work.job.unweighted_sums or (
        (call.dx.data != NULL and not call.frozen and call.given_dy == NULL)
        or (call.count != NULL and call.mask != NULL) or (in_place and work.job.single)
    )
    work.job.fused &= not (call.frozen or call.given_dy or call.count) and (
        shares_lane_weights(&work.job.call.loops) or not wants_sums
    )
    if wants_sums or not work.two_passes:
        plan_tables(&work)
    if not equip(&work):
        return False
    run_backward(&work)
    if work.job.single and not work.two_passes and any_weight_sum_is_huge(&work):
        work.two_passes = True
        run_backward(&work)
    give_back(work.memory, work.memory_size)
    return True
