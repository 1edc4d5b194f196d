# Shares an array among blocks, teams and threads. kernels/tour.cuh defines the words used here.
# It needs nothing from the includer.
#
# Where a tour sums for a statistic, its shape depends on that statistic's extent and on one
# sample's layout, never on the number of samples, the device or a pointer. That keeps the bits.

from libc.string cimport memset

ctypedef Py_ssize_t Index

cdef enum:
    DATA, STATISTIC, WEIGHT, MASK, OPERANDS

cdef enum Purpose:
    FOR_MOMENTS, FOR_Y, FOR_SUMS, FOR_DX

cdef enum:
    WARP = 32
    MOST_PACKS = 16


# The thresholds between regimes. Thread counts are powers of two.
cdef struct Tuning:
    Index values            # float32 values that a thread holds at once
    Index least_threads     # in a block
    Index held_threads      # the largest block that holds statistics in its registers
    Index stream_threads    # in a block that loops over a chunk
    Index least_tiles       # that a thread takes from a chunk
    Index most_tiles
    Index moment_tiles      # the longest float32 chain in a thread's moments
    Index column_items      # the fewest that repay a thread for setting up and merging a column
    Index busy_blocks       # enough to fill a device
    Index resident_threads  # that a large device runs at once, with 128 registers each
    Index run_packs         # a shorter run of 16-byte packs is too short for a team of its own
    Index least_rows        # that share one set of column sums
    Index most_rounds       # the longest float32 chain in a column sum


cdef Tuning tuning = Tuning(
    values=32, least_threads=128, held_threads=512, stream_threads=256, least_tiles=2,
    most_tiles=128, moment_tiles=16, column_items=16, busy_blocks=1024, resident_threads=65536,
    run_packs=16, least_rows=8, most_rounds=32,
)


cdef struct Dimension:
    Index size
    Index stride[4]  # for each operand


cdef struct Space:
    int rank
    Dimension of[6]  # innermost first


cdef struct Tour:
    Space cells, items
    Index threads, members, idle_teams, packs, width, rounds
    Index chunk_items  # 0 if a cell is never cut
    bint interleaved, columns
    # A model fixes the length of a row of features, so a kernel may be built for that length.
    # Images and sequences come in all sizes, which must share a few kernels. Over columns, nearly
    # all sizes get the same block in a forward pass, so that is tailored too.
    bint tailored


# The part of a tour that is compiled into a kernel.
cdef struct TourShape:
    int threads  # at most
    int members, teams  # 0 leaves them to the launch
    int interleaved, columns, chunked
    int whole  # no tile passes the end of its job
    int packs, width, cell_rank, item_rank
    int moving, spread, packed  # a bit for each operand
    int cells_still  # over columns, a bit for each dimension and operand whose stride is 0


cdef inline Index ceil_div(Index a, Index b) noexcept:
    return (a + b - 1) // b


cdef Index power_of_two(Index at_least) noexcept:
    cdef Index power = 1
    while power < at_least:
        power *= 2
    return power


cdef inline Index common_power(Index power, Index size) noexcept:
    """The greatest common divisor of a power of two and a size."""
    return min(power, size & -size)


cdef void append(Space* space, Index size, Index data, Index statistic, Index weight) noexcept:
    cdef Dimension* d = &space.of[space.rank]
    d.size = size
    d.stride[:] = [data, statistic, weight, 0]
    space.rank += 1


cdef void join(Space* space, const Dimension* outer) noexcept:
    """Add a loop, within the last if it can be: each costs the kernel a division."""
    cdef Dimension* last = &space.of[max(space.rank - 1, 0)]
    cdef bint continues = space.rank > 0
    cdef int operand
    for operand in range(OPERANDS):
        continues = continues and outer.stride[operand] == last.stride[operand] * last.size
    if continues:
        last.size *= outer.size
    elif outer.size != 1:
        space.of[space.rank] = outer[0]
        space.rank += 1


cdef Index volume(const Space* space) noexcept:
    cdef Index total = 1
    cdef int d
    for d in range(space.rank):
        total *= space.of[d].size
    return total


