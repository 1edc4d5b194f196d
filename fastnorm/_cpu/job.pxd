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


cdef enum Pass:
    ADD            # total = x + residual
    PIVOTS         # a guess at each mean
    CENTRED_SUMS   # of d and d * d, where d = x - pivot
    APPLY          # y
    GRADIENT_SUMS  # of g * weight and g * weight * h
    GRADIENT       # dx, and the sums of g and g * h for each weight


cdef enum Format:
    # One type for every full-size array, with no mask, and in backward no activation.
    ALL_FLOAT16, ALL_BFLOAT16, ALL_REAL
    ACTIVATED_FLOAT16, ACTIVATED_BFLOAT16, ACTIVATED_REAL  # the same, backward with one
    MASKED         # as ALL_REAL, with a mask
    GAPPED         # as ALL_REAL, for sums that skip NaN
    BYTES, SHORTS, INTS  # x has integers of 8 or 16 bits, or is int32; y has reals
    MIXED  # anything, decided for each vector


cdef struct Tiling:
    bint columns      # the kernel family
    bint whole_rows   # each group is one row, which is short enough to stay in cache
    bint joins_samples  # a tile of the columns family holds several small samples
    Py_ssize_t width  # a group's contiguous values: channels * run
    Py_ssize_t span   # no tile crosses a multiple of this many groups
    Py_ssize_t tile_groups, tiles_per_span, tiles
    Py_ssize_t full_tiles  # in a span; each later one has `unit` groups fewer, or what is left
    Py_ssize_t unit
    Py_ssize_t layers  # times that the tiles repeat, each with one row; or 1, with all rows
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
    double least_rstd, largest_rstd, largest_mean  # beyond which a group is extreme
    bint fused             # run_rows does the tiles
    bint centred           # the formulas need a mean or a bias
    bint reuses_weights    # so many rows share the lanes' weights that an aligned copy pays
    Py_ssize_t block_rows  # that a fused job does at a time, or whose columns are summed at a time
    Py_ssize_t block_ahead  # how far a fused job prefetches, in values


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
    """Whether all rows of all groups have the same ones."""
    cdef const Py_ssize_t* stride = &loops.weight_stride[0]
    return has_lane_weights(loops) and not (
        stride[<int>SAMPLE] or stride[<int>ROW] or stride[<int>GROUP]
    )


cdef struct Pair:
    double first, second


# As wide as a double, or a loop over both would be vectorized only from 64 groups on.
ctypedef long long Flag


cdef inline Py_ssize_t run_length(
    const Flag* flags, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """How many flags from `start` on are as true or false as that one."""
    cdef Py_ssize_t i = start + 1
    while i < stop and (flags[i] != 0) == (flags[start] != 0):
        i += 1
    return i - start


cdef inline double huge_sum() noexcept nogil:
    """A gradient sum from this size on is too near float32's limit to trust."""
    return 2.0**80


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


# A thread's copy of some weights or biases.
cdef struct Staged:
    void* values
    const void* source
    Py_ssize_t length, item


# A thread's arrays with an entry for each lane of a chunk's row, in the kernels' own precision.
cdef struct LaneArrays:
    Staged weight, bias
    void* first  # the sums of g
    void* second  # and of g * h


# Where a pass adds its sums.
cdef struct Sink:
    Pair* groups   # by slot
    double* count  # by slot; only if the job counts
    Pair* weights  # (dbias, dweight) by weight index, or NULL
    void* scratch  # SCRATCH_BYTES, aligned to a LINE
    LaneArrays* lane_arrays


ctypedef void (*Merge)(double* into, const double* other, Py_ssize_t size) noexcept nogil


# One for each instruction set and precision.
cdef struct Kernels:
    # All passes, forward or backward, over a tile of a fused job. Returns the groups it has done.
    Py_ssize_t (*run_rows)(const Job*, const Piece*, Tile*, const Sink*) noexcept nogil
    void (*run)(Pass, const Job*, const Piece*, const Tile*, const Sink*) noexcept nogil
    # Sets count, mean and var. True if it marked a group extreme.
    bint (*measure)(const Job*, const Piece*, Tile*, const Sink*) noexcept nogil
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
