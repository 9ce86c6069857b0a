// The end of a backward pass: from each Gaussian's sums to its parameters, and then to the view.
#pragma once
#include "warp_ops.h"

namespace vl {

// Calls `backpropagate(gaussian_index, view, sums)`, with one thread per Gaussian, if the blending
// weight summed over the pixels exceeds `min_weight`.
template <class Backward>
VL_FN void for_each_visible_gaussian(const Job& job, float min_weight,
                                     const Backward& backpropagate) {
  const int gaussian_index = get_global_thread_index();
  const View view = job.get_view();
  const Sums sums = gaussian_index < job.model.count ? job.sums[gaussian_index] : Sums{};
  bool is_dirty = false;
  VL_UNROLL for (int s = 0; s < kSumCount; ++s) is_dirty |= sums.values[s] != 0.f;
  if (is_dirty) job.sums[gaussian_index] = {};
  const bool is_visible = sums.values[kSumWeight] > min_weight;
  if (!__any_sync(kAllLanes, is_visible)) return;
  Twist<float> d_pose = {};
  if (is_visible) d_pose = backpropagate(gaussian_index, view, sums.values);
  const float twist[6] = {d_pose.translation.x, d_pose.translation.y, d_pose.translation.z,
                          d_pose.rotation.x,    d_pose.rotation.y,    d_pose.rotation.z};
  atomic_add_warp_sums<6>(twist, job.get_accumulator().twist);
}

template <int Degree>
VL_FN void differentiate_gaussians(const Job& job) {
  for_each_visible_gaussian(job, 0.f, [&](int gaussian_index, const View& view, const float* sums) {
    return differentiate_gaussian<float, Degree>(job.model.parameters, job.d_parameters,
                                                 gaussian_index, view, job.width, job.height, sums);
  });
}

// A load cannot be reordered before a store that may alias it, so sequential updates would stall on
// every row. This schedule reads kBatchSize rows before it writes them.
struct BatchedRowSchedule {
  template <int RowCount, class Read, class Write, class Backward>
  VL_FN static Twist<float> update_rows(const Read& read_row, const Write& write_row,
                                        const Backward& backpropagate) {
    constexpr int kBatchSize = 15;
    float gradients[RowCount];
    auto sink = [&](int row, float gradient) { gradients[row] = gradient; };
    const Twist<float> twist = backpropagate(sink);
    VL_UNROLL for (int first_row = 0; first_row < RowCount; first_row += kBatchSize) {
      decltype(read_row(0)) previous_entries[kBatchSize];
      VL_UNROLL for (int i = 0; i < kBatchSize; ++i) {
        if (first_row + i < RowCount) previous_entries[i] = read_row(first_row + i);
      }
      VL_UNROLL for (int i = 0; i < kBatchSize; ++i) {
        if (first_row + i < RowCount)
          write_row(first_row + i, gradients[first_row + i], previous_entries[i]);
      }
    }
    return twist;
  }
};

template <int Degree>
VL_FN void update_gaussians(const Job& job) {
  const Step step = job.get_step();
  for_each_visible_gaussian(
      job, step.min_weight, [&](int gaussian_index, const View& view, const float* sums) {
        return train_gaussian<float, Degree, BatchedRowSchedule>(job.model, gaussian_index, view,
                                                                 job.width, job.height, step, sums);
      });
}

// Runs in one warp. Updates the view and advances to the next step, or halts all steps if a buffer
// overflowed.
VL_FN void finish_step(const Job& job) {
  constexpr int kValueCount = sizeof(ViewGradient) / sizeof(float);
  ViewGradient gradient = job.accumulators[get_lane_index()].gradient;
  job.accumulators[get_lane_index()].gradient = {};
  float* const values = (float*)&gradient;
  VL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
    VL_UNROLL for (int i = 0; i < kValueCount; ++i) {
      values[i] += __shfl_xor_sync(kAllLanes, values[i], distance);
    }
  }
  if (get_lane_index() != 0) return;

  Status status = *job.status;
  const UInt64 cell_count = get_cell_count(status.packed_counts);
  if (cell_count > status.max_cell_count) status.max_cell_count = cell_count;
  if (status.pair_count > status.max_pair_count) status.max_pair_count = status.pair_count;
  if (job.has_capacity()) {
    const Step step = job.get_step();
    View view = job.views[step.view];
    train_view(view, step, gradient);
    job.views[step.view] = view;
    status = {0,     0,       status.max_cell_count, status.max_pair_count, 0, 0, status.step + 1,
              false, gradient};
  } else {
    status.is_halted = true;
  }
  *job.status = status;
}

}  // namespace vl
