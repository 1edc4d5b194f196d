// From values to their moments. A thread sums each tile around the mean of what it has seen so far,
// and threads merge in a fixed order. For float32 this takes no float64, which most cards are slow
// at: chains are short, and only the merge of chunks is float64.

// Terms go to a chain eight at a time. Adding -0 changes nothing, so an unused chain costs nothing.
template <class Real>
struct Chains {
  Real of[4] = {-0.0, -0.0, -0.0, -0.0};

  INLINE Real& operator[](int term) { return of[term / 8 % 4]; }
  INLINE Real total() const { return (of[0] + of[1]) + (of[2] + of[3]); }
};

// Sums of d and d * d, for d = x / unit - pivot. This is (count, mean, M2) with the division put
// off: the pivot is near the mean, and `sum` holds the remainder. The unit is a power of two near
// the largest value, so no square overflows or vanishes.
//
// Where the values differ only in their last bits, each d is a few units in the pivot's last place.
// All of this is then exact, and a constant is left with its own mean and no variance.
template <class Real>
struct PivotSums {
  Real count = 0, unit = power_of_two<Real>(-TOP_EXPONENT<Real>), pivot = 0, sum = 0, squares = 0;

  INLINE void change_unit(Real wider) {
    const Real ratio = unit * inverse_of_power(wider);
    unit = wider, squares *= ratio * ratio;
    if (variant::centred) pivot *= ratio, sum *= ratio;
  }

  // The sum of x / unit - origin.
  INLINE Real sum_about(Real origin) const { return fma(count, pivot - origin, sum); }

  // Returns what the squares gain, which the caller adds to other terms first, to round only once.
  INLINE Real move_pivot(Real to) {
    if (!variant::centred) return -0.0;
    const Real shift = pivot - to, before = sum;
    sum = sum_about(to), pivot = to;
    return shift * (before + sum);
  }

  // The mean, once `more` values have come whose d add up to `more_sum`.
  INLINE Real mean_with(Real more, Real more_sum) const {
    return fma(sum + more_sum, rough_inverse(fmax(count + more, Real(1))), pivot);
  }

  INLINE void add(PivotSums part) {
    change_unit(fmax(unit, part.unit));
    part.change_unit(unit);
    const Real mean = mean_with(part.count, part.sum_about(pivot));
    squares += move_pivot(mean) + (part.move_pivot(mean) + part.squares);
    count += part.count, sum += part.sum;
  }

  // One of the tile's cells. Its invalid values must be 0.
  INLINE void add(const Real* values, const PackTile& tile, int cell) {
    const auto is_gap = [](Real value) { return variant::skips_nan && value != value; };
    const int terms = variant::packs * items_in_pack();
    const auto term = [&](int n) { return values[cell + n * cells_in_pack()]; };

    int more = tile.count(cell);
    Real peak = unit;
    UNROLLED(n, terms) peak = fmax(peak, fabs(term(n))), more -= is_gap(term(n));
    change_unit(power_of_two<Real>(min(exponent_of(peak), TOP_EXPONENT<Real>)));
    const Real scale = inverse_of_power(unit);

    Chains<Real> raw, new_sum, new_squares;
    UNROLLED(n, terms) if (!is_gap(term(n))) raw[n] = fma(term(n), scale, raw[n]);
    new_squares[0] = move_pivot(mean_with(more, fma(Real(-more), pivot, raw.total())));
    UNROLLED(n, terms) {
      const bool is_valid = tile.valid(n / items_in_pack(), cell + n % items_in_pack());
      const Real d = is_valid && !is_gap(term(n)) ? fma(term(n), scale, -pivot) : 0;
      new_sum[n] += d, new_squares[n] = fma(d, d, new_squares[n]);
    }
    count += more, squares += new_squares.total();
    if (variant::centred) sum += new_sum.total();
  }
};

// Every member gets the team's sums for each cell, around the nearest pivot that Real can hold.
// Unless `counts_vary`, each cell has `items` values.
template <class Real>
INLINE void merge_over_team(PivotSums<Real>* of, int cells, bool counts_vary, Index items) {
  const int centred_cells = variant::centred ? cells : 0;
  Real tops[2 * WIDEST], firsts[2 * WIDEST], seconds[2 * WIDEST], origins[WIDEST];

  // The mean is measured from the highest pivot, which is halved so that it cannot overflow.
  UNROLLED(c, cells) {
    tops[c] = of[c].unit;
    tops[cells + c] = of[c].count > 0 ? of[c].pivot * (of[c].unit / 2) : -largest<Real>();
  }
  max_over_team(tops, cells + centred_cells);

  UNROLLED(c, cells) {
    of[c].change_unit(tops[c]);
    origins[c] = tops[cells + c] * (2 * inverse_of_power(tops[c]));
    firsts[c] = of[c].sum_about(origins[c]), firsts[centred_cells + c] = of[c].count;
  }
  sum_over_team(firsts, centred_cells + (counts_vary ? cells : 0));

  UNROLLED(c, cells) {
    const Real count = counts_vary ? firsts[centred_cells + c] : Real(items);
    const Real mean = count > 0 ? fma(firsts[c], rough_inverse(count), origins[c]) : 0;
    seconds[c] = of[c].move_pivot(mean) + of[c].squares, seconds[cells + c] = of[c].sum;
    of[c].count = count;
  }
  sum_over_team(seconds, cells + centred_cells);
  UNROLLED(c, cells) of[c].squares = seconds[c], of[c].sum = seconds[cells + c];
}
