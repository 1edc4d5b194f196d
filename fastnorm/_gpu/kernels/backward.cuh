// The backward kernels. A statistic that fits its team's registers takes backward_held, which
// reads x and dy once. A larger one takes chunk_sums, merge_sums and input_gradient.
//
// Where the weight is the same throughout a cell, the cell's sums of g and g * h serve both dx
// and, through merge_parameters, dweight and dbias. Where it is not, backward_held keeps a sum
// for each column if it can. Otherwise chunk_sums runs once more with a weight as its cell, and
// does the work of input_gradient on its way.
//
// RMS norm has neither a mean nor a bias, so it never sums g alone.
//
// The product of dy and a weight may leave float32's range though dx is within it. So a large rstd
// goes into dy first, after which its underflow is harmless. Whatever overflows, and any sum near
// the subnormals, is done again in float64.

struct CellSums {
  double g, gh, count;

  INLINE void add(const CellSums& part, double weight = 1) {
    g = fma(part.g, weight, g), gh = fma(part.gh, weight, gh), count += part.count;
  }
};

INLINE CellSums merge_over_team(const CellSums& sums, const Tour& tour) {
  double values[] = {sums.gh, sums.g, sums.count};
  sum_over_team(values, variant::masked ? 3 : 1 + variant::centred);
  return {values[1], values[0], variant::masked ? values[2] : tour.extent};
}

INLINE void store_partial(const CellSums& sums, const Tour& tour, Index at) {
  tour.partials[at] = sums.gh;
  if (variant::centred) tour.partials[tour.plane + at] = sums.g;
  if (variant::masked) tour.partials[2 * tour.plane + at] = sums.count;
}

// dx = rstd * (g * weight - level - h * tilt)
struct Projection {
  double level, tilt;
};

// `sums` include the weight. Given sums do not; theirs is the same for a whole statistic.
template <class Real>
INLINE Projection projection_of(CellSums sums, const Call& call, const TeamJob& job) {
  const Index at = job.origin[0].of[STATISTIC];
  if (variant::given) {
    const double weight = Affine<Real>(call, job).weight[0];
    sums = {weight * call.given_dy[at], weight * call.given_dy_xhat[at],
            given_count_at(call, at)};
  }
  if (sums.count == 0) return {0, 0};
  const double inverse = 1 / sums.count;
  double tilt = sums.gh * inverse;
  if (variant::scaling == OUTSIDE_SQRT) {
    const double share = 1 - call.eps * call.rstd[at];
    tilt = share > 0 ? tilt / share : 0;
  }
  return {sums.g * inverse, tilt};
}

template <class Real>
struct alignas(16) Slope {
  Real boost, gain;  // a power of two, and rstd over it
  Real level, tilt;  // times boost

  INLINE void set(const Projection& projection, double rstd) {
    const int own = exponent_of(rstd), top = TOP_EXPONENT<Real>;
    const int room = top - 16 - max(exponent_of(projection.level), exponent_of(projection.tilt));
    const int wanted = max(own, min(own + top, 0));  // keeps the gain normal, and below 2
    const int exponent = HAS_WIDER<Real> ? safe_exponent<Real>(min(wanted, room)) : 0;
    const double power = power_of_two<double>(exponent);
    boost = power_of_two<Real>(exponent);
    gain = short_of_infinity(Real(rstd * inverse_of_power(power)));
    level = projection.level * power, tilt = projection.tilt * power;
  }

  template <class Wide>
  INLINE Real dx(Wide g, Wide weight, Wide h) const {
    Wide value = g * boost * weight;
    if (!variant::frozen && variant::centred) value -= level;
    if (!variant::frozen && variant::scaling != UNSCALED) value = fma(-h, Wide(tilt), value);
    return value * gain;
  }
};

template <class Real>
RARE Real wide_dx(Slope<Real> slope, Real g, Real weight, Real h) {
  return slope.template dx<double>(g, weight, h);
}

template <class Real>
INLINE void prepare(Slope<Real>& slope, const Call& call, const Tour& tour, Index at) {
  Projection projection = {};
  if (!variant::frozen) projection = {tour.projections[2 * at], tour.projections[2 * at + 1]};
  slope.set(projection, call.rstd[at]);
}

template <class Real>
using Slopes = PerStatistic<Slope<Real>>;

// One tile of h and g, both 0 where they are not valid.
template <class Real>
struct TileTerms {
  Real h[MOST_VALUES], g[MOST_VALUES];
  Real x[MOST_VALUES];  // kept only if `frozen`, when h may overflow

  // The load step.
  INLINE TileTerms(Scalers<Real>& scalers, Affine<Real>& affine, const Call& call, const Tour& tour,
                   const TeamJob& job, const PackTile& tile) {
    load_tile(x, call.x, variant::x, job, tile);
    load_tile(g, call.dy, variant::dy, job, tile);
    UNROLLED(k, variant::packs) {
      scalers.move_to(call, tour, job, tile.at[k]);
      UNROLLED(i, variant::width) h[slot(k, i)] = scalers[i].normalize(x[slot(k, i)]);
      if (variant::activation == IDENTITY) continue;
      Real z[WIDEST];
      affine.move_to(call, job, tile.at[k]);
      scale_and_shift(z, x + slot(k), scalers, affine, variant::frozen);
      UNROLLED(i, variant::width) g[slot(k, i)] *= activation_slope(z[i], call);
    }
    zero_invalid(h, tile);
    zero_invalid(g, tile);
  }

