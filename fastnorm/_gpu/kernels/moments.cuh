// From values to a statistic. A thread centres each tile on the tile's own mean before squaring,
// and everything after that is float64, merged in a fixed order.

// Sums of d and d * d, for d = x - pivot. This is (count, mean, M2) with the division put off:
// the pivot is near the mean, and `sum` holds the remainder.
struct Moments {
  double count, pivot, sum, squares;
};

INLINE Moments about(const Moments& m, double pivot) {
  const double shift = m.pivot - pivot, sum = fma(m.count, shift, m.sum);
  return {m.count, pivot, sum, fma(shift, m.sum + sum, m.squares)};
}

template <class Real>
INLINE void absorb(Moments& total, Moments part) {
  if (variant::centred) {
    if (total.count == 0) {
      total.pivot = part.pivot;
    } else if (sizeof(Real) == sizeof(double)) {
      // float32 data leaves digits enough to keep the first pivot; this has to follow the mean.
      const float share = __fdividef(part.count, total.count + part.count);
      total = about(total, fma(part.pivot - total.pivot, double(share), total.pivot));
    }
    part = about(part, total.pivot);
    total.sum += part.sum;
  }
  total.count += part.count;
  total.squares += part.squares;
}

// Every member gets the team's moments.
INLINE Moments merge_over_team(Moments m) {
  double first[] = {m.count, fma(m.count, m.pivot, m.sum)};
  sum_over_team(first, variant::centred ? 2 : 1);
  if (variant::centred) m = about(m, first[0] > 0 ? first[1] / first[0] : 0);
  double second[] = {m.squares, m.sum};
  sum_over_team(second, variant::centred ? 2 : 1);
  return {first[0], m.pivot, second[1], second[0]};
}

INLINE float float_power(int exponent) { return __uint_as_float((exponent + 127) << 23); }
INLINE double double_power(int exponent) { return __hiloint2double((exponent + 1023) << 20, 0); }
INLINE int exponent_of(float value) { return int(__float_as_uint(value) >> 23 & 0xff) - 127; }
INLINE int exponent_of(double value) { return (__double2hiint(value) >> 20 & 0x7ff) - 1023; }

// The nearest exponent whose power of two and its inverse are both normal float32 numbers.
INLINE int float_exponent(int exponent) { return clamped(exponent, -126, 126); }

template <class Real>
INLINE bool is_gap(Real value) {
  return variant::skips_nan && value != value;
}

// The moments of one of the tile's cells. Its invalid values must be 0.
template <class Real>
INLINE Moments tile_moments(const Real* values, const PackTile& tile, int cell) {
  int count = tile.count(cell);
  values += cell;
  UNROLLED(k, variant::packs) UNROLLED(i, items_in_pack()) count -= is_gap(values[slot(k, i)]);

  // Scaling the largest value to about 1 is exact, and no square can then overflow or vanish.
  Real scale = 1;
  double unscale = 1;
  if (sizeof(Real) == sizeof(float)) {
    float peak = 0;
    UNROLLED(k, variant::packs) UNROLLED(i, items_in_pack()) {
      peak = fmaxf(peak, fabsf(values[slot(k, i)]));
    }
    const int exponent = float_exponent(exponent_of(peak));
    scale = float_power(-exponent);
    unscale = double_power(exponent);
  }

  Real pivot = 0;
  if (variant::centred) {
    UNROLLED(k, variant::packs) UNROLLED(i, items_in_pack()) {
      if (!is_gap(values[slot(k, i)])) pivot = fma(values[slot(k, i)], scale, pivot);
    }
    pivot = rough_quotient(pivot, Real(count > 0 ? count : 1));
  }

  Real sum[4] = {}, squares[4] = {};  // chains of at most 16
  UNROLLED(k, variant::packs) UNROLLED(i, items_in_pack()) {
    const Real value = values[slot(k, i)];
    const Real d = tile.valid(k, cell + i) && !is_gap(value) ? fma(value, scale, -pivot) : 0;
    const int chain = (k * items_in_pack() + i) % 4;
    if (variant::centred) sum[chain] += d;
    squares[chain] = fma(d, d, squares[chain]);
  }
  const auto total = [](const Real* of) { return (of[0] + of[1]) + (of[2] + of[3]); };
  return {double(count), pivot * unscale, total(sum) * unscale,
          total(squares) * (unscale * unscale)};
}

struct Statistic {
  double count, mean, var, rstd;
};

INLINE Statistic statistic_from(const Call& call, double count, double mean, double var) {
  if (count == 0) mean = var = 0;
  if (variant::scaling == UNSCALED) return {count, mean, var, 1};
  double corrected = var;
  if (variant::corrected) {
    if (!(count > call.ddof)) return {count, mean, var, __uint_as_float(0x7fc00000)};  // NaN
    corrected *= count / (count - call.ddof);
  }
  const bool inside = variant::scaling == INSIDE_SQRT;
  const double divisor = (inside ? corrected : sqrt(corrected)) + call.eps;
  const double rstd = inside ? rsqrt(divisor) : 1 / divisor;
  return {count, mean, var, count == 0 || divisor == 0 ? 0 : rstd};
}

// True divisions here and in merge_over_team leave a constant with its own mean and no variance.
INLINE Statistic statistic_of(const Call& call, const Moments& m) {
  const double count = m.count > 0 ? m.count : 1;
  const double remainder = variant::centred ? m.sum / count : 0;
  const double m2 = m.squares - m.sum * remainder;
  // Adding m2 - m2 turns an overflow into NaN, where an rstd of 0 would hide it.
  return statistic_from(call, m.count, m.pivot + remainder, (m2 < 0 ? 0 : m2 / count) + (m2 - m2));
}

INLINE Statistic given_statistic(const Call& call, Index at) {
  const double count = call.given_count ? call.given_count[at] : 1;
  return statistic_from(call, count, load_one(call.given_mean, at), load_one(call.given_var, at));
}

INLINE void blend(const Buffer& running, Index at, double momentum, double value) {
  store_one(fma(momentum, value, (1 - momentum) * load_one(running, at)), running, at);
}

INLINE void publish(const Call& call, Index at, const Statistic& s) {
  if (call.mean) call.mean[at] = s.mean;
  if (call.var) call.var[at] = s.var;
  if (call.rstd) call.rstd[at] = s.rstd;
  if (call.count) call.count[at] = s.count;
  if (!call.running_mean.data) return;
  const double freedom = s.count - call.unbiased;
  if (s.count > 0) blend(call.running_mean, at, call.momentum, s.mean);
  if (freedom > 0) blend(call.running_var, at, call.momentum, s.var * (s.count / freedom));
}

// h = (x - mean) * rstd. In float32 the mean is split into a head and a remainder, and a power
// of two near rstd is applied first, so that h is accurate at any mean and any magnitude.
template <class Real>
struct Scaler {
  Real scale, head, gain, remainder;

  INLINE void set(double mean, double rstd) {
    if (sizeof(Real) == sizeof(double)) {
      scale = 1, head = mean, gain = rstd, remainder = 0;
      return;
    }
    const int wanted = exponent_of(rstd), room = 100 - exponent_of(mean);
    const int exponent = float_exponent(wanted < room ? wanted : room);
    const double scaled_mean = mean * double_power(exponent);
    scale = float_power(exponent);
    head = scaled_mean;
    gain = clamped(rstd * double_power(-exponent), -3e38, 3e38);
    remainder = float(scaled_mean - head) * gain;
  }

  INLINE Real normalize(Real x) const { return fma(fma(x, scale, -head), gain, -remainder); }
};
