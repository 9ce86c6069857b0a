// The buffers that the stages of one render share.
#pragma once
#include <algorithm>
#include <vector>

#include "simd.h"

#include "../maths/frustum.h"
#include "../maths/update.h"

namespace vl {

// A tile stays in the L1 cache. It has 8×8 blocks of 4×4 pixels, so a set of blocks is 64 bits.
constexpr int kTileSize = kImagePadding, kBlock = 4, kBlocksPerRow = kTileSize / kBlock;
constexpr int kBlockCount = kBlocksPerRow * kBlocksPerRow,
              kBlockVectors = kBlock * kBlock / kLaneCount;

struct alignas(64) Splat {
  Footprint<float> footprint;
  Ellipse<float> ellipse;
  float features[4];  // colour and depth
};

// A Gaussian and a tile that its bounding box touches.
struct Pair {
  uint32_t depth_bits;  // positive floats sort as their bits do
  uint32_t gaussian;
  uint32_t slot;  // where the backward pass stores its sums; a Gaussian's slots are consecutive
};

// A pair that the forward pass blended, with the bitmask of the blocks that it covers.
struct TileEntry {
  uint64_t blocks;
  uint32_t gaussian, slot;
};

struct alignas(64) Sums {
  Quad quads[kSumCount / 4];
};

// Chunks and bands depend on the thread count, and float addition is not associative. So the pose
// gradient is summed in fixed batches of Gaussians, and the loss and the gain gradient in rows.
constexpr int kPoseBatch = 16 * kGroupSize;

struct RowSums {
  float loss, d_gain;
};

// The batches of Gaussians that one task projects. Results do not depend on which thread runs it.
struct alignas(64) Chunk {
  int begin, end;
  uint32_t first_slot, slot_count;      // slots count from zero within a chunk until all are known
  std::vector<std::vector<Pair>> bins;  // by tile
  std::vector<int> visible_vectors;     // the first Gaussian of each vector that has a visible lane
};

struct Frame {
  int width, height, stride, tile_column_count, tile_count;
  size_t plane_size;
  std::vector<Splat> splats;
  std::vector<uint32_t> slot_ends;  // for each Gaussian in a visible vector
  std::vector<Chunk> chunks;
  std::vector<std::vector<TileEntry>> entries;  // by tile, front to back
  std::vector<Sums> sums;
  std::vector<uint8_t> is_written;    // occluded pairs never write their slot
  std::vector<Twist<float>> d_poses;  // by batch
  std::vector<RowSums> row_sums;      // by channel, then by row

  void resize_buffers(int new_width, int new_height) {
    width = new_width, height = new_height, stride = pad_size(width);
    plane_size = size_t(stride) * pad_size(height);
    tile_column_count = stride / kTileSize,
    tile_count = tile_column_count * pad_size(height) / kTileSize;
    entries.resize(tile_count), row_sums.resize(kColourPlanes * height);
  }
};

template <class Item>
void ensure_size(std::vector<Item>& items, size_t min_count) {
  if (items.size() < min_count) items.resize(min_count + min_count / 8);
}

template <class Callback>
VL_FN void for_each_bit(uint64_t bitmask, const Callback& callback) {
  for (; bitmask; bitmask &= bitmask - 1) callback(__builtin_ctzll(bitmask));
}

}  // namespace vl
