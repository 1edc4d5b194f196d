/* Loads and stores of each storage type. Narrow types pass through float, rounding to even. */
#pragma once

#include "simd_memory.h"

VECTOR_OF(float, floats, VECTOR_BYTES / 4);
VECTOR_OF(int32_t, ints, VECTOR_BYTES / 4);
VECTOR_OF(uint32_t, uints, VECTOR_BYTES / 4);

PRIMITIVE uints blend(ints where, uints yes, uints no) {
    return ((uints)where & yes) | (~(uints)where & no);
}

/* Adds what makes the upper 16 bits the nearest bfloat16: half a place, unless the lower 16 are
 * at most a tie above an even number. One ordered comparison finds that, and spares a NaN too. */
PRIMITIVE uints round_upper_half(floats f) {
    uints bits = (uints)f;
    floats even = (floats)(bits & ~0x17fffu);
#if VECTOR_BYTES == 64
    __mmask16 adds = _mm512_cmp_ps_mask(even, f, _CMP_NEQ_OQ);
    return (uints)_mm512_mask_add_epi32((raw)bits, adds, (raw)bits, _mm512_set1_epi32(0x8000));
#elif VECTOR_BYTES == 32
    return bits + ((uints)_mm256_cmp_ps(even, f, _CMP_NEQ_OQ) & 0x8000);
#else
    return bits + ((uints)((even != f) & (f == f)) & 0x8000);
#endif
}

#if VECTOR_BYTES == 64

PRIMITIVE ints widen_int8(raw v) { return (ints)_mm512_cvtepi8_epi32(low_16(v)); }
PRIMITIVE ints widen_uint8(raw v) { return (ints)_mm512_cvtepu8_epi32(low_16(v)); }
PRIMITIVE ints widen_uint16(raw v) { return (ints)_mm512_cvtepu16_epi32(low_32(v)); }
PRIMITIVE floats widen_float16(raw v) { return _mm512_cvtph_ps(low_32(v)); }
PRIMITIVE raw narrow_float16(floats f) { return _mm512_castsi256_si512(_mm512_cvtps_ph(f, 0)); }
PRIMITIVE raw upper_halves(uints v) {
    VECTOR_OF(uint16_t, shorts, 32);
    shorts odd = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return _mm512_permutexvar_epi16((raw)odd, (raw)v);
}
PRIMITIVE raw narrow_int8(floats f) {
    return _mm512_castsi128_si512(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(f)));
}

#elif VECTOR_BYTES == 32

PRIMITIVE ints widen_int8(raw v) { return (ints)_mm256_cvtepi8_epi32(low_16(v)); }
PRIMITIVE ints widen_uint8(raw v) { return (ints)_mm256_cvtepu8_epi32(low_16(v)); }
PRIMITIVE ints widen_uint16(raw v) { return (ints)_mm256_cvtepu16_epi32(low_16(v)); }
PRIMITIVE floats widen_float16(raw v) { return _mm256_cvtph_ps(low_16(v)); }
PRIMITIVE raw narrow_float16(floats f) { return _mm256_castsi128_si256(_mm256_cvtps_ph(f, 0)); }
PRIMITIVE raw upper_halves(uints v) {
    raw odd = {0x0f0e0b0a07060302, 0, 0x0f0e0b0a07060302, 0};
    return _mm256_permute4x64_epi64(_mm256_shuffle_epi8((raw)v, odd), 8);
}
PRIMITIVE raw narrow_int8(floats f) {
    raw whole = _mm256_cvtps_epi32(f);
    __m128i shorts = _mm_packs_epi32(low_16(whole), _mm256_extracti128_si256(whole, 1));
    return _mm256_castsi128_si256(_mm_packs_epi16(shorts, shorts));
}

#elif defined(X86)

PRIMITIVE ints widen_uint16(raw v) { return (ints)_mm_unpacklo_epi16(v, (raw){0}); }
PRIMITIVE ints widen_uint8(raw v) { return widen_uint16(_mm_unpacklo_epi8(v, (raw){0})); }
PRIMITIVE raw upper_halves(uints v) { return _mm_packs_epi32((raw)((ints)v >> 16), (raw){0}); }
PRIMITIVE raw narrow_int8(floats f) {
    return _mm_packs_epi16(_mm_packs_epi32(_mm_cvtps_epi32(f), (raw){0}), (raw){0});
}

