// Groups, weights and windows: the SeriesCall of fastnorm/_series.pxd, which gives the contract and
// the method. A thread takes an item at a time, as a lane does on the CPU. Real is always double.

enum SeriesArray { VALUES, RESULTS, VALID, WEIGHTS, REMAINDERS, TABLE, ARRAYS };
enum Pass { TALLY, TALLY_AND_SCORE, SCORE, STANDARDIZE, UNSTANDARDIZE, WINDOWS };

struct Tally {
  double scale, pivot, rest, mean, var, count;
};

struct Stretch {
  Index first, stop, low, high, row, is_keyless;
};

struct SeriesCall {
  double* tails;  // three values for each of `kept_tails`, for each thread
  Index kept_tails, threads;
  char* data[ARRAYS];
  Index along[ARRAYS];
  int types[ARRAYS];
  const Stretch* stretches;
  const Index* order;
  Index length, items;
  int does, skips_nan;
  double ddof;
  Index before, after, core_start, core_stop;
  double least;
  int rank, stretch_level;
  struct {
    Index size, step[ARRAYS];
  } levels[64];
};

constexpr double HUGE_VALUE = 0x1p400, TINY_VALUE = 0x1p-400, RANGE_STEP = 0x1p600;

struct Item {
  const SeriesCall& call;
  Index offsets[ARRAYS];
  Stretch own;

  INLINE Item(const SeriesCall& call, Index index) : call(call) {
    UNROLLED(array, ARRAYS) offsets[array] = 0;
    for (int level = 0; level < call.rank; ++level) {
      const Index turn = index % call.levels[level].size;
      index /= call.levels[level].size;
      UNROLLED(array, ARRAYS) offsets[array] += turn * call.levels[level].step[array];
      if (level == call.stretch_level) own = call.stretches[turn];
    }
  }

  INLINE char* place(int array, Index at) const {
    const Index position = call.order ? call.order[at] : at;
    return call.data[array] + offsets[array] + position * call.along[array];
  }
  INLINE Tally& row() const {
    char* own_rows = call.data[TABLE] + offsets[TABLE];
    return *reinterpret_cast<Tally*>(own_rows + own.row * call.along[TABLE]);
  }
  INLINE double value(Index at) const { return load_one<double>(place(VALUES, at), variant::x, 0); }
  INLINE double remainder(Index at) const {
    return call.data[REMAINDERS] ? load_one<double>(place(REMAINDERS, at), FLOAT64, 0) : 0;
  }
  INLINE bool is_valid(Index at) const { return !call.data[VALID] || *place(VALID, at); }

  // 0 for a value that is left out.
  INLINE double weight(Index at) const {
    if (!is_valid(at) || (call.skips_nan && value(at) != value(at))) return 0;
    return variant::weight == ABSENT ? 1 : load_one<double>(place(WEIGHTS, at), variant::weight, 0);
  }

  INLINE double anchored(const Tally& by, Index at) const {
    return fma(remainder(at), by.scale, value(at) * by.scale - by.pivot) - by.rest;
  }

  INLINE void put(Index at, double result) const {
    result = !is_valid(at) ? 0 : own.is_keyless ? not_a_number() : result;
    store_pack(&result, place(RESULTS, at), variant::y, 0, 1);
  }
};

struct Compensated {
  double total = 0, excess = 0;

  INLINE void add(double term) {
    const double owed = term - excess, sum = total + owed;
    excess = (sum - total) - owed, total = sum;
  }
};

// Once around the heaviest value, and again around the mean that this gives.
INLINE Tally tally_of(const Item& item) {
  Tally found = {};
  double heaviest = 0, largest = 0;
  for (Index at = item.own.first; at < item.own.stop; ++at) {
    const double weight = item.weight(at);
    if (weight > 0) largest = fmax(largest, fabs(item.value(at)));
    if (weight > heaviest) {
      heaviest = weight, found.pivot = item.value(at), found.rest = item.remainder(at);
    }
  }
  found.scale = largest > HUGE_VALUE ? 1 / RANGE_STEP : largest < TINY_VALUE ? RANGE_STEP : 1;
  found.pivot *= found.scale, found.rest *= found.scale;
  const double unit = 1 / fmax(heaviest, 0x1p-1022);
  bool varies = false;
  for (int round = 0; round < 2; ++round) {
    const double pivot = found.pivot + found.mean;
    found.rest += (found.pivot - pivot) + found.mean, found.pivot = pivot;
    Compensated count, total, squares;
    for (Index at = item.own.first; at < item.own.stop; ++at) {
      const double weight = item.weight(at);
      if (weight == 0) continue;
      const double value = item.anchored(found, at), term = weight * unit * value;
      count.add(weight), total.add(term), squares.add(term * value);
      varies |= value != 0;
    }
    found.count = count.total;
    found.mean = total.total / (found.count * unit);
    found.var = squares.total / (found.count * unit) - found.mean * found.mean;
  }
  if (varies && found.var <= 0) found.var = 0x1p-1074;
  return found;
}

