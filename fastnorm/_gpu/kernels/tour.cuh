// How a kernel crosses an array. tour.pxi divides its dimensions in two: a *cell* is what gets
// one sum (a statistic, a column, a weight), and its *items* are what is summed. A *job* is one
// chunk of one cell's items, and belongs to one team. Each member takes a *tile* at a time:
// `variant::packs` packs of `variant::width` values, all loaded before any is used.
//
// A pack is consecutive in memory. It holds items of one cell, or with `variant::columns`, the
// same item of neighbouring cells; a job then covers all of those.

// The arrays that a tour indexes. DATA is any full-size array, or the partial sums in a merge.
enum Operand { DATA, STATISTIC, WEIGHT, MASK, OPERANDS };

struct Offsets {
  Index of[OPERANDS];
};

// Division of numbers below 2^63 by a multiplication and a shift.
struct Divisor {
  Index value;
  unsigned long long multiplier;
  Index shift;

  INLINE Index divide(Index n) const { return __umul64hi(2ull * n, multiplier) >> int(shift); }
};

struct Dimension {
  Divisor size;
  Offsets stride;
};

struct Tour {
  Dimension cell[5], item[5];  // innermost first
  Divisor jobs_per_chunk;
  Index jobs, items, chunk_items;
  unsigned teams;   // in each block that take a job; any others idle
  unsigned rounds;  // jobs that a team takes, one after another
  Index plane;      // the length of a plane of partial sums
  Index extent;     // values in a statistic
  double* partials;     // scratch for a merge kernel: PivotSums, or one plane for each sum
  double* projections;  // scratch: a Projection for each statistic
};

INLINE bool moves(int operand) { return variant::moving >> operand & 1; }  // from item to item
INLINE bool spreads(int operand) { return variant::spread >> operand & 1; }  // within a pack
INLINE bool is_packed(int operand) { return variant::packed >> operand & 1; }  // with stride 1

INLINE int cells_in_pack() { return variant::columns ? variant::width : 1; }
INLINE int items_in_pack() { return variant::columns ? 1 : variant::width; }
INLINE int cell_of(int i) { return variant::columns ? i : 0; }

// Takes the coordinate along one dimension out of a flat index.
INLINE Index take(Index& index, const Dimension& dimension, bool outermost) {
  if (outermost) return index;
  const Index whole = index;
  index = dimension.size.divide(whole);
  return whole - index * dimension.size.value;
}

INLINE Offsets cell_place(const Dimension* cells, Index cell) {
  Offsets place = {};
  UNROLLED(d, variant::cell_rank) {
    const Index at = take(cell, cells[d], d == variant::cell_rank - 1);
    UNROLLED(operand, OPERANDS) {
      const bool is_dense = d == 0 && variant::columns && is_packed(operand);
      if (variant::columns && variant::cells_still >> (d * OPERANDS + operand) & 1) continue;
      place.of[operand] += is_dense ? at : at * cells[d].stride.of[operand];
    }
  }
  return place;
}

INLINE Offsets item_place(const Tour& tour, Index item) {
  Offsets place = {};
  UNROLLED(d, variant::item_rank) {
    const Index at = take(item, tour.item[d], d == variant::item_rank - 1);
    const bool along_pack = d == 0 && !variant::columns;
    UNROLLED(operand, OPERANDS) {
      if (along_pack && is_packed(operand)) {
        place.of[operand] += at;
      } else if (moves(operand) && (!along_pack || spreads(operand))) {
        place.of[operand] += at * tour.item[d].stride.of[operand];
      }
    }
  }
  return place;
}

// A team without a job repeats the first with no items, because sums need every thread.
struct TeamJob {
  bool leads;        // this thread writes what the team has found
  Index cell;        // the first of them, a multiple of their number
  Index partial;     // where, in a plane of partial sums
  Index first, end;  // items
  Offsets origin[WIDEST];
};

INLINE void find_job(TeamJob& job, const Tour& tour, Index turn) {
  const Index wanted = turn * tour.teams + unsigned(team());
  const bool active = team() < tour.teams && wanted < tour.jobs;
  const Index index = active ? wanted : 0;
  const Index chunk = variant::chunked ? tour.jobs_per_chunk.divide(index) : 0;
  job.cell = (index - chunk * tour.jobs_per_chunk.value) * cells_in_pack();
  job.leads = active && member() == 0;
  job.partial = index * cells_in_pack();
  job.first = chunk * tour.chunk_items;
  job.end = active ? min(job.first + tour.chunk_items, tour.items) : 0;
  UNROLLED(c, cells_in_pack()) job.origin[c] = cell_place(tour.cell, job.cell + c);
}

// A second pass starts on what the first one left in the cache.
INLINE Index last_block_first() { return gridDim.x - 1 - blockIdx.x; }

