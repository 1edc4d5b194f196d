// A team is the threads of a block that share one job. It lies along the block's x axis, so that
// it reads along one cell, unless teams are `interleaved`: then it lies along y, and neighbouring
// threads belong to neighbouring teams, and read across cells.

extern __shared__ double exchange[];  // three for each thread

enum Axis { X, Y };

INLINE Axis member_axis() { return variant::interleaved ? Y : X; }
INLINE Axis team_axis() { return variant::interleaved ? X : Y; }

INLINE int threads_along(Axis axis) {
  if (!variant::members) return axis == X ? blockDim.x : blockDim.y;
  return axis == member_axis() ? variant::members : variant::teams;
}

INLINE int members() { return threads_along(member_axis()); }
INLINE int member() { return variant::interleaved ? threadIdx.y : threadIdx.x; }
INLINE int team() { return variant::interleaved ? threadIdx.x : threadIdx.y; }

// Sums `count` values along an axis of the block, whose width is a power of two or whole warps.
// The order is fixed, and each thread gets the same bits. Every thread of the block must call it.
INLINE void sum_along(Axis axis, double* values, int count) {
  const int width = threads_along(X), threads = width * threads_along(Y);
  const int spacing = axis == X ? 1 : width, span = axis == X ? width : threads;
  UNROLLED(level, 5) {
    const int distance = 1 << level;
    if (spacing <= distance && distance < span) {
      UNROLLED(n, count) values[n] += __shfl_xor_sync(0xffffffffu, values[n], distance);
    }
  }
  if (span <= WARP || span == spacing) return;

  const int line = threadIdx.y * width, step = spacing > WARP ? spacing : WARP;
  UNROLLED(n, count) exchange[n * threads + line + threadIdx.x] = values[n];
  __syncthreads();
  const double* peers = exchange + (axis == X ? line : threadIdx.x);
  UNROLLED(n, count) values[n] = peers[n * threads];
  for (int peer = step; peer < span; peer += step) {
    UNROLLED(n, count) values[n] += peers[n * threads + peer];
  }
  __syncthreads();  // the next sum reuses the buffer
}

INLINE void sum_over_team(double* values, int count) { sum_along(member_axis(), values, count); }

// Over the same member of each team in the block.
INLINE void sum_over_teams(double* values, int count) { sum_along(team_axis(), values, count); }
