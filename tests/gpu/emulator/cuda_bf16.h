// Stands in for CUDA's header of this name.
#pragma once

#include "device.h"

struct alignas(4) __nv_bfloat162_raw {
  unsigned short x, y;
};

inline unsigned short nearest_bfloat16(float value) {
  const unsigned bits = __float_as_uint(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline __nv_bfloat162_raw __floats2bfloat162_rn(float x, float y) {
  return {nearest_bfloat16(x), nearest_bfloat16(y)};
}
