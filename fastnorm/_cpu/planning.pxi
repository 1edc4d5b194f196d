# Readies a call's work: its formats, prefetches, threads and memory.
#
# Needs tiling.pxi, memory.pxi, work.pxi, extremes.pxi, `single_kernels` and `double_kernels`.

from libc.stdint cimport uintptr_t

from fastnorm._call cimport (
    FLOAT16, FLOAT32, FLOAT64, GROUP, IDENTITY, INT32, LEAKY_RELU, ROW, SAMPLE, UNSCALED, Buffer,
    Call, DType, item_size,
)
from fastnorm._cpu.job cimport (
    ACTIVATED_BFLOAT16, ACTIVATED_FLOAT16, ACTIVATED_REAL, ALL_BFLOAT16, ALL_FLOAT16, ALL_REAL,
    BYTES, GAPPED, INTS, LINE, MASKED, MIXED, SHORTS, Format, Job, Kernels, Pair, Tiling,
    LaneArrays, Staged, has_lane_weights, shares_lane_weights,
)
from fastnorm._cpu.threads cimport threads_for
from fastnorm._cpu.thresholds cimport (
    BLOCK_BYTES, BLOCK_FOURS, BLOCK_ROWS, CACHED_BYTES, FAR_BLOCK_ROWS, NARROW_BYTES,
    NEAR_BYTES, OVERLAPPED_BYTES, REUSING_ROWS, STREAMED_BYTES,
)


cdef Format format_for(const Job* job, DType dtype, bint activated) noexcept nogil:
    """Where the arrays that a pass reads all have this type."""
    cdef bint real = dtype == (FLOAT32 if job.single else FLOAT64)
    if job.call.mask:
        return MASKED if real and not activated else MIXED
    if dtype == INT32:
        return INTS
    if not (real or job.single):
        return MIXED
    if dtype > FLOAT64:
        return BYTES if item_size(dtype) == 1 else SHORTS
    if real:
        return ACTIVATED_REAL if activated else ALL_REAL
    if dtype == FLOAT16:
        return ACTIVATED_FLOAT16 if activated else ALL_FLOAT16
    return ACTIVATED_BFLOAT16 if activated else ALL_BFLOAT16


cdef void choose_format(Job* job) noexcept nogil:
    cdef const Call* call = &job.call
    cdef Buffer[6] arrays = [call.x, job.source, job.output, call.residual, call.dy, call.dtotal]
    cdef DType dtype = call.x.dtype
    cdef bint alike = True
    cdef int i
    job.single = dtype <= FLOAT64 or item_size(dtype) <= 2
    for i in range(6):
        if arrays[i].data:
            job.single &= arrays[i].dtype != FLOAT64
            alike &= arrays[i].dtype == dtype
    if dtype > FLOAT64:
        alike = job.output.dtype == (FLOAT32 if job.single else FLOAT64)
    cdef bint activated = call.activation != IDENTITY and call.dy.data != NULL
    job.format = format_for(job, dtype, activated) if alike else MIXED
    job.source_format = format_for(job, job.source.dtype, False)
    job.call.skips_nan = call.skips_nan and dtype <= FLOAT64
    job.counts = call.mask != NULL or call.skips_nan
    if call.skips_nan:
        job.source_format = GAPPED if job.source_format == ALL_REAL else MIXED


