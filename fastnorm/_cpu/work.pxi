# A call in progress: its job, its memory, and how its tiles reach the threads.

from libc.stdint cimport uintptr_t
from libc.stdlib cimport malloc

from fastnorm._call cimport (
    BFLOAT16, FLOAT16, FLOAT32, FLOAT64, GROUP, IDENTITY, ROW, SAMPLE, Buffer, Call, DType,
    item_size,
)
from fastnorm._cpu.job cimport (
    ACTIVATED, ALL_BFLOAT16, ALL_FLOAT16, ALL_REAL, GAPPED, INTEGER, LINE, MASKED, MIXED,
    SCRATCH_BYTES, Format, Job, Kernels, Pair, Pass, Piece, Sink, Tile, has_lane_weights,
    pass_groups,
)
from fastnorm._cpu.threads cimport Task, available_threads, parallel_for

cdef enum:
    VALUES_PER_THREAD = 12288  # fewer are done before another thread would wake
    STREAMED_BYTES = 8 << 20   # of output
    NEAR_BYTES = 4096          # how far a pass over new data prefetches
    OVERLAPPED_BYTES = 1 << 20  # the largest tile that is fetched during the one before


cdef struct Worker:
    char scratch[SCRATCH_BYTES]
    Tile tile, spare
    double* partials  # three numbers for each chunk and group of its tile
    char rest_of_line[LINE - 8]


cdef struct Work


# One tile on its way through the passes, on one thread or on all.
cdef struct Progress:
    const Work* work
    Piece whole
    Worker* workers  # the first holds the tile's statistics
    int threads
    Pair* weight_sums
    bint has_extremes


ctypedef void (*TileStep)(Progress* progress) noexcept nogil


cdef struct Work:
    Job job
    const Kernels* kernels
    const Kernels* wide  # float64 arithmetic, whatever the job's
    TileStep step
    Py_ssize_t values, near, next_tile
    int threads
    bint share_tiles  # all threads take each tile together

    # A task's tiles run in order and add to the same tables of weight sums.
    Py_ssize_t tasks
    Py_ssize_t tables, task_table_step, chunk_table_step
    Pair* weight_sums
    bint two_passes

    void* memory
    Worker* workers


cdef inline Buffer from_index(Buffer array, Py_ssize_t index) noexcept nogil:
    return Buffer(<char*>array.data + index * item_size(array.dtype), array.dtype)


cdef inline Buffer doubles(const double* data) noexcept nogil:
    return Buffer(<void*>data, FLOAT64)


cdef Format format_for(const Job* job, DType dtype, bint activated) noexcept nogil:
    """Where the arrays that a pass reads all have this type."""
    cdef bint masked = job.call.mask != NULL
    if dtype == (FLOAT32 if job.single else FLOAT64):
        if masked:
            return MIXED if activated else MASKED
        return ACTIVATED if activated else ALL_REAL
    if masked or activated or not job.single:
        return MIXED
    return ALL_FLOAT16 if dtype == FLOAT16 else ALL_BFLOAT16 if dtype == BFLOAT16 else INTEGER


cdef void choose_format(Job* job) noexcept nogil:
    cdef const Call* call = &job.call
    cdef Buffer[6] arrays = [call.x, job.source, job.output, call.residual, call.dy, call.dtotal]
    cdef DType dtype = call.x.dtype
    cdef bint alike = True
    cdef int i
    job.single = True
    for i in range(6):
        if arrays[i].data:
            job.single &= arrays[i].dtype != FLOAT64
            alike &= arrays[i].dtype == dtype
    if dtype > FLOAT64:
        alike = job.output.dtype == FLOAT32
    job.format = format_for(job, dtype, call.activation != IDENTITY) if alike else MIXED
    job.source_format = format_for(job, job.source.dtype, False)
    job.call.skips_nan = call.skips_nan and dtype <= FLOAT64
    job.counts = call.mask != NULL or call.skips_nan
    if call.skips_nan:
        job.source_format = GAPPED if job.source_format == ALL_REAL else MIXED


