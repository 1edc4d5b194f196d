// The part of CUDA C++ that the kernels use, for an ordinary C++ compiler.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __shared__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __syncthreads() emulator::barrier(__LINE__)
#define __shfl_xor_sync(lanes, value, distance) emulator::shuffle(__LINE__, lanes, value, distance)

struct Coordinate {
  unsigned x, y;
};
extern Coordinate threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace emulator {

void barrier(int line);
double shuffle(int line, unsigned lanes, double value, int distance);

template <class To, class From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Exact for a power of two. Any other is rounded the wrong way, which a device is free to do.
inline float rough_inverse(float value) {
  const float nearest = 1 / value;
  const double error = double(nearest) * value - 1;
  if (nearest < 0x1p-126f) return 0;
  return error == 0 ? nearest : std::nextafter(nearest, error > 0 ? 0.f : 2.f);
}

using Kernel = void (*)(void** arguments);

template <class T>
T argument_at(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <auto function, class... Parameters, size_t... i>
Kernel expose(void (*)(Parameters...), std::index_sequence<i...>) {
  return [](void** arguments) { function(argument_at<Parameters>(arguments[i])...); };
}

template <class... Parameters>
auto positions(void (*)(Parameters...)) {
  return std::index_sequence_for<Parameters...>{};
}

template <auto function>
Kernel expose() {
  return expose<function>(function, positions(function));
}

}  // namespace emulator

using std::erf, std::exp, std::fabs, std::fma, std::fmax, std::max, std::min, std::sqrt;

inline float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bits_as<unsigned>(value); }
inline int __double2loint(double value) { return emulator::bits_as<unsigned long long>(value); }
inline int __double2hiint(double v) { return emulator::bits_as<unsigned long long>(v) >> 32; }
inline double __hiloint2double(int high, int low) {
  return emulator::bits_as<double>((unsigned long long)unsigned(high) << 32 | unsigned(low));
}
inline int __float2int_rn(float value) { return std::lrint(value); }
inline float __fmul_rn(float a, float b) { return a * b; }  // built with -ffp-contract=off
inline float __fadd_rn(float a, float b) { return a + b; }
inline double rsqrt(double value) { return 1 / sqrt(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
