// Small kernels, right and wrong, that test the emulator itself.

extern __shared__ double exchange[];

// Thread 0 tells the block a value, twice over. Bit 0 and bit 1 each leave out a barrier.
template <int omitted>
__global__ void broadcast(float* y, const float* x) {
  float total = 0;
  for (int turn = 0; turn < 2; ++turn) {
    if (threadIdx.x == 0) exchange[0] = x[turn];
    if (!(omitted & 1)) __syncthreads();
    total += exchange[0];
    if (!(omitted & 2)) __syncthreads();
  }
  y[threadIdx.x] = total;
}

__global__ void half_wait(float* y) {
  if (threadIdx.x < 32) __syncthreads();
}

__global__ void half_shuffle(float* y) {
  if (threadIdx.x % 2) y[threadIdx.x] = __shfl_xor_sync(0xffffffffu, 1.0, 2);
}

__global__ void fill(float* y, float value) { y[blockIdx.x * 32 + threadIdx.x] = value; }

__global__ void fill_shared(float* y) { exchange[threadIdx.x] = y[0]; }

__global__ void copy_pack(float* y, long long offset) {
  *reinterpret_cast<uint4*>(y) = *reinterpret_cast<const uint4*>(y + offset);
}