cdef Index dense_volume(const Space* space, int operand) noexcept:
    """How many values in a row are consecutive in `operand`."""
    cdef Index total = 1
    cdef int d
    for d in range(space.rank):
        if space.of[d].stride[operand] != total:
            break
        total *= space.of[d].size
    return total


cdef bint varies(const Space* space, int operand) noexcept:
    cdef int d
    for d in range(space.rank):
        if space.of[d].stride[operand]:
            return True
    return False


cdef Index teams(const Tour* tour) noexcept:
    return tour.threads // tour.members - tour.idle_teams


cdef Index tile_items(const Tour* tour) noexcept:
    return tour.packs * tour.members * (1 if tour.columns else tour.width)


cdef bint is_whole(const Tour* tour) noexcept:
    return tour.tailored and volume(&tour.items) % tile_items(tour) == 0


cdef Index chunks(const Tour* tour) noexcept:
    return ceil_div(volume(&tour.items), tour.chunk_items) if tour.chunk_items else 1


cdef Index jobs_per_chunk(const Tour* tour) noexcept:
    return volume(&tour.cells) // (tour.width if tour.columns else 1)


cdef Index blocks(const Tour* tour) noexcept:
    return ceil_div(chunks(tour) * jobs_per_chunk(tour), teams(tour) * tour.rounds)


cdef TourShape shape_of(const Tour* tour) noexcept:
    cdef TourShape shape = TourShape(
        threads=tour.threads, members=tour.members, teams=tour.threads // tour.members,
        interleaved=tour.interleaved, columns=tour.columns, chunked=tour.chunk_items != 0,
        whole=is_whole(tour), packs=tour.packs, width=tour.width, cell_rank=tour.cells.rank,
        item_rank=tour.items.rank, moving=0, spread=0, packed=0, cells_still=0,
    )
    cdef Space along = tour.cells if tour.columns else tour.items  # what a pack can cross
    cdef int operand, d
    if not tour.tailored:
        shape.threads = max(power_of_two(tour.threads), tuning.stream_threads)
        shape.members = shape.teams = 0
    along.rank = 0 if tour.columns else min(along.rank, 1)
    while volume(&along) % tour.width:
        along.rank += 1
    for operand in range(OPERANDS):
        shape.moving |= varies(&tour.items, operand) << operand
        shape.spread |= varies(&along, operand) << operand
        if along.of[0].stride[operand] == 1 and dense_volume(&along, operand) == volume(&along):
            shape.packed |= 1 << operand
        for d in range(tour.cells.rank if tour.columns else 0):
            shape.cells_still |= (not tour.cells.of[d].stride[operand]) << d * OPERANDS + operand
    return shape


