// The backward kernels. A statistic that fits its team's registers takes backward_held, which
// reads x and dy once. A larger one takes chunk_sums, merge_sums and input_gradient.
//
// Where the weight is the same throughout a cell, the cell's sums of g and g * h serve both dx
// and, through merge_parameters, dweight and dbias. Where it is not, backward_held keeps a sum
// for each column if it can. Otherwise chunk_sums runs once more with a weight as its cell, and
// does the work of input_gradient on its way.
//
// RMS norm has neither a mean nor a bias, so it never sums g alone.

// g is carried this many times too small, so that float32 sums of the largest dy stay finite.
constexpr double HEADROOM = 256;

struct Sums {
  double g, gh, count;

  INLINE void add(const Sums& part, double weight = 1) {
    g = fma(part.g, weight, g), gh = fma(part.gh, weight, gh), count += part.count;
  }
};

INLINE Sums merge_over_team(const Sums& sums, const Walk& walk) {
  double values[] = {sums.gh, sums.g, sums.count};
  sum_over_team(values, variant::masked ? 3 : 1 + variant::centred);
  return {values[1], values[0], variant::masked ? values[2] : walk.extent};
}

INLINE void store_partial(const Sums& sums, const Walk& walk, Index at) {
  walk.partials[at] = sums.gh;
  if (variant::centred) walk.partials[walk.plane + at] = sums.g;
  if (variant::masked) walk.partials[2 * walk.plane + at] = sums.count;
}

// dx = rstd * (g * weight - level - h * tilt)
struct Projection {
  double level, tilt;
};

// `sums` include the weight. Given sums do not; theirs is the same for a whole statistic.
template <class Real>
INLINE Projection projection_of(Sums sums, const Call& call, const TeamJob& job) {
  const Index at = job.origin[0].of[STATISTIC];
  if (variant::given) {
    const double weight = Affine<Real>(call, job).weight[0] / HEADROOM;
    sums = {weight * call.given_dy[at], weight * call.given_dy_xhat[at],
            double(call.given_count[at])};
  }
  if (sums.count == 0) return {0, 0};
  double tilt = sums.gh / sums.count;
  if (variant::scaling == OUTSIDE_SQRT) {
    const double share = 1 - call.eps * call.rstd[at];
    tilt = share > 0 ? tilt / share : 0;
  }
  return {sums.g / sums.count, tilt};
}

template <class Real>
struct Slope {
  Real level, tilt;
  Real gain, scale;  // their product is rstd * HEADROOM, which may be beyond float32's range

  INLINE void set(const Projection& projection, double rstd) {
    const int exponent = float_exponent(exponent_of(rstd * HEADROOM));
    level = projection.level, tilt = projection.tilt;
    gain = rstd * HEADROOM * double_power(-exponent), scale = float_power(exponent);
  }

  INLINE Real dx(Real weighted_g, Real h) const {
    if (!variant::frozen && variant::centred) weighted_g -= level;
    if (!variant::frozen && variant::scaling != UNSCALED) weighted_g = fma(-h, tilt, weighted_g);
    return weighted_g * gain * scale;
  }
};

template <class Real>
INLINE void prepare(Scaler<Real>& scaler, const Call& call, const Walk&, Index at) {
  scaler.set(variant::centred ? call.mean[at] : 0, call.rstd[at]);
}

template <class Real>
INLINE void prepare(Slope<Real>& slope, const Call& call, const Walk& walk, Index at) {
  Projection projection = {};
  if (!variant::frozen) projection = {walk.projections[2 * at], walk.projections[2 * at + 1]};
  slope.set(projection, call.rstd[at]);
}

// A Scaler or a Slope for each value of one pack. They are read once for the job unless they move.
template <class T>
struct PerStatistic {
  T of[WIDEST];

  INLINE void start(const Call& call, const Walk& walk, const TeamJob& job) {
    if (!moves(STATISTIC)) load(call, walk, job, Place{});
  }

  INLINE void move_to(const Call& call, const Walk& walk, const TeamJob& job, const Place& place) {
    if (moves(STATISTIC)) load(call, walk, job, place);
  }

  INLINE const T& operator[](int i) const { return of[spreads(STATISTIC) ? i : 0]; }

 private:
  INLINE void load(const Call& call, const Walk& walk, const TeamJob& job, const Place& place) {
    UNROLLED(i, spreads(STATISTIC) ? variant::width : 1) {
      prepare(of[i], call, walk, offset_of(STATISTIC, job, place, i));
    }
  }
};

template <class Real>
using Scalers = PerStatistic<Scaler<Real>>;
template <class Real>
using Slopes = PerStatistic<Slope<Real>>;

// One tile of h and g, both 0 where they are not valid.
template <class Real>
struct Terms {
  Real h[MOST_VALUES], g[MOST_VALUES];

