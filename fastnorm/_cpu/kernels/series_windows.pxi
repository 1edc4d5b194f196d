# Scores the lanes' stretches over moving windows, as _series.pxd describes. From the includer:
# series_lanes.pxi.
#
# In the buffers, NaN marks a value that is left out. A NaN that counts becomes an infinity, which
# spoils the same windows.

cdef struct Part:
    # Welford's moments of a tail or a head, around its first value.
    vec count, mean, squares, pivot, remainder


cdef struct Walk:
    const Lanes* lanes
    Py_ssize_t before, after  # cut down to what the lanes can reach
    bint is_held  # All that the windows read is staged at once, from `lowest` on.
    Py_ssize_t lowest
    double scale
    double least_spread, most_spread  # A pass with a scale writes only the results between these.
    vec largest, smallest  # of the values' sizes, without 0 and infinity
    real* values  # three sections: for the tails, for the scored values, and for the heads
    real* remainders
    real* tails  # the count, mean and squares for each position of a section
    real* results
    Part* marks  # the tail at the end of each section of a block


cdef inline Part no_part() noexcept nogil:
    return Part(splat(0), splat(0), splat(0), splat(0), splat(0))


cdef inline vec deviation(
    const Part* part, const Walk* w, Py_ssize_t at, bint has_remainders
) noexcept nogil:
    cdef vec moved = vector_at(w.values, at) - part.pivot
    if has_remainders:
        moved = moved + (vector_at(w.remainders, at) - part.remainder)
    return moved - part.mean


cdef inline void absorb(Part* part, const Walk* w, Py_ssize_t at, bint has_remainders) noexcept nogil:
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


