/* Copies items that lie a fixed number of bytes apart. */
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

/* Holds a patch, and what pick_items writes beyond it. Five of these fit a 48 KB cache. */
enum { PATCH = 1024 };
typedef struct {
    _Alignas(64) real values[PATCH + 2];
} Stage;

VECTOR_OF(int8_t, window, 16);

#if defined(NEON)
enum { SHUFFLES_BYTES = 1 };
PRIMITIVE window pick(window v, window from) {
    return (window)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)from);
}
#elif defined(__SSSE3__)
enum { SHUFFLES_BYTES = 1 };
PRIMITIVE window pick(window v, window from) {
    return (window)_mm_shuffle_epi8((__m128i)v, (__m128i)from);
}
#else
enum { SHUFFLES_BYTES = 0 };
PRIMITIVE window pick(window v, window from) { return v; }
#endif

/* How to take items of `size` bytes, `step` apart, out of 16 bytes at a time. */
typedef struct {
    window from;
    int items; /* 0 if that would not pay */
    int start; /* of the window, from its first item */
    int reach; /* the items that must remain, for the window to lie among them */
} Picker;

static Picker picker_for(ptrdiff_t step, int size) {
    Picker picker = {{0}};
    ptrdiff_t gap = step < 0 ? -step : step;
    if (!SHUFFLES_BYTES || gap < size || gap + size > 16) return picker;
    picker.items = (16 - size) / gap + 1;
    picker.start = step < 0 ? size - 16 : 0;
    picker.reach = picker.items + 1;
    for (int i = 0; i < picker.items * size; i++)
        picker.from[i] = i / size * step + i % size - picker.start;
    return picker;
}

/* Packs the first of `count` items, and returns how many. It may write 15 bytes too many. */
PRIMITIVE ptrdiff_t pick_items(char *to, const char *from, ptrdiff_t step, ptrdiff_t count,
                               int size, Picker picker) {
    ptrdiff_t i = 0;
    if (!picker.items) return 0;
#pragma GCC unroll 4
    for (; i + picker.reach <= count; i += picker.items) {
        window v;
        memcpy(&v, from + i * step + picker.start, 16);
        v = pick(v, picker.from);
        memcpy(to + i * size, &v, 16);
    }
    return i;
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
