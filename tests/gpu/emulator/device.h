// CUDA's device intrinsics, for a host C++ compiler.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __device__
#define __forceinline__ inline
// Nothing else in the library is thread-local, so all shared memory can be found and poisoned.
#define __shared__ static thread_local

#define VL_KERNEL(name, thread_count, block_count, body)    \
  extern "C" const emulator::KernelInfo emulated_##name = { \
      [](const void* job) { vl::body(*(const vl::Job*)job); }, sizeof(vl::Job), thread_count};

struct Dim1 {
  unsigned x;
};
extern Dim1 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

using Kernel = void (*)(const void* argument);

struct KernelInfo {
  Kernel kernel;
  size_t argument_bytes;
  unsigned thread_count;
};

// Runs `kernel` on a grid, and returns an error message or null.
const char* run_grid(Kernel kernel, const void* argument, unsigned block_count,
                     unsigned thread_count);

// Barriers that wait until the warp, or block, is at the same source line. They return its values.
const uint64_t* sync_warp(unsigned lanes, uint64_t value, int line);
bool sync_block(bool value, int line);

template <class T>
T read_lane(unsigned lanes, T value, unsigned source, int line) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, sync_warp(lanes, bits, line) + source, sizeof value);
  return value;
}

}  // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) { emulator::sync_block(false, line); }

inline int __syncthreads_or(int value, int line = __builtin_LINE()) {
  return emulator::sync_block(value, line);
}

inline void __syncwarp(int line = __builtin_LINE()) { emulator::sync_warp(~0u, 0, line); }

inline unsigned __ballot_sync(unsigned lanes, int value, int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::sync_warp(lanes, value != 0, line);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

inline int __any_sync(unsigned lanes, int value, int line = __builtin_LINE()) {
  return __ballot_sync(lanes, value, line) != 0;
}

template <class T>
T __shfl_sync(unsigned lanes, T value, int source, int line = __builtin_LINE()) {
  return emulator::read_lane(lanes, value, source, line);
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance, int line = __builtin_LINE()) {
  return emulator::read_lane(lanes, value, threadIdx.x % 32 ^ distance, line);
}

template <class T>
T __shfl_up_sync(unsigned lanes, T value, unsigned distance, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::read_lane(lanes, value, lane < distance ? lane : lane - distance, line);
}

// Threads run one at a time, so any addition is atomic.
template <class T>
T atomicAdd(T* total, T amount) {
  const T previous = *total;
  *total += amount;
  return previous;
}

inline unsigned __brev(unsigned bits) {
  unsigned reversed = 0;
  for (; bits; bits &= bits - 1) reversed |= 0x80000000u >> __builtin_ctz(bits);
  return reversed;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return __builtin_clz(bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float rsqrtf(float value) { return 1.f / sqrtf(value); }