cdef void pack_along_items(Tour* tour, Index widest, Index values) noexcept:
    """Set the width of a pack, and the most packs that a thread may hold."""
    if tour.items.rank and tour.items.of[0].stride[DATA] == 1:
        tour.width = common_power(widest, tour.items.of[0].size)
    if tour.width == 2 < widest and not tour.tailored:
        tour.width = 1  # too small a gain for kernels of its own
    tour.packs = min(max(values // tour.width, 1), MOST_PACKS)


cdef Index sector_members(const Tour* tour, Index count, Index widest) noexcept:
    """The smallest team whose packs fill a 32-byte sector, if `count` packs are enough."""
    return min(2 * widest // tour.width, power_of_two(count + 1) // 2)


cdef void fit_packs(Tour* tour, Index count) noexcept:
    """No more of them than the team needs for `count`."""
    cdef Index needed = ceil_div(count, tour.members)
    tour.packs = min(tour.packs, needed if tour.tailored else power_of_two(needed))


cdef bint hold(Tour* tour, Index widest, Index values) noexcept:
    """One tile for each cell. False if a block cannot hold that much.

    `widest` values make 16 bytes, and a thread may hold `values`.
    """
    pack_along_items(tour, widest, values)
    cdef Index count = volume(&tour.items) // tour.width, needed = ceil_div(count, tour.packs)
    # Where cells interleave in memory, a block takes enough of them to use 64 bytes in a row.
    cdef Index run = dense_volume(&tour.items, DATA), abreast = 1
    if run < volume(&tour.items):
        abreast = power_of_two(min(ceil_div(4 * widest, run), tour.cells.of[0].size))
    tour.interleaved = abreast > 1 and run == tour.width
    tour.members = power_of_two(needed)
    if abreast == 1 and needed > tuning.least_threads:
        tour.members = ceil_div(needed, WARP) * WARP  # alone in its block, so whole warps will do
    elif not tour.interleaved:
        tour.members = max(tour.members, sector_members(tour, count, widest))
    tour.threads = max(tour.members * abreast, tuning.least_threads)
    fit_packs(tour, count)
    # The largest block leaves a thread too few registers for the offsets of more than 8 packs.
    return tour.members * abreast <= tuning.held_threads // (1 if tour.packs <= 8 else 2)


cdef void stream(Tour* tour, Index widest, Index values, Purpose purpose) noexcept:
    """Cells cut into chunks, with packs along whichever is innermost in memory.

    Each of a thread's columns costs it registers, so for dx it takes at most four. Moments also
    cost a merge: a thread takes half the columns and twice the rows, in a block of half the warps.
    """
    cdef bint for_moments = purpose == FOR_MOMENTS
    cdef Index most_columns = min(widest, 4) if purpose == FOR_DX else widest
    cdef Index count = volume(&tour.items), least_tiles = tuning.least_tiles
    cdef Index strips = 1, line, abreast, tiles
    tour.threads = tuning.stream_threads
    tour.interleaved = tour.columns = tour.cells.rank and tour.cells.of[0].stride[DATA] == 1
    if tour.columns:
        line = dense_volume(&tour.cells, DATA)
        tour.width = common_power(max(widest // 2, 2) if for_moments else most_columns, line)
        tour.threads = max(tour.threads // (1 + for_moments), WARP)
        tour.tailored = for_moments or purpose == FOR_Y
        tour.packs = min(max(values // tour.width, 1), 8, power_of_two(count))
        # A block reads 128 bytes of each row, or all of a row that is not much longer.
        strips, abreast = line // tour.width, min(8 * widest // tour.width, WARP)
        if strips <= min(2 * abreast, WARP):
            abreast = power_of_two(strips)
        least_tiles = max(least_tiles, (1 + for_moments) * tuning.column_items // tour.packs)
        tour.members = power_of_two(ceil_div(count, tour.packs * least_tiles))
        tour.members = min(tour.members, tour.threads // abreast)
    else:
        pack_along_items(tour, widest, values)
        count //= tour.width
        tour.members = power_of_two(ceil_div(count, tour.packs))
        tour.members = min(max(tour.members, sector_members(tour, count, widest)), tour.threads)
        if tour.tailored or 4 * count <= tour.packs * tour.members:  # Few streams are so short.
            fit_packs(tour, count)

    tiles = ceil_div(count, tour.packs * tour.members) * ceil_div(strips, teams(tour))
    tiles = min(max(ceil_div(tiles, tuning.busy_blocks), least_tiles), tuning.most_tiles)
    if for_moments:
        tiles = min(tiles, tuning.moment_tiles)
    tour.chunk_items = tiles * tile_items(tour)
    if strips <= teams(tour):
        tour.idle_teams = teams(tour) % strips


cdef void merge(Tour* tour, bint interleaved) noexcept:
    """One team for each cell of an array of partial sums."""
    cdef Index abreast = 8 if interleaved else 1
    if not tour.items.rank:
        append(&tour.items, 1, volume(&tour.cells), 0, 0)  # One chunk takes the kernel of several.
    tour.members = power_of_two(ceil_div(volume(&tour.items), 4))
    tour.members = min(tour.members, 2 * tuning.stream_threads // abreast)
    tour.threads = max(tour.members * abreast, tuning.least_threads)
    tour.interleaved, tour.tailored = interleaved, False


cdef Tour empty_tour() noexcept:
    cdef Tour tour
    memset(&tour, 0, sizeof(tour))
    tour.members = tour.packs = tour.width = tour.rounds = 1
    return tour
