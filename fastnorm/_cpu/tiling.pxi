# Chooses the kernel family and cuts a call into tiles and chunks, from its shape alone.
# Needs nothing from its includer.

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, SAMPLE, Loops
from fastnorm._cpu.job cimport TILE_LIMIT, Piece, Tiling, pass_groups
from fastnorm._cpu.thresholds cimport (
    CHUNK, FOLDED_ROWS, LAYERED_ROW, SMALL_SAMPLE, SMALL_TILE, WHOLE_ROW,
)


cdef inline Py_ssize_t divide_up(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b if a > b else a > 0


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t power_of_two) noexcept nogil:
    return (size + power_of_two - 1) & -power_of_two


cdef inline Py_ssize_t even_share(
    Py_ssize_t size, Py_ssize_t limit, Py_ssize_t multiple
) noexcept nogil:
    """The size of the fewest equal parts within the limit; a multiple as far as there is room."""
    if size <= limit:
        return max(size, 1)
    while multiple > limit:
        multiple //= 2
    limit -= limit % multiple
    return divide_up(divide_up(size, divide_up(size, limit)), multiple) * multiple


cdef inline Py_ssize_t even_count(Py_ssize_t size, Py_ssize_t limit) noexcept nogil:
    """The fewest parts within the limit; one, or a number that two threads share evenly."""
    return min(divide_up(size, 2 * limit) * 2, size) if size > limit else size > 0


cdef void prefer_groups(Loops* loops) noexcept nogil:
    """With one row, samples can pass for groups, and lanes can lie across groups."""
    if loops.size[<int>ROW] == 1 and loops.size[<int>GROUP] == 1:
        loops.size[<int>GROUP] = loops.size[<int>SAMPLE]
        loops.weight_stride[<int>GROUP] = loops.weight_stride[<int>SAMPLE]
        loops.mask_stride[<int>GROUP] = loops.mask_stride[<int>SAMPLE]
        loops.size[<int>SAMPLE] = 1
        loops.weight_stride[<int>SAMPLE] = loops.mask_stride[<int>SAMPLE] = 0


cdef inline bint varies_everywhere(
    const Loops* loops, const Py_ssize_t* strides, int a, int b, int c
) noexcept nogil:
    return (
        (strides[a] or loops.size[a] == 1)
        and (strides[b] or loops.size[b] == 1)
        and (strides[c] or loops.size[c] == 1)
    )


cdef bint suits_columns(const Loops* loops, Py_ssize_t width) noexcept nogil:
    cdef const Py_ssize_t* weight = &loops.weight_stride[0]
    cdef const Py_ssize_t* mask = &loops.mask_stride[0]
    cdef Py_ssize_t rows = loops.size[<int>ROW]
    # With 32 rows, columns take 0.67 of the time of the rows family at a run of 49, and 0.97 at
    # 121. With 8 rows they take 0.83 at a run of 16 and 1.12 at 49, and with 4 they gain nothing.
    if rows >= 8:
        if width > (TILE_LIMIT if loops.size[<int>RUN] == 1 else 128):
            return False
    elif width > (8 if rows >= 4 else 1):
        return False
    # The weight must follow the rows or the columns, and the mask all columns or none.
    if weight[<int>ROW] and (weight[<int>GROUP] or weight[<int>CHANNEL]):
        return False
    if weight[<int>CHANNEL] and not weight[<int>GROUP] and loops.size[<int>GROUP] > 1:
        return False
    return not (mask[<int>GROUP] or mask[<int>CHANNEL] or mask[<int>RUN]) or varies_everywhere(
        loops, mask, GROUP, CHANNEL, RUN
    )


cdef void share_span(Tiling* tiling, Py_ssize_t limit) noexcept nogil:
    """Tiles that differ by one unit at most."""
    cdef Py_ssize_t units = divide_up(tiling.span, tiling.unit)
    tiling.tiles_per_span = even_count(units, divide_up(min(limit, TILE_LIMIT), tiling.unit))
    cdef Py_ssize_t most = max(divide_up(units, tiling.tiles_per_span), 1)
    tiling.tile_groups = most * tiling.unit
    tiling.full_tiles = units - tiling.tiles_per_span * (most - 1)


cdef bint has_small_samples(const Loops* loops, Py_ssize_t width) noexcept nogil:
    """Whether a tile of the columns family may hold several. Their number must not matter."""
    cdef Py_ssize_t rows = loops.size[<int>ROW], columns = loops.size[<int>GROUP] * width
    return 1 < rows < 2 * FOLDED_ROWS and 0 < rows * columns <= SMALL_SAMPLE and (
        2 * columns <= TILE_LIMIT
    )


