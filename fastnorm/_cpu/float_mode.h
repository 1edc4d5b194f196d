/* A thread's rounding mode, and whether it flushes subnormals. */
#pragma once

#include <stdint.h>

#ifdef __x86_64__
#include <xmmintrin.h>
enum { EXCEPTION_FLAGS = 0x3f };
static inline uint64_t float_mode(void) { return _mm_getcsr() & ~EXCEPTION_FLAGS; }
static inline void set_float_mode(uint64_t mode) {
    if (mode != float_mode()) _mm_setcsr(mode);
}
#else
static inline uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) {
    if (mode != float_mode()) __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#endif
