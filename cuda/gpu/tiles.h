// Blending, forward and backward. Each Gaussian visits only the patches that it covers.
#pragma once
#include "bins.h"

namespace vl {

// A pair, prepared for blending.
struct alignas(16) TileEntry {
  TileSplat<float> tile_splat;
  unsigned patches;
  int gaussian;
  float features[4];
};

// A tile's origin, and this lane's pixel in each of its patches.
struct Tile {
  int left, top;

  VL_FN Tile(const Job& job, int tile)
      : left(tile % job.get_tile_column_count() * kTileSize),
        top(tile / job.get_tile_column_count() * kTileSize) {}

  VL_FN static int get_patch_left(int patch) {
    return patch % (kTileSize / kPatchWidth) * kPatchWidth;
  }
  VL_FN static int get_patch_top(int patch) {
    return patch / (kTileSize / kPatchWidth) * kPatchHeight;
  }
  VL_FN static int get_column(int patch) {
    return get_patch_left(patch) + get_lane_index() % kPatchWidth;
  }
  VL_FN static int get_row(int patch) {
    return get_patch_top(patch) + get_lane_index() / kPatchWidth;
  }

  VL_FN static BlendLayer<float> blend_entry(const TileEntry& entry, int patch,
                                             float& transmittance) {
    const float x = get_column(0) + 0.5f, y = get_row(0) + 0.5f;
    return {entry.tile_splat, x + get_patch_left(patch), y + get_patch_top(patch), transmittance};
  }

  VL_FN int get_offset(const Job& job, int patch) const {
    return (top + get_row(patch)) * job.get_stride() + left + get_column(patch);
  }

  // Returns 1 inside the image and 0 in its padding, which is thereby saturated from the start.
  VL_FN float get_initial_transmittance(const Job& job, int patch) const {
    return (left + get_column(patch) < job.width) & (top + get_row(patch) < job.height);
  }

  VL_FN TileEntry create_entry(const Job& job, int pair) const {
    const int gaussian = int(job.keys[pair] & 0xffffffffu);
    const Splat splat = job.splats[gaussian];
    const Ellipse<float> ellipse(splat.footprint);
    unsigned patches = 0;
    VL_UNROLL for (int p = 0; p < kPatchCount; ++p) {
      patches |= intersects_rectangle(splat.footprint, ellipse, left + get_patch_left(p),
                                      top + get_patch_top(p), kPatchWidth, kPatchHeight)
                 << p;
    }
    const float* features = splat.features;
    return {TileSplat<float>(splat.footprint, left, top),
            patches,
            gaussian,
            {features[0], features[1], features[2], features[3]}};
  }
};

// Returns a pixel's planes and transmittance before `pair`, at a stride of kBlockSize.
// A tile's first segment needs none, so two checkpoints are always at least kSegment pairs apart.
template <int Planes>
VL_FN float* get_checkpoint(const Job& job, int pair, int patch) {
  return job.checkpoints + (long long)(pair / kSegmentLength) * (Planes + 1) * kBlockSize +
         patch * kWarpSize + get_lane_index();
}

// Lists for the backward pass the segments that some patch entered before it was saturated.
VL_FN void append_segments(const Job& job, const Range& range, int entered_count) {
  __shared__ int entered_counts[kPatchCount], first_slot;
  if (get_lane_index() == 0) entered_counts[get_warp_index()] = entered_count;
  __syncthreads();
  int segment_count = 0;
  VL_UNROLL for (int p = 0; p < kPatchCount; ++p) segment_count =
      max(segment_count, entered_counts[p]);
  if (threadIdx.x == 0 && segment_count)
    first_slot = atomicAdd(&job.status->segment_count, segment_count);
  __syncthreads();
  for (int s = threadIdx.x; s < segment_count; s += kBlockSize) {
    PatchSet active_patches = 0;
    VL_UNROLL for (int p = 0; p < kPatchCount; ++p) active_patches |= (s < entered_counts[p]) << p;
    job.segments[first_slot + s] = {int(blockIdx.x), range.begin + s * kSegmentLength,
                                    min(kSegmentLength, range.count - s * kSegmentLength),
                                    active_patches, s ? active_patches : PatchSet()};
  }
}

// Blends `job.image`, with one block per tile and one thread per pixel.
template <int Planes>
VL_FN void blend_tile(const Job& job) {
  if (!job.has_capacity()) return;
  __shared__ TileEntry entries[kBlockSize];
  const Tile tile(job, blockIdx.x);
  const Range range = job.ranges[blockIdx.x];
  const int patch = get_warp_index();
  float transmittance = tile.get_initial_transmittance(job, patch), pixel[Planes] = {};
  int entered_count = 0;
  for (int batch_begin = 0; batch_begin < range.count; batch_begin += kBlockSize) {
    if (!__syncthreads_or(transmittance > 0.f)) break;
    const int batch_size = min(kBlockSize, range.count - batch_begin), thread_index = threadIdx.x;
    if (thread_index < batch_size)
      entries[thread_index] = tile.create_entry(job, range.begin + batch_begin + thread_index);
    __syncthreads();
    for (int first_entry = 0; first_entry < batch_size; first_entry += kWarpSize) {
      if (!__any_sync(kAllLanes, transmittance > 0.f)) break;
      if (job.checkpoints && first_entry % kSegmentLength == 0 && entered_count++) {
        float* checkpoint =
            get_checkpoint<Planes>(job, range.begin + batch_begin + first_entry, patch);
        VL_UNROLL for (int c = 0; c < Planes; ++c) checkpoint[c * kBlockSize] = pixel[c];
        checkpoint[Planes * kBlockSize] = transmittance;
      }
      const bool intersects = first_entry + get_lane_index() < batch_size &&
                              entries[first_entry + get_lane_index()].patches >> patch & 1;
      for_each_selected_lane<4>(intersects, [&](int i) {
        const TileEntry entry = entries[first_entry + i];
        Tile::blend_entry(entry, patch, transmittance)
            .template accumulate_planes<Planes>(entry.features, pixel);
      });
    }
  }
  float* const output_pixel = job.image + tile.get_offset(job, patch);
  const float background = job.get_step().background_colour * transmittance;
  VL_UNROLL for (int c = 0; c < Planes; ++c) output_pixel[c * job.get_plane_size()] =
      pixel[c] + background;
  if (job.checkpoints) append_segments(job, range, entered_count);
}

template <int Planes>
struct PixelGradient {
  float transmittance, suffix_sum, gradient[Planes];

