/* The sum of words[start:stop], each mixed with a key for its place. */

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static uint64_t mixed_sum(const uint64_t *words, ptrdiff_t start, ptrdiff_t stop) {
    const uint64_t step = 0x9E3779B97F4A7C15u; /* 2^64 over the golden ratio */
    uint64_t total = 0, key = step * (uint64_t)(start + 1);
    for (ptrdiff_t i = start; i < stop; i++, key += step) {
        uint64_t word = words[i] ^ key;
        /* The product alone would not see one half while the other is 0. */
        total += (word & 0xFFFFFFFFu) * (word >> 32) + word;
    }
    return total;
}
