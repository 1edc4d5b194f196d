// Each activation is z times a gate between 0 and 1.

template <class Real>
struct Gate {
  Real value;
  Real bend;  // z times the gate's derivative
};

template <class Real>
INLINE Gate<Real> gate_at(Real z, const Call& call) {
  if (variant::activation == IDENTITY) return {1, 0};
  if (variant::activation == RELU) return {Real(z > 0), 0};
  if (variant::activation == LEAKY_RELU) return {z > 0 ? 1 : Real(call.negative_slope), 0};

  z = clamped(z, Real(-80), Real(80));  // the gates are flat by then, and powers stay finite
  if (variant::activation == GELU) {
    const Real root_half = 0.70710678118654752440, inverse_root_two_pi = 0.39894228040143267794;
    return {fma(erf(z * root_half), Real(0.5), Real(0.5)),
            z * inverse_root_two_pi * exp(Real(-0.5) * z * z)};
  }
  // (1 + tanh(u)) / 2 is the sigmoid of 2u, so both of the rest are sigmoids of a polynomial.
  Real argument = z, z_times_slope = z;
  if (variant::activation == GELU_TANH) {
    const Real linear = 1.5957691216057307118, cubic = 1.5957691216057307118 * 0.044715;
    argument = z * fma(z * z, cubic, linear);
    z_times_slope = z * fma(z * z, 3 * cubic, linear);
  }
  const Real odds = exp(-argument), sigmoid = rough_inverse(1 + odds);
  // Near 1, a subtraction would leave only the quotient's error. Near 0, the odds may be infinite.
  const Real complement = z > 0 ? odds * sigmoid : 1 - sigmoid;
  return {sigmoid, z_times_slope * sigmoid * complement};
}

template <class Real>
INLINE Real activate(Real z, const Call& call) {
  if (variant::activation == RELU) return z <= 0 ? 0 : z;  // also 0 for -infinity
  return z * gate_at(z, call).value;
}

template <class Real>
INLINE Real activation_slope(Real z, const Call& call) {
  const Gate<Real> gate = gate_at(z, call);
  return gate.value + gate.bend;
}
