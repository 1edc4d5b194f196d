# From a piece's sums to its statistics, and on to the loops' coefficients: four groups at a time.
#
# The sums are taken around a pivot. var = E[d^2] - E[d]^2 is trusted only once E[d]^2 is at most
# half of it, so the subtraction cannot cancel. Otherwise the pivot moves to the mean just found
# and the group, still in cache, is summed again. A sample gives the first pivot, so most data
# needs one pass.
#
# Needs scratch.pxi, walk.pxi, pivots.pxi and `walk_piece`.

from libc.float cimport DBL_MAX, DBL_MIN, FLT_MAX
from libc.math cimport INFINITY, NAN, fabs
from libc.string cimport memset

from fastnorm._call cimport INSIDE_SQRT, OUTSIDE_SQRT, UNSCALED, Call
from fastnorm._cpu.job cimport (
    CENTRED_SUMS, Flag, Job, Pair, Piece, Sink, Tile, huge_sum, pass_groups, run_length,
)
from fastnorm._cpu.kernels.simd cimport (
    DOUBLE_PRECISION, as_reals, below, both, either, equal, four, four_of, load_four, load_reals,
    of_pairs, pick, real, root, store_four, store_reals, true_lanes, unless, within,
)

cdef enum:
    ATTEMPTS = 4  # a constant settles in three


cdef inline int first_of_four(Py_ssize_t count) noexcept nogil:
    return 15 if count >= 4 else (1 << count) - 1


cdef inline four size_of_four(four v) noexcept nogil:
    return unless(four_of(-0.0), v)


cdef inline double values_in(const Job* job, const Piece* piece) noexcept nogil:
    """Of each group, or 0 where the sums count them."""
    return 0 if job.counts else piece.rows * (piece.stop - piece.start)


cdef inline void clear_sums(const Job* job, const Piece* piece, Tile* tile) noexcept nogil:
    """May overrun by three groups."""
    cdef four count = four_of(values_in(job, piece))
    cdef Py_ssize_t i = piece.slot, stop = i + piece.groups
    while i < stop:
        store_four(tile.sums + i, four_of(0))
        store_four(tile.sums + i + 2, four_of(0))
        store_four(tile.count + i, count)
        i += 4


cdef inline four share_of(four count) noexcept nogil:
    return four_of(1) / pick(below(count, four_of(1)), four_of(1), count)


cdef struct FourSums:
    four deviations, squares


# What four groups' sums say.
cdef struct Verdict:
    four mean, var
    four settled  # the pivot was good
    int trusted  # a bit for each group that is settled, and whose variance is not near a limit


cdef inline Verdict judge(four pivot, FourSums sums, four share, four tiny) noexcept nogil:
    cdef four offset = sums.deviations * share, var = sums.squares * share - offset * offset
    cdef four doubt = four_of(2) * offset * offset
    cdef four settled = within(doubt + four_of(DBL_MIN) if DOUBLE_PRECISION else doubt, var)
    cdef four usual = within(var, four_of(DBL_MAX if DOUBLE_PRECISION else 2.0**100))
    if not DOUBLE_PRECISION:
        usual = both(usual, within(tiny, var))
    return Verdict(pivot + offset, var, settled, true_lanes(both(settled, usual)))


cdef inline bint judge_pivots(const Walk* walk, const Piece* piece, Tile* tile) noexcept nogil:
    """Turn the sums into moments. True if all can be trusted."""
    cdef const Job* job = walk.job
    cdef Scratch* scratch = walk.scratch
    cdef bint centred = job.call.centred, counted = job.counts
    cdef four share = four_of(1 / max(values_in(job, piece), 1.0)), tiny = four_of(tiny_var(job))
    cdef FourSums sums = FourSums(four_of(0), four_of(0))
    cdef Verdict verdict
    cdef Py_ssize_t i = piece.slot, stop = i + piece.groups
    cdef int doubts = 0
    while i < stop:
        if counted:
            share = share_of(load_four(tile.count + i))
        if centred:
            sums.deviations = of_pairs(&tile.sums[i].first, 0)
        sums.squares = of_pairs(&tile.sums[i].first, 1)
        verdict = judge(load_reals(scratch.groups.head + i), sums, share, tiny)
        store_four(scratch.settled + i, verdict.settled)
        store_four(tile.mean + i, verdict.mean)
        store_four(tile.var + i, floored(verdict.var, sums.squares))
        doubts |= ~verdict.trusted & first_of_four(stop - i)
        i += 4
    return not doubts


