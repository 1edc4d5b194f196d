// Runs a grid one block at a time, with a fiber for each thread.
//
// A warp runs all the way to its next barrier before another starts. Warps in lockstep would hide
// a missing barrier between reading a shared buffer and writing it again.

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "device.h"
#include "processor.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(...)
#define ASAN_UNPOISON_MEMORY_REGION(...)
#endif

constexpr int WARP = 32, MOST_THREADS = 1024, SHARED_BYTES = 48 << 10;
constexpr int STACK_BYTES = (64 << 10) + 320;  // not a power of two, to spread over the cache
enum Order { FORWARD, REVERSED };              // any other value seeds a shuffle

Coordinate threadIdx, blockIdx, blockDim, gridDim;
// Dynamic shared memory must have this name.
alignas(16) double exchange[SHARED_BYTES / sizeof(double)];

namespace {

enum State { AT_SHUFFLE, AT_BARRIER, FINISHED };

struct Fiber {
  void* stack;
  Coordinate index;
  State state;
  int line;
  unsigned lanes;  // these three are a shuffle's
  int distance;
  double value;
};

alignas(16) char stacks[MOST_THREADS][STACK_BYTES];
Fiber fibers[MOST_THREADS], *running;
void* scheduler_stack;
void (*kernel)(void**);
void** arguments;
int order;
std::minstd_rand randomness;

void pause(State state, int line) {
  Fiber& self = *running;
  self.state = state, self.line = line;
  switch_stack(&self.stack, scheduler_stack);
}

void run_thread() {
  kernel(arguments);
  pause(FINISHED, 0);
}

void arrange(unsigned* begin, unsigned count) {
  std::iota(begin, begin + count, 0);
  if (order == REVERSED) std::reverse(begin, begin + count);
  if (order > REVERSED) std::shuffle(begin, begin + count, randomness);
}

bool together(const Fiber* begin, int count) {
  return std::all_of(begin, begin + count, [&](const Fiber& fiber) {
    return fiber.state == begin->state && fiber.line == begin->line;
  });
}

const char* run_warp(int first) {
  Fiber* warp = fibers + first;
  unsigned lanes[WARP];
  arrange(lanes, WARP);
  while (true) {
    for (unsigned lane : lanes) {
      running = warp + lane, threadIdx = running->index;
      switch_stack(&scheduler_stack, warp[lane].stack);
    }
    if (std::none_of(warp, warp + WARP, [](const Fiber& f) { return f.state == AT_SHUFFLE; })) {
      return nullptr;
    }
    if (!together(warp, WARP)) return "some lanes skipped a shuffle";
    double offered[WARP];
    for (int lane = 0; lane < WARP; ++lane) offered[lane] = warp[lane].value;
    for (int lane = 0; lane < WARP; ++lane) {
      if (warp[lane].lanes != ~0u) return "only shuffles of a whole warp are emulated";
      warp[lane].value = offered[(lane ^ warp[lane].distance) % WARP];
    }
  }
}

const char* run_block(int threads, int shared_bytes) {
  std::memset(exchange, 0xff, shared_bytes);  // NaN
  for (int i = 0; i < threads; ++i) {
    fibers[i].stack = fresh_stack(stacks[i] + STACK_BYTES, run_thread);
    fibers[i].index = {i % blockDim.x, i / blockDim.x};
  }
  do {
    unsigned warps[MOST_THREADS / WARP];
    arrange(warps, threads / WARP);
    for (int i = 0; i < threads / WARP; ++i) {
      if (const char* fault = run_warp(warps[i] * WARP)) return fault;
    }
    if (!together(fibers, threads)) return "threads wait at different barriers";
  } while (fibers[0].state != FINISHED);
  return nullptr;
}

}  // namespace

void emulator::barrier(int line) { pause(AT_BARRIER, line); }

double emulator::shuffle(int line, unsigned lanes, double value, int distance) {
  Fiber& self = *running;
  self.lanes = lanes, self.value = value, self.distance = distance;
  pause(AT_SHUFFLE, line);
  return self.value;
}

// Returns what went wrong, or null. Unless `ends` is 0, it runs that many blocks at each end.
extern "C" [[gnu::visibility("default")]] const char* launch(
    void (*function)(void**), void** pointers, long long blocks, unsigned width, unsigned height,
    int shared_bytes, int schedule, int ends) {
  const int threads = width * height;
  if (blocks < 1 || blocks > 0x7fffffff) return "the grid has too few or too many blocks";
  if (threads < WARP || threads > MOST_THREADS || threads % WARP) return "bad block size";
  if (shared_bytes > SHARED_BYTES) return "too much shared memory";
  kernel = function, arguments = pointers, order = schedule, gridDim.x = blocks;
  blockDim = {width, height};
  randomness.seed(schedule);
  std::vector<unsigned> grid(ends ? std::min(blocks, 2ll * ends) : blocks);
  arrange(grid.data(), grid.size());

  ASAN_POISON_MEMORY_REGION((char*)exchange + shared_bytes, SHARED_BYTES - shared_bytes);
  const char* fault = nullptr;
  for (size_t i = 0; i < grid.size() && !fault; ++i) {
    blockIdx.x = grid[i] + (grid[i] < unsigned(ends) ? 0 : blocks - grid.size());
    fault = run_block(threads, shared_bytes);
  }
  ASAN_UNPOISON_MEMORY_REGION(exchange, SHARED_BYTES);
  if (fault) ASAN_UNPOISON_MEMORY_REGION(stacks, sizeof stacks);  // frames that never returned
  return fault;
}
