/* The vector type of the instruction set being built, and arithmetic on it.
 * `real` is float, or double under FASTNORM_DOUBLE. Operators come from the compiler. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "fastnorm supports x86-64 and aarch64"
#endif

#define PRIMITIVE static inline __attribute__((always_inline))
#define VECTOR_OF(type, name, count) \
    typedef type name __attribute__((vector_size((count) * sizeof(type))))

#ifdef FASTNORM_DOUBLE
typedef double real;
typedef int64_t real_bits;
#define BY_PRECISION(for_float, for_double) for_double
#else
typedef float real;
typedef int32_t real_bits;
#define BY_PRECISION(for_float, for_double) for_float
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define X86(op) BY_PRECISION(_mm512_##op##_ps, _mm512_##op##_pd)
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define X86(op) BY_PRECISION(_mm256_##op##_ps, _mm256_##op##_pd)
#elif defined(__x86_64__)
#define VECTOR_BYTES 16
#define X86(op) BY_PRECISION(_mm_##op##_ps, _mm_##op##_pd)
#else
#define VECTOR_BYTES 16
#define NEON(op) BY_PRECISION(op##_f32, op##_f64)
#endif

enum { LANES = VECTOR_BYTES / sizeof(real), DOUBLE_PRECISION = sizeof(real) == 8 };
#if VECTOR_BYTES == 64 || defined(NEON)
enum { REGISTERS = 32 };
#else
enum { REGISTERS = 16 };
#endif
VECTOR_OF(real, vec, LANES);
VECTOR_OF(real_bits, vec_bits, LANES);

PRIMITIVE vec splat(real value) { return value - (vec){0}; }

/* Spelled out, with contraction off, so that every copy of a formula rounds alike. */
PRIMITIVE vec multiply_add(vec a, vec b, vec c) {
#if defined(NEON)
    return NEON(vfmaq)(c, a, b);
#elif defined(__FMA__)
    return X86(fmadd)(a, b, c);
#else
    return a * b + c;
#endif
}

/* Or the compiler may load a value again for each use, across two cache lines each time. */
PRIMITIVE vec in_register(vec v) {
#ifdef X86
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* Both pass a NaN in v through. */
#ifdef NEON
PRIMITIVE vec at_least(vec v, vec low) { return NEON(vmaxq)(low, v); }
PRIMITIVE vec at_most(vec v, vec high) { return NEON(vminq)(high, v); }
#else
PRIMITIVE vec at_least(vec v, vec low) { return X86(max)(low, v); }
PRIMITIVE vec at_most(vec v, vec high) { return X86(min)(high, v); }
#endif

#ifdef NEON
PRIMITIVE vec square_root(vec v) { return NEON(vsqrtq)(v); }
#else
PRIMITIVE vec square_root(vec v) { return X86(sqrt)(v); }
#endif

PRIMITIVE vec magnitude(vec v) { return (vec)((vec_bits)v & ~(vec_bits)splat(-0.0)); }

/* Bits that stay set once any number but 0 has been among them. */
PRIMITIVE vec with_bits_of(vec seen, vec v) { return (vec)((vec_bits)seen | (vec_bits)v); }

/* The least positive number where v has a bit set beside its sign, and elsewhere 0. */
PRIMITIVE vec trace_of(vec v) { return (vec)(((vec_bits)magnitude(v) != 0) & 1); }

/* The number whose exponent field is v's lowest bits. */
PRIMITIVE vec low_bits_as_exponent(vec v) {
    VECTOR_OF(BY_PRECISION(uint32_t, uint64_t), unsigned_bits, LANES);
    return (vec)((unsigned_bits)v << BY_PRECISION(23, 52));
}

/* `flags` holds one truth value for each lane. */
#if VECTOR_BYTES == 64
typedef BY_PRECISION(__mmask16, __mmask8) flags;
PRIMITIVE flags first_lanes(int n) { return (flags)((1u << n) - 1); }
PRIMITIVE flags less(vec a, vec b) {
    return BY_PRECISION(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(a, b, _CMP_LT_OQ);
}
PRIMITIVE flags numbers_among(flags where, vec v) {
    return BY_PRECISION(_mm512_mask_cmp_ps_mask, _mm512_mask_cmp_pd_mask)(where, v, v, _CMP_ORD_Q);
}
PRIMITIVE vec only(flags where, vec v) { return X86(maskz_mov)(where, v); }
PRIMITIVE vec choose(flags where, vec yes, vec no) { return X86(mask_blend)(where, no, yes); }
#else
typedef vec_bits flags;
PRIMITIVE flags first_lanes(int n) {
    vec_bits index;
    for (int i = 0; i < LANES; i++) index[i] = i;
    return (flags)(index < (real_bits)n);
}
PRIMITIVE flags less(vec a, vec b) { return (flags)(a < b); }
PRIMITIVE flags numbers_among(flags where, vec v) { return where & (flags)(v == v); }
PRIMITIVE vec only(flags where, vec v) { return (vec)(where & (vec_bits)v); }
PRIMITIVE vec choose(flags where, vec yes, vec no) {
    return (vec)((where & (vec_bits)yes) | (~where & (vec_bits)no));
}
#endif

VECTOR_OF(real, vec16, 16 / sizeof(real));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
VECTOR_OF(real_bits, vec16_bits, 16 / sizeof(real));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vec16_bits){__VA_ARGS__})
#endif

PRIMITIVE vec16 fold_to_16_bytes(vec v) {
#if VECTOR_BYTES == 64
    VECTOR_OF(real, vec32, LANES / 2);
    vec32 half = (vec32)_mm512_castps512_ps256((__m512)v);
    half += (vec32)_mm512_extractf32x8_ps((__m512)v, 1);
#elif VECTOR_BYTES == 32
    vec half = v;
#endif
#if VECTOR_BYTES > 16
    vec16 low = (vec16)_mm256_castps256_ps128((__m256)half);
    return low + (vec16)_mm256_extractf128_ps((__m256)half, 1);
#else
    return v;
#endif
}

/* Within each 16 bytes, half as many sums of a's lanes and of b's, in turns. */
PRIMITIVE vec interleave_sums(vec a, vec b) {
#ifdef NEON
    return NEON(vzip1q)(a, b) + NEON(vzip2q)(a, b);
#else
    return X86(unpacklo)(a, b) + X86(unpackhi)(a, b);
#endif
}

PRIMITIVE real lane_sum(vec v) {
    vec16 sums = fold_to_16_bytes(v);
#ifndef FASTNORM_DOUBLE
    sums += SHUFFLE(sums, sums, 2, 3, 2, 3);
#endif
    return sums[0] + sums[1];
}

#define rarely(condition) __builtin_expect(!!(condition), 0)

/* The address need not be valid, so it is not made by pointer arithmetic. */
PRIMITIVE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 3); }