cdef void plan_work(
    Work* work, const Call* call, Buffer output, Py_ssize_t least_groups
) noexcept nogil:
    cdef Job* job = &work.job
    job.call = call[0]
    job.source = call.total if call.residual.data else call.x
    job.output = output
    choose_format(job)
    prefer_groups(&job.call.loops)
    cut(&job.tiling, &job.call.loops, least_groups)
    work.wide = double_kernels
    work.kernels = single_kernels if job.single else double_kernels

    cdef const Py_ssize_t* size = &job.call.loops.size[0]
    cdef Py_ssize_t rows = size[<int>ROW], stride = size[<int>GROUP] * job.tiling.width
    cdef Py_ssize_t item = item_size(call.x.dtype)
    cdef Py_ssize_t across = job.tiling.tile_groups * job.tiling.width
    work.values = size[<int>SAMPLE] * rows * stride
    job.stream = work.values * item_size(output.dtype) >= STREAMED_BYTES and (
        output.data != call.x.data and output.data != call.dy.data
    )
    work.near = NEAR_BYTES >> (item >> 1 if item < 8 else 3)
    if job.tiling.columns and stride * item >= 4096:
        work.near = 512 // item
    elif job.tiling.columns and rows > 8:
        work.near = max(work.near, 8 * stride)
    elif rows > 1 and across < stride and across < 4 * work.near:
        work.near = stride
    work.next_tile = across if rows == 1 or across < stride else rows * stride
    if rows * across * item > OVERLAPPED_BYTES:
        work.next_tile = work.near

    work.tasks = job.tiling.tiles
    work.tables = work.task_table_step = work.chunk_table_step = 0


cdef inline Py_ssize_t whole_lines(Py_ssize_t size) noexcept nogil:
    return (size + LINE - 1) & -LINE


cdef inline bint needs_converting(Buffer parameter, DType precision) noexcept nogil:
    return parameter.data != NULL and (
        parameter.dtype != precision or <uintptr_t>parameter.data % item_size(precision) != 0
    )


cdef bint keeps_half_weights(const Job* job) noexcept nogil:
    """Where each value has its own weight, a widened copy would double the weights' traffic."""
    cdef const Call* call = &job.call
    return (
        (job.format == ALL_FLOAT16 or job.format == ALL_BFLOAT16)
        and (call.weight.data == NULL or call.weight.dtype == call.x.dtype)
        and (call.bias.data == NULL or call.bias.dtype == call.x.dtype)
        and has_lane_weights(&call.loops) and not job.tiling.columns
    )