// The offset in `operand` of value i of the pack at `place`.
INLINE Index offset_of(int operand, const TeamJob& job, const Offsets& place, int i = 0) {
  if (is_packed(operand)) return job.origin[0].of[operand] + place.of[operand] + i;
  return job.origin[spreads(operand) ? cell_of(i) : 0].of[operand] + place.of[operand];
}

// The values of `operand` that go with the pack at `place`.
template <class Real>
INLINE void gather(Real* values, const void* array, int type, int operand, const TeamJob& job,
                   const Offsets& place) {
  if (is_packed(operand)) {
    const Index at = offset_of(operand, job, place);
    load_pack(values, array, type, at, variant::width, variant::aligned_small);
    return;
  }
  UNROLLED(i, variant::width) {
    const Index at = offset_of(operand, job, place, i);
    values[i] = i == 0 || spreads(operand) ? load_one<Real>(array, type, at) : values[0];
  }
}

INLINE int tile_items() { return variant::packs * members() * items_in_pack(); }

// Value i of pack k, in an array that holds a tile.
INLINE int slot(int k, int i = 0) { return k * variant::width + i; }

// A pack past the job's end reads an earlier one instead, so that no load waits behind a branch.
// Where tiles are `whole`, only a team without a job has such packs, and its sums are never used.
struct PackTile {
  Offsets at[MOST_PACKS];
  bool inside[MOST_PACKS];
  unsigned unmasked;  // a bit for each slot: a masked tile has at most 32

  INLINE bool valid(int k, int i) const {
    return variant::masked ? unmasked >> slot(k, i) & 1 : variant::whole || inside[k];
  }

  // The valid values of one of the pack's cells.
  INLINE int count(int cell) const {
    if (variant::masked && !variant::columns) return __popc(unmasked);
    int total = 0;
    UNROLLED(k, variant::packs) total += valid(k, cell) * items_in_pack();
    return total;
  }
};

INLINE void find_tile(PackTile& tile, const Call& call, const Tour& tour, const TeamJob& job,
                      Index first) {
  const Index own = first + member() * items_in_pack();
  const int left = clamped(job.end - own, Index(0), Index(tile_items()));
  tile.unmasked = 0;
  UNROLLED(k, variant::packs) {
    const int ahead = k * members() * items_in_pack();
    tile.inside[k] = variant::whole ? first < job.end : ahead < left;
    const Index item = variant::whole ? own + ahead : (left ? own : 0) + (ahead < left ? ahead : 0);
    tile.at[k] = item_place(tour, item);
    if (variant::masked) {
      unsigned mask[WIDEST], bits = 0;
      gather(mask, call.mask, BOOL, MASK, job, tile.at[k]);
      UNROLLED(i, variant::width) bits |= mask[i] << i;
      tile.unmasked |= (tile.inside[k] ? bits : 0u) << slot(k);
    }
  }
}

template <class Real>
INLINE void load_tile(Real* values, const void* array, int type, const TeamJob& job,
                      const PackTile& tile) {
  UNROLLED(k, variant::packs) {
    load_pack(values + slot(k), array, type, offset_of(DATA, job, tile.at[k]), variant::width);
  }
}

template <class Real>
INLINE void add_tile(Real* values, const void* array, int type, const TeamJob& job,
                     const PackTile& tile) {
  Real addend[MOST_VALUES];
  load_tile(addend, array, type, job, tile);
  UNROLLED(j, slot(variant::packs)) values[j] += addend[j];
}

template <class Real>
INLINE void store_tile(const Real* values, void* array, int type, const TeamJob& job,
                       const PackTile& tile) {
  UNROLLED(k, variant::packs) {
    if (!tile.inside[k]) continue;
    store_pack(values + slot(k), array, type, offset_of(DATA, job, tile.at[k]), variant::width);
  }
}

template <class Real>
INLINE void zero_invalid(Real* values, const PackTile& tile) {
  UNROLLED(k, variant::packs) UNROLLED(i, variant::width) {
    if (!tile.valid(k, i)) values[slot(k, i)] = 0;
  }
}

// The weight and bias of one pack. They are read once for the job unless they move.
template <class Real>
struct Affine {
  Real weight[WIDEST], bias[WIDEST];

  INLINE Affine(const Call& call, const TeamJob& job) {
    if (!moves(WEIGHT)) load(call, job, Offsets{});
  }

  INLINE void move_to(const Call& call, const TeamJob& job, const Offsets& place) {
    if (moves(WEIGHT)) load(call, job, place);
  }

 private:
  INLINE void load(const Call& call, const TeamJob& job, const Offsets& place) {
    UNROLLED(i, variant::width) weight[i] = 1, bias[i] = 0;
    if (variant::weight != ABSENT) gather(weight, call.weight, variant::weight, WEIGHT, job, place);
    if (variant::bias != ABSENT) gather(bias, call.bias, variant::bias, WEIGHT, job, place);
  }
};