cdef Py_ssize_t rows_in_block(const Job* job) noexcept nogil:
    """The columns family's decide its bits, so only a sample's own shape may count."""
    cdef const Py_ssize_t* size = &job.call.loops.size[0]
    cdef Py_ssize_t item = item_size(job.call.x.dtype), width = max(job.tiling.width, 1)
    cdef Py_ssize_t columns = size[<int>GROUP] * width
    if job.tiling.joins_samples:
        return size[<int>ROW] if size[<int>ROW] <= 3 * BLOCK_ROWS else 2 * BLOCK_ROWS
    if job.tiling.columns:
        if columns * item > NARROW_BYTES and size[<int>ROW] * columns * item > CACHED_BYTES:
            return FAR_BLOCK_ROWS
        return BLOCK_ROWS
    if job.call.dy.data:
        return max(BLOCK_BYTES // (2 * width * item) & -2, 2)
    return 4 * min(max(BLOCK_BYTES // (4 * width * item), 1), BLOCK_FOURS)


cdef void plan_prefetches(Work* work) noexcept nogil:
    """How far ahead a pass asks for its input, in values."""
    cdef const Tiling* tiling = &work.job.tiling
    cdef const Py_ssize_t* size = &work.job.call.loops.size[0]
    cdef Py_ssize_t rows = size[<int>ROW], stride = size[<int>GROUP] * tiling.width
    cdef Py_ssize_t across = tiling.tile_groups * tiling.width
    cdef Py_ssize_t item = item_size(work.job.call.x.dtype)
    work.summing_ahead = work.writing_ahead = work.job.block_ahead = 0
    if work.values * item <= CACHED_BYTES or tiling.joins_samples:
        return
    work.job.block_ahead = work.job.block_rows * tiling.width
    cdef Py_ssize_t near = NEAR_BYTES // item
    if rows > 1 and across < stride and across < 4 * near:
        near = stride
    work.summing_ahead = work.writing_ahead = near
    if tiling.columns and rows > 8:  # The sums take several rows at once, perhaps folded ones.
        work.summing_ahead = 512 // item if stride * item >= 4096 else 8 * max(stride, 512)
    if work.two_passes and rows * across * item <= OVERLAPPED_BYTES:
        work.writing_ahead = across if rows == 1 or across < stride else rows * stride


cdef bint can_fuse(const Job* job) noexcept nogil:
    """Whether it is a plain layer or RMS norm, or the like without weights, in a common type."""
    cdef const Call* call = &job.call
    if not job.tiling.whole_rows or job.format > ALL_REAL or job.counts or not job.output.data:
        return False
    return call.scaling != UNSCALED and (
        shares_lane_weights(&call.loops) or not (call.weight.data or call.bias.data)
    )


cdef void plan_work(
    Work* work, const Call* call, Buffer output, Py_ssize_t least_groups, bint one_pass
) noexcept nogil:
    cdef Job* job = &work.job
    job.call = call[0]
    job.source = call.total if call.residual.data else call.x
    job.output = output
    job.unweighted_sums = False
    job.centred = call.centred or call.bias.data != NULL or call.dbias.data != NULL
    choose_format(job)
    prefer_groups(&job.call.loops)
    cut(&job.tiling, &job.call.loops, least_groups, one_pass, call.mask != NULL)
    set_limits(job)
    work.wide = double_kernels
    work.kernels = single_kernels if job.single else double_kernels

    cdef const Py_ssize_t* size = &job.call.loops.size[0]
    cdef Py_ssize_t rows = size[<int>ROW], stride = size[<int>GROUP] * job.tiling.width
    work.values = size[<int>SAMPLE] * rows * stride
    cdef int arrays = 2 + (call.dy.data != NULL) + 2 * (call.residual.data != NULL)
    job.stream = arrays * work.values * item_size(output.dtype) >= STREAMED_BYTES and not (
        output.data == call.x.data or output.data == call.dy.data or job.tiling.joins_samples
    )
    job.fused = can_fuse(job)
    cdef Py_ssize_t row_bytes = job.tiling.width * item_size(output.dtype)
    if job.fused and (<uintptr_t>output.data | row_bytes) % LINE:
        job.stream = False  # Only whole lines can be streamed, and a fused loop cuts no row.
    work.partials = 4 if call.dy.data else 3
    work.tasks = job.tiling.tiles
    work.tables = work.task_table_step = work.chunk_table_step = 0


cdef inline bint needs_converting(const Job* job, Buffer parameter) noexcept nogil:
    cdef DType precision = FLOAT32 if job.single else FLOAT64
    if parameter.data == NULL:
        return False
    if not job.tiling.columns and shares_lane_weights(&job.call.loops):
        return item_size(parameter.dtype) > item_size(precision)
    return parameter.dtype != precision or <uintptr_t>parameter.data & (item_size(precision) - 1)


cdef bint equip(Work* work) noexcept nogil:
    """Choose the threads and make the call's one allocation. False if even one's is too much."""
    work.job.block_rows = rows_in_block(&work.job)
    plan_prefetches(work)
    cdef Call* call = &work.job.call
    cdef Py_ssize_t chunks = work.job.tiling.chunks
    cdef int effort = 1 + (call.dy.data != NULL) + (call.activation > LEAKY_RELU)
    cdef int threads = threads_for(effort * work.values, max(work.tasks, chunks))
    return equip_threads(work, threads) or (threads > 1 and equip_threads(work, 1))


cdef bint equip_threads(Work* work, int threads) noexcept nogil:
    cdef Call* call = &work.job.call
    cdef Py_ssize_t chunks = work.job.tiling.chunks
    work.threads = threads
    work.share_tiles = threads > 1 and share_waste(chunks, threads) + 0.1 < share_waste(
        work.tasks, threads
    )

    cdef DType precision = FLOAT32 if work.job.single else FLOAT64
    cdef Py_ssize_t parameter_size = round_up(call.loops.weight_size * item_size(precision), LINE)
    cdef bint convert_weight = needs_converting(&work.job, call.weight)
    cdef bint convert_bias = needs_converting(&work.job, call.bias)
    cdef Py_ssize_t partials = work.partials * chunks * work.job.tiling.tile_groups
    cdef Py_ssize_t partials_size = round_up(partials * sizeof(double), LINE) if chunks > 1 else 0
    cdef Py_ssize_t owners = 1 if work.share_tiles else threads
    cdef Py_ssize_t lane_size = lane_array_size(work)
    cdef Py_ssize_t sums_size = lane_size if call.dy.data else 0
    work.memory_size = (
        LINE + threads * (sizeof(Worker) + 2 * (lane_size + sums_size))
        + owners * partials_size
        + (convert_weight + convert_bias) * parameter_size
        + work.tables * table_size(work) * sizeof(Pair)
    )
    work.memory = borrow(work.memory_size)
    if work.memory == NULL:
        return False

    cdef char* space = <char*>work.memory + (-<uintptr_t>work.memory & (LINE - 1))
    cdef int i
    work.workers = <Worker*>space
    space += threads * sizeof(Worker)
    for i in range(threads):
        work.workers[i].lane_arrays = LaneArrays(
            Staged(space, NULL, 0, 0), Staged(space + lane_size, NULL, 0, 0),
            space + 2 * lane_size, space + 2 * lane_size + sums_size,
        )
        space += 2 * (lane_size + sums_size)
    work.job.reuses_weights = shares_lane_weights(&call.loops) and chunks == 1 and (
        work.values >= REUSING_ROWS * threads * call.loops.weight_size
    )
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
    work.wild_weights = has_wild_weights(work)
    return True


cdef inline Py_ssize_t lane_array_size(const Work* work) noexcept nogil:
    """Whole pages, since a load stalls behind a store to a slightly later place in another."""
    if work.job.tiling.columns or not (work.job.fused or has_lane_weights(&work.job.call.loops)):
        return 0
    return round_up(work.job.tiling.chunk_width * sizeof(double) + 2 * LINE, 4096)


cdef void convert_parameter(const Work* work, Buffer* parameter, Buffer converted) noexcept nogil:
    cdef const Kernels* kernels = work.wide if parameter.dtype == FLOAT64 else work.kernels
    kernels.convert(parameter[0], converted, work.job.call.loops.weight_size)
    parameter[0] = converted


cdef inline Py_ssize_t table_size(const Work* work) noexcept nogil:
    """Pairs in a table of weight sums: whole lines, so that threads share none."""
    return round_up(work.job.call.loops.weight_size, LINE // sizeof(Pair))


cdef inline double share_waste(Py_ssize_t count, Py_ssize_t threads) noexcept nogil:
    """The part of the threads' time that is idle when they share `count` equal things."""
    return 1 - <double>count / (divide_up(count, threads) * threads)