cdef bint equip(Work* work) noexcept nogil:
    """Choose the threads and make the call's one allocation. False if that failed."""
    cdef Call* call = &work.job.call
    cdef Py_ssize_t chunks = work.job.tiling.chunks
    cdef Py_ssize_t threads = min(work.values // VALUES_PER_THREAD, max(work.tasks, chunks))
    threads = min(threads, available_threads()) if threads > 1 else 1
    work.threads = threads
    work.share_tiles = threads > 1 and share_waste(chunks, threads) + 0.1 < share_waste(
        work.tasks, threads
    )

    cdef DType precision = FLOAT32 if work.job.single else FLOAT64
    cdef Py_ssize_t parameter_size = whole_lines(call.loops.weight_size * item_size(precision))
    work.job.stored_weights = keeps_half_weights(&work.job)
    cdef bint widens = not work.job.stored_weights
    cdef bint convert_weight = widens and needs_converting(call.weight, precision)
    cdef bint convert_bias = widens and needs_converting(call.bias, precision)
    cdef Py_ssize_t partials_size = whole_lines(
        3 * chunks * work.job.tiling.tile_groups * sizeof(double) if chunks > 1 else 0
    )
    cdef Py_ssize_t owners = 1 if work.share_tiles else threads
    work.memory = malloc(
        LINE + threads * sizeof(Worker) + owners * partials_size
        + (convert_weight + convert_bias) * parameter_size
        + work.tables * table_size(work) * sizeof(Pair)
    )
    if work.memory == NULL:
        return False

    cdef char* space = <char*>work.memory + (-<uintptr_t>work.memory & (LINE - 1))
    cdef int i
    work.workers = <Worker*>space
    space += threads * sizeof(Worker)
    for i in range(owners):
        work.workers[i].partials = <double*>space
        space += partials_size
    if convert_weight:
        convert_parameter(work, &call.weight, Buffer(space, precision))
        space += parameter_size
    if convert_bias:
        convert_parameter(work, &call.bias, Buffer(space, precision))
        space += parameter_size
    work.weight_sums = <Pair*>space if work.tables else NULL
    return True


cdef void convert_parameter(const Work* work, Buffer* parameter, Buffer converted) noexcept nogil:
    cdef const Kernels* kernels = work.wide if parameter.dtype == FLOAT64 else work.kernels
    kernels.convert(parameter[0], converted, work.job.call.loops.weight_size)
    parameter[0] = converted


cdef inline Py_ssize_t table_size(const Work* work) noexcept nogil:
    """Pairs in a table of weight sums: whole lines, so that threads share none."""
    return (work.job.call.loops.weight_size + 3) & -4


cdef inline double share_waste(Py_ssize_t count, Py_ssize_t threads) noexcept nogil:
    """The part of the threads' time that is idle when they share `count` equal things."""
    return 1 - <double>count / (divide_up(count, threads) * threads)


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
    progress.weight_sums = NULL
    for task in range(start, stop):
        if work.weight_sums:
            progress.weight_sums = work.weight_sums + task * work.task_table_step
        for tile in range(first_tile(work, task), first_tile(work, task + 1)):
            progress.whole = whole_tile(&work.job.tiling, &work.job.call.loops, tile)
            work.step(&progress)
    if work.job.stream:
        work.kernels.finish_streaming()


cdef inline void share(Task task, void* context, Py_ssize_t count, int threads) noexcept nogil:
    if threads > 1:
        parallel_for(task, context, count, threads)
    else:
        task(context, 0, count, 0)


cdef void run_tiles(Work* work, TileStep step) noexcept nogil:
    work.step = step
    share(run_tasks, work, work.tasks, 1 if work.share_tiles else work.threads)


cdef inline void for_chunks(Task task, Progress* progress) noexcept nogil:
    if progress.work.values:
        share(task, progress, progress.work.job.tiling.chunks, progress.threads)


cdef inline double* partial_of(const Progress* progress, Py_ssize_t chunk) noexcept nogil:
    return progress.workers.partials + 3 * chunk * progress.whole.groups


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
    cdef bint extreme
    while part.slot < piece.groups:
        extreme = tile.extreme[part.slot]
        part.groups = 1
        while part.slot + part.groups < piece.groups and (
            tile.extreme[part.slot + part.groups] == extreme
        ):
            part.groups += 1
        (work.wide if extreme else work.kernels).run(step, &work.job, &part, tile, sink)
        pass_groups(&part, &work.job.call.loops)


cdef void write_chunks(
    Pass step, const Progress* progress, Py_ssize_t start, Py_ssize_t stop, int thread
) noexcept nogil:
    """The last pass. After a first, it starts on the chunks that are still in cache."""
    cdef const Work* work = progress.work
    cdef Sink sink = Sink(NULL, NULL, NULL, &progress.workers[thread].scratch[0])
    cdef Py_ssize_t i, chunk
    cdef Piece piece
    for i in range(start, stop):
        chunk = start + stop - 1 - i if work.two_passes else i
        piece = chunk_of(&work.job.tiling, &progress.whole, chunk)
        piece.ahead = work.next_tile if work.two_passes else work.near
        if progress.weight_sums:
            sink.weights = progress.weight_sums + chunk * work.chunk_table_step
        run_by_precision(step, progress, &piece, &sink)
    if work.job.stream and progress.threads > 1:
        work.kernels.finish_streaming()


ctypedef void (*Merge)(double* into, const double* other, Py_ssize_t size) noexcept nogil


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
