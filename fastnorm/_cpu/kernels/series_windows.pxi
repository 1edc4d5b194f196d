# Scores the lanes' stretches over moving windows, as _series.pxd describes. From the includer:
# series_lanes.pxi.
#
# In the buffers, NaN marks a value that is left out. A NaN that counts becomes an infinity, which
# spoils the same windows.

from fastnorm._cpu.thresholds cimport LONG_WINDOW, SHORT_STRETCH
from fastnorm._series cimport Window


cdef struct Part:
    # Welford's moments of a tail or a head, around its first value.
    vec count, mean, squares, pivot, remainder


cdef struct Walk:
    const Lanes* lanes
    Ahead ahead
    Py_ssize_t before, after, lowest  # cut down to what the lanes can reach
    # Where position 0 lies in the buffers, for each kind of position. With no core, all are one.
    Py_ssize_t before_core, scored, after_core
    Py_ssize_t staged  # how many places are taken
    double scale
    double least_spread, most_spread  # A pass with a scale writes only the results between these.
    vec largest, smallest  # of the values' sizes, without 0 and infinity
    real* values
    real* remainders
    real* tails  # the count, mean and squares for each position of a block
    real* results


cdef inline Part no_part() noexcept nogil:
    return Part(splat(0), splat(0), splat(0), splat(0), splat(0))


cdef inline vec deviation(
    const Part* part, const Walk* w, Py_ssize_t at, bint has_remainders
) noexcept nogil:
    cdef vec moved = vector_at(w.values, at) - part.pivot
    if has_remainders:
        moved = (moved + vector_at(w.remainders, at)) - part.remainder
    return moved - part.mean


cdef inline void absorb(
    Part* part, const Walk* w, Py_ssize_t at, bint has_remainders
) noexcept nogil:
    cdef vec x = vector_at(w.values, at), one = splat(1)
    cdef flags counts = numbers_among(first_lanes(LANES), x), is_empty = less(part.count, one)
    part.pivot = choose(is_empty, x, part.pivot)
    if has_remainders:
        part.remainder = choose(is_empty, vector_at(w.remainders, at), part.remainder)
    part.count = part.count + only(counts, one)
    cdef vec share = one / at_least(part.count, one)
    cdef vec gap = only(counts, deviation(part, w, at, has_remainders))
    part.mean = multiply_add(gap, share, part.mean)
    part.squares = multiply_add(gap * (one - share), gap, part.squares)


