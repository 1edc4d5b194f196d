// The forward kernels. A statistic that fits its team's registers takes forward_held, which
// reads x once. A larger one takes chunk_moments, merge_moments and normalize.

// The load step: x, or the stored total of x and a residual.
template <class Real>
INLINE void load_input(Real* values, const Call& call, const TeamJob& job, const PackTile& tile) {
  if (variant::residual != ABSENT) {
    load_tile(values, call.x, variant::x, job, tile);
    add_tile(values, call.residual, variant::residual, job, tile);
    store_tile(values, call.total, variant::total, job, tile);
    UNROLLED(k, variant::packs) round_pack(values + slot(k), variant::total, variant::width);
  } else if (variant::total != ABSENT) {  // an earlier kernel stored it
    load_tile(values, call.total, variant::total, job, tile);
  } else {
    load_tile(values, call.x, variant::x, job, tile);
  }
}

INLINE bool counts_vary() { return variant::masked || variant::skips_nan; }

// The store step: scale and shift, activate, mask.
template <class Real>
INLINE void store_output(Real* values, const Scalers<Real>& scalers, Affine<Real>& affine,
                         const Call& call, const TeamJob& job, const PackTile& tile) {
  UNROLLED(k, variant::packs) {
    affine.move_to(call, job, tile.at[k]);
    Real z[WIDEST];
    scale_and_shift(z, values + slot(k), scalers, affine, variant::given);
    UNROLLED(i, variant::width) values[slot(k, i)] = activate(z[i], call);
  }
  if (variant::masked) zero_invalid(values, tile);
  store_tile(values, call.y, variant::y, job, tile);
}

template <class Real>
KERNEL forward_held(const Call call, const Tour tour) {
  TeamJob job;
  PackTile tile;
  Real values[MOST_VALUES];
  find_job(job, tour, blockIdx.x);
  find_tile(tile, call, tour, job, 0);
  load_input(values, call, job, tile);
  zero_invalid(values, tile);

  PivotSums<Real> sums;
  sums.add(values, tile, 0);
  merge_over_team(&sums, 1, counts_vary(), tour.items);
  Scalers<Real> scalers;
  const Statistic s = statistic_of(call, sums, scalers.of[0]);
  Affine<Real> affine(call, job);
  if (variant::y != ABSENT) store_output(values, scalers, affine, call, job, tile);
  // Last, when the tile has given up its registers.
  if (job.leads) publish(call, job.origin[0].of[STATISTIC], s);
}

template <class Real>
INLINE PivotSums<Real>* partial_moments(const Tour& tour) {
  return reinterpret_cast<PivotSums<Real>*>(tour.partials);
}

template <class Real>
KERNEL chunk_moments(const Call call, const Tour tour) {
  TeamJob job;
  PivotSums<Real> sums[WIDEST];
  find_job(job, tour, blockIdx.x);
  const int items = job.end - job.first;  // A chunk is short, and 64 bits would spill on sm_80.

  for (int done = 0; done < items; done += tile_items()) {
    PackTile tile;
    Real values[MOST_VALUES];
    find_tile(tile, call, tour, job, job.first + done);
    load_input(values, call, job, tile);
    zero_invalid(values, tile);
    // The compiler cannot see for itself that these are equal.
    if (!counts_vary()) UNROLLED(c, cells_in_pack()) sums[c].count = sums[0].count;
    UNROLLED(c, cells_in_pack()) sums[c].add(values, tile, c);
  }

  merge_over_team(sums, cells_in_pack(), counts_vary(), items);
  if (!job.leads) return;
  UNROLLED(c, cells_in_pack()) partial_moments<Real>(tour)[job.partial + c] = sums[c];
}

// Each cell is a statistic, and its items are its chunks and columns. With given statistics
// there are none.
template <class Real>
KERNEL merge_moments(const Call call, const Tour tour) {
  TeamJob job;
  PivotSums<double> sums;
  find_job(job, tour, blockIdx.x);
  for (Index item = member(); item < job.end; item += members()) {
    const auto part = partial_moments<Real>(tour)[offset_of(DATA, job, item_place(tour, item))];
    sums.add({part.count, part.unit, part.pivot, part.sum, part.squares});
  }
  merge_over_team(&sums, 1, true, 0);
  if (!job.leads) return;
  const Index at = job.origin[0].of[STATISTIC];
  Scaler<double> unused;
  publish(call, at, variant::given ? given_statistic(call, at) : statistic_of(call, sums, unused));
}

template <class Real>
KERNEL normalize(const Call call, const Tour tour) {
  TeamJob job;
  Scalers<Real> scalers;
  find_job(job, tour, last_block_first());
  scalers.start(call, tour, job);
  Affine<Real> affine(call, job);

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    Real values[MOST_VALUES];
    find_tile(tile, call, tour, job, first);
    load_input(values, call, job, tile);
    if (variant::y != ABSENT) store_output(values, scalers, affine, call, job, tile);
  }
}

// The weight is the scale, and the bias the shift.
template <class Real>
KERNEL requantize(const Call call, const Tour tour) {
  TeamJob job;
  find_job(job, tour, blockIdx.x);
  Affine<float> affine(call, job);

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    int levels[MOST_VALUES];
    float values[MOST_VALUES];
    find_tile(tile, call, tour, job, first);
    load_tile(levels, call.x, variant::x, job, tile);
    UNROLLED(k, variant::packs) {
      affine.move_to(call, job, tile.at[k]);
      UNROLLED(i, variant::width) {
        const float q = levels[slot(k, i)] >> (variant::x == UINT8);
        // Two roundings, as in MXNet; fmaxf turns NaN into -128.
        const float scaled = __fadd_rn(__fmul_rn(q, affine.weight[i]), affine.bias[i]);
        values[slot(k, i)] = fminf(fmaxf(scaled, -128), 127);
      }
    }
    store_tile(values, call.y, INT8, job, tile);
  }
}