cdef void stage(Walk* w, Py_ssize_t place, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    cdef real* values = w.values + place * LANES
    cdef real* remainders = w.remainders + place * LANES
    cdef vec scale = splat(w.scale), largest = w.largest, smallest = w.smallest, x, size
    cdef vec zero = splat(0), infinity = splat(INFINITY)
    cdef vec for_nan = splat(NAN) if w.lanes.call.skips_nan else infinity
    cdef Py_ssize_t at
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


cdef inline Py_ssize_t reach(Walk* w, int section, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Where these positions begin in the buffers. They are a section's worth at most."""
    if w.is_held:
        return start - w.lowest
    stage(w, section * SECTION, start, stop - start)
    return section * SECTION


cdef inline void keep(real* tails, Py_ssize_t at, const Part* tail) noexcept nogil:
    set_vector(tails, 3 * at, tail.count)
    set_vector(tails, 3 * at + 1, tail.mean)
    set_vector(tails, 3 * at + 2, tail.squares)


cdef inline void sum_back(
    Part* tail, Walk* w, Py_ssize_t start, Py_ssize_t stop, bint keeps, bint has_remainders
) noexcept nogil:
    cdef Py_ssize_t low = max(start, w.lowest), first, place, at
    cdef Walk own
    while stop > low:
        first = max(low, stop - SECTION)
        place, own = reach(w, 0, first, stop) - first, w[0]
        for at in range(stop - 1, first - 1, -1):
            absorb(tail, &own, place + at, has_remainders)
            if keeps:
                keep(own.tails, at - start, tail)
        stop = first
    for at in range(stop - start if keeps else 0):
        keep(w.tails, at, tail)


cdef inline void score_section(
    Part tail, Part* head, Walk* w, Py_ssize_t start, Py_ssize_t stop, bint has_remainders
) noexcept nogil:
    cdef Py_ssize_t scored = reach(w, 1, start, stop), at
    cdef Py_ssize_t entering = reach(w, 2, start + w.after + 1, stop + w.after + 1)
    cdef Walk own = w[0]  # No store can change a copy, so its fields stay in registers.
    cdef real* results = own.results + start % SECTION * LANES
    cdef vec zero = splat(0), ddof = splat(own.lanes.call.ddof)
    cdef vec least = splat(own.lanes.call.window.least)
    cdef vec from_tail, from_head, gap, count, spread, z
    for at in range(stop - start):
        tail.count, tail.mean = vector_at(own.tails, 3 * at), vector_at(own.tails, 3 * at + 1)
        tail.squares = vector_at(own.tails, 3 * at + 2)
        from_tail = only(less(zero, tail.count), deviation(&tail, &own, scored + at, has_remainders))
        from_head = only(less(zero, head.count), deviation(head, &own, scored + at, has_remainders))
        gap, count = from_tail - from_head, tail.count + head.count
        # The variance times count², and z from the deviation times count: that saves two divisions.
        spread = count * (tail.squares + head.squares) + (gap * tail.count) * (gap * head.count)
        z = from_tail * tail.count + from_head * head.count
        z = z * square_root((count - ddof) / (count * at_least(spread, splat(2.0**-1000))))
        z = choose(less(count, least), splat(NAN), z)
        if own.scale != 1:
            z = choose(less(splat(own.least_spread), spread), z, vector_at(results, at))
            z = choose(less(spread, splat(own.most_spread)), z, vector_at(results, at))
        set_vector(results, at, z)
        absorb(head, &own, entering + at, has_remainders)


cdef inline void score_block(
    Walk* w, Py_ssize_t start, Py_ssize_t stop, bint has_remainders
) noexcept nogil:
    """A long block sums its tails twice, so as to keep only a section of them at a time."""
    cdef Py_ssize_t last = (stop - 1 - start) // SECTION, section, first, end, written
    cdef Part tail = no_part(), head = no_part()
    end = start + w.after + 1 + w.before
    for section in range(last, -1, -1):
        first = min(start + (section + 1) * SECTION, stop)
        sum_back(&tail, w, first - w.before, end - w.before, False, has_remainders)
        w.marks[section], end = tail, first

    for section in range(last + 1):
        first, tail = start + section * SECTION, w.marks[section]
        end = min(first + SECTION, stop)
        written = first - first % SECTION
        if w.scale != 1 and first == written:
            gather(w.lanes, RESULTS, w.results, first, min(w.lanes.length - first, SECTION))
        sum_back(&tail, w, first - w.before, end - w.before, True, has_remainders)
        score_section(tail, &head, w, first, end, has_remainders)
        if end == w.lanes.length or end == written + SECTION:
            scatter(w.lanes, w.results, written, end - written)


cdef void score_at_scale(
    Walk* w, double scale, double least_spread, double most_spread
) noexcept nogil:
    cdef const SeriesCall* call = w.lanes.call
    cdef Py_ssize_t block = call.window.before + call.window.after + 1, length = w.lanes.length
    cdef Py_ssize_t start = 0, span = length + w.after + 1 - w.lowest
    w.scale, w.least_spread, w.most_spread = scale, least_spread, most_spread
    w.is_held = span <= 3 * SECTION
    if w.is_held:
        stage(w, 0, w.lowest, span)
    while start < length:
        if call.data[REMAINDERS]:
            score_block(w, start, min(start + block, length), True)
        else:
            score_block(w, start, min(start + block, length), False)
        start += block


cdef void run_windows(const Lanes* lanes, real* scratch) noexcept nogil:
    """Windows whose spread lies beyond 2^±800 are scored again, scaled."""
    cdef Py_ssize_t size = SECTION * LANES
    cdef Walk w
    w.lanes, w.largest, w.smallest = lanes, splat(0), splat(INFINITY)
    w.before = min(lanes.call.window.before, max(lanes.length - 1 - lanes.lowest, 0))
    w.after = min(lanes.call.window.after, lanes.highest)
    w.lowest = max(lanes.lowest, -w.before)
    w.values, w.remainders, w.tails = scratch, scratch + 3 * size, scratch + 6 * size
    w.results, w.marks = scratch + 9 * size, <Part*>(scratch + SCRATCH_VECTORS * LANES)
    score_at_scale(&w, 1, 0, 0)
    cdef bint has_huge = any_of(less(splat(HUGE_VALUE), w.largest))
    cdef bint has_tiny = any_of(less(w.smallest, splat(TINY_VALUE)))
    if has_huge:
        score_at_scale(&w, 1 / STEP, TINY_VALUE, INFINITY)
    if has_tiny:
        score_at_scale(&w, STEP, -1, HUGE_VALUE)


cdef inline bint any_of(flags where) noexcept nogil:
    return lane_sum(only(where, splat(1))) > 0
