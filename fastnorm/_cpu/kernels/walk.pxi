# How the two families describe memory to their loops. A family knows the geometry and no format;
# a loop knows one format and one pass, and of the geometry only what a Stretches says.
#
# Needs storage.pxi, scratch.pxi and formulas.pxi.

from libc.stdint cimport uint8_t

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, SAMPLE, Buffer, Call, Loops
from fastnorm._cpu.job cimport (
    CENTRED_SUMS, GRADIENT_SUMS, MIXED, PADDED, Format, Job, LaneArrays, Pair, Pass, Piece, Sink,
)
from fastnorm._cpu.kernels.simd cimport DOUBLE_PRECISION, real, splat, vec
from fastnorm._cpu.thresholds cimport MOST_PICKS

cdef enum:
    ABSENT_VECTORS = PADDED // 2  # PADDED values, even with two lanes


# What differs between the lanes of a vector. Each of these is a bit.
cdef enum Lanes:
    ALIKE, OWN_WEIGHTS, OWN_STATISTICS, OWN_BOTH


cdef struct Place:
    Py_ssize_t at, weight_at, mask_at
    Py_ssize_t slot  # the group's, in the tile and in the scratch


# Runs of neighbouring values, equally long and equally spaced.
cdef struct Stretches:
    Place first, step
    Py_ssize_t count, length
    Py_ssize_t column  # where each starts in what is held for each lane
    bint stream


# A weight or bias. One that is absent or in the scratch stays put, so that no loop tests for it.
cdef struct Parameter:
    Buffer array
    Py_ssize_t moves  # all ones or 0, to combine with a place's weight_at


# The rows whose sums for the lanes' weights are still reals.
cdef struct Chain:
    Py_ssize_t rows, weight_at, length


# One pass over one piece.
cdef struct Walk:
    const Job* job
    Pass step
    Format form
    Lanes lanes
    Parameter weight, bias
    const uint8_t* mask
    bint mask_per_lane
    Py_ssize_t ahead  # the piece's
    Scratch* scratch
    Pair* group_sums
    double* counts
    Pair* weight_sums

    # The rows family's
    bint by_channel  # weights or the mask start again with each run
    bint converts  # the lanes' weights or biases are not reals
    LaneArrays* lane_arrays
    Chain chain
    unsigned picks  # the vectors that PIVOTS reads of each group
    int pick_lanes
    double pick_share
    Py_ssize_t pick_at[MOST_PICKS]

    # The columns family's
    Py_ssize_t samples


# A stretch's mask.
cdef struct Mask:
    const uint8_t* first
    Py_ssize_t moves  # all ones, or 0 where it is the same all along


# Absent parameters. A vector's alignment keeps their loads from straddling lines.
cdef vec ONES[ABSENT_VECTORS]
cdef vec ZEROS[ABSENT_VECTORS]
fill(<real*>ONES, splat(1), PADDED)

# A round's worth of a mask that is false, and of one that is true.
cdef const char* UNIFORM_MASKS[2]
UNIFORM_MASKS[:] = [b"\0" * 64, b"\1" * 64]
cdef const uint8_t* ANY_MASK = <const uint8_t*>UNIFORM_MASKS[1]


cdef inline Parameter parameter_or(Buffer given, real* absent) noexcept nogil:
    return Parameter(given, -1) if given.data else Parameter(reals(absent), 0)


cdef inline void start_walk(
    Walk* walk, Pass step, const Job* job, const Piece* piece, const Sink* sink
) noexcept nogil:
    cdef const Call* call = &job.call
    walk.job, walk.step = job, step
    walk.form = job.source_format if step == CENTRED_SUMS else job.format
    if DOUBLE_PRECISION and job.single:
        walk.form = MIXED
    walk.weight = parameter_or(call.weight, <real*>ONES)
    if step == GRADIENT_SUMS and job.unweighted_sums:
        walk.weight = Parameter(reals(<real*>ONES), 0)
    walk.bias = parameter_or(call.bias, <real*>ZEROS)
    walk.mask = call.mask
    walk.scratch = <Scratch*>sink.scratch
    walk.group_sums, walk.counts, walk.weight_sums = sink.groups, sink.count, sink.weights
    walk.ahead, walk.lane_arrays = piece.ahead, sink.lane_arrays
    walk.chain, walk.converts = Chain(0, 0, 0), False

    cdef const Loops* loops = &call.loops
    cdef bint weighted = step != CENTRED_SUMS and loops.weight_stride[<int>CHANNEL] != 0
    cdef bint runs = loops.size[<int>RUN] > 1
    walk.lanes = OWN_WEIGHTS if weighted and not runs else ALIKE
    walk.mask_per_lane = loops.mask_stride[<int>(RUN if runs else CHANNEL)] != 0
    walk.by_channel = runs and loops.size[<int>CHANNEL] > 1 and (weighted or walk.mask != NULL)


cdef inline const real* values_at(const Parameter* parameter, const Place* place) noexcept nogil:
    return <const real*>parameter.array.data + (place.weight_at & parameter.moves)


cdef inline vec splat_at(const Parameter* parameter, const Place* place) noexcept nogil:
    return splat_parameter(parameter.array, place.weight_at & parameter.moves)


cdef inline Mask mask_at(const Terms* terms, const Walk* walk, const Place* place) noexcept nogil:
    if not terms.masked:
        return Mask(ANY_MASK, 0)
    if walk.mask_per_lane:
        return Mask(walk.mask + place.mask_at, -1)
    return Mask(<const uint8_t*>UNIFORM_MASKS[walk.mask[place.mask_at] != 0], 0)


cdef inline const uint8_t* lanes_of(Mask mask, Py_ssize_t i) noexcept nogil:
    return mask.first + (i & mask.moves)


cdef inline Py_ssize_t index(
    const Py_ssize_t* strides, Py_ssize_t sample, Py_ssize_t row, Py_ssize_t group
) noexcept nogil:
    return sample * strides[<int>SAMPLE] + row * strides[<int>ROW] + group * strides[<int>GROUP]


cdef inline Place place_of(const Job* job, const Piece* piece, Py_ssize_t row) noexcept nogil:
    """Where a row of the piece's first group starts."""
    cdef const Loops* loops = &job.call.loops
    return Place(
        ((piece.sample * loops.size[<int>ROW] + row) * loops.size[<int>GROUP] + piece.group)
        * job.tiling.width,
        index(loops.weight_stride, piece.sample, row, piece.group),
        index(loops.mask_stride, piece.sample, row, piece.group),
        piece.slot,
    )


cdef inline Place step_along(const Job* job, int level) noexcept nogil:
    """From one row, group or channel to the next."""
    cdef const Loops* loops = &job.call.loops
    cdef Py_ssize_t values = loops.size[<int>RUN] if level == CHANNEL else job.tiling.width
    if level == ROW:
        values *= loops.size[<int>GROUP]
    return Place(values, loops.weight_stride[level], loops.mask_stride[level], level == GROUP)


cdef inline void advance(Place* place, const Place* step, Py_ssize_t times) noexcept nogil:
    place.at += step.at * times
    place.weight_at += step.weight_at * times
    place.mask_at += step.mask_at * times
    place.slot += step.slot * times


cdef inline void trim(
    const Walk* walk, Stretches* stretches, Py_ssize_t skipped, Py_ssize_t length
) noexcept nogil:
    stretches.first.at += skipped
    stretches.first.mask_at += skipped if walk.mask_per_lane else 0
    stretches.column += skipped
    stretches.length = length
