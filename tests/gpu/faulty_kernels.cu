// One correct kernel, and faulty ones that the emulator must detect.
namespace vl {

struct Job {
  float* output;
};

template <bool BlockBarrier, bool WarpBarrier>
void exchange_values(const Job& job, unsigned distance) {
  __shared__ float values[64];
  values[threadIdx.x] = threadIdx.x;
  if (BlockBarrier) __syncthreads();
  if (WarpBarrier) __syncwarp();
  job.output[blockIdx.x * 64 + threadIdx.x] =
      values[threadIdx.x ^ distance] - (threadIdx.x ^ distance);
}

void run_synchronised_exchange(const Job& job) { exchange_values<true, false>(job, 32); }
void run_no_block_barrier(const Job& job) { exchange_values<false, true>(job, 32); }
void run_no_warp_barrier(const Job& job) { exchange_values<false, false>(job, 1); }

void run_divergent_shuffle(const Job& job) {
  if (threadIdx.x % 2) job.output[threadIdx.x] = __shfl_xor_sync(~0u, 0.f, 1);
}

void run_divergent_barrier(const Job&) {
  if (threadIdx.x < 32) __syncthreads();
}

}  // namespace vl

VL_KERNEL(correct, 64, 1, run_synchronised_exchange)
VL_KERNEL(no_block_barrier, 64, 1, run_no_block_barrier)
VL_KERNEL(no_warp_barrier, 64, 1, run_no_warp_barrier)
VL_KERNEL(divergent_shuffle, 64, 1, run_divergent_shuffle)
VL_KERNEL(divergent_barrier, 64, 1, run_divergent_barrier)
