# What the driver and the kernels share.
#
# A call's statistics, here called groups, are cut into tiles, and each tile's values into chunks.
# A kernel makes one pass over one chunk. All cuts depend on the shape alone, so neither the
# thread count nor the batch around a sample can change a bit.

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, SAMPLE, Buffer, Call, Loops, item_size


cdef enum:
    TILE_LIMIT = 1024  # groups in a tile, and columns in a tile of the columns family
    PADDED = TILE_LIMIT + 64  # room for a vector's overrun; keeps arrays off one cache set
    LINE = 64
    # Of output. Bypassing the cache costs 40% at 8 to 10 MiB, and saves 25% beyond this (Zen 5).
    STREAMED_BYTES = 12 << 20


cdef enum Pass:
    ADD            # total = x + residual
    PIVOTS         # a guess at each mean
    CENTRED_SUMS   # of d and d * d, where d = x - pivot
    APPLY          # y
    GRADIENT_SUMS  # of g * weight and g * weight * h
    GRADIENT       # dx, and the sums of g and g * h for each weight


cdef enum Format:
    # One type for every full-size array, with no mask or activation.
    ALL_FLOAT16, ALL_BFLOAT16, ALL_REAL
    ACTIVATED_FLOAT16, ACTIVATED_BFLOAT16, ACTIVATED_REAL  # the same with an activation
    MASKED         # as ALL_REAL, with a mask
    GAPPED         # as ALL_REAL, for sums that skip NaN
    BYTES, SHORTS  # integer x and float32 y
    QUANTIZED
    MIXED  # anything, decided for each vector


cdef struct Tiling:
    bint columns      # the kernel family
    Py_ssize_t width  # a group's contiguous values: channels * run
    Py_ssize_t span   # no tile crosses a multiple of this many groups
    Py_ssize_t tile_groups, tiles_per_span, tiles
    Py_ssize_t full_tiles  # in a span; each later one has a group fewer, or what is left
    Py_ssize_t chunk_rows, chunk_width, chunks_per_row, chunks


cdef struct Job:
    Call call
    Tiling tiling
    Buffer source          # what is normalized: x, or total
    Buffer output          # y or dx
    Format format
    Format source_format   # for PIVOTS and CENTRED_SUMS, which see no other array
    bint single            # float32 arithmetic, and so float32 weight and bias
    bint counts            # a mask or NaN leaves values out, so each group counts its own
    bint stream            # the output is too large to keep in cache
    bint tiny_var_matters  # eps does not hide a variance that underflowed
    bint unweighted_sums   # GRADIENT_SUMS leaves out a group's one weight, so gives its sums too


# Some groups' rows, from `start` to `stop` within their width.
cdef struct Piece:
    Py_ssize_t first, groups
    Py_ssize_t sample, group  # of the first
    Py_ssize_t slot  # the first group's place in a Tile
    Py_ssize_t first_row, rows
    Py_ssize_t row_step  # 1, except in a sample of the columns family
    Py_ssize_t start, stop
    Py_ssize_t ahead  # prefetch this many values ahead


cdef inline void pass_groups(Piece* piece, const Loops* loops) noexcept nogil:
    """Move on to the groups after these."""
    piece.first += piece.groups
    piece.slot += piece.groups
    piece.group += piece.groups
    if piece.group >= loops.size[<int>GROUP]:
        piece.sample += piece.group // loops.size[<int>GROUP]
        piece.group %= loops.size[<int>GROUP]


cdef inline Buffer from_index(Buffer array, Py_ssize_t index) noexcept nogil:
    return Buffer(<char*>array.data + index * item_size(array.dtype), array.dtype)


cdef inline bint has_lane_weights(const Loops* loops) noexcept nogil:
    """Whether a group's neighbouring values have neighbouring weights, as in layer norm."""
    return loops.size[<int>RUN] == 1 and loops.weight_stride[<int>CHANNEL] != 0


cdef inline bint shares_lane_weights(const Loops* loops) noexcept nogil:
    """Whether all rows of all groups have the same ones. The rows family then widens them."""
    cdef const Py_ssize_t* stride = &loops.weight_stride[0]
    return has_lane_weights(loops) and not (
        stride[<int>SAMPLE] or stride[<int>ROW] or stride[<int>GROUP]
    )


cdef struct Pair:
    double first, second


# As wide as a double, or a loop over both would be vectorized only from 64 groups on.
ctypedef long long Flag


# What is known of each group of a tile.
cdef struct Tile:
    double count[PADDED]
    double mean[PADDED]
    double var[PADDED]
    double rstd[PADDED]
    Pair sums[PADDED]
    double overflows[PADDED]  # chunks whose gradient sums float32 could not hold
    Flag extreme[PADDED]  # needs float64 arithmetic


cdef enum:
    SCRATCH_BYTES = 18 * PADDED * 8


# Where a pass adds its sums.
cdef struct Sink:
    Pair* groups   # by slot
    double* count  # by slot; only if the job counts
    Pair* weights  # (dbias, dweight) by weight index, or NULL
    void* scratch  # SCRATCH_BYTES, aligned to a LINE


ctypedef void (*Merge)(double* into, const double* other, Py_ssize_t size) noexcept nogil


# One for each instruction set and precision.
cdef struct Kernels:
    void (*run)(Pass, const Job*, const Piece*, const Tile*, const Sink*) noexcept nogil
    # Sets count, mean and var. True if it marked a group extreme.
    bint (*measure)(const Job*, const Piece*, Tile*, void* scratch) noexcept nogil
    # Sets rstd.
    void (*invert)(const Job*, Tile*, Py_ssize_t groups) noexcept nogil
    # Marks the groups whose mean or rstd is extreme. True if there are any.
    bint (*mark_extremes)(const Job*, Tile*, Py_ssize_t groups) noexcept nogil
    void (*convert)(Buffer source, Buffer target, Py_ssize_t count) noexcept nogil
    # A thread calls this before others may read what it streamed.
    void (*finish_streaming)() noexcept nogil

    # Only the float64 kernels have these.
    Merge add_arrays, merge_moments
    void (*blend)(
        double* running, const double* batch, const double* counts, Py_ssize_t groups,
        double momentum, bint unbiased,
    ) noexcept nogil
