# A call in progress, and how its tiles and chunks reach the threads.
#
# Needs tiling.pxi.

from libc.string cimport memset

from fastnorm._call cimport FLOAT64, Buffer, Call
from fastnorm._cpu.job cimport (
    LINE, SCRATCH_BYTES, Job, Kernels, LaneArrays, Merge, Pair, Piece, Sink, Tile, pass_groups,
)
from fastnorm._cpu.threads cimport Body, parallel_for


cdef struct Worker:
    char scratch[SCRATCH_BYTES]
    Tile tile, spare
    double* partials  # for each chunk and group of its tile
    LaneArrays lane_arrays
    char rest_of_line[2 * LINE - 88]


cdef inline Sink sink_of(Worker* worker, Tile* tile, Pair* weight_sums) noexcept nogil:
    return Sink(&tile.sums[0], &tile.count[0], weight_sums, &worker.scratch[0], &worker.lane_arrays)


cdef struct Work


# One tile on its way through the passes, on one thread or on all.
cdef struct Progress:
    const Work* work
    Piece whole
    Worker* workers  # the first holds the tile's statistics
    int threads
    Pair* weight_sums
    bint has_extremes
    Py_ssize_t added  # groups whose totals are written already


ctypedef void (*TileStep)(Progress* progress) noexcept nogil


cdef struct Work:
    Job job
    const Kernels* kernels
    const Kernels* wide  # float64 arithmetic, whatever the job's
    TileStep step
    Py_ssize_t values, summing_ahead, writing_ahead
    int partials  # numbers that a chunk leaves for each group
    int threads
    bint share_tiles  # all threads take each tile together

    # A task's tiles run in order and add to the same tables of weight sums.
    Py_ssize_t tasks
    Py_ssize_t tables, task_table_step, chunk_table_step
    Pair* weight_sums
    bint two_passes
    bint wild_weights

    void* memory
    size_t memory_size
    Worker* workers


cdef inline Buffer doubles(const double* data) noexcept nogil:
    return Buffer(<void*>data, FLOAT64)


cdef inline Py_ssize_t first_tile(const Work* work, Py_ssize_t task) noexcept nogil:
    cdef Py_ssize_t tiles = work.job.tiling.tiles
    return task if work.tasks == tiles else task * tiles // work.tasks


cdef void run_tasks(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Work* work = <const Work*>context
    cdef Py_ssize_t task, tile
    cdef Progress progress
    progress.work = work
    progress.workers = work.workers + thread
    progress.threads = work.threads if work.share_tiles else 1
    progress.weight_sums, progress.added = NULL, 0
    for task in range(start, stop):
        if work.weight_sums:
            progress.weight_sums = work.weight_sums + task * work.task_table_step
            # Here, since a line that another core cleared would first have to be taken from it.
            memset(progress.weight_sums, 0, work.task_table_step * sizeof(Pair))
        for tile in range(first_tile(work, task), first_tile(work, task + 1)):
            progress.whole = whole_tile(&work.job.tiling, &work.job.call.loops, tile)
            work.step(&progress)
    if work.job.stream:
        work.kernels.finish_streaming()


cdef inline void share(Body body, void* context, Py_ssize_t count, int threads) noexcept nogil:
    if threads > 1:
        parallel_for(body, context, count, threads)
    else:
        body(context, 0, count, 0)


cdef void run_tiles(Work* work, TileStep step) noexcept nogil:
    work.step = step
    share(run_tasks, work, work.tasks, 1 if work.share_tiles else work.threads)


cdef inline void for_chunks(Body body, Progress* progress) noexcept nogil:
    if progress.work.values:
        share(body, progress, progress.work.job.tiling.chunks, progress.threads)


cdef inline void leave_out(Progress* progress, Py_ssize_t groups) noexcept nogil:
    """Make the tile start after its first groups."""
    cdef Piece* whole = &progress.whole
    cdef Py_ssize_t left = whole.groups - groups
    whole.groups = groups
    pass_groups(whole, &progress.work.job.call.loops)
    whole.slot, whole.groups = 0, left


cdef inline double* partial_of(const Progress* progress, Py_ssize_t chunk) noexcept nogil:
    return progress.workers.partials + progress.work.partials * chunk * progress.whole.groups


cdef void merge_pairwise(
    Merge merge, double* parts, Py_ssize_t count, Py_ssize_t stride, Py_ssize_t size
) noexcept nogil:
    """Merge into the first part, in a fixed tree: the error grows only with its depth."""
    cdef Py_ssize_t part, gap = 1
    while gap < count:
        part = 0
        while part + gap < count:
            merge(parts + part * stride, parts + (part + gap) * stride, size)
            part += 2 * gap
        gap *= 2


cdef void publish_counts(const Call* call, const Piece* whole, const Tile* tile) noexcept nogil:
    cdef Py_ssize_t i
    if call.count:
        for i in range(whole.groups):
            call.count[whole.first + i] = <long long>tile.count[i]