cdef void cut(
    Tiling* tiling, const Loops* loops, Py_ssize_t least_groups, bint one_pass, bint masked
) noexcept nogil:
    """least_groups may widen tiles of one row; that changes no group's own sums."""
    cdef Py_ssize_t rows = max(loops.size[<int>ROW], 1), groups = loops.size[<int>GROUP]
    tiling.width = loops.size[<int>CHANNEL] * loops.size[<int>RUN]
    cdef Py_ssize_t width = max(tiling.width, 1), spans = loops.size[<int>SAMPLE], limit
    tiling.columns = suits_columns(loops, width)
    tiling.span = groups
    tiling.chunk_width = even_share(width, CHUNK, 256)

    tiling.joins_samples = tiling.columns and not masked and has_small_samples(loops, width)
    tiling.layers = tiling.unit = 1

    if tiling.joins_samples:
        limit = 1  # samples: a power of two, as folded rows are
        while not loops.weight_stride[<int>SAMPLE] and (
            2 * limit * groups * width <= min(TILE_LIMIT, SMALL_TILE // rows)
        ):
            limit *= 2
        tiling.span, spans = spans * groups, 1
        tiling.tile_groups, tiling.chunk_rows = limit * groups, rows
        tiling.full_tiles = tiling.tiles_per_span = divide_up(tiling.span, tiling.tile_groups)
    elif tiling.columns:
        tiling.tile_groups = even_share(groups, TILE_LIMIT // width, 32 if width % 32 else 1)
        tiling.full_tiles = tiling.tiles_per_span = divide_up(groups, tiling.tile_groups)
        # Tall chunks spread the cost of sampling, setting up and collecting each column: 784x256
        # takes 34 us in four chunks and 30 in two, but more chunks can use more threads.
        limit = max(CHUNK // (tiling.tile_groups * width), min(max(rows // 4, 128), 512))
        limit = divide_up(rows, even_count(rows, limit))
        tiling.chunk_rows = round_up(limit, 32 if groups * width % 16 else 8)
    elif rows > 1 and one_pass and width >= LAYERED_ROW:
        share_span(tiling, max(CHUNK // width, 1))  # With nothing to sum, go in address order.
        tiling.layers, tiling.chunk_rows, rows = rows, 1, 1
    elif rows > 1:
        share_span(tiling, max(CHUNK // (rows * width), divide_up(TILE_LIMIT, width)))
        tiling.chunk_rows = even_share(rows, max(CHUNK // (tiling.tile_groups * width), 1), 1)
    else:
        tiling.span = spans * groups
        spans = 1
        if width <= WHOLE_ROW and tiling.span >= 16:
            tiling.unit = 4  # as its loops take them
        limit = min(max(tiling.span * width // 4, SMALL_TILE), CHUNK)
        share_span(tiling, max(limit // width, least_groups) if tiling.span > 1 else 1)
        tiling.chunk_rows = 1

    tiling.tiles = spans * tiling.layers * tiling.tiles_per_span
    tiling.chunks_per_row = divide_up(width, tiling.chunk_width)
    tiling.chunks = tiling.chunks_per_row * divide_up(rows, tiling.chunk_rows)
    tiling.whole_rows = not tiling.columns and loops.size[<int>ROW] == 1 and (
        0 < tiling.width <= WHOLE_ROW
    )


cdef inline Piece whole_tile(
    const Tiling* tiling, const Loops* loops, Py_ssize_t tile
) noexcept nogil:
    cdef Py_ssize_t span = tile // tiling.tiles_per_span if tile >= tiling.tiles_per_span else 0
    tile -= span * tiling.tiles_per_span
    cdef Py_ssize_t first = tile * tiling.tile_groups
    first -= tiling.unit * max(tile - tiling.full_tiles, 0)
    cdef Piece piece = Piece(
        first=0, groups=span * tiling.span + first, sample=0, group=0, slot=0, first_row=0,
        rows=loops.size[<int>ROW], row_step=1, start=0, stop=tiling.width, ahead=0,
    )
    if tiling.layers > 1:
        piece.first_row, piece.rows = span % tiling.layers, 1
        piece.groups = span // tiling.layers * tiling.span + first
    pass_groups(&piece, loops)
    piece.slot = 0
    piece.groups = tiling.tile_groups - tiling.unit * (tile >= tiling.full_tiles)
    piece.groups = min(piece.groups, tiling.span - first)
    return piece


cdef inline Piece chunk_of(
    const Tiling* tiling, const Piece* tile, Py_ssize_t chunk
) noexcept nogil:
    cdef Piece piece = tile[0]
    cdef Py_ssize_t passed
    if tiling.chunks > 1:
        passed = chunk // tiling.chunks_per_row * tiling.chunk_rows
        piece.first_row += passed
        piece.rows = min(tiling.chunk_rows, tile.rows - passed)
        piece.start = chunk % tiling.chunks_per_row * tiling.chunk_width
        piece.stop = min(piece.start + tiling.chunk_width, tile.stop)
    return piece
