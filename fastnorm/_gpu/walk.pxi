# Shares an array among blocks, teams and threads. kernels/walk.cuh defines the words used here.
# It needs nothing from the includer.
#
# Where a walk sums for a statistic, its shape depends on that statistic's extent and on one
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


cdef struct Walk:
    Space cells, items
    Index threads, members, idle_teams, packs, width, rounds
    Index chunk_items  # 0 if a cell is never cut
    bint interleaved, columns
    # A model fixes the length of a row of features, so a kernel may be built for that length.
    # Images and sequences come in all sizes, which must share a few kernels. Over columns, nearly
    # all sizes get the same block in a forward pass, so that is tailored too.
    bint tailored


# The part of a walk that is compiled into a kernel.
cdef struct Layout:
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


cdef Index teams(const Walk* walk) noexcept:
    return walk.threads // walk.members - walk.idle_teams


cdef Index tile_items(const Walk* walk) noexcept:
    return walk.packs * walk.members * (1 if walk.columns else walk.width)


cdef bint is_whole(const Walk* walk) noexcept:
    return walk.tailored and volume(&walk.items) % tile_items(walk) == 0


cdef Index chunks(const Walk* walk) noexcept:
    return ceil_div(volume(&walk.items), walk.chunk_items) if walk.chunk_items else 1


cdef Index jobs_per_chunk(const Walk* walk) noexcept:
    return volume(&walk.cells) // (walk.width if walk.columns else 1)


cdef Index blocks(const Walk* walk) noexcept:
    return ceil_div(chunks(walk) * jobs_per_chunk(walk), teams(walk) * walk.rounds)


cdef Layout layout_of(const Walk* walk) noexcept:
    cdef Layout layout = Layout(
        threads=walk.threads, members=walk.members, teams=walk.threads // walk.members,
        interleaved=walk.interleaved, columns=walk.columns, chunked=walk.chunk_items != 0,
        whole=is_whole(walk), packs=walk.packs, width=walk.width, cell_rank=walk.cells.rank,
        item_rank=walk.items.rank, moving=0, spread=0, packed=0, cells_still=0,
    )
    cdef Space along = walk.cells if walk.columns else walk.items  # what a pack can cross
    cdef int operand, d
    if not walk.tailored:
        layout.threads = max(power_of_two(walk.threads), tuning.stream_threads)
        layout.members = layout.teams = 0
    along.rank = 0 if walk.columns else min(along.rank, 1)
    while volume(&along) % walk.width:
        along.rank += 1
    for operand in range(OPERANDS):
        layout.moving |= varies(&walk.items, operand) << operand
        layout.spread |= varies(&along, operand) << operand
        if along.of[0].stride[operand] == 1 and dense_volume(&along, operand) == volume(&along):
            layout.packed |= 1 << operand
        for d in range(walk.cells.rank if walk.columns else 0):
            layout.cells_still |= (not walk.cells.of[d].stride[operand]) << d * OPERANDS + operand
    return layout