  // Loads the state at the segment's start without branches,
  // so that the loads of all patches overlap.
  VL_FN void load_checkpoint(const Job& job, const Tile& tile, const Segment& segment, int patch) {
    const int offset = tile.get_offset(job, patch);
    const float* checkpoint = get_checkpoint<Planes>(job, segment.begin, patch);
    const bool has_checkpoint = segment.checkpointed_patches >> patch & 1;
    transmittance = tile.get_initial_transmittance(job, patch), suffix_sum = 0.f;
    if (has_checkpoint) transmittance = checkpoint[Planes * kBlockSize];
    VL_UNROLL for (int c = 0; c < Planes; ++c) {
      gradient[c] = job.d_image[c * job.get_plane_size() + offset];
      const float prefix_sum = has_checkpoint ? checkpoint[c * kBlockSize] : 0.f;
      suffix_sum += gradient[c] * (job.image[c * job.get_plane_size() + offset] - prefix_sum);
    }
  }
};

// One warp holds the whole tile in registers, a pixel of each patch in each lane. A Gaussian's sums
// thus cross lanes once for each tile, however many patches it covers.
template <int Planes>
VL_FN void blend_segment_backward(const Job& job, const Segment& segment, TileEntry* entries) {
  const Tile tile(job, segment.tile);
  PixelGradient<Planes> pixels[kPatchCount];
  VL_UNROLL for (int p = 0; p < kPatchCount; ++p) pixels[p].load_checkpoint(job, tile, segment, p);
  for (int first_entry = 0; first_entry < segment.count; first_entry += kWarpSize) {
    unsigned patches = 0;
    if (first_entry + get_lane_index() < segment.count) {
      TileEntry entry = tile.create_entry(job, segment.begin + first_entry + get_lane_index());
      patches = entry.patches &= segment.active_patches;
      entries[get_lane_index()] = entry;
    }
    __syncwarp();
    for_each_selected_lane<1>(patches, [&](int i) {
      const TileEntry entry = entries[i];
      float sums[kSumCount] = {};
      VL_UNROLL for (int p = 0; p < kPatchCount; ++p) {
        if (!(entry.patches >> p & 1)) continue;
        Tile::blend_entry(entry, p, pixels[p].transmittance)
            .template accumulate_gradients<Planes>(entry.features, pixels[p].gradient,
                                                   pixels[p].suffix_sum, sums);
      }
      atomic_add_warp_sums<kSumCount>(sums, job.sums[entry.gaussian].values);
    });
    __syncwarp();
  }
}

// Runs with any grid size.
// Warps claim segments until none remain; a step that overflowed lists none.
template <int Planes>
VL_FN void blend_segments_backward(const Job& job) {
  __shared__ TileEntry entries[kSmallBlockSize];
  const int listed_count = job.status->segment_count,
            warp_count = gridDim.x * (kSmallBlockSize / kWarpSize);
  for (int segment_index = get_global_thread_index() / kWarpSize; segment_index < listed_count;) {
    const Segment segment = job.segments[segment_index];
    blend_segment_backward<Planes>(job, segment, entries + get_warp_index() * kWarpSize);
    if (get_lane_index() == 0)
      segment_index = warp_count + atomicAdd(&job.status->claimed_segment_count, 1);
    segment_index = __shfl_sync(kAllLanes, segment_index, 0);
  }
}

}  // namespace vl