  // The load step.
  INLINE Terms(Scalers<Real>& scalers, Affine<Real>& affine, const Call& call, const Walk& walk,
               const TeamJob& job, const PackTile& tile) {
    load_tile(h, call.x, variant::x, job, tile);
    load_tile(g, call.dy, variant::dy, job, tile);
    UNROLLED(k, variant::packs) {
      scalers.move_to(call, walk, job, tile.at[k]);
      if (variant::activation != IDENTITY) affine.move_to(call, job, tile.at[k]);
      UNROLLED(i, variant::width) {
        const int j = slot(k, i);
        h[j] = scalers[i].normalize(h[j]);
        g[j] *= Real(1 / HEADROOM);
        if (variant::activation != IDENTITY) g[j] *= activation_slope(affine.apply(h[j], i), call);
      }
    }
    zero_invalid(h, tile);
    zero_invalid(g, tile);
  }

  INLINE void weigh(Affine<Real>& affine, const Call& call, const TeamJob& job,
                    const PackTile& tile) {
    UNROLLED(k, variant::packs) {
      affine.move_to(call, job, tile.at[k]);
      UNROLLED(i, variant::width) g[slot(k, i)] *= affine.weight[i];
    }
    if (variant::masked) zero_invalid(g, tile);
  }

  INLINE Sums sums(const PackTile& tile, int cell) const {
    Real of_g[2] = {}, of_gh[2] = {};  // two chains of at most 16
    UNROLLED(k, variant::packs) UNROLLED(i, items_in_pack()) {
      const int j = slot(k, cell + i), chain = (k * items_in_pack() + i) % 2;
      if (variant::centred) of_g[chain] += g[j];
      of_gh[chain] = fma(g[j], h[j], of_gh[chain]);
    }
    return {of_g[0] + of_g[1], of_gh[0] + of_gh[1], variant::masked ? tile.count(cell) : 0.0};
  }
};

// The store step. g must include the weight.
template <class Real>
INLINE void store_dx(Terms<Real>& terms, Slopes<Real>& slopes, const Call& call, const Walk& walk,
                     const TeamJob& job, const PackTile& tile) {
  Real* dx = terms.g;
  UNROLLED(k, variant::packs) {
    slopes.move_to(call, walk, job, tile.at[k]);
    UNROLLED(i, variant::width) {
      dx[slot(k, i)] = slopes[i].dx(terms.g[slot(k, i)], terms.h[slot(k, i)]);
    }
  }
  if (variant::masked) zero_invalid(dx, tile);
  if (variant::dtotal != ABSENT) add_tile(dx, call.dtotal, variant::dtotal, job, tile);
  store_tile(dx, call.dx, variant::dx, job, tile);
}

// Sums over the rows that a block has taken, for each of a thread's own columns.
template <class Real>
struct ColumnSums {
  Real g[MOST_VALUES], gh[MOST_VALUES];

  INLINE ColumnSums() { UNROLLED(j, slot(variant::packs)) g[j] = gh[j] = 0; }

  INLINE void add(const Terms<Real>& terms) {
    UNROLLED(j, slot(variant::packs)) {
      if (variant::centred) g[j] += terms.g[j];
      gh[j] = fma(terms.g[j], terms.h[j], gh[j]);
    }
  }

  INLINE void store(const Walk& walk) {
    UNROLLED(k, variant::packs) {
      UNROLLED(i, variant::width) {
        double values[] = {gh[slot(k, i)], g[slot(k, i)]};
        sum_over_teams(values, 1 + variant::centred);
        gh[slot(k, i)] = values[0], g[slot(k, i)] = values[1];
      }
      const Index item = (k * members() + member()) * variant::width;
      if (team() != 0 || item >= walk.items) continue;
      const Index at = blockIdx.x * walk.items + item;
      store_pack(gh + slot(k), walk.partials, variant::partials, at, variant::width);
      if (!variant::centred) continue;
      store_pack(g + slot(k), walk.partials, variant::partials, walk.plane + at, variant::width);
    }
  }
};

