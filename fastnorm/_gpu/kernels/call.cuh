// What every kernel is told about one call: the Call of fastnorm/_call.pxd, byte for byte.
//
// compiler.py joins these files, in its own order, after `namespace variant`: the constants of a
// Variant in launches.pxi. Tests on them fold away and UNROLLED loops leave every array in
// registers, so an array's unused entries cost nothing. They are never template arguments or array
// sizes, which lets the tests' emulator make them variables and run all variants from one build.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define INLINE __device__ __forceinline__
#define RARE __device__ __noinline__  // so that it holds none of its callers' registers
#define KERNEL __global__ void __launch_bounds__(variant::threads, variant::resident)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

using Index = long long;

// The values are those of fastnorm/_codes.py.
enum DType {
  ABSENT = -1, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT8, UINT8, INT16, UINT16, INT64, BOOL,
  INT32, UINT32, UINT64
};
enum Activation { IDENTITY, RELU, LEAKY_RELU, SILU, GELU, GELU_TANH };
enum Scaling { INSIDE_SQRT, OUTSIDE_SQRT, UNSCALED };

constexpr int WARP = 32;
constexpr int WIDEST = 16;       // values in a pack
constexpr int MOST_PACKS = 16;   // packs in a tile
constexpr int MOST_VALUES = 64;  // values in a tile

// The types of statistics and of the parameters' gradients are left to run time, to keep the
// variants few.
struct Buffer {
  void* data;
  int dtype;

  INLINE operator void*() const { return data; }
};

struct Call {
  Index loops[16];
  Buffer x, weight, bias;
  const void* mask;
  int centred, scaling;
  double eps;
  int activation;
  double negative_slope;
  double *mean, *rstd, *var;
  Index* count;
  Buffer given_count, y, residual, total, given_mean, given_var, running_mean, running_var;
  double momentum;
  int unbiased;
  double ddof;
  int skips_nan;
  Buffer dy, dtotal, dx, dweight, dbias;
  double *given_dy, *given_dy_xhat;
  int frozen;
};

template <class T>
INLINE T clamped(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;  // NaN stays NaN
}