  // They include the weight only where it moves.
  INLINE CellSums sums(Scalers<Real>& scalers, Affine<Real>& affine, const Call& call,
                       const Tour& tour, const TeamJob& job, const PackTile& tile, int cell) const {
    const bool is_boosted = HAS_WIDER<Real> && moves(WEIGHT);
    const Real boost = is_boosted ? fmax(scalers[cell].scale, Real(1)) : 1;
    const auto sum_in_type_of = [&](auto& of_g, auto& of_gh) {
      using Wide = decltype(+of_g);
      Chains<Wide> gs, ghs;
      UNROLLED(k, variant::packs) {
        const bool widens_h = variant::frozen && sizeof(Wide) > sizeof(Real);
        if (widens_h) scalers.move_to(call, tour, job, tile.at[k]);
        affine.move_to(call, job, tile.at[k]);
        UNROLLED(item, items_in_pack()) {
          const int i = cell + item, j = slot(k, i), n = k * items_in_pack() + item;
          Wide term = g[j], factor = h[j];
          const bool is_masked = variant::masked && !tile.valid(k, i);  // Its weight may be NaN.
          if (moves(WEIGHT) && !is_masked) term = term * boost * affine.weight[i];
          if (widens_h && tile.valid(k, i)) factor = scalers[i].normalize(Wide(x[j]));
          if (variant::centred) gs[n] += term;
          ghs[n] = fma(term, factor, ghs[n]);
        }
      }
      of_g = gs.total(), of_gh = ghs.total();
    };

    Real of_g, of_gh;
    sum_in_type_of(of_g, of_gh);
    CellSums found = {of_g, of_gh, variant::masked ? tile.count(cell) : 0.0};
    const Real size = fabs(of_g) + fabs(of_gh);
    const bool is_sound = size == 0 || (0x1p-110f < size && is_finite(size));
    if (HAS_WIDER<Real> && !is_sound) sum_in_type_of(found.g, found.gh);
    const double inverse = power_of_two<double>(-exponent_of(boost));
    return {found.g * inverse, found.gh * inverse, found.count};
  }
};

// The store step.
template <class Real>
INLINE void store_dx(const TileTerms<Real>& terms, Slopes<Real>& slopes, Affine<Real>& affine,
                     const Call& call, const Tour& tour, const TeamJob& job, const PackTile& tile) {
  Real dx[MOST_VALUES];
  UNROLLED(k, variant::packs) {
    slopes.move_to(call, tour, job, tile.at[k]);
    affine.move_to(call, job, tile.at[k]);
    const Real *g = terms.g + slot(k), *h = terms.h + slot(k), *weight = affine.weight;
    UNROLLED(i, variant::width) dx[slot(k, i)] = slopes[i].dx(g[i], weight[i], h[i]);
    mend_overflows(dx + slot(k), [&](int i) { return wide_dx(slopes[i], g[i], weight[i], h[i]); });
  }
  if (variant::masked) zero_invalid(dx, tile);
  if (variant::dtotal != ABSENT) add_tile(dx, call.dtotal, variant::dtotal, job, tile);
  store_tile(dx, call.dx, variant::dx, job, tile);
}

// Partial sums in float32 are this many times too small, so that those of the largest dy fit.
INLINE double headroom() { return variant::partials == FLOAT32 ? 0x1p14 : 1; }

// Sums over the rows that a block has taken, for each of a thread's own columns.
template <class Real>
struct ColumnSums {
  Real g[MOST_VALUES], gh[MOST_VALUES];

  INLINE ColumnSums() { UNROLLED(j, slot(variant::packs)) g[j] = gh[j] = 0; }

  INLINE void add(const TileTerms<Real>& terms) {
    UNROLLED(j, slot(variant::packs)) {
      const Real term = terms.g[j] * Real(1 / headroom());
      if (variant::centred) g[j] += term;
      gh[j] = fma(term, terms.h[j], gh[j]);
    }
  }

  INLINE void store(const Tour& tour) {
    UNROLLED(k, variant::packs) {
      UNROLLED(i, variant::width) {
        double values[] = {gh[slot(k, i)], g[slot(k, i)]};
        sum_over_teams(values, 1 + variant::centred);
        gh[slot(k, i)] = values[0], g[slot(k, i)] = values[1];
      }
      const Index item = (k * members() + member()) * variant::width;
      if (team() != 0 || item >= tour.items) continue;
      const Index at = blockIdx.x * tour.items + item;
      store_pack(gh + slot(k), tour.partials, variant::partials, at, variant::width);
      if (!variant::centred) continue;
      store_pack(g + slot(k), tour.partials, variant::partials, tour.plane + at, variant::width);
    }
  }
};

