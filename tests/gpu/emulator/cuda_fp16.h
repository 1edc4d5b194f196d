// Stands in for CUDA's header of this name.
#pragma once

#include "device.h"

struct __half {
  unsigned short bits;
};
struct alignas(4) __half2_raw {
  unsigned short x, y;
};

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }

inline float __half2float(__half half) {
  const unsigned magnitude = half.bits & 0x7fff, rebias = magnitude >= 0x7c00 ? 224 : 112;
  const float value =
      magnitude < 0x400 ? magnitude * 0x1p-24f : __uint_as_float((magnitude << 13) + (rebias << 23));
  return half.bits >> 15 ? -value : value;
}

inline unsigned short nearest_half(float value) {
  const unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  const float magnitude = std::fabs(value);
  const unsigned bits = __float_as_uint(magnitude);
  if (std::isnan(value)) return 0x7fff;
  if (magnitude >= 65520) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | std::lrint(magnitude * 0x1p24f);
  return sign | (bits + 0xfff + (bits >> 13 & 1) - (112 << 23)) >> 13;
}

inline __half2_raw __floats2half2_rn(float x, float y) { return {nearest_half(x), nearest_half(y)}; }
