// The ends of a type's range, and the powers of two that keep a value from them exactly.

template <class Real>
constexpr bool HAS_WIDER = sizeof(Real) < sizeof(double);

// The largest exponent whose power of two and its inverse are both normal numbers.
template <class Real>
constexpr int TOP_EXPONENT = sizeof(Real) == sizeof(float) ? 126 : 1022;

template <class Real>
INLINE int safe_exponent(int exponent) {
  return clamped(exponent, -TOP_EXPONENT<Real>, TOP_EXPONENT<Real>);
}

INLINE int exponent_of(float value) { return int(__float_as_uint(value) >> 23 & 0xff) - 127; }
INLINE int exponent_of(double value) { return (__double2hiint(value) >> 20 & 0x7ff) - 1023; }

template <class Real>
INLINE Real power_of_two(int exponent) {
  if (sizeof(Real) == sizeof(float)) return __uint_as_float((exponent + 127) << 23);
  return __hiloint2double((exponent + 1023) << 20, 0);
}

template <class Real>
INLINE Real inverse_of_power(Real power) {
  return power_of_two<Real>(-exponent_of(power));
}

template <class Real>
INLINE Real largest() {
  return sizeof(Real) == sizeof(float) ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
}

template <class Real>
INLINE bool is_finite(Real value) {
  return fabs(value) <= largest<Real>();
}

// Replaces each value of a float32 pack that is not finite by what `wide` finds in float64.
template <class Real, class Wide>
INLINE void mend_overflows(Real* pack, Wide wide) {
  if constexpr (HAS_WIDER<Real>) {
    Real probe = -0.0;
    UNROLLED(i, variant::width) probe += pack[i];
    if (is_finite(probe)) return;
    UNROLLED(i, variant::width) {
      const Real again = wide(i);
      if (!is_finite(pack[i])) pack[i] = again;
    }
  }
}

// For a factor, whose product with 0 must stay 0.
template <class Real>
INLINE Real short_of_infinity(Real value) {
  return value > largest<Real>() ? largest<Real>() : value;
}

INLINE double not_a_number() { return __hiloint2double(0x7ff80000, 0); }

// Of a value from 1 up, to one unit in the last place. CUDA's own spend four more instructions on
// subnormals, or take a branch.
INLINE float rough_inverse(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return emulator::rough_inverse(value);
#endif
}
INLINE double rough_inverse(double value) { return 1 / value; }
