// Sums and scans. Every thread of the warp, or of the block, must make the same call.
#pragma once
#include "job.h"

namespace vl {

constexpr unsigned kAllLanes = 0xffffffffu;

VL_FN int get_lane_index() { return threadIdx.x % kWarpSize; }
VL_FN int get_warp_index() { return threadIdx.x / kWarpSize; }
VL_FN int get_global_thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Calls `callback(lane)` on all lanes, for each selected lane, in order.
template <int Unroll, class Callback>
VL_FN void for_each_selected_lane(bool is_selected, const Callback& callback) {
  // Reversed once, as finding the lowest bit would take twice the slow instructions each time.
  unsigned lane_mask = __brev(__ballot_sync(kAllLanes, is_selected));
#pragma unroll Unroll
  for (int remaining_count = __popc(lane_mask); remaining_count > 0; --remaining_count) {
    const int lane = __clz(lane_mask);
    lane_mask ^= 0x80000000u >> lane;
    callback(lane);
  }
}

// Adds each value, summed over the warp, to its total. Each exchange halves a lane's values, so
// twelve values take 13 shuffles and one atomic instruction, not 60 and twelve.
template <int Count, int Distance = kWarpSize / 2>
VL_FN void atomic_add_warp_sums(const float* values, float* totals, int total_index = 0) {
  if constexpr (Distance == 0) {
    static_assert(Count == 1, "there are more values than lanes");
    // This also skips the lanes that hold only padding.
    if (values[0] != 0.f) atomicAdd(totals + total_index, values[0]);
  } else {
    constexpr int kHalf = (Count + 1) / 2;
    const bool is_upper = get_lane_index() & Distance;
    float partial_sums[kHalf];
    VL_UNROLL for (int i = 0; i < kHalf; ++i) {
      const float low = values[i], high = kHalf + i < Count ? values[kHalf + i] : 0.f;
      partial_sums[i] =
          (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, Distance);
    }
    atomic_add_warp_sums<kHalf, Distance / 2>(partial_sums, totals,
                                              total_index + (is_upper ? kHalf : 0));
  }
}

// Adds `amount` to `total` and returns its previous value, with one atomic addition for the block.
VL_FN UInt64 reserve_range(UInt64* total, UInt64 amount) {
  __shared__ UInt64 warp_starts[kWarpsPerBlock];
  UInt64 inclusive_sum = amount;
  VL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const UInt64 prefix_sum = __shfl_up_sync(kAllLanes, inclusive_sum, distance);
    if (get_lane_index() >= distance) inclusive_sum += prefix_sum;
  }
  if (get_lane_index() == kWarpSize - 1) warp_starts[get_warp_index()] = inclusive_sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    UInt64 block_total = 0;
    VL_UNROLL for (int w = 0; w < kWarpsPerBlock; ++w) block_total += warp_starts[w];
    UInt64 next_start = block_total ? atomicAdd(total, block_total) : 0;
    VL_UNROLL for (int w = 0; w < kWarpsPerBlock; ++w) {
      const UInt64 warp_total = warp_starts[w];
      warp_starts[w] = next_start, next_start += warp_total;
    }
  }
  __syncthreads();
  return warp_starts[get_warp_index()] + inclusive_sum - amount;
}

}  // namespace vl