cdef void pack_along_items(Walk* walk, Index widest, Index values) noexcept:
    """Set the width of a pack, and the most packs that a thread may hold."""
    if walk.items.rank and walk.items.of[0].stride[DATA] == 1:
        walk.width = common_power(widest, walk.items.of[0].size)
    if walk.width == 2 < widest and not walk.tailored:
        walk.width = 1  # too small a gain for kernels of its own
    walk.packs = min(max(values // walk.width, 1), MOST_PACKS)


cdef Index sector_members(const Walk* walk, Index count, Index widest) noexcept:
    """The smallest team whose packs fill a 32-byte sector, if `count` packs are enough."""
    return min(2 * widest // walk.width, power_of_two(count + 1) // 2)


cdef void fit_packs(Walk* walk, Index count) noexcept:
    """No more of them than the team needs for `count`."""
    cdef Index needed = ceil_div(count, walk.members)
    walk.packs = min(walk.packs, needed if walk.tailored else power_of_two(needed))


cdef bint hold(Walk* walk, Index widest, Index values) noexcept:
    """One tile for each cell. False if a block cannot hold that much.

    `widest` values make 16 bytes, and a thread may hold `values`.
    """
    pack_along_items(walk, widest, values)
    cdef Index count = volume(&walk.items) // walk.width, needed = ceil_div(count, walk.packs)
    # Where cells interleave in memory, a block takes enough of them to use 64 bytes in a row.
    cdef Index run = dense_volume(&walk.items, DATA), abreast = 1
    if run < volume(&walk.items):
        abreast = power_of_two(min(ceil_div(4 * widest, run), walk.cells.of[0].size))
    walk.interleaved = abreast > 1 and run == walk.width
    walk.members = power_of_two(needed)
    if abreast == 1 and needed > tuning.least_threads:
        walk.members = ceil_div(needed, WARP) * WARP  # alone in its block, so whole warps will do
    elif not walk.interleaved:
        walk.members = max(walk.members, sector_members(walk, count, widest))
    walk.threads = max(walk.members * abreast, tuning.least_threads)
    fit_packs(walk, count)
    # The largest block leaves a thread too few registers for the offsets of more than 8 packs.
    return walk.members * abreast <= tuning.held_threads // (1 if walk.packs <= 8 else 2)


cdef void stream(Walk* walk, Index widest, Index values, Purpose purpose) noexcept:
    """Cells cut into chunks, with packs along whichever is innermost in memory.

    Each of a thread's columns costs it registers, so for dx it takes at most four. Moments also
    cost a merge: a thread takes half the columns and twice the rows, in a block of half the warps.
    """
    cdef bint for_moments = purpose == FOR_MOMENTS
    cdef Index most_columns = min(widest, 4) if purpose == FOR_DX else widest
    cdef Index count = volume(&walk.items), least_tiles = tuning.least_tiles
    cdef Index strips = 1, line, abreast, tiles
    walk.threads = tuning.stream_threads
    walk.interleaved = walk.columns = walk.cells.rank and walk.cells.of[0].stride[DATA] == 1
    if walk.columns:
        line = dense_volume(&walk.cells, DATA)
        walk.width = common_power(max(widest // 2, 2) if for_moments else most_columns, line)
        walk.threads = max(walk.threads // (1 + for_moments), WARP)
        walk.tailored = for_moments or purpose == FOR_Y
        walk.packs = min(max(values // walk.width, 1), 8, power_of_two(count))
        # A block reads 128 bytes of each row, or all of a row that is not much longer.
        strips, abreast = line // walk.width, min(8 * widest // walk.width, WARP)
        if strips <= min(2 * abreast, WARP):
            abreast = power_of_two(strips)
        least_tiles = max(least_tiles, (1 + for_moments) * tuning.column_items // walk.packs)
        walk.members = power_of_two(ceil_div(count, walk.packs * least_tiles))
        walk.members = min(walk.members, walk.threads // abreast)
    else:
        pack_along_items(walk, widest, values)
        count //= walk.width
        walk.members = power_of_two(ceil_div(count, walk.packs))
        walk.members = min(max(walk.members, sector_members(walk, count, widest)), walk.threads)
        if walk.tailored or 4 * count <= walk.packs * walk.members:  # Few streams are so short.
            fit_packs(walk, count)

    tiles = ceil_div(count, walk.packs * walk.members) * ceil_div(strips, teams(walk))
    tiles = min(max(ceil_div(tiles, tuning.busy_blocks), least_tiles), tuning.most_tiles)
    if for_moments:
        tiles = min(tiles, tuning.moment_tiles)
    walk.chunk_items = tiles * tile_items(walk)
    if strips <= teams(walk):
        walk.idle_teams = teams(walk) % strips


cdef void merge(Walk* walk, bint interleaved) noexcept:
    """One team for each cell of an array of partial sums."""
    cdef Index abreast = 8 if interleaved else 1
    if not walk.items.rank:
        append(&walk.items, 1, volume(&walk.cells), 0, 0)  # One chunk takes the kernel of several.
    walk.members = power_of_two(ceil_div(volume(&walk.items), 4))
    walk.members = min(walk.members, 2 * tuning.stream_threads // abreast)
    walk.threads = max(walk.members * abreast, tuning.least_threads)
    walk.interleaved, walk.tailored = interleaved, False


cdef Walk empty_walk() noexcept:
    cdef Walk walk
    memset(&walk, 0, sizeof(walk))
    walk.members = walk.packs = walk.width = walk.rounds = 1
    return walk
