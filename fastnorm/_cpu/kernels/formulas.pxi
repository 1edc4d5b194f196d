# What each pass does to one vector of values: every formula that touches the data, once.
#
# Needs tags.pxi and activations.pxi.

from libc.stdint cimport uint8_t

from fastnorm._call cimport Activation
from fastnorm._cpu.kernels.simd cimport (
    DOUBLE_PRECISION, LANES, at_least, first_lanes, flags, load_flags, multiply_add, numbers_among,
    only, splat, trace_of, vec, with_bits_of,
)

cdef enum:
    CHAIN = 16  # additions in a real before the sum moves on to a higher level


# Which terms the formulas have. Those that a format or a loop decides are constants.
cdef struct Terms:
    bint centred  # a mean and a bias. Without either, leaving them out changes no bit.
    bint masked, skips_nan
    bint activated
    Activation activation
    vec negative_slope
    bint variance_term


# h = (x - head) * rstd + shift, where head is the mean rounded to a real and shift makes up the
# rest. Subtracting the head first is what keeps a large mean from costing accuracy.
cdef struct Coefficients:
    vec head, rstd, shift
    vec weight, bias
    vec gradient_mean, gradient_slope  # E[g * weight] and -k * E[g * weight * h]


cdef struct Sums:
    vec first, second  # of a and of a * b
    vec count
    vec alarm  # see sound_alarm


cdef inline flags valid_lanes(const Terms* terms, const uint8_t* mask, int n) noexcept nogil:
    return load_flags(mask, n) if terms.masked else first_lanes(n)


cdef inline void add_deviations(
    const Terms* terms, Sums* sums, vec x, vec pivot, const uint8_t* mask, int n
) noexcept nogil:
    """Sum d = x - pivot, and its square."""
    cdef flags valid = valid_lanes(terms, mask, n)
    cdef vec d = x - pivot if terms.centred else x
    if terms.skips_nan:
        valid = numbers_among(valid, d)
    if terms.masked or terms.skips_nan:
        sums.count = sums.count + only(valid, splat(1))
    if terms.masked or terms.skips_nan or (terms.centred and n != LANES):
        d = only(valid, d)
    accumulate(terms, sums, d, d)
    if DOUBLE_PRECISION:
        sums.alarm = with_bits_of(sums.alarm, d)


cdef inline vec standardized(const Terms* terms, const Coefficients* c, vec x) noexcept nogil:
    if terms.centred:
        return multiply_add(x - c.head, c.rstd, c.shift)
    return multiply_add(x, c.rstd, splat(0))  # A zero then has the same sign either way.


cdef inline void fold_weight(Coefficients* c) noexcept nogil:
    """Make rstd and shift give y at once, where the weight changes no faster than they do."""
    c.shift = multiply_add(c.shift, c.weight, c.bias)
    c.rstd = c.rstd * c.weight


cdef inline vec output_of(
    const Terms* terms, const Coefficients* c, bint folded, vec x, const uint8_t* mask, int n
) noexcept nogil:
    """Before any activation."""
    cdef vec y = standardized(terms, c, x)
    if not folded:
        y = multiply_add(y, c.weight, c.bias if terms.centred else splat(0))
    return only(load_flags(mask, n), y) if terms.masked else y


cdef inline vec gradient_of(
    pass_t* step, const Terms* terms, const Coefficients* c, Sums* sums, vec x, vec dy,
    const uint8_t* mask, int n,
) noexcept nogil:
    """GradientSums sums g * weight and g * weight * h. Gradient sums g and g * h, and gives dx."""
    cdef flags valid = valid_lanes(terms, mask, n)
    cdef vec h = standardized(terms, c, x), g = dy, dx
    if terms.activated:
        g = g * activation_slope(
            terms.activation, terms.negative_slope, multiply_add(h, c.weight, c.bias)
        )
    if terms.masked or n != LANES:
        h, g = only(valid, h), only(valid, g)
    dx = g * c.weight

    if pass_t is GradientSums:
        accumulate(terms, sums, only(valid, dx) if terms.masked else dx, h)
        sums.alarm = multiply_add(g, g, sums.alarm)
        if terms.masked:
            sums.count = sums.count + only(valid, splat(1))
        return dx
    accumulate(terms, sums, g, h)
    if terms.centred:
        dx = dx - c.gradient_mean
    if terms.variance_term:
        dx = multiply_add(h, c.gradient_slope, dx)
    return only(valid, dx * c.rstd) if terms.masked else dx * c.rstd


cdef inline void sound_alarm(pass_t* step, Sums* sums) noexcept nogil:
    """Make the second sum show what its precision would hide."""
    if pass_t is GradientSums and not DOUBLE_PRECISION:
        # NaN if g * g overflowed, which it does well before any sum of g, whatever the weight.
        sums.second = multiply_add(sums.alarm, splat(0), sums.second)
    if pass_t is CentredSums and DOUBLE_PRECISION:
        # Not 0 if any d was not, though its square underflowed.
        sums.second = at_least(sums.second, trace_of(sums.alarm))


cdef inline bint counts(pass_t* step, const Terms* terms) noexcept nogil:
    if pass_t is CentredSums:
        return terms.masked or terms.skips_nan
    return pass_t is GradientSums and terms.masked


cdef inline void clear(Sums* sums) noexcept nogil:
    sums.first = sums.second = sums.count = sums.alarm = splat(0)


cdef inline void accumulate(const Terms* terms, Sums* sums, vec a, vec b) noexcept nogil:
    if terms.centred:
        sums.first = sums.first + a
    sums.second = multiply_add(a, b, sums.second)


cdef inline void add_sums(Sums* sums, const Sums* other) noexcept nogil:
    sums.first = sums.first + other.first
    sums.second = sums.second + other.second
    sums.count = sums.count + other.count
    sums.alarm = with_bits_of(sums.alarm, other.alarm)
