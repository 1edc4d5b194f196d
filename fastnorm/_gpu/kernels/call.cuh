// What every kernel is told about one call. fastnorm/_call.pxd explains the fields.
//
// compiler.py joins these files, in its own order, after `namespace variant`: the constants of
// plan.Variant. Tests on them fold away and UNROLLED loops leave every array in registers, so an
// array's unused entries cost nothing. They are never used as template arguments or array
// sizes, which lets the tests' emulator make them variables and run all variants from one build.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define INLINE __device__ __forceinline__
#define KERNEL __global__ void __launch_bounds__(variant::threads, variant::resident)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

using Index = long long;

// The values are those of fastnorm/_codes.py.
enum DType {
  ABSENT = -1, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT8, UINT8, INT16, UINT16, INT64, BOOL
};
enum Activation { IDENTITY, RELU, LEAKY_RELU, SILU, GELU, GELU_TANH };
enum Scaling { INSIDE_SQRT, OUTSIDE_SQRT, UNSCALED };

constexpr int WARP = 32;
constexpr int WIDEST = 16;       // values in a pack
constexpr int MOST_PACKS = 16;   // packs in a tile
constexpr int MOST_VALUES = 64;  // values in a tile

// A small array. Its type is left to run time, to keep the variants few.
struct Buffer {
  void* data;
  Index type;
};

struct Call {
  void *x, *y, *residual, *total, *dy, *dtotal, *dx, *weight, *bias, *mask;
  double *mean, *rstd, *var, *given_dy, *given_dy_xhat;
  Index *count, *given_count;
  Buffer given_mean, given_var, running_mean, running_var, dweight, dbias;
  double* partials;     // scratch: one plane for each sum that chunks hand to a merge kernel
  double* projections;  // scratch: a Projection for each statistic
  double eps, negative_slope, momentum, ddof;
  Index unbiased;
};

template <class T>
INLINE T clamped(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;  // NaN stays NaN
}