cdef inline four floored(four var, four squares) noexcept nogil:
    """At 0. In float64, values that differ keep the least subnormal, which `rstd_of` refuses."""
    cdef four floor = four_of(0)
    if DOUBLE_PRECISION:
        floor = both(below(floor, squares), four_of(5e-324))
    return pick(below(var, floor), floor, var)


cdef inline double tiny_var(const Job* job) noexcept nogil:
    """Below this, float32 may have lost a variance that matters."""
    return 2.0**-80 if job.tiny_var_matters else 0


cdef bint move_pivots(const Piece* piece, const Tile* tile, Scratch* scratch) noexcept nogil:
    """To the means just found, where they were poor. True if any moved."""
    cdef Py_ssize_t i
    cdef real pivot, better
    cdef Flag moves, moved = 0
    for i in range(piece.slot, piece.slot + piece.groups):
        pivot, better = scratch.groups.head[i], tile.mean[i]
        moves = (not scratch.settled[i]) & (better != pivot) & (better - better == 0)
        scratch.groups.head[i] = better if moves else pivot
        scratch.settled[i] = not moves
        moved |= moves
    return moved


cdef void sum_again(Walk* walk, const Piece* piece, Tile* tile) noexcept nogil:
    """The rows family takes each run of groups whose pivots moved, and the columns family all."""
    cdef const Flag* settled = walk.scratch.settled
    cdef Py_ssize_t stop = piece.slot + piece.groups, i
    cdef Piece run = piece[0]
    cdef bint columns = walk.job.tiling.columns
    while run.slot < stop:
        run.groups = piece.groups if columns else run_length(settled, run.slot, stop)
        if columns or not settled[run.slot]:
            for i in range(run.slot, run.slot + run.groups):
                tile.sums[i], tile.count[i] = Pair(0, 0), values_in(walk.job, piece)
            walk_piece(walk, &run, tile)
        pass_groups(&run, &walk.job.call.loops)


cdef bint settle_doubts(Walk* walk, const Piece* piece, Tile* tile) noexcept nogil:
    cdef Py_ssize_t i
    cdef int _
    for _ in range(ATTEMPTS - 1):
        if not move_pivots(piece, tile, walk.scratch):
            break
        sum_again(walk, piece, tile)
        if judge_pivots(walk, piece, tile):
            return False
    if DOUBLE_PRECISION:
        return False

    # The squares' sum is NaN only if a value is, and no precision would help. Underflow needs a
    # small mean too, or values would differ by more.
    cdef double tiny = tiny_var(walk.job)
    cdef Flag found = 0
    for i in range(piece.slot, piece.slot + piece.groups):
        tile.extreme[i] = (
            (not tile.var[i] <= FLT_MAX) & (tile.sums[i].second == tile.sums[i].second)
        ) | ((tile.var[i] < tiny) & (fabs(tile.mean[i]) < 2.0**-16) & (tile.count[i] > 0))
        found |= tile.extreme[i]
    return found


cdef bint find_moments(Walk* walk, const Piece* piece, Tile* tile) noexcept nogil:
    """Set count, mean and var. True if it marked groups that need float64 arithmetic."""
    find_pivots(walk, piece, tile)
    clear_sums(walk.job, piece, tile)
    walk_piece(walk, piece, tile)
    return not judge_pivots(walk, piece, tile) and settle_doubts(walk, piece, tile)


cdef bint measure(const Job* job, const Piece* piece, Tile* tile, const Sink* sink) noexcept nogil:
    cdef Walk walk
    start_walk(&walk, CENTRED_SUMS, job, piece, sink)
    plan_picks(&walk, piece)
    return find_moments(&walk, piece, tile)


# What rstd divides by: sqrt(var * factor + inside) + outside.
cdef struct Spread:
    four factor, inside, outside


cdef inline Spread spread_for(const Call* call, four count) noexcept nogil:
    cdef four ddof = four_of(call.ddof), factor = four_of(1), eps = four_of(call.eps)
    if call.ddof:
        factor = pick(below(ddof, count), count / (count - ddof), four_of(NAN))
    if call.scaling == INSIDE_SQRT:
        return Spread(factor, eps, four_of(0))
    return Spread(factor, four_of(0), eps)


cdef inline four divisor_of(const Spread* spread, four var) noexcept nogil:
    return root(var * spread.factor + spread.inside) + spread.outside


