// From Gaussians to each tile's unsorted pairs. After projection a thread takes one cell, not one
// Gaussian, so a Gaussian that covers the image costs no more than as many small ones.
#pragma once
#include "warp_ops.h"

namespace vl {

// Returns whether the ellipse intersects the rectangle spanned by a block's pixel centres.
VL_FN bool intersects_rectangle(const Footprint<float>& footprint, const Ellipse<float>& ellipse,
                                int left, int top, int width, int height) {
  float span_begin, span_end;
  const bool has_span =
      compute_x_span(footprint, ellipse, top + 0.5f, top + height - 0.5f, span_begin, span_end);
  return has_span & (span_end >= left + 0.5f) & (span_begin <= left + width - 0.5f);
}

// Writes a Gaussian's splat if it is visible, and returns the number of cells in its box.
template <int Degree>
VL_FN int project_gaussian(const Job& job, int gaussian_index) {
  const View view = job.get_view();
  const Column<float> gaussian(job.model.parameters, get_row_count(Degree), gaussian_index);
  const Projection<float> projection(gaussian, view, job.width, job.height);
  const Footprint<float>& f = projection.footprint;
  const Ellipse<float> ellipse(f);
  if (!projection.is_visible(ellipse, view, job.width, job.height)) return 0;

  const auto to_tile_index = [](float pixel, int size) {
    return int(clamp(pixel, 0.f, size - 1.f)) / kTileSize;
  };
  const int left = to_tile_index(f.x - ellipse.half_width + 0.5f, job.width);
  const int top = to_tile_index(f.y - ellipse.half_height + 0.5f, job.height);
  const int tile_column_count =
      to_tile_index(f.x + ellipse.half_width - 0.5f, job.width) + 1 - left;
  const int tile_row_count = to_tile_index(f.y + ellipse.half_height - 0.5f, job.height) + 1 - top;
  const auto sh_colour = projection.template evaluate_sh<Degree>(gaussian, view);
  const float* colour = sh_colour.colour;
  job.splats[gaussian_index] = {
      f,
      top * job.get_tile_column_count() + left,
      tile_column_count,
      {max(colour[0], 0.f), max(colour[1], 0.f), max(colour[2], 0.f), projection.point.z}};
  return max(tile_column_count, 0) * max(tile_row_count, 0);
}

// Projects the Gaussians and lists the visible ones, with one thread per Gaussian.
template <int Degree>
VL_FN void project_gaussians(const Job& job) {
  if (job.status->is_halted) return;
  const int gaussian_index = get_global_thread_index();
  const UInt64 cell_count =
      gaussian_index < job.model.count ? project_gaussian<Degree>(job, gaussian_index) : 0;
  const UInt64 offsets =
      reserve_range(&job.status->packed_counts, cell_count << kVisibleBits | (cell_count > 0));
  if (!cell_count) return;
  job.visible_indices[get_visible_count(offsets)] = gaussian_index;
  job.first_cells[get_visible_count(offsets)] = int(get_cell_count(offsets));
}

template <class Callback>
VL_FN void for_each_cell(const Job& job, const Callback& callback) {
  const int cell_count = int(get_cell_count(job.status->packed_counts));
  for (int cell = get_global_thread_index(); cell < cell_count; cell += gridDim.x * kBlockSize)
    callback(cell);
}

// Counts each tile's pairs, with any grid size.
// Tests each cell once and stores the result, because a second test might round differently.
VL_FN void count_pairs(const Job& job) {
  if (job.status->is_halted || !job.has_cell_capacity()) return;
  const int visible_count = get_visible_count(job.status->packed_counts),
            tile_column_count = job.get_tile_column_count();
  for_each_cell(job, [&](int cell) {
    int visible_index = 0;
    for (int remaining_count = visible_count; remaining_count > 1;
         remaining_count -= remaining_count / 2) {
      if (job.first_cells[visible_index + remaining_count / 2] <= cell)
        visible_index += remaining_count / 2;
    }
    const int gaussian_index = job.visible_indices[visible_index],
              cell_offset = cell - job.first_cells[visible_index];
    const Splat splat = job.splats[gaussian_index];
    const int tile = splat.first_tile + cell_offset / splat.tile_column_count * tile_column_count +
                     cell_offset % splat.tile_column_count;
    const bool intersects = intersects_rectangle(
        splat.footprint, Ellipse<float>(splat.footprint), tile % tile_column_count * kTileSize,
        tile / tile_column_count * kTileSize, kTileSize, kTileSize);
    const int rank = intersects ? atomicAdd(&job.counters[tile].value, 1) : -1;
    job.cells[cell] = {Key(__float_as_uint(splat.features[3])) << 32 | gaussian_index, tile, rank};
  });
}

// Allocates each tile's range of `job.keys`, with one thread per tile.
// The ranges need not be ordered, so this needs no scan across blocks.
VL_FN void allocate_ranges(const Job& job) {
  const int tile = get_global_thread_index();
  const bool is_valid = tile < job.get_tile_count();
  const int pair_count = is_valid ? job.counters[tile].value : 0;
  const int range_begin = int(reserve_range(&job.status->pair_count, pair_count));
  if (is_valid) job.ranges[tile] = {range_begin, pair_count}, job.counters[tile].value = 0;
}

// Writes each pair's key into its tile's range, with any grid size.
VL_FN void scatter_pairs(const Job& job) {
  if (!job.has_capacity()) return;
  for_each_cell(job, [&](int cell_index) {
    const Cell cell = job.cells[cell_index];
    if (cell.rank >= 0) job.keys[job.ranges[cell.tile].begin + cell.rank] = cell.key;
  });
}

}  // namespace vl
