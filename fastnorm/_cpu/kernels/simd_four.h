/* Four float64 numbers, whatever `real` is: the statistics of four groups, one in each lane.
 * A condition is a `four` too, whose true lanes have every bit set. */
#pragma once

#include "simd_convert.h"

VECTOR_OF(double, two, 2);
VECTOR_OF(double, four, 4);
VECTOR_OF(int64_t, four_bits, 4);

PRIMITIVE four four_of(double value) { return value - (four){0}; }
PRIMITIVE four both(four a, four b) { return (four)((four_bits)a & (four_bits)b); }
PRIMITIVE four either(four a, four b) { return (four)((four_bits)a | (four_bits)b); }
PRIMITIVE four unless(four where, four v) { return (four)(~(four_bits)where & (four_bits)v); }

#if VECTOR_BYTES > 16
PRIMITIVE four join(two low, two high) { return _mm256_set_m128d(high, low); }
PRIMITIVE two half_of(four v, int upper) {
    return upper ? _mm256_extractf128_pd(v, 1) : _mm256_castpd256_pd128(v);
}
PRIMITIVE four below(four a, four b) { return _mm256_cmp_pd(a, b, _CMP_LT_OQ); }
PRIMITIVE four within(four a, four b) { return _mm256_cmp_pd(a, b, _CMP_LE_OQ); }
PRIMITIVE four equal(four a, four b) { return _mm256_cmp_pd(a, b, _CMP_EQ_OQ); }
PRIMITIVE four pick(four where, four yes, four no) { return _mm256_blendv_pd(no, yes, where); }
PRIMITIVE four root(four v) { return _mm256_sqrt_pd(v); }
PRIMITIVE int true_lanes(four where) { return _mm256_movemask_pd(where); }
#else
/* By halves, since the compiler would compare a vector this wide lane by lane. */
typedef union { four whole; two halves[2]; } Halved;
PRIMITIVE four join(two low, two high) { return (Halved){.halves = {low, high}}.whole; }
PRIMITIVE two half_of(four v, int upper) { return (Halved){v}.halves[upper]; }
#define COMPARE(a, sign, b) \
    join((two)(half_of(a, 0) sign half_of(b, 0)), (two)(half_of(a, 1) sign half_of(b, 1)))
PRIMITIVE four below(four a, four b) { return COMPARE(a, <, b); }
PRIMITIVE four within(four a, four b) { return COMPARE(a, <=, b); }
PRIMITIVE four equal(four a, four b) { return COMPARE(a, ==, b); }
PRIMITIVE four pick(four where, four yes, four no) { return either(both(where, yes), unless(where, no)); }
#ifdef NEON
PRIMITIVE four root(four v) { return join(vsqrtq_f64(half_of(v, 0)), vsqrtq_f64(half_of(v, 1))); }
#else
PRIMITIVE four root(four v) { return join(_mm_sqrt_pd(half_of(v, 0)), _mm_sqrt_pd(half_of(v, 1))); }
#endif
PRIMITIVE int true_lanes(four where) {
    four_bits bits = (four_bits)where & (four_bits){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}
#endif

PRIMITIVE two load_two(const void *p) {
    two v;
    memcpy(&v, p, sizeof v);
    return v;
}
PRIMITIVE void store_two(void *p, two v) { memcpy(p, &v, sizeof v); }

PRIMITIVE four load_four(const void *p) {
    four v;
    memcpy(&v, p, sizeof v);
    return v;
}
PRIMITIVE void store_four(void *p, four v) { memcpy(p, &v, sizeof v); }

VECTOR_OF(real, four_reals, 4);
PRIMITIVE four widened(four_reals v) {
#if VECTOR_BYTES > 16 && !defined(FASTNORM_DOUBLE)
    return _mm256_cvtps_pd(v);
#else
    return __builtin_convertvector(v, four);
#endif
}
PRIMITIVE four as_reals(four v) { return widened(__builtin_convertvector(v, four_reals)); }
PRIMITIVE four load_reals(const real *p) {
    four_reals v;
    memcpy(&v, p, sizeof v);
    return widened(v);
}
PRIMITIVE void store_reals(real *p, four v) {
    four_reals rounded = __builtin_convertvector(v, four_reals);
    memcpy(p, &rounded, sizeof rounded);
}

/* The first or the second numbers of four pairs. Each pair is loaded as it was stored. */
PRIMITIVE four of_pairs(const double *pairs, int second) {
    four even = join(load_two(pairs), load_two(pairs + 4));
    four odd = join(load_two(pairs + 2), load_two(pairs + 6));
    return (four){even[second], odd[second], even[2 + second], odd[2 + second]};
}

/* The sum of each vector's lanes. All four have the same tree, so no bit depends on the others. */
PRIMITIVE four lane_sums(vec a, vec b, vec c, vec d) {
    vec low = interleave_sums(a, b), high = interleave_sums(c, d);
#if defined(FASTNORM_DOUBLE)
    return join(fold_to_16_bytes(low), fold_to_16_bytes(high));
#elif defined(NEON)
    return widened(vcombine_f32(vget_low_f32(low) + vget_high_f32(low),
                                vget_low_f32(high) + vget_high_f32(high)));
#else
    return widened(fold_to_16_bytes(X86(shuffle)(low, high, 0x44) + X86(shuffle)(low, high, 0xee)));
#endif
}

PRIMITIVE void add_half(double *pair, four v, int upper) {
    store_two(pair, load_two(pair) + half_of(v, upper));
}
