# A launch: which kernel, on what grid, with which arguments. From the includer: tour.pxi.

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef extern from *:
    ctypedef unsigned long long uint128 "unsigned __int128"

cdef enum:
    ABSENT = -1

cdef enum Kernel:
    FORWARD_HELD, CHUNK_MOMENTS, MERGE_MOMENTS, NORMALIZE, CALIBRATE, REQUANTIZE, RESCALE,
    BACKWARD_HELD, CHUNK_SUMS, MERGE_SUMS, MERGE_PARAMETERS, INPUT_GRADIENT, SCORE_GROUPS,
    SCORE_WINDOWS

cdef list KERNEL_NAMES = """
    forward_held chunk_moments merge_moments normalize calibrate requantize rescale
    backward_held chunk_sums merge_sums merge_parameters input_gradient score_groups score_windows
""".split()


# The part of a call that is compiled into a kernel. An array appears as its type.
cdef struct Features:
    int x, y, residual, total, dy, dtotal, dx, weight, bias, partials
    int masked, centred, scaling, activation, frozen, skips_nan
    int given  # statistics in a forward call, sums in a backward one
    int running  # statistics are updated
    int corrected  # ddof is not 0
    int aligned  # every full-size array starts at a multiple of 16 bytes
    int aligned_small  # and so do the weight, the bias and the mask


cdef Features NO_FEATURES = Features(
    x=ABSENT, y=ABSENT, residual=ABSENT, total=ABSENT, dy=ABSENT, dtotal=ABSENT, dx=ABSENT,
    weight=ABSENT, bias=ABSENT, partials=ABSENT, masked=False, centred=True, scaling=0,
    activation=0, frozen=False, skips_nan=False, given=False, running=False, corrected=False,
    aligned=True, aligned_small=True,
)


# One compiled kernel. It is all ints, so its bytes can be a key.
cdef struct Variant:
    int kernel, in_double, device
    Features features
    TourShape shape


# The next three are the Divisor, Dimension and Tour of kernels/tour.cuh.
cdef struct Divisor:
    Index value
    uint64_t multiplier
    Index shift


cdef struct DeviceDimension:
    Divisor size
    Index stride[4]


cdef struct DeviceTour:
    DeviceDimension cell[5]
    DeviceDimension item[5]
    Divisor jobs_per_chunk
    Index jobs, items, chunk_items
    unsigned int teams, rounds
    Index plane, extent
    double* partials
    double* projections


cdef struct Launch:
    Variant variant
    Index blocks, block_x, block_y, shared_bytes
    DeviceTour tour


cpdef Divisor divisor(Index value) noexcept:
    """n // value is the high word of 2n * multiplier, shifted right."""
    cdef Index shift = 0
    value = max(value, 1)
    while (value - 1) >> shift:
        shift += 1
    return Divisor(value, ((<uint128>1 << 63 + shift) + value - 1) // <uint128>value, shift)


cdef void describe_space(DeviceDimension* to, const Space* space) noexcept:
    cdef int d
    for d in range(space.rank):
        to[d].size = divisor(space.of[d].size)
        memcpy(to[d].stride, space.of[d].stride, sizeof(to[d].stride))


cdef void describe_tour(Launch* launch, const Tour* tour) noexcept:
    cdef DeviceTour* to = &launch.tour
    launch.variant.shape, launch.blocks = shape_of(tour), blocks(tour)
    launch.block_x = tour.threads // tour.members if tour.interleaved else tour.members
    launch.block_y = tour.threads // launch.block_x
    # `exchange` of kernels/team.cuh
    launch.shared_bytes = 8 * max(4 * tour.threads, 16 * launch.block_x * tour.columns)
    describe_space(to.cell, &tour.cells)
    describe_space(to.item, &tour.items)
    to.jobs_per_chunk = divisor(jobs_per_chunk(tour))
    to.jobs, to.items = chunks(tour) * jobs_per_chunk(tour), volume(&tour.items)
    to.chunk_items, to.teams, to.rounds = tour.chunk_items or to.items, teams(tour), tour.rounds
