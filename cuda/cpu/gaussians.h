// The two stages that run over Gaussians: projection into tiles, and its backward pass.
#pragma once
#include "frame.h"

namespace vl {

VL_FN void prefetch_rows(const float* table, int row_count, int gaussian_index, int begin,
                         int end) {
  const Column<Vec> column(const_cast<float*>(table), row_count, gaussian_index);
  for (int row = begin; row < end; ++row) __builtin_prefetch(column.data + row * kGroupSize);
}

// Prefetches one lane's share of a group's rows, so that memory is read during a loop over lanes.
VL_FN void prefetch_lane_rows(const float* table, int row_count, int first_gaussian, int lane) {
  const int rows_per_lane = (row_count + kGroupSize - 1) / kGroupSize;
  const int first_row = (first_gaussian % kGroupSize + lane) * rows_per_lane;
  prefetch_rows(table, row_count, first_gaussian, first_row, first_row + rows_per_lane);
}

// Lists the vectors whose bounding spheres may touch the image. This reads 6 of up to 59 rows.
VL_FN void cull_chunk(const Frame& frame, Chunk& chunk, float* parameters, int row_count,
                      const View& view) {
  constexpr int kPrefetchDistance = 6 * kGroupSize;
  const Frustum frustum(view, frame.width, frame.height);
  chunk.visible_vectors.clear();
  for (int first_gaussian = chunk.begin; first_gaussian < chunk.end; first_gaussian += kLaneCount) {
    prefetch_rows(parameters, row_count, first_gaussian + kPrefetchDistance, kMean, kQuat);
    if (to_bitmask(frustum.may_contain(Column<Vec>(parameters, row_count, first_gaussian), view)))
      chunk.visible_vectors.push_back(first_gaussian);
  }
}

template <int Degree>
__attribute__((flatten)) void project_chunk(Frame& frame, Chunk& chunk, float* parameters,
                                            const View view, float tail_fraction) {
  constexpr int kRowCount = get_row_count(Degree);
  chunk.bins.resize(frame.tile_count);
  for (auto& bin : chunk.bins) bin.clear();
  cull_chunk(frame, chunk, parameters, kRowCount, view);
  std::vector<int>& vectors = chunk.visible_vectors;
  const int width = frame.width, height = frame.height, tile_column_count = frame.tile_column_count;
  uint32_t slot = 0;
  size_t visible_count = 0;
  for (size_t index = 0; index < vectors.size(); ++index) {
    const int first_gaussian = vectors[index];
    const int next_gaussian =
        vectors[std::min(index + kGroupSize / kLaneCount, vectors.size() - 1)];
    const Column<Vec> gaussian(parameters, kRowCount, first_gaussian);
    const Projection<Vec> projection(gaussian, view, width, height);
    const Footprint<Vec>& footprint = projection.footprint;
    const Ellipse<Vec> ellipse(footprint, tail_fraction);
    const unsigned visible_lanes =
        to_bitmask(projection.is_visible(ellipse, view, width, height) &
                   (get_lane_indices() < float(chunk.end - first_gaussian)));
    if (!visible_lanes) continue;
    vectors[visible_count++] = first_gaussian;

    const auto sh_colour = projection.evaluate_sh<Degree>(gaussian, view);
    const Vec depth = projection.point.z;
    const Vec features[4] = {max(sh_colour.colour[0], 0.f), max(sh_colour.colour[1], 0.f),
                             max(sh_colour.colour[2], 0.f), depth};
    const auto to_tile_index = [](Vec pixel, int size) {
      return truncate(clamp<Vec>(pixel, 0.f, size - 1.f) * (1.f / kTileSize));
    };
    const Ints left = to_tile_index(footprint.x - ellipse.half_width + 0.5f, width);
    const Ints right = to_tile_index(footprint.x + ellipse.half_width - 0.5f, width);
    const Ints top = to_tile_index(footprint.y - ellipse.half_height + 0.5f, height);
    const Ints bottom = to_tile_index(footprint.y + ellipse.half_height - 0.5f, height);
    for (int i = 0; i < kLaneCount; ++i) {
      prefetch_lane_rows(parameters, kRowCount, next_gaussian, i);
      if (visible_lanes >> i & 1) {
        Splat& splat = frame.splats[first_gaussian + i];
        splat.footprint = {footprint.x[i],  footprint.y[i],  footprint.ux[i],
                           footprint.uy[i], footprint.vy[i], footprint.log2_opacity[i]};
        splat.ellipse.radius2 = ellipse.radius2[i], splat.ellipse.shear = ellipse.shear[i];
        splat.ellipse.width = ellipse.width[i], splat.ellipse.rightmost_v = ellipse.rightmost_v[i];
        VL_UNROLL for (int c = 0; c < 4; ++c) splat.features[c] = features[c][i];
        const uint32_t depth_bits = ((Ints)depth.raw)[i], gaussian_index = first_gaussian + i;
        for (int y = top[i]; y <= bottom[i]; ++y) {
          for (int x = left[i]; x <= right[i]; ++x) {
            chunk.bins[y * tile_column_count + x].push_back({depth_bits, gaussian_index, slot++});
          }
        }
      }
      frame.slot_ends[first_gaussian + i] = slot;
    }
  }
  vectors.resize(visible_count);
  chunk.slot_count = slot;
}

// Calls `backpropagate(first_gaussian, sums)` for each vector with a Gaussian whose blending weight
// exceeds `min_weight`.
template <int Degree, class Backward>
__attribute__((flatten)) void backpropagate_chunk(Frame& frame, const Chunk& chunk,
                                                  const GaussianModel& model, float min_weight,
                                                  const Backward backpropagate) {
  const Sums* slots = frame.sums.data() + chunk.first_slot;
  const uint8_t* is_written = frame.is_written.data() + chunk.first_slot;
  Twist<Vec> batch_twist = {{0.f, 0.f, 0.f}, {0.f, 0.f, 0.f}};
  int batch_index = chunk.begin / kPoseBatch;
  const auto store_batch_twist = [&] {
    const auto sum_lanes = [](const Vec3<Vec>& v) {
      return Vec3<float>{reduce_sum(v.x), reduce_sum(v.y), reduce_sum(v.z)};
    };
    frame.d_poses[batch_index] = {sum_lanes(batch_twist.translation),
                                  sum_lanes(batch_twist.rotation)};
    batch_twist = {{0.f, 0.f, 0.f}, {0.f, 0.f, 0.f}};
  };
  uint32_t slot = 0;
  const std::vector<int>& vectors = chunk.visible_vectors;
  for (size_t index = 0; index < vectors.size(); ++index) {
    const int first_gaussian = vectors[index];
    const int next_gaussian =
        vectors[std::min(index + kGroupSize / kLaneCount, vectors.size() - 1)];
    if (first_gaussian / kPoseBatch != batch_index)
      store_batch_twist(), batch_index = first_gaussian / kPoseBatch;
    Vec sums[kSumCount];
    for (int i = 0; i < kLaneCount; ++i) {
      prefetch_lane_rows(model.parameters, get_row_count(Degree), next_gaussian, i);
      if (model.moments) prefetch_lane_rows(model.moments, kMomentRows, next_gaussian, i);
      Sums gaussian_sums = {};
      for (const uint32_t end = frame.slot_ends[first_gaussian + i]; slot < end; ++slot) {
        if (!is_written[slot]) continue;
        VL_UNROLL for (int q = 0; q < kSumCount / 4; ++q) gaussian_sums.quads[q] +=
            slots[slot].quads[q];
      }
      VL_UNROLL for (int s = 0; s < kSumCount; ++s) sums[s].raw[i] =
          gaussian_sums.quads[s / 4][s % 4];
    }
    if (!to_bitmask(sums[kSumWeight] > min_weight)) continue;
    const Twist<Vec> twist = backpropagate(first_gaussian, sums);
    batch_twist = {batch_twist.translation + twist.translation,
                   batch_twist.rotation + twist.rotation};
  }
  if (!chunk.visible_vectors.empty()) store_batch_twist();
}

}  // namespace vl
