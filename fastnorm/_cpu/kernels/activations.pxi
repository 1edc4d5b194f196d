# Each activation is z * gate(z). The gates are accurate in absolute terms, which is what the
# bounds need, and exactly 0 or 1 far from zero. Needs nothing from its includer.

from fastnorm._call cimport GELU, LEAKY_RELU, RELU, SILU, Activation
from fastnorm._cpu.kernels.simd cimport (
    DOUBLE_PRECISION, at_least, at_most, choose, flags, less, low_bits_as_exponent, magnitude,
    multiply_add, splat, vec,
)


cdef struct Gate:
    vec value
    vec slope  # z times its derivative


cdef inline vec horner(vec x, vec higher, double coefficient) noexcept nogil:
    return multiply_add(higher, x, splat(coefficient))


cdef inline vec decay(vec t) noexcept nogil:
    """exp(-t) for t >= 0, as 2^n * exp(r). The clamp lands on the exponent that means zero."""
    t = at_most(t, splat(709.1 if DOUBLE_PRECISION else 88.0))
    # Adding this rounds to a whole number and leaves the biased exponent in the low bits.
    cdef vec shift = splat(2.0**52 + 1023 if DOUBLE_PRECISION else 2.0**23 + 127)
    cdef vec shifted = multiply_add(t, splat(-1.4426950408889634), shift)
    cdef vec r = multiply_add(shift - shifted, splat(0.6931471805599453), -t)
    cdef vec series = splat(1.0 / 720)
    if DOUBLE_PRECISION:
        series = horner(r, horner(r, splat(1.0 / 479001600), 1.0 / 39916800), 1.0 / 3628800)
        series = horner(r, horner(r, series, 1.0 / 362880), 1.0 / 40320)
        series = horner(r, horner(r, series, 1.0 / 5040), 1.0 / 720)
    series = horner(r, horner(r, horner(r, series, 1.0 / 120), 1.0 / 24), 1.0 / 6)
    series = horner(r, horner(r, horner(r, series, 0.5), 1), 1)
    return series * low_bits_as_exponent(shifted)


cdef inline Gate logistic(vec u, vec z_du) noexcept nogil:
    cdef vec e = decay(magnitude(u))
    cdef vec upper = splat(1) / (splat(1) + e)
    cdef vec lower = e * upper
    return Gate(choose(less(u, splat(0)), lower, upper), lower * upper * z_du)


cdef inline vec tail_over_density(vec size) noexcept nogil:
    """P(Z > size) / exp(-size^2 / 2): least-squares fits, good to 6e-8 and 5e-17 in the tail."""
    cdef vec t = splat(1) / horner(size, splat(0.1875 if DOUBLE_PRECISION else 0.25), 1)
    cdef vec p
    if DOUBLE_PRECISION:
        p = horner(t, splat(-0.015561514406725735), 0.14784042672778075)
        p = horner(t, horner(t, p, -0.598113944907681), 1.349292453500008)
        p = horner(t, horner(t, p, -1.934424450466719), 1.951932789300804)
        p = horner(t, horner(t, p, -1.3109800186906346), 0.6707520191025196)
        p = horner(t, horner(t, p, -0.1293215257490049), 0.07257555634471921)
        p = horner(t, horner(t, p, 0.0784136587488411), 0.06714647445514496)
        p = horner(t, horner(t, p, 0.07571282190211157), 0.07473525413883614)
    else:
        p = horner(t, splat(-0.1152935050321849), 0.6779496036960557)
        p = horner(t, horner(t, p, -0.7558225228969531), 0.6615500831589993)
        p = horner(t, horner(t, p, -0.09518392351811465), 0.1268003087141351)
    return p * t


cdef inline Gate smooth_gate(Activation kind, vec z) noexcept nogil:
    cdef vec density, tail, square, cubic, u = z, z_du = z
    if kind == GELU:
        density = decay(z * z * splat(0.5))
        tail = density * tail_over_density(magnitude(z))
        return Gate(
            choose(less(z, splat(0)), tail, splat(1) - tail),
            density * splat(0.3989422804014327) * z,
        )
    if kind != SILU:
        # (1 + tanh(v)) / 2 is the logistic function of 2v. The clamp keeps the cube finite.
        z = at_least(at_most(z, splat(100)), splat(-100))
        square = z * z
        cubic = splat(1.5957691216057308 * 0.044715)
        u = z * horner(square, cubic, 1.5957691216057308)
        z_du = z * horner(square, cubic * splat(3), 1.5957691216057308)
    return logistic(u, z_du)


cdef void apply_smooth_gates(Activation kind, vec* z, int count) noexcept nogil:
    """Compiled once, and kept out of the loops, which then keep their registers."""
    cdef int k
    for k in range(count):
        z[k] = z[k] * smooth_gate(kind, z[k]).value


cdef inline void activate(Activation kind, vec negative_slope, vec* z, int count) noexcept nogil:
    """Each leaves a masked 0 as it is."""
    cdef vec[8] spilled
    cdef int k
    if kind == RELU:
        for k in range(count):
            z[k] = at_least(z[k], splat(0))
    elif kind == LEAKY_RELU:
        for k in range(count):
            z[k] = choose(less(z[k], splat(0)), z[k] * negative_slope, z[k])
    else:
        for k in range(count):
            spilled[k] = z[k]
        apply_smooth_gates(kind, spilled, count)
        for k in range(count):
            z[k] = spilled[k]


cdef inline vec activation_slope(Activation kind, vec negative_slope, vec z) noexcept nogil:
    cdef Gate gate
    cdef flags positive = less(splat(0), z)
    if kind == RELU or kind == LEAKY_RELU:
        # The clamp is 0 for every number that is not positive, and carries a NaN.
        return choose(positive, splat(1), negative_slope + at_least(z, splat(0)))
    gate = smooth_gate(kind, z)
    return gate.value + gate.slope
