// A team is the threads of a block that share one job. It lies along the block's x axis, so that
// it reads along one cell, unless teams are `interleaved`: then it lies along y, and neighbouring
// threads belong to neighbouring teams, and read across cells.

// Four for each thread, or with `variant::columns` sixteen for each team if that is more.
extern __shared__ __align__(16) double exchange[];

enum BlockAxis { X, Y };

INLINE BlockAxis member_axis() { return variant::interleaved ? Y : X; }
INLINE BlockAxis team_axis() { return variant::interleaved ? X : Y; }

INLINE int threads_along(BlockAxis axis) {
  if (!variant::members) return axis == X ? blockDim.x : blockDim.y;
  return axis == member_axis() ? variant::members : variant::teams;
}

INLINE int members() { return threads_along(member_axis()); }
INLINE int member() { return variant::interleaved ? threadIdx.y : threadIdx.x; }
INLINE int team() { return variant::interleaved ? threadIdx.x : threadIdx.y; }

// Combines `count` values along an axis of the block, whose width is a power of two or whole warps.
// The order is fixed, and each thread gets the same bits. Every thread of the block must call it.
template <class T, class Combine>
INLINE void combine_along(BlockAxis axis, T* values, int count, Combine combine) {
  const int width = threads_along(X), threads = width * threads_along(Y);
  const int spacing = axis == X ? 1 : width, span = axis == X ? width : threads;
  UNROLLED(level, 5) {
    const int distance = 1 << level;
    if (distance < spacing || span <= distance) continue;
    UNROLLED(n, count) {
      values[n] = combine(values[n], __shfl_xor_sync(0xffffffffu, values[n], distance));
    }
  }
  if (span <= WARP || span == spacing || count == 0) return;

  T* offered = reinterpret_cast<T*>(exchange);
  const int line = threadIdx.y * width, step = spacing > WARP ? spacing : WARP;
  UNROLLED(n, count) offered[(line + threadIdx.x) * count + n] = values[n];
  __syncthreads();
  const T* peers = offered + (axis == X ? line : threadIdx.x) * count;
  UNROLLED(n, count) values[n] = peers[n];
  for (int peer = step; peer < span; peer += step) {
    UNROLLED(n, count) values[n] = combine(values[n], peers[peer * count + n]);
  }
  __syncthreads();  // the next use of the buffer may follow at once
}

template <class T>
INLINE void sum_along(BlockAxis axis, T* values, int count) {
  combine_along(axis, values, count, [](T a, T b) { return a + b; });
}

template <class T>
INLINE void sum_over_team(T* values, int count) {
  sum_along(member_axis(), values, count);
}

// Over the same member of each team in the block.
INLINE void sum_over_teams(double* values, int count) { sum_along(team_axis(), values, count); }

template <class T>
INLINE void max_over_team(T* values, int count) {
  combine_along(member_axis(), values, count, [](T a, T b) { return fmax(a, b); });
}

// Each member needs all `count` results, so the members take turns to work them out.
// Every thread of the block must call it.
template <class T, class WorkOut>
INLINE void share_out(T* results, int count, WorkOut work_out) {
  if (count == 1) return work_out(results[0], 0);
  const int teams = threads_along(team_axis());
  T* offered = reinterpret_cast<T*>(exchange) + team();
#pragma unroll 1
  for (int first = 0; first < count; first += members()) {
    const int n = first + member();
    if (n < count) work_out(offered[n * teams], n);
  }
  __syncthreads();
  UNROLLED(n, count) results[n] = offered[n * teams];
  __syncthreads();
}
