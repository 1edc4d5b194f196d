# Tallies the lanes' stretches, and scores them. From the includer: series_lanes.pxi.
#
# A stretch stays in the cache, so it is read three times: for its range, for a pivot near its mean,
# and for the sums around that pivot.

from libc.float cimport DBL_MAX, DBL_MIN
from libc.math cimport INFINITY

from fastnorm._cpu.thresholds cimport WHOLE_GROUP
from fastnorm._series cimport STANDARDIZE, TALLY, TALLY_AND_SCORE, UNSTANDARDIZE

cdef enum:
    PLAIN_TERMS = 8  # are added up before their sum joins the compensated one


cdef struct Staged:
    real* values
    real* weights
    real* remainders
    Py_ssize_t length
    Ahead ahead
    bint has_remainders


cdef struct Compensated:
    vec total, excess


cdef inline void add_to(Compensated* sum, vec term) noexcept nogil:
    cdef vec owed = term - sum.excess, total = sum.total + owed
    sum.excess, sum.total = (total - sum.total) - owed, total


cdef inline vec anchored(Staged s, const Tallies* by, Py_ssize_t at) noexcept nogil:
    cdef vec moved = vector_at(s.values, at) * by.scale - by.pivot
    if s.has_remainders:
        moved = multiply_add(vector_at(s.remainders, at), by.scale, moved)
    return moved - by.rest


cdef inline vec anchor_at_heaviest(Tallies* found, Staged s, bint skips_nan) noexcept nogil:
    """Around that value, a constant stretch is all zeros. Returns its weight."""
    cdef vec zero = splat(0), heaviest = zero, largest = zero, x, weight
    cdef flags counts, is_heavier
    cdef Py_ssize_t at
    found.pivot = found.rest = zero
    for at in range(s.length):
        x, weight = vector_at(s.values, at), vector_at(s.weights, at)
        counts = less(zero, weight)
        if skips_nan:
            counts = numbers_among(counts, x)
            weight = only(counts, weight)
            set_vector(s.weights, at, weight)
        is_heavier = less(heaviest, weight)
        heaviest = at_least(weight, heaviest)
        largest = at_least(only(counts, magnitude(x)), largest)
        found.pivot = choose(is_heavier, x, found.pivot)
        if s.has_remainders:
            found.rest = choose(is_heavier, vector_at(s.remainders, at), found.rest)
    found.scale = choose(less(largest, splat(TINY_VALUE)), splat(STEP), splat(1))
    found.scale = choose(less(splat(HUGE_VALUE), largest), splat(1 / STEP), found.scale)
    found.pivot, found.rest = found.pivot * found.scale, found.rest * found.scale
    return heaviest


cdef inline void anchor_at_mean(Tallies* found, Staged s, vec unit) noexcept nogil:
    cdef vec zero = splat(0), total = zero, count = zero, share, shift, pivot
    cdef Py_ssize_t at
    for at in range(s.length):
        share = vector_at(s.weights, at) * unit
        total = total + share * only(less(zero, share), anchored(s, found, at))
        count = count + share
    shift = total / count
    pivot = found.pivot + shift
    found.rest = found.rest + ((found.pivot - pivot) + shift)
    found.pivot = pivot


cdef inline void tally(Tallies* found, Staged s, bint skips_nan) noexcept nogil:
    # Weights are taken over the heaviest, so that their own size cannot carry a sum out of range.
    cdef vec unit = splat(1) / at_least(anchor_at_heaviest(found, s, skips_nan), splat(DBL_MIN))
    anchor_at_mean(found, s, unit)

    cdef vec zero = splat(0), seen = zero, weight, value, term, count, total, squares
    cdef Compensated counts = Compensated(zero, zero), totals = counts, all_squares = counts
    cdef Py_ssize_t start = 0, at
    while start < s.length:
        count = total = squares = zero
        for at in range(start, min(start + PLAIN_TERMS, s.length)):
            fetch(s.ahead, at)
            weight = vector_at(s.weights, at)
            value = only(less(zero, weight), anchored(s, found, at))
            term, seen = weight * unit * value, with_bits_of(seen, value)
            count, total, squares = count + weight, total + term, squares + term * value
        add_to(&counts, count)
        add_to(&totals, total)
        add_to(&all_squares, squares)
        start += PLAIN_TERMS
    found.count = counts.total
    found.mean = totals.total / (found.count * unit)
    found.var = all_squares.total / (found.count * unit) - found.mean * found.mean
    found.var = at_least(found.var, trace_of(seen))


cdef inline vec rstd_of(const Tallies* found, vec ddof) noexcept nogil:
    cdef vec rstd = square_root((found.count - ddof) / found.count / found.var)
    rstd = choose(less(found.var, splat(DBL_MIN)), splat(NAN), rstd)
    return choose(less(ddof, found.count), only(less(splat(0), found.var), rstd), splat(NAN))


cdef inline void score(Tallies by, Staged s, const SeriesCall* call) noexcept nogil:
    """Over the values."""
    cdef vec factor = by.var, x, z
    cdef vec limit = choose(less(splat(1), by.scale), splat(DBL_MAX / STEP), splat(INFINITY))
    cdef Py_ssize_t at
    if call.does == UNSTANDARDIZE:
        for at in range(s.length):
            set_vector(s.values, at, multiply_add(vector_at(s.values, at), factor, by.pivot))
        return
    if call.does != STANDARDIZE:
        factor = rstd_of(&by, splat(call.ddof))
    for at in range(s.length):
        fetch(s.ahead, at)
        x, z = vector_at(s.values, at), (anchored(s, &by, at) - by.mean) * factor
        # A value of weight 0 had no say in the scale. If that overflows it, the mean is negligible.
        z = choose(less(limit, magnitude(x)), x * factor * by.scale, z)
        set_vector(s.values, at, z)


cdef inline void run_staged(const Lanes* lanes, Staged s, bint has_remainders) noexcept nogil:
    cdef const SeriesCall* call = lanes.call
    cdef vec one = splat(1)
    cdef Tallies found = Tallies(one, one, one, one, one, one), copied = found
    cdef Py_ssize_t at
    s.has_remainders = has_remainders
    if call.does == TALLY or call.does == TALLY_AND_SCORE:
        if call.data[WEIGHTS]:
            gather(lanes, WEIGHTS, s.weights, 0, s.length)
        else:
            for at in range(s.length):
                set_vector(s.weights, at, one)
        fill_absent(lanes, s.weights, 0, s.length, 0)
        tally(&found, s, call.skips_nan)
    else:
        swap_with_table(lanes, &copied, False)
        found = copied  # whose address is not taken, so that it stays in registers
    if call.does == TALLY:
        copied = found
        swap_with_table(lanes, &copied, True)
    else:
        score(found, s, call)
        scatter(lanes, s.values)


cdef void run_groups(const Lanes* lanes, real* scratch) noexcept nogil:
    cdef Py_ssize_t size = (lanes.length + LANES) * LANES
    cdef Staged s = Staged(
        scratch, scratch + size, scratch + 2 * size, lanes.length, ahead_of(lanes), False
    )
    gather(lanes, VALUES, s.values, 0, s.length)
    if lanes.call.data[REMAINDERS]:
        gather(lanes, REMAINDERS, s.remainders, 0, s.length)
        run_staged(lanes, s, True)
    else:
        run_staged(lanes, s, False)


assert 3 * (<int>WHOLE_GROUP + LANES) <= <int>SCRATCH_VECTORS
