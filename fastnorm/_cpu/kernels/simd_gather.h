/* Loads and copies items that lie a fixed number of bytes apart. */
#pragma once

#include "simd_convert.h"

/* As load_uint8. Straight to float64 takes half the instructions. */
PRIMITIVE vec load_bytes(const void *p, int n) {
#if VECTOR_BYTES == 64
    return _mm512_cvtepi64_pd(_mm512_cvtepu8_epi64(low_16(read_items(p, n, 1))));
#elif VECTOR_BYTES == 32
    return _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(low_16(read_items(p, n, 1))));
#else
    return load_uint8(p, n);
#endif
}

/* Five of these fit a 48 KB cache. */
enum { PATCH = 1024 };
typedef struct {
    _Alignas(64) real values[PATCH];
} Stage;

/* How to take four bytes that lie `step` apart out of a window of 16. */
enum { WINDOW = 16, WIDEST_STEP = 5 };
typedef struct {
    raw places;
    ptrdiff_t step;
    ptrdiff_t start; /* of the window, from the first of its bytes */
} Picker;

/* The rest of the window lies among the bytes that follow, or else among those before. */
static Picker picker_for(ptrdiff_t step, int following) {
    ptrdiff_t edge = following ? 0 : 3 * step;
    Picker picker = {.step = step, .start = (step > 0) == following ? edge : edge - (WINDOW - 1)};
    uints places; /* of 32-bit lanes, in which 0x80 clears a byte */
    for (int i = 0; i < VECTOR_BYTES / 4; i++)
        places[i] = 0x80808000 | (i % 4 * step - picker.start);
    picker.places = (raw)places;
    return picker;
}

PRIMITIVE vec load_spaced_bytes(const char *p, const Picker *picker) {
#if VECTOR_BYTES == 64
    const char *first = p + picker->start, *second = first + 4 * picker->step;
    __m256i two = _mm256_set_m128i(_mm_loadu_si128((void *)second), _mm_loadu_si128((void *)first));
    return _mm512_cvtepi32_pd(_mm256_shuffle_epi8(two, low_32(picker->places)));
#elif VECTOR_BYTES == 32
    __m128i one = _mm_loadu_si128((void *)(p + picker->start));
    return _mm256_cvtepi32_pd(_mm_shuffle_epi8(one, low_16(picker->places)));
#else
    return (vec){(uint8_t)p[0], (uint8_t)p[picker->step]};
#endif
}

PRIMITIVE void copy_each(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t step,
                         ptrdiff_t count, int size) {
#pragma GCC unroll 4
    for (ptrdiff_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * step, size);
}

static void copy_items(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t step,
                       ptrdiff_t count, int size) {
    if (size == 1) copy_each(to, to_step, from, step, count, 1);
    if (size == 2) copy_each(to, to_step, from, step, count, 2);
    if (size == 4) copy_each(to, to_step, from, step, count, 4);
    if (size == 8) copy_each(to, to_step, from, step, count, 8);
}

#ifdef __clang__
#define MIXED __builtin_shufflevector
#else
#define MIXED(a, b, ...) __builtin_shuffle(a, b, (vec_bits){__VA_ARGS__})
#endif

/* Trades the upper half of each block of 2 * `width` lanes in a for the lower half in b. */
PRIMITIVE void trade(vec *a, vec *b, int width) {
    vec x = *a, y = *b;
#if VECTOR_BYTES == 64
    if (width == 1) *a = MIXED(x, y, 0, 8, 2, 10, 4, 12, 6, 14);
    if (width == 1) *b = MIXED(x, y, 1, 9, 3, 11, 5, 13, 7, 15);
    if (width == 2) *a = MIXED(x, y, 0, 1, 8, 9, 4, 5, 12, 13);
    if (width == 2) *b = MIXED(x, y, 2, 3, 10, 11, 6, 7, 14, 15);
    if (width == 4) *a = MIXED(x, y, 0, 1, 2, 3, 8, 9, 10, 11);
    if (width == 4) *b = MIXED(x, y, 4, 5, 6, 7, 12, 13, 14, 15);
#elif VECTOR_BYTES == 32
    if (width == 1) *a = MIXED(x, y, 0, 4, 2, 6), *b = MIXED(x, y, 1, 5, 3, 7);
    if (width == 2) *a = MIXED(x, y, 0, 1, 4, 5), *b = MIXED(x, y, 2, 3, 6, 7);
#else
    *a = MIXED(x, y, 0, 2), *b = MIXED(x, y, 1, 3);
#endif
}

/* Of a square of float64. The steps are from each of its vectors to the next. */
PRIMITIVE void transpose(real *to, ptrdiff_t to_step, const real *from, ptrdiff_t step) {
    vec v[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i++) v[i] = load(from + i * step, LANES);
#pragma GCC unroll 3
    for (int width = 1; width < LANES; width *= 2)
#pragma GCC unroll 8
        for (int i = 0; i < LANES; i++)
            if (!(i & width)) trade(v + i, v + i + width, width);
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i++) store(to + i * to_step, v[i], LANES, 0);
}