/* SSE2 has no float16. The exponent biases differ by 112, and subnormals count in 2^-24. */
PRIMITIVE floats widen_float16(raw v) {
    ints half = widen_uint16(v), size = half & 0x7fff;
    uints normal = (uints)(size << 13) + (112u << 23) + ((uints)(size >= 0x7c00) & 112u << 23);
    uints subnormal = (uints)(__builtin_convertvector(size, floats) * 0x1p-24f);
    return (floats)(blend(size < 0x400, subnormal, normal) | (uints)(half ^ size) << 16);
}
PRIMITIVE raw narrow_float16(floats f) {
    uints size = (uints)f & 0x7fffffff;
    uints normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* Next to 0.5 a float's last place is 2^-24, so the addition does the rounding. */
    uints subnormal = (uints)((floats)size + 0.5f) & 0x7ff;
    uints beyond = 0x7c00 | ((uints)(f != f) & 0x200);
    uints half = blend((floats)size < 0x1p-14f, subnormal, normal);
    half = blend((floats)size < 65536.0f, half, beyond);
    return upper_halves(half << 16 | ((uints)f ^ size));
}

#else

PRIMITIVE ints widen_uint16(raw v) { return (ints)vmovl_u16(vget_low_u16((uint16x8_t)v)); }
PRIMITIVE ints widen_uint8(raw v) { return widen_uint16((raw)vmovl_u8(vget_low_u8((uint8x16_t)v))); }
PRIMITIVE floats widen_float16(raw v) { return vcvt_f32_f16(vget_low_f16((float16x8_t)v)); }
PRIMITIVE raw narrow_float16(floats f) { return (raw){(long long)vcvt_f16_f32(f)}; }
PRIMITIVE raw upper_halves(uints v) { return (raw)vuzp2q_u16((uint16x8_t)v, (uint16x8_t)v); }
PRIMITIVE raw narrow_int8(floats f) {
    int16x4_t shorts = vmovn_s32(vcvtnq_s32_f32(vmaxnmq_f32(f, vdupq_n_f32(-128))));
    return (raw){(long long)vmovn_s16(vcombine_s16(shorts, shorts))};
}

#endif

#ifdef FASTNORM_DOUBLE

#if VECTOR_BYTES == 64
PRIMITIVE vec from_floats(floats f) { return _mm512_cvtps_pd(_mm512_castps512_ps256(f)); }
PRIMITIVE floats to_floats(vec v) { return _mm512_zextps256_ps512(_mm512_cvtpd_ps(v)); }
#elif VECTOR_BYTES == 32
PRIMITIVE vec from_floats(floats f) { return _mm256_cvtps_pd(_mm256_castps256_ps128(f)); }
PRIMITIVE floats to_floats(vec v) { return _mm256_zextps128_ps256(_mm256_cvtpd_ps(v)); }
#elif defined(X86)
PRIMITIVE vec from_floats(floats f) { return _mm_cvtps_pd(f); }
PRIMITIVE floats to_floats(vec v) { return _mm_cvtpd_ps(v); }
#else
PRIMITIVE vec from_floats(floats f) { return vcvt_f64_f32(vget_low_f32(f)); }
PRIMITIVE floats to_floats(vec v) { return vcombine_f32(vcvt_f32_f64(v), vdup_n_f32(0)); }
#endif

/* Rounds to odd, so that rounding again to a half type is as good as rounding once. */
PRIMITIVE floats on_the_way_to_half(vec v) {
    const int64_t dropped = (1 << 29) - 1;
    vec_bits bits = (vec_bits)v;
    return to_floats((vec)((bits | ((bits & dropped) + dropped)) & ~dropped));
}

#else

PRIMITIVE vec from_floats(floats f) { return f; }
PRIMITIVE floats to_floats(vec v) { return v; }
PRIMITIVE floats on_the_way_to_half(vec v) { return v; }

#endif

PRIMITIVE vec from_ints(ints v) { return from_floats(__builtin_convertvector(v, floats)); }
PRIMITIVE ints sign_extend(ints v, int bits) { return (ints)((uints)v << (32 - bits)) >> (32 - bits); }

PRIMITIVE vec load(const real *p, int n) { return (vec)read_items(p, n, sizeof(real)); }
PRIMITIVE vec load_float32(const void *p, int n) { return from_floats((floats)read_items(p, n, 4)); }
PRIMITIVE vec load_float16(const void *p, int n) {
    return from_floats(widen_float16(read_items(p, n, 2)));
}
PRIMITIVE vec load_bfloat16(const void *p, int n) {
#if VECTOR_BYTES == 64
    uints upper = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    raw wide = _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (raw)(upper << 16), read_items(p, n, 2));
    return from_floats((floats)wide);