template <class Real>
KERNEL score_groups(const SeriesCall call) {
  const Index index = Index(blockIdx.x) * variant::threads + threadIdx.x;
  if (index >= call.items) return;
  const Item item(call, index);
  const Tally by = call.does == TALLY || call.does == TALLY_AND_SCORE ? tally_of(item) : item.row();
  if (call.does == TALLY) {
    item.row() = by;
    return;
  }
  double factor = by.var;
  if (call.does == SCORE || call.does == TALLY_AND_SCORE) {
    factor = by.var > 0 ? sqrt((by.count - call.ddof) / by.count / by.var) : 0;
    if (!(by.count > call.ddof) || (0 < by.var && by.var < 0x1p-1022)) factor = not_a_number();
  }
  for (Index at = item.own.first; at < item.own.stop; ++at) {
    const double x = item.value(at);
    double z = (item.anchored(by, at) - by.mean) * factor;
    // A value of weight 0 had no say in the scale. If that overflows it, the mean is negligible.
    if (by.scale > 1 && !is_finite(x * by.scale)) z = x * factor * by.scale;
    item.put(at, call.does == UNSTANDARDIZE ? fma(x, factor, by.pivot) : z);
  }
}

// Welford's moments of a tail or a head, around its first value.
struct WindowPart {
  double scale, count = 0, mean = 0, squares = 0, pivot = 0, remainder = 0;

  INLINE double deviation(const Item& item, Index at) const {
    if (count == 0) return 0;
    return (item.value(at) * scale - pivot) + item.remainder(at) * scale - remainder - mean;
  }

  INLINE void absorb(const Item& item, Index at) {
    if (item.weight(at) == 0) return;
    if (count == 0) pivot = item.value(at) * scale, remainder = item.remainder(at) * scale;
    count += 1;
    const double share = 1 / count, gap = deviation(item, at);
    mean = fma(gap, share, mean), squares = fma(gap * (1 - share), gap, squares);
  }
};

// With a scale, it writes only the results whose spread then lies far from the ends of the range.
INLINE void score_block(const Item& item, Index start, Index stop, double scale, double* tails) {
  const SeriesCall& call = item.call;
  WindowPart tail = {scale}, head = {scale};
  Index end = clamped(start + call.after + 1, start, item.own.high);
  if (call.core_start < call.core_stop) {
    const Tally core = item.row();
    const double ratio = scale / core.scale, squares = core.var * ratio * ratio * core.count;
    tail = {scale, core.count, core.mean * ratio, squares, core.pivot * ratio, core.rest * ratio};
    while (end > start + call.core_stop) tail.absorb(item, --end);
    end = start + call.core_start;
  }
  for (Index at = stop - 1; at >= start; --at) {
    while (end > at - call.before && end > item.own.low) tail.absorb(item, --end);
    double* kept = tails + 3 * (at - start);
    kept[0] = tail.count, kept[1] = tail.mean, kept[2] = tail.squares;
  }
  for (Index at = start; at < stop; ++at) {
    const double* kept = tails + 3 * (at - start);
    tail.count = kept[0], tail.mean = kept[1], tail.squares = kept[2];
    const double from_tail = tail.deviation(item, at), from_head = head.deviation(item, at);
    const double gap = from_tail - from_head, count = tail.count + head.count;
    const double spread =
        count * (tail.squares + head.squares) + (gap * tail.count) * (gap * head.count);
    const double divisor = count * (spread < 0x1p-1000 ? 0x1p-1000 : spread);
    const double z =
        (from_tail * tail.count + from_head * head.count) * sqrt((count - call.ddof) / divisor);
    if (scale == 1 || (scale < 1 ? spread > TINY_VALUE : spread < HUGE_VALUE)) {
      item.put(at, count < call.least ? not_a_number() : z);
    }
    if (at + call.after + 1 < item.own.high) head.absorb(item, at + call.after + 1);
  }
}

template <class Real>
KERNEL score_windows(const SeriesCall call) {
  const Index thread = Index(blockIdx.x) * variant::threads + threadIdx.x;
  const Index block = call.before + call.after + 1;
  if (thread >= call.threads) return;
  for (Index index = thread; index < call.items; index += call.threads) {
    const Item item(call, index);
    const Stretch& own = item.own;
    // Only float64 can leave the range.
    for (int pass = 0; pass < (variant::x == FLOAT64 ? 3 : 1); ++pass) {
      const double scale = pass == 0 ? 1 : pass == 1 ? 1 / RANGE_STEP : RANGE_STEP;
      for (Index start = own.first; start < own.stop; start += block) {
        const Index stop = clamped(start + block, start, own.stop);
        score_block(item, start, stop, scale, call.tails + 3 * call.kept_tails * thread);
      }
    }
  }
}