template <class Real>
KERNEL backward_held(const Call call, const Walk walk) {
  const bool keeps_columns = variant::partials != ABSENT && moves(WEIGHT);
  const int rounds = keeps_columns ? walk.rounds : 1;
  ColumnSums<Real> columns;

  for (int round = 0; round < rounds; ++round) {
    TeamJob job;
    PackTile tile;
    find_job(job, walk, Index(blockIdx.x) * rounds + round);
    find_tile(tile, call, walk, job, 0);
    Scalers<Real> scalers;
    scalers.start(call, walk, job);
    Affine<Real> affine(call, job);
    Terms<Real> terms(scalers, affine, call, walk, job, tile);
    if (keeps_columns && job.end > 0) columns.add(terms);

    if (moves(WEIGHT)) terms.weigh(affine, call, job, tile);
    Sums sums = merge_over_team(terms.sums(tile, 0), walk);
    if (!moves(WEIGHT)) {
      if (variant::partials != ABSENT && job.leads) store_partial(sums, walk, job.partial);
      terms.weigh(affine, call, job, tile);
      sums.g *= affine.weight[0], sums.gh *= affine.weight[0];
    }

    const Index at = job.origin[0].of[STATISTIC];
    Slopes<Real> slopes;
    slopes.of[0].set(projection_of<Real>(sums, call, job), call.rstd[at]);
    if (variant::dx != ABSENT) store_dx(terms, slopes, call, walk, job, tile);
    if (job.leads && call.count) call.count[at] = sums.count;
  }
  if (keeps_columns) columns.store(walk);
}

// The sums include the weight only where it moves.
template <class Real>
KERNEL chunk_sums(const Call call, const Walk walk) {
  TeamJob job;
  Sums sums[WIDEST];
  find_job(job, walk, blockIdx.x);
  UNROLLED(c, cells_in_pack()) sums[c] = {};
  Scalers<Real> scalers;
  Slopes<Real> slopes;
  scalers.start(call, walk, job);
  if (variant::dx != ABSENT) slopes.start(call, walk, job);
  Affine<Real> affine(call, job);

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    find_tile(tile, call, walk, job, first);
    Terms<Real> terms(scalers, affine, call, walk, job, tile);
    if (moves(WEIGHT)) terms.weigh(affine, call, job, tile);
    UNROLLED(c, cells_in_pack()) sums[c].add(terms.sums(tile, c));
    if (variant::dx == ABSENT) continue;
    terms.weigh(affine, call, job, tile);
    store_dx(terms, slopes, call, walk, job, tile);
  }

  UNROLLED(c, cells_in_pack()) {
    const Sums total = merge_over_team(sums[c], walk);
    if (job.leads) store_partial(total, walk, job.partial + c);
  }
}

// The job's partial sums, each times its weight if the variant has one.
template <class Real>
INLINE Sums sum_partials(const Call& call, const Walk& walk, const TeamJob& job) {
  constexpr int CHAIN = 32;  // two levels, because even float64 drifts over a long chain
  Sums total = {};
  for (Index first = member(); first < job.end; first += CHAIN * members()) {
    const Index end = clamped(first + CHAIN * members(), Index(0), job.end);
    Sums chain = {};
#pragma unroll 4
    for (Index item = first; item < end; item += members()) {
      const Place place = item_place(walk, item);
      const Index at = offset_of(DATA, job, place);
      const auto plane = [&](int n) {
        return load_one<double>(walk.partials, variant::partials, n * walk.plane + at);
      };
      Real weight = 1;
      if (variant::weight != ABSENT) gather(&weight, call.weight, variant::weight, WEIGHT, job, place);
      const double g = variant::centred ? plane(1) : 0, count = variant::masked ? plane(2) : 0;
      chain.add({g, plane(0), count}, weight);
    }
    total.add(chain);
  }
  return merge_over_team(total, walk);
}

// Each cell is a statistic.
template <class Real>
KERNEL merge_sums(const Call call, const Walk walk) {
  TeamJob job;
  find_job(job, walk, blockIdx.x);
  const Sums sums = sum_partials<Real>(call, walk, job);
  if (!job.leads) return;
  const Index at = job.origin[0].of[STATISTIC];
  if (call.count) call.count[at] = sums.count;
  const Projection projection = projection_of<Real>(sums, call, job);
  walk.projections[2 * at] = projection.level, walk.projections[2 * at + 1] = projection.tilt;
}

// Each cell is a weight.
template <class Real>
KERNEL merge_parameters(const Call call, const Walk walk) {
  TeamJob job;
  find_job(job, walk, blockIdx.x);
  const Sums sums = sum_partials<Real>(call, walk, job);
  if (!job.leads) return;
  store_one(sums.gh * HEADROOM, call.dweight, job.origin[0].of[WEIGHT]);
  store_one(sums.g * HEADROOM, call.dbias, job.origin[0].of[WEIGHT]);
}

template <class Real>
KERNEL input_gradient(const Call call, const Walk walk) {
  TeamJob job;
  Scalers<Real> scalers;
  Slopes<Real> slopes;
  find_job(job, walk, last_block_first());
  scalers.start(call, walk, job);
  slopes.start(call, walk, job);
  Affine<Real> affine(call, job);

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    find_tile(tile, call, walk, job, first);
    Terms<Real> terms(scalers, affine, call, walk, job, tile);
    terms.weigh(affine, call, job, tile);
    store_dx(terms, slopes, call, walk, job, tile);
  }
}