#elif VECTOR_BYTES == 32
    /* A load fills both halves of the register for nothing, and then one shuffle is enough. */
    uints upper = (uints){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    if (n == 8) {
        raw halves = _mm256_broadcastsi128_si256(_mm_loadu_si128(p));
        return from_floats((floats)_mm256_shuffle_epi8(halves, (raw)upper));
    }
#endif
    return from_floats((floats)((uints)widen_uint16(read_items(p, n, 2)) << 16));
}
PRIMITIVE void load_two_bfloat16(const uint16_t *p, vec *v) {
#if VECTOR_BYTES == 64 && !defined(FASTNORM_DOUBLE)
    raw spread = _mm512_permutexvar_epi64((raw){0, 4, 1, 5, 2, 6, 3, 7}, _mm512_loadu_si512(p));
    v[0] = (vec)_mm512_unpacklo_epi16((raw){0}, spread);
    v[1] = (vec)_mm512_unpackhi_epi16((raw){0}, spread);
#else
    v[0] = load_bfloat16(p, LANES), v[1] = load_bfloat16(p + LANES, LANES);
#endif
}
PRIMITIVE vec load_uint16(const void *p, int n) { return from_ints(widen_uint16(read_items(p, n, 2))); }
PRIMITIVE vec load_int16(const void *p, int n) {
    return from_ints(sign_extend(widen_uint16(read_items(p, n, 2)), 16));
}
PRIMITIVE vec load_uint8(const void *p, int n) { return from_ints(widen_uint8(read_items(p, n, 1))); }

/* True where a byte is not 0. */
PRIMITIVE flags load_flags(const void *p, int n) {
#if defined(FASTNORM_DOUBLE)
    return less(splat(0), load_uint8(p, n));
#elif VECTOR_BYTES == 64
    __m128i bytes = low_16(read_items(p, n, 1));
    return _mm_test_epi8_mask(bytes, bytes);
#else
    return widen_uint8(read_items(p, n, 1)) > 0;
#endif
}

#if VECTOR_BYTES == 16
PRIMITIVE ints widen_int8(raw v) { return sign_extend(widen_uint8(v), 8); }
#endif

PRIMITIVE vec load_int8(const void *p, int n) { return from_ints(widen_int8(read_items(p, n, 1))); }

/* For float64 alone, whose lanes are as many as the items. */
PRIMITIVE vec load_integer32(const void *p, int n, int is_signed) {
    VECTOR_OF(int32_t, words, LANES);
    union { raw whole; words low; } items = {read_items(p, n, 4)};
    if (is_signed) return __builtin_convertvector(items.low, vec);
    return __builtin_convertvector(items.low ^ INT32_MIN, vec) + (real)0x1p31;
}
PRIMITIVE vec load_integer64(const void *p, int n, int is_signed) {
    VECTOR_OF(BY_PRECISION(uint32_t, uint64_t), naturals, LANES);
    raw items = read_items(p, n, sizeof(real));
    if (is_signed) return __builtin_convertvector((vec_bits)items, vec);
    return __builtin_convertvector((naturals)items, vec);
}

/* An int8, or half of a uint8. */
PRIMITIVE vec load_quantized(const void *p, int n, int is_unsigned) {
    raw bytes = read_items(p, n, 1);
    return from_ints(is_unsigned ? widen_uint8(bytes) >> 1 : widen_int8(bytes));
}

PRIMITIVE void store(real *p, vec v, int n, int stream) {
    write_items(p, (raw)v, n, sizeof(real), stream);
}
PRIMITIVE void store_float32(void *p, vec v, int n, int stream) {
    write_items(p, (raw)to_floats(v), n, 4, stream);
}
PRIMITIVE void store_float16(void *p, vec v, int n, int stream) {
    write_items(p, narrow_float16(on_the_way_to_half(v)), n, 2, stream);
}
PRIMITIVE void store_bfloat16(void *p, vec v, int n, int stream) {
    write_items(p, upper_halves(round_upper_half(on_the_way_to_half(v))), n, 2, stream);
}
PRIMITIVE void store_two_bfloat16(uint16_t *p, const vec *v, int stream) {
#if VECTOR_BYTES == 64 && !defined(FASTNORM_DOUBLE)
    uints odd = (uints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x30001;
    raw low = (raw)round_upper_half(v[0]), high = (raw)round_upper_half(v[1]);
    write_items(p, _mm512_permutex2var_epi16(low, (raw)odd, high), LANES, 4, stream);
#else
    store_bfloat16(p, v[0], LANES, stream), store_bfloat16(p + LANES, v[1], LANES, stream);
#endif
}
/* Saturates. narrow_int8 gives -128 for anything lower, and for NaN. */
PRIMITIVE void store_int8(void *p, vec v, int n) {
    write_items(p, narrow_int8(to_floats(at_most(v, splat(127)))), n, 1, 0);
}
