// The buffers that the kernels share. videolifter/splatting/gpu/job.py mirrors and allocates them.
#pragma once
#include "scalar.h"

#include "../maths/update.h"

namespace vl {

using UInt64 = unsigned long long;

constexpr int kWarpSize = 32, kBlockSize = 256, kWarpsPerBlock = kBlockSize / kWarpSize;
// For kernels that need many registers, where smaller blocks give higher occupancy.
constexpr int kSmallBlockSize = 128;

// A tile has a pixel for each thread of a block, and a patch of pixels for each warp.
constexpr int kTileSize = 16, kPatchWidth = 8, kPatchHeight = 4, kPatchCount = kWarpsPerBlock;
// The backward pass takes a tile's pairs in segments, to balance the load of dense tiles.
constexpr int kSegmentLength = 64;
// The loss and the view's gradients have several accumulators, to reduce atomic contention.
constexpr int kAccumulatorCount = kWarpSize;

struct alignas(16) Splat {
  Footprint<float> footprint;
  int first_tile, tile_column_count;  // of its bounding box
  float features[4];                  // colour and depth
};

// A Gaussian's depth in the high 32 bits and its index in the low 32.
// Positive floats sort as their bits do.
using Key = UInt64;

// One tile of one Gaussian's box. It becomes a pair if the Gaussian's ellipse intersects the tile.
struct alignas(16) Cell {
  Key key;
  int tile, rank;  // its index among the tile's pairs, or -1
};

// One cache line each, because atomic additions to one line are serialised.
struct Counter {
  int value, padding[31];
};

struct alignas(8) Range {
  int begin, count;
};

using PatchSet = unsigned short;

struct alignas(16) Segment {
  int tile, begin, count;
  PatchSet active_patches, checkpointed_patches;  // a tile's first segment needs no checkpoint
};

struct alignas(64) Sums {
  float values[kSumCount];
};

struct alignas(64) GradientAccumulator {
  ViewGradient gradient;
};

// One atomic addition counts both visible Gaussians and their cells, so the two stay in one order.
constexpr int kVisibleBits = 28;
VL_FN int get_visible_count(UInt64 packed_counts) {
  return packed_counts & ((1 << kVisibleBits) - 1);
}
VL_FN UInt64 get_cell_count(UInt64 packed_counts) { return packed_counts >> kVisibleBits; }

struct Status {
  UInt64 packed_counts, pair_count;
  UInt64 max_cell_count, max_pair_count;  // over the steps so far
  int segment_count, claimed_segment_count;
  int step, is_halted;
  ViewGradient gradient;  // of the latest step
};

// Every kernel's one argument. It is the same for all steps, so one graph replays them all.
struct Job {
  GaussianModel model;
  TargetImages targets;
  int width, height;  // of the rendering
  int cell_capacity, pair_capacity;
  Status* status;
  const Step* steps;
  View* views;
  unsigned char* target;  // the pixels of the target image that this step samples
  Splat* splats;          // by Gaussian
  int *visible_indices, *first_cells;
  Cell* cells;
  Counter* counters;  // by tile; zero between steps
  Range* ranges;      // by tile
  Key* keys;
  float* checkpoints;  // null where no backward pass follows
  Segment* segments;
  float *image, *partials, *d_image;
  Sums* sums;                         // by Gaussian; zero between steps
  GradientAccumulator* accumulators;  // zero between steps
  float* d_parameters;
  const float* conic_gradients;

  VL_FN int get_stride() const { return pad_size(width); }
  VL_FN long long get_plane_size() const { return (long long)get_stride() * pad_size(height); }
  VL_FN int get_tile_column_count() const { return get_stride() / kTileSize; }
  VL_FN int get_tile_count() const {
    return get_tile_column_count() * (pad_size(height) / kTileSize);
  }
  VL_FN const Step& get_step() const { return steps[status->step]; }
  VL_FN View get_view() const { return subsample_view(views[get_step().view], get_step()); }
  VL_FN ViewGradient& get_accumulator() const {
    return accumulators[blockIdx.x % kAccumulatorCount].gradient;
  }

  // A step that overflows changes nothing. The host detects it, grows the buffers and repeats it.
  VL_FN bool has_cell_capacity() const {
    return get_cell_count(status->packed_counts) <= UInt64(cell_capacity);
  }
  VL_FN bool has_capacity() const {
    return has_cell_capacity() && status->pair_count <= UInt64(pair_capacity);
  }
};

static_assert(sizeof(Splat) == 48 && sizeof(Sums) == 64 && sizeof(GradientAccumulator) == 64,
              "see job.py");
static_assert(sizeof(Status) == 88 && sizeof(Job) == sizeof(GaussianModel) + 192, "see job.py");

}  // namespace vl