cdef inline four rstd_of(const Call* call, four var, four count) noexcept nogil:
    if call.scaling == UNSCALED:
        return four_of(1)
    cdef Spread terms = spread_for(call, count)
    cdef four zero = four_of(0), divisor = divisor_of(&terms, var), lost
    cdef four rstd = four_of(1) / divisor
    var = var * terms.factor

    # A variance that float64 could not hold gives NaN, unless eps hides it or it is a running one.
    lost = both(below(zero, var), below(var, four_of(DBL_MIN)))
    lost = both(lost, below(divisor, four_of(2.0**-460)))
    if call.given_count.data or not call.given_var.data:
        lost = either(lost, equal(var, four_of(INFINITY)))
    return unless(either(equal(divisor, zero), equal(count, zero)), pick(lost, four_of(NAN), rstd))


cdef void invert(const Job* job, Tile* tile, Py_ssize_t groups) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(0, groups, 4):
        store_four(
            tile.rstd + i, rstd_of(&job.call, load_four(tile.var + i), load_four(tile.count + i))
        )


cdef inline four is_extreme(const Job* job, four mean, four rstd) noexcept nogil:
    cdef four tiny = both(below(four_of(0), rstd), below(rstd, four_of(job.least_rstd)))
    cdef four far = below(four_of(job.largest_mean), size_of_four(mean))
    return either(either(below(four_of(job.largest_rstd), rstd), tiny), far)


cdef bint mark_extremes(const Job* job, Tile* tile, Py_ssize_t groups) noexcept nogil:
    cdef Py_ssize_t i
    cdef four extreme
    cdef int found = 0
    for i in range(0, groups, 4):
        extreme = is_extreme(job, load_four(tile.mean + i), load_four(tile.rstd + i))
        store_four(tile.extreme + i, extreme)
        found |= true_lanes(extreme) & first_of_four(groups - i)
    return found != 0


cdef inline void round_four(Statistics* rounded, Py_ssize_t i, four mean, four rstd) noexcept nogil:
    store_reals(rounded.head + i, mean)
    store_reals(rounded.rstd + i, rstd)
    store_reals(rounded.shift + i, (as_reals(mean) - mean) * rstd)


cdef void round_statistics(
    const Piece* piece, const Tile* tile, Statistics* rounded, Py_ssize_t first
) noexcept nogil:
    """The piece's groups go to `first` and on."""
    cdef const double* mean = tile.mean + piece.slot
    cdef const double* rstd = tile.rstd + piece.slot
    cdef Py_ssize_t i
    for i in range(0, piece.groups, 4):
        round_four(rounded, first + i, load_four(mean + i), load_four(rstd + i))


cdef bint settle_apart(Walk* walk, Piece groups, Py_ssize_t slot, Tile* tile) noexcept nogil:
    """All that the fused loop does for up to four groups, in any case. False if one is extreme."""
    cdef Py_ssize_t left = groups.groups - slot
    groups.groups = slot
    pass_groups(&groups, &walk.job.call.loops)
    groups.groups = min(left, 4)
    if find_moments(walk, &groups, tile):
        return False
    cdef four mean = load_four(tile.mean + slot), var = load_four(tile.var + slot)
    cdef four rstd = rstd_of(&walk.job.call, var, load_four(tile.count + slot))
    store_four(tile.rstd + slot, rstd)
    round_four(&walk.scratch.groups, slot, mean, rstd)
    return DOUBLE_PRECISION or not (
        true_lanes(is_extreme(walk.job, mean, rstd)) & first_of_four(groups.groups)
    )


cdef inline int round_gradient_four(
    const Call* call, Statistics* rounded, Py_ssize_t i, const Pair* sums, const double* rstd,
    four share,
) noexcept nogil:
    """Returns a bit for each group whose sums are numbers, and far from float32's limit."""
    cdef four plain = of_pairs(&sums.first, 0), scaled = of_pairs(&sums.first, 1), spread
    cdef four tame = below(size_of_four(plain) + size_of_four(scaled), four_of(huge_sum()))
    scaled = scaled * share
    if call.scaling == OUTSIDE_SQRT:
        spread = four_of(1) - four_of(call.eps) * load_four(rstd)  # std * rstd
        scaled = both(below(four_of(0), spread), scaled / spread)
    store_reals(
        rounded.gradient_mean + i, plain * share if call.centred and not call.frozen else four_of(0)
    )
    store_reals(rounded.gradient_slope + i, -scaled)
    return 15 if DOUBLE_PRECISION else true_lanes(tame)


cdef void round_gradient_means(
    const Job* job, const Piece* piece, const Tile* tile, Statistics* rounded, Py_ssize_t first
) noexcept nogil:
    cdef Py_ssize_t i, slot
    for i in range(0, piece.groups, 4):
        slot = piece.slot + i
        round_gradient_four(
            &job.call, rounded, first + i, tile.sums + slot, tile.rstd + slot,
            share_of(load_four(tile.count + slot)),
        )
