// y = (x - mean) * scale, or x * scale + mean, between arrays of any strides. Neighbouring threads
// write neighbouring values of y. Real is always double, as on the CPU.

struct RescaleCall {
  const char* x;
  char* y;
  const char *mean, *scale;
  Index count, inverse;
  Dimension loop[40];  // innermost first, with strides in bytes for the four arrays above
};

template <class Real>
KERNEL rescale(const RescaleCall call) {
  const Index first = Index(blockIdx.x) * variant::packs * variant::threads + threadIdx.x;
  Real values[MOST_PACKS];
  Index targets[MOST_PACKS];
  UNROLLED(k, variant::packs) {
    const Index index = clamped(first + k * variant::threads, Index(0), call.count - 1);
    const Offsets at = cell_place(call.loop, index);
    const Real x = load_one<Real>(call.x + at.of[0], variant::x, 0);
    const Real mean = load_one<Real>(call.mean + at.of[2], FLOAT64, 0);
    const Real scale = load_one<Real>(call.scale + at.of[3], FLOAT64, 0);
    values[k] = call.inverse ? fma(x, scale, mean) : (x - mean) * scale;
    targets[k] = at.of[1];
  }
  UNROLLED(k, variant::packs) {
    if (first + k * variant::threads >= call.count) continue;
    store_pack(values + k, call.y + targets[k], variant::y, 0, 1);
  }
}

// The Calibration of fastnorm/_elementwise.pxd, which gives the formula, and where its results go.
struct Calibrating {
  const float *gamma, *beta, *mean, *var, *ends[2];
  float in_range, out_range;
  double eps;
  Index channels;
  float* factors;  // the scales, and then the shifts
};

template <class Real>
KERNEL calibrate(const Calibrating call) {
  const Index i = Index(blockIdx.x) * variant::threads + threadIdx.x;
  if (i >= call.channels) return;
  float in_range = call.in_range;
  UNROLLED(k, 2) {
    const float end = call.ends[k] ? fabsf(*call.ends[k]) : 0;
    if (end > in_range || end != end) in_range = end;
  }
  const double divisor = sqrt(call.var[i] + call.eps);
  const float rstd = divisor == 0 ? 0 : 1 / divisor, second_eps = sqrtf(1 + float(call.eps));
  call.factors[i] = call.gamma[i] * rstd * in_range / call.out_range / second_eps;
  call.factors[call.channels + i] =
      (call.beta[i] - call.mean[i] * call.gamma[i] * rstd) * 127.5f / call.out_range;
}