cdef Py_ssize_t stage(Walk* w, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """After those that are staged already. Returns the place of position 0."""
    cdef Py_ssize_t count = max(stop - start, 0), at
    cdef real* values = w.values + w.staged * LANES
    cdef real* remainders = w.remainders + w.staged * LANES
    cdef vec scale = splat(w.scale), largest = w.largest, smallest = w.smallest, x, size
    cdef vec zero = splat(0), infinity = splat(INFINITY)
    cdef vec for_nan = splat(NAN) if w.lanes.call.skips_nan else infinity
    gather(w.lanes, VALUES, values, start, count)
    for at in range(count):
        x = vector_at(values, at)
        size = magnitude(x)
        largest = at_least(only(less(size, infinity), size), largest)
        smallest = at_most(choose(less(zero, size), size, infinity), smallest)
        set_vector(values, at, choose(numbers_among(first_lanes(LANES), x), x * scale, for_nan))
    w.largest, w.smallest = largest, smallest
    fill_absent(w.lanes, values, start, count, NAN)
    if w.lanes.call.data[REMAINDERS]:
        gather(w.lanes, REMAINDERS, remainders, start, count)
        for at in range(count):
            set_vector(remainders, at, vector_at(remainders, at) * scale)
    w.staged += count
    return w.staged - count - start


cdef inline void keep(real* tails, Py_ssize_t at, const Part* tail) noexcept nogil:
    set_vector(tails, 3 * at, tail.count)
    set_vector(tails, 3 * at + 1, tail.mean)
    set_vector(tails, 3 * at + 2, tail.squares)


cdef inline void sum_back(
    Part* tail, const Walk* w, Py_ssize_t place, Py_ssize_t start, Py_ssize_t stop, bint keeps,
    bint has_remainders,
) noexcept nogil:
    cdef Py_ssize_t low = min(max(start, w.lowest), stop), at
    for at in range(stop - 1, low - 1, -1):
        absorb(tail, w, place + at, has_remainders)
        if keeps:
            keep(w.tails, at - start, tail)
    for at in range(low - start if keeps else 0):
        keep(w.tails, at, tail)


cdef inline void score_block(
    Part tail, const Walk* w, Py_ssize_t start, Py_ssize_t stop, bint has_remainders
) noexcept nogil:
    """The tail comes with the core, if there is one."""
    cdef const Window* window = &w.lanes.call.window
    cdef Py_ssize_t end = start + w.after + 1, at
    if window.core_start < window.core_stop:
        sum_back(&tail, w, w.after_core, min(window.core_stop, end), end, False, has_remainders)
        end = window.core_start
    sum_back(&tail, w, w.before_core, stop - w.before, end, False, has_remainders)
    sum_back(&tail, w, w.before_core, start - w.before, stop - w.before, True, has_remainders)

    cdef Part head = no_part()
    cdef vec zero = splat(0), ddof = splat(w.lanes.call.ddof), least = splat(window.least)
    cdef vec from_tail, from_head, gap, count, spread, z
    cdef const real* kept = w.tails
    for at in range(start, stop):
        tail.count, tail.mean = vector_at(kept, 0), vector_at(kept, 1)
        tail.squares = vector_at(kept, 2)
        kept += 3 * LANES
        fetch(w.ahead, at)
        from_tail = only(less(zero, tail.count), deviation(&tail, w, w.scored + at, has_remainders))
        from_head = only(less(zero, head.count), deviation(&head, w, w.scored + at, has_remainders))
        gap, count = from_tail - from_head, tail.count + head.count
        # The variance times count², and z from the deviation times count: that saves two divisions.
        spread = count * (tail.squares + head.squares) + (gap * tail.count) * (gap * head.count)
        z = from_tail * tail.count + from_head * head.count
        z = z * square_root((count - ddof) / (count * at_least(spread, splat(2.0**-1000))))
        z = choose(less(count, least), splat(NAN), z)
        if w.scale != 1:
            z = choose(less(splat(w.least_spread), spread), z, vector_at(w.results, at))
            z = choose(less(spread, splat(w.most_spread)), z, vector_at(w.results, at))
        set_vector(w.results, at, z)
        absorb(&head, w, w.after_core + at + w.after + 1, has_remainders)


cdef inline Part core_of(Walk* w) noexcept nogil:
    cdef vec zero = splat(0)
    cdef Tallies found = Tallies(splat(1), zero, zero, zero, zero, zero)
    swap_with_table(w.lanes, &found, False)
    cdef flags is_not_0 = less(zero, magnitude(found.pivot) + found.var)
    w.largest = choose(less(found.scale, splat(1)), splat(STEP), w.largest)
    w.smallest = choose(less(splat(1), only(is_not_0, found.scale)), zero, w.smallest)

    cdef vec ratio = splat(w.scale) / found.scale
    if not w.lanes.call.data[REMAINDERS]:
        found.mean, found.rest = found.mean + found.rest, zero
    return Part(
        found.count, found.mean * ratio, found.var * ratio * ratio * found.count,
        found.pivot * ratio, found.rest * ratio,
    )


cdef void score_at_scale(
    Walk* w, double scale, double least_spread, double most_spread
) noexcept nogil:
    cdef const Window* window = &w.lanes.call.window
    cdef Py_ssize_t block = window.before + window.after + 1, length = w.lanes.length
    cdef Py_ssize_t start = 0, end = length + w.after + 1
    cdef Part core = no_part()
    w.scale, w.least_spread, w.most_spread, w.staged = scale, least_spread, most_spread, 0
    if window.core_start < window.core_stop:
        core = core_of(w)
        w.before_core = stage(w, w.lowest, window.core_start)
        w.after_core = stage(w, min(window.core_stop, w.after + 1), end)
        w.scored = stage(w, 0, length) if window.core_stop else w.after_core
    else:
        w.before_core = w.scored = w.after_core = stage(w, w.lowest, end)

    cdef Walk own = w[0]  # No store can change a copy, so its fields stay in registers.
    while start < length:
        if own.lanes.call.data[REMAINDERS]:
            score_block(core, &own, start, min(start + block, length), True)
        else:
            score_block(core, &own, start, min(start + block, length), False)
        start += block


cdef inline bint any_of(flags where) noexcept nogil:
    return lane_sum(only(where, splat(1))) > 0


cdef void run_windows(const Lanes* lanes, real* scratch) noexcept nogil:
    """Windows whose spread lies beyond 2^±800 are scored again, scaled."""
    cdef Py_ssize_t size = (LONG_WINDOW + LANES) * LANES
    cdef Walk w
    w.lanes, w.largest, w.smallest = lanes, splat(0), splat(INFINITY)
    w.ahead = ahead_of(lanes)
    w.before, w.after = lanes.call.window.before, min(lanes.call.window.after, lanes.highest)
    w.lowest = max(lanes.lowest, -w.before)
    w.values, w.remainders = scratch, scratch + 2 * size
    w.tails, w.results = scratch + 4 * size, scratch + 7 * size
    score_at_scale(&w, 1, 0, 0)
    cdef bint has_huge = any_of(less(splat(HUGE_VALUE), w.largest))
    cdef bint has_tiny = any_of(less(w.smallest, splat(TINY_VALUE)))
    if has_huge:
        score_at_scale(&w, 1 / STEP, TINY_VALUE, INFINITY)
    if has_tiny:
        score_at_scale(&w, STEP, -1, HUGE_VALUE)
    scatter(lanes, w.results)


assert 5 * <int>SHORT_STRETCH < 2 * <int>LONG_WINDOW  # What lies about a core fits the buffers.
