// From moments to a statistic, and from a statistic to normalized values.

struct Statistic {
  Index whole_count;  // so that a measured one need not pass through float64
  double count, mean, var, rstd;
};

// `is_wide` says that the variance may lie at an end of float64's range. Where it is subnormal it
// has lost its digits, so rstd is NaN unless eps hides it.
template <class Count>
INLINE Statistic statistic_from(const Call& call, Count count, double mean, double var,
                                bool is_wide, bool may_be_infinite = false) {
  const auto with = [&](double rstd) -> Statistic {
    return {Index(count), double(count), mean, var, rstd};
  };
  if (variant::scaling == UNSCALED) return with(1);
  double corrected = var;
  if (variant::corrected) {
    if (!(count > call.ddof)) return with(not_a_number());
    corrected *= count / (count - call.ddof);
  }
  const bool inside = variant::scaling == INSIDE_SQRT;
  const double divisor = (inside ? corrected : sqrt(corrected)) + call.eps;
  const double rstd = inside ? rsqrt(divisor) : 1 / divisor;
  const bool underflowed = 0 < var && var < 0x1p-1022 && rstd > 0x1p460;
  const bool overflowed = !is_finite(corrected) && !may_be_infinite;
  if (is_wide && (underflowed || overflowed)) return with(not_a_number());
  return with(count == 0 || divisor == 0 ? 0 : rstd);
}

// A running variance comes with no count. If it is infinite, y is the bias.
INLINE Statistic given_statistic(const Call& call, Index at) {
  const double count = call.given_count ? given_count_at(call, at) : 1;
  const double mean = load_one(call.given_mean, at), var = load_one(call.given_var, at);
  return statistic_from(call, count, count ? mean : 0, count ? var : 0, true, !call.given_count);
}

// h = (x - mean) * rstd. The mean is split into a head and a remainder, and a power of two is
// applied first, so that h is accurate at any mean and any magnitude.
template <class Real>
struct alignas(16) Scaler {
  Real scale, head, gain, remainder;

  // The mean, and its nearest Real, are in units of 2^exponent. Which unit changes no bit of h.
  INLINE void set(int exponent, double mean, Real nearest, double rstd) {
    scale = power_of_two<Real>(-exponent), head = nearest;
    gain = short_of_infinity(Real(rstd * power_of_two<double>(exponent)));
    remainder = HAS_WIDER<Real> ? Real(mean - nearest) * gain : 0;
  }

  INLINE void set(double mean, double rstd) {
    const int least = exponent_of(mean) - (TOP_EXPONENT<Real> - 26);  // leaves room for x
    const int exponent = safe_exponent<Real>(max(-exponent_of(rstd), least));
    mean *= power_of_two<double>(-exponent);
    set(exponent, mean, Real(mean), rstd);
  }

  template <class Wide>
  INLINE Wide normalize(Wide x) const {
    return fma(fma(x, Wide(scale), Wide(-head)), Wide(gain), Wide(-remainder));
  }
};

// The statistic of merged sums, and the scaler that would be set from it.
template <class Real>
INLINE Statistic statistic_of(const Call& call, const PivotSums<Real>& m, Scaler<Real>& scaler) {
  const bool is_wide = !HAS_WIDER<Real>;
  const Real count = fmax(m.count, Real(1));
  const Real remainder = variant::centred ? m.sum * rough_inverse(count) : 0;
  const Real m2 = fma(-m.sum, remainder, m.squares);
  const Real spread = (m2 < 0 ? 0 : m2 / count) + (m2 - m2);  // An infinity becomes NaN.

  // The sum of pivot and remainder, rounded, and exactly what that rounding left out.
  const Real head = m.pivot + remainder, taken = head - m.pivot;
  const Real tail = (m.pivot - (head - taken)) + (remainder - taken);
  const double mean = variant::centred ? double(head) + double(tail) : 0;

  const int exponent = exponent_of(m.unit);
  const double unit = power_of_two<double>(exponent);
  double var = is_wide ? spread * unit * unit : spread * power_of_two<double>(2 * exponent);
  if (is_wide && spread > 0) var = fmax(var, 0x1p-1074);  // Only a constant has none.
  const Statistic s = statistic_from(call, Index(m.count), mean * unit, var, is_wide);
  scaler.set(exponent, mean, variant::centred ? head : 0, s.rstd);
  return s;
}

INLINE void blend(const Buffer& running, Index at, double momentum, double value) {
  store_one(fma(momentum, value, (1 - momentum) * load_one(running, at)), running, at);
}

INLINE void publish(const Call& call, Index at, const Statistic& s) {
  if (call.mean) call.mean[at] = s.mean;
  if (call.var) call.var[at] = s.var;
  if (call.rstd) call.rstd[at] = s.rstd;
  if (call.count) call.count[at] = s.whole_count;
  if (!variant::running) return;
  const double freedom = s.count - call.unbiased;
  if (s.count > 0) blend(call.running_mean, at, call.momentum, s.mean);
  if (freedom > 0) blend(call.running_var, at, call.momentum, s.var * (s.count / freedom));
}

template <class Real>
INLINE void prepare(Scaler<Real>& scaler, const Call& call, const Tour&, Index at) {
  if (variant::given && variant::dy == ABSENT) {
    const Statistic s = given_statistic(call, at);
    scaler.set(s.mean, s.rstd);
  } else {
    scaler.set(variant::centred ? call.mean[at] : 0, call.rstd[at]);
  }
}

// A Scaler or a Slope for each value of one pack. They are read once for the job unless they move.
template <class T>
struct PerStatistic {
  T of[WIDEST];

  // Every thread of the block must call it.
  INLINE void start(const Call& call, const Tour& tour, const TeamJob& job) {
    if (moves(STATISTIC)) return;
    share_out(of, spreads(STATISTIC) ? cells_in_pack() : 1, [&](T& one, int c) {
      prepare(one, call, tour, cell_place(tour.cell, job.cell | unsigned(c)).of[STATISTIC]);
    });
  }

  INLINE void move_to(const Call& call, const Tour& tour, const TeamJob& job,
                      const Offsets& place) {
    if (!moves(STATISTIC)) return;
    UNROLLED(i, spreads(STATISTIC) ? variant::width : 1) {
      prepare(of[i], call, tour, offset_of(STATISTIC, job, place, i));
    }
  }

  INLINE const T& operator[](int i) const { return of[spreads(STATISTIC) ? i : 0]; }
};

template <class Real>
using Scalers = PerStatistic<Scaler<Real>>;

template <class Real>
RARE Real wide_z(Scaler<Real> scaler, Real x, Real weight, Real bias) {
  return fma(scaler.normalize(double(x)), double(weight), double(bias));
}

// z = h * weight + bias, for one pack. With statistics that are not x's own, h may overflow where
// z does not.
template <class Real>
INLINE void scale_and_shift(Real* z, const Real* x, const Scalers<Real>& scalers,
                            const Affine<Real>& affine, bool is_foreign) {
  const Real *weight = affine.weight, *bias = affine.bias;
  UNROLLED(i, variant::width) z[i] = fma(scalers[i].normalize(x[i]), weight[i], bias[i]);
  if (!is_foreign) return;
  mend_overflows(z, [&](int i) { return wide_z(scalers[i], x[i], weight[i], bias[i]); });
}
