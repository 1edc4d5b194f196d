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

// The store step: scale and shift, activate, mask.
template <class Real>
INLINE void store_output(Real* values, const Scaler<Real>* scalers, Affine<Real>& affine,
                         const Call& call, const TeamJob& job, const PackTile& tile) {
  UNROLLED(k, variant::packs) {
    affine.move_to(call, job, tile.at[k]);
    UNROLLED(i, variant::width) {
      Real& value = values[slot(k, i)];
      value = activate(affine.apply(scalers[cell_of(i)].normalize(value), i), call);
    }
  }
  if (variant::masked) zero_invalid(values, tile);
  store_tile(values, call.y, variant::y, job, tile);
}

template <class Real>
KERNEL forward_held(const Call call, const Walk walk) {
  TeamJob job;
  PackTile tile;
  Real values[MOST_VALUES];
  find_job(job, walk, blockIdx.x);
  find_tile(tile, call, walk, job, 0);
  load_input(values, call, job, tile);
  zero_invalid(values, tile);

  const Statistic s = statistic_of(call, merge_over_team(tile_moments(values, tile, 0)));
  Scaler<Real> scaler;
  scaler.set(s.mean, s.rstd);
  Affine<Real> affine(call, job);
  if (variant::y != ABSENT) store_output(values, &scaler, affine, call, job, tile);
  if (job.leads) publish(call, job.origin[0].of[STATISTIC], s);
}

template <class Real>
KERNEL chunk_moments(const Call call, const Walk walk) {
  TeamJob job;
  Moments moments[WIDEST];
  find_job(job, walk, blockIdx.x);
  UNROLLED(c, cells_in_pack()) moments[c] = {};

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    Real values[MOST_VALUES];
    find_tile(tile, call, walk, job, first);
    load_input(values, call, job, tile);
    zero_invalid(values, tile);
    UNROLLED(c, cells_in_pack()) absorb<Real>(moments[c], tile_moments(values, tile, c));
  }

  UNROLLED(c, cells_in_pack()) {
    const Moments m = merge_over_team(moments[c]);
    if (!job.leads) continue;
    double* to = walk.partials + job.partial + c;
    to[0] = m.count, to[walk.plane] = m.pivot;
    to[2 * walk.plane] = m.sum, to[3 * walk.plane] = m.squares;
  }
}

// Each cell is a statistic, and its items are its chunks and columns. With given statistics
// there are none.
template <class Real>
KERNEL merge_moments(const Call call, const Walk walk) {
  TeamJob job;
  Moments moments = {};
  find_job(job, walk, blockIdx.x);
  for (Index item = member(); item < job.end; item += members()) {
    const double* from = walk.partials + offset_of(DATA, job, item_place(walk, item));
    absorb<Real>(moments, {from[0], from[walk.plane], from[2 * walk.plane], from[3 * walk.plane]});
  }
  moments = merge_over_team(moments);
  if (!job.leads) return;
  const Index at = job.origin[0].of[STATISTIC];
  publish(call, at, variant::given ? given_statistic(call, at) : statistic_of(call, moments));
}

template <class Real>
KERNEL normalize(const Call call, const Walk walk) {
  TeamJob job;
  Scaler<Real> scalers[WIDEST];
  find_job(job, walk, last_block_first());
  UNROLLED(c, cells_in_pack()) {
    const Index at = offset_of(STATISTIC, job, Place{}, c);
    if (variant::given) {
      const Statistic s = given_statistic(call, at);
      scalers[c].set(s.mean, s.rstd);
    } else {
      scalers[c].set(call.mean[at], call.rstd[at]);
    }
  }
  Affine<Real> affine(call, job);

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    Real values[MOST_VALUES];
    find_tile(tile, call, walk, job, first);
    load_input(values, call, job, tile);
    if (variant::y != ABSENT) store_output(values, scalers, affine, call, job, tile);
  }
}

// The weight is the scale, and the bias the shift.
template <class Real>
KERNEL requantize(const Call call, const Walk walk) {
  TeamJob job;
  find_job(job, walk, blockIdx.x);
  Affine<float> affine(call, job);

  for (Index first = job.first; first < job.end; first += tile_items()) {
    PackTile tile;
    int levels[MOST_VALUES];
    float values[MOST_VALUES];
    find_tile(tile, call, walk, job, first);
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