template <class Real>
KERNEL backward_held(const Call call, const Tour tour) {
  const bool keeps_columns = variant::partials != ABSENT && moves(WEIGHT);
  const int rounds = keeps_columns ? tour.rounds : 1;
  ColumnSums<Real> columns;

  for (int round = 0; round < rounds; ++round) {
    TeamJob job;
    PackTile tile;
    find_job(job, tour, Index(blockIdx.x) * rounds + round);
    find_tile(tile, call, tour, job, 0);
    Scalers<Real> scalers;
    scalers.start(call, tour, job);
    Affine<Real> affine(call, job);
    TileTerms<Real> terms(scalers, affine, call, tour, job, tile);
    if (keeps_columns && job.end > 0) columns.add(terms);

    CellSums sums = merge_over_team(terms.sums(scalers, affine, call, tour, job, tile, 0), tour);
    if (!moves(WEIGHT)) {
      if (variant::partials != ABSENT && job.leads) store_partial(sums, tour, job.partial);
      sums.g *= affine.weight[0], sums.gh *= affine.weight[0];
    }

    const Index at = job.origin[0].of[STATISTIC];
    Slopes<Real> slopes;
    slopes.of[0].set(projection_of<Real>(sums, call, job), call.rstd[at]);
    if (variant::dx != ABSENT) store_dx(terms, slopes, affine, call, tour, job, tile);
    if (job.leads && call.count) call.count[at] = sums.count;
  }
  if (keeps_columns) columns.store(tour);
}

template <class Real>
KERNEL chunk_sums(const Call call, const Tour tour) {
  TeamJob job;
  CellSums sums[WIDEST];
  find_job(job, tour, blockIdx.x);
  UNROLLED(c, cells_in_pack()) sums[c] = {};
  Scalers<Real> scalers;
  Slopes<Real> slopes;
  scalers.start(call, tour, job);
  if (variant::dx != ABSENT) slopes.start(call, tour, job);
  Affine<Real> affine(call, job);

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    find_tile(tile, call, tour, job, first);
    TileTerms<Real> terms(scalers, affine, call, tour, job, tile);
    UNROLLED(c, cells_in_pack()) {
      sums[c].add(terms.sums(scalers, affine, call, tour, job, tile, c));
    }
    if (variant::dx != ABSENT) store_dx(terms, slopes, affine, call, tour, job, tile);
  }

  UNROLLED(c, cells_in_pack()) {
    const CellSums total = merge_over_team(sums[c], tour);
    if (job.leads) store_partial(total, tour, job.partial + c);
  }
}

// The job's partial sums, each times its weight if the variant has one.
template <class Real>
INLINE CellSums sum_partials(const Call& call, const Tour& tour, const TeamJob& job) {
  constexpr int CHAIN = 32;  // two levels, because even float64 drifts over a long chain
  CellSums total = {};
  for (Index first = member(); first < job.end; first += CHAIN * members()) {
    const Index end = clamped(first + CHAIN * members(), Index(0), job.end);
    CellSums chain = {};
#pragma unroll 4
    for (Index item = first; item < end; item += members()) {
      const Offsets place = item_place(tour, item);
      const Index at = offset_of(DATA, job, place);
      const auto plane = [&](int n) {
        return load_one<double>(tour.partials, variant::partials, n * tour.plane + at);
      };
      Real weight = 1;
      if (variant::weight != ABSENT) {
        gather(&weight, call.weight, variant::weight, WEIGHT, job, place);
      }
      const double g = variant::centred ? plane(1) : 0, count = variant::masked ? plane(2) : 0;
      chain.add({g, plane(0), count}, weight);
    }
    total.add(chain);
  }
  return merge_over_team(total, tour);
}

// Each cell is a statistic.
template <class Real>
KERNEL merge_sums(const Call call, const Tour tour) {
  TeamJob job;
  find_job(job, tour, blockIdx.x);
  const CellSums sums = sum_partials<Real>(call, tour, job);
  if (!job.leads) return;
  const Index at = job.origin[0].of[STATISTIC];
  if (call.count) call.count[at] = sums.count;
  const Projection projection = projection_of<Real>(sums, call, job);
  tour.projections[2 * at] = projection.level, tour.projections[2 * at + 1] = projection.tilt;
}

// Each cell is a weight.
template <class Real>
KERNEL merge_parameters(const Call call, const Tour tour) {
  TeamJob job;
  find_job(job, tour, blockIdx.x);
  const CellSums sums = sum_partials<Real>(call, tour, job);
  if (!job.leads) return;
  store_one(sums.gh * headroom(), call.dweight, job.origin[0].of[WEIGHT]);
  store_one(sums.g * headroom(), call.dbias, job.origin[0].of[WEIGHT]);
}

template <class Real>
KERNEL input_gradient(const Call call, const Tour tour) {
  TeamJob job;
  Scalers<Real> scalers;
  Slopes<Real> slopes;
  find_job(job, tour, last_block_first());
  scalers.start(call, tour, job);
  slopes.start(call, tour, job);
  Affine<Real> affine(call, job);

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    find_tile(tile, call, tour, job, first);
    TileTerms<Real> terms(scalers, affine, call, tour, job, tile);
    store_dx(terms, slopes, affine, call, tour, job, tile);
  }
}
