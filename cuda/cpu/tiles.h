// Blending one tile, forward and backward. Each Gaussian visits only the blocks that it covers.
#pragma once
#include "frame.h"

namespace vl {

// The image coordinates of a tile's vectors. A block's vectors are consecutive.
struct Tile {
  static constexpr int kVectors = kBlockCount * kBlockVectors, kRowsPerVector = kLaneCount / kBlock;
  int left, top, stride;
  Vec block_x[kBlocksPerRow],
      block_y[kBlocksPerRow][kBlockVectors];  // pixel centres, from the corner

  Tile(const Frame& frame, int tile)
      : left(tile % frame.tile_column_count * kTileSize),
        top(tile / frame.tile_column_count * kTileSize),
        stride(frame.stride) {
    const Vec row = to_float(truncate(get_lane_indices() * (1.f / kBlock))),
              column = get_lane_indices() - row * kBlock;
    for (int i = 0; i < kBlocksPerRow; ++i) {
      block_x[i] = column + (i * kBlock + 0.5f);
      for (int vector_index = 0; vector_index < kBlockVectors; ++vector_index) {
        block_y[i][vector_index] = row + (i * kBlock + vector_index * kRowsPerVector + 0.5f);
      }
    }
  }

  VL_FN Vec get_x(size_t block) const { return block_x[block % kBlocksPerRow]; }
  VL_FN Vec get_y(size_t block, int vector_index) const {
    return block_y[block / kBlocksPerRow][vector_index];
  }

  // Returns 1 inside the image and 0 in its padding, which is thereby saturated from the start.
  VL_FN Vec get_initial_transmittance(const Frame& frame, int vector) const {
    const int block = vector / kBlockVectors;
    const Vec x = get_x(block), y = get_y(block, vector % kBlockVectors);
    return select((x < float(frame.width - left)) & (y < float(frame.height - top)), 1.f, 0.f);
  }

  // `get_vector(v)` returns a reference to the tile's storage for vector v of the plane.
  template <class Vector>
  VL_FN void read_plane(const float* plane, const Vector& get_vector) const {
    for_each_quad([&](size_t offset, int v, int lane) {
      std::memcpy((float*)&get_vector(v) + lane, plane + offset, sizeof(Quad));
    });
  }

  template <class Vector>
  VL_FN void write_plane(float* plane, const Vector& get_vector) const {
    for_each_quad([&](size_t offset, int v, int lane) {
      std::memcpy(plane + offset, (const float*)&get_vector(v) + lane, sizeof(Quad));
    });
  }

  // A tile's rows are too far apart for the hardware prefetcher.
  VL_FN void prefetch_row(const float* plane, int y) const {
    const float* row = plane + size_t(top + y) * stride + left;
    __builtin_prefetch(row, 0, 2), __builtin_prefetch(row + kTileSize / 2, 0, 2);
  }

  // Returns the blocks that have a row of pixel centres inside the splat's ellipse.
  VL_FN uint64_t find_covered_blocks(const Splat& splat) const {
    uint64_t blocks = 0;
    VL_UNROLL for (int first_block_row = 0; first_block_row < kBlocksPerRow;
                   first_block_row += kLaneCount) {
      const Vec top_row_y = get_lane_indices() * kBlock + (top + first_block_row * kBlock + 0.5f);
      Vec span_begin, span_end;
      const Mask intersects = compute_x_span(splat.footprint, splat.ellipse, top_row_y,
                                             top_row_y + (kBlock - 1.f), span_begin, span_end);
      const auto compute_block_bit = [&](Vec position) {
        return (Ints{} + 1) << truncate(
                   clamp<Vec>(position * (1.f / kBlock), 0.f, float(kBlocksPerRow)));
      };
      const Ints begin = compute_block_bit(span_begin - (left - 0.5f));
      const Ints end =
          compute_block_bit(select(intersects, span_end - (left + 0.5f - kBlock), 0.f));
      blocks |= pack_low_bytes((end - 1) & -begin) << (first_block_row * kBlocksPerRow);
    }
    return blocks;
  }

 private:
  template <class Callback>
  VL_FN void for_each_quad(const Callback& callback) const {
    for (unsigned y = 0; y < kTileSize; ++y) {
      const size_t row = size_t(top + y) * stride + left;
      const int first_vector =
          y / kBlock * kBlocksPerRow * kBlockVectors + y % kBlock / kRowsPerVector;
      VL_UNROLL for (int i = 0; i < kBlocksPerRow; ++i) {
        callback(row + i * kBlock, first_vector + i * kBlockVectors, y % kRowsPerVector * kBlock);
      }
    }
  }
};

// Calls callback(block, vector_index) for each vector of `blocks`.
template <class Callback>
VL_FN void for_each_vector(uint64_t blocks, const Callback& callback) {
  for_each_bit(blocks, [&](size_t block) {
    VL_UNROLL for (int vector_index = 0; vector_index < kBlockVectors; ++vector_index)
        callback(block, vector_index);
  });
}

// Calls callback(vector, sample) over a non-empty set of blocks.
template <bool IsBackward, class Callback>
VL_FN void for_each_sample(const Tile& tile, const Splat& splat, uint64_t blocks,
                           const Callback& callback) {
  const TileSplat<Vec> tile_splat(splat.footprint, tile.left, tile.top);
  const auto compute_sample = [&](size_t block, int vector_index = 0) {
    return AlphaSample<Vec>(tile_splat, tile.get_x(block), tile.get_y(block, vector_index));
  };
  if constexpr (kBlockVectors > 1 && IsBackward) {
    // Two loops, because 16 registers cannot hold both the footprint and the gradient sums.
    AlphaSample<Vec> samples[Tile::kVectors], *sample = samples;
    for_each_vector(blocks, [&](size_t block, int i) { *sample++ = compute_sample(block, i); });
    sample = samples;
    for_each_vector(blocks,
                    [&](size_t block, int i) { callback(block * kBlockVectors + i, *sample++); });
  } else if constexpr (kBlockVectors > 1) {
    for_each_vector(blocks, [&](size_t block, int i) {
      callback(block * kBlockVectors + i, compute_sample(block, i));
    });
  } else {
    // Each sample is computed one block early: its long dependency chain would stall the core.
    unsigned v = __builtin_ctzll(blocks);
    AlphaSample<Vec> sample = compute_sample(v);
    for_each_bit(blocks & (blocks - 1), [&](unsigned next_v) {
      const AlphaSample<Vec> next_sample = compute_sample(next_v);
      callback(v, sample);
      v = next_v, sample = next_sample;
    });
    callback(v, sample);
  }
}

template <int Planes>
__attribute__((flatten)) void blend_tile(Frame& frame, int tile_index, const Pair* pairs,
                                         size_t pair_count, const Step& step, float* image) {
  // A batch's blocks are found before it is blended, so that no branch waits for a square root.
  constexpr size_t kBatchSize = 32;
  const Tile tile(frame, tile_index);
  const Splat* splats = frame.splats.data();
  struct Pixels {
    Vec transmittance, planes[Planes];
  } pixels[Tile::kVectors];
  for (int v = 0; v < Tile::kVectors; ++v)
    pixels[v] = {tile.get_initial_transmittance(frame, v), {}};

  std::vector<TileEntry>& entries = frame.entries[tile_index];
  entries.clear();
  uint64_t active_blocks = ~0ull;
  for (size_t begin = 0; begin < pair_count && active_blocks; begin += kBatchSize) {
    TileEntry batch[kBatchSize];
    size_t entry_count = 0;
    for (size_t i = begin; i < std::min(begin + kBatchSize, pair_count); ++i) {
      __builtin_prefetch(splats + pairs[std::min(i + kBatchSize, pair_count - 1)].gaussian);
      batch[entry_count] = {tile.find_covered_blocks(splats[pairs[i].gaussian]) & active_blocks,
                            pairs[i].gaussian, pairs[i].slot};
      entry_count += batch[entry_count].blocks != 0;
    }
    uint64_t updated_blocks = 0;
    for (size_t i = 0; i < entry_count; ++i) {
      const Splat& splat = splats[batch[i].gaussian];
      const Vec features[4] = {splat.features[0], splat.features[1], splat.features[2],
                               splat.features[3]};
      for_each_sample<false>(tile, splat, batch[i].blocks,
                             [&](size_t v, const AlphaSample<Vec>& sample) {
                               BlendLayer<Vec>(sample, pixels[v].transmittance)
                                   .accumulate_planes<Planes>(features, pixels[v].planes);
                             });
      updated_blocks |= batch[i].blocks;
    }
    entries.insert(entries.end(), batch, batch + entry_count);
    for_each_bit(updated_blocks, [&](size_t block) {
      const Pixels* block_pixels = pixels + block * kBlockVectors;
      Vec transmittance = block_pixels[0].transmittance;
      VL_UNROLL for (int i = 1; i < kBlockVectors; ++i) transmittance =
          max(transmittance, block_pixels[i].transmittance);
      const bool is_saturated = !to_bitmask(transmittance > step.saturation_transmittance);
      active_blocks &= ~(uint64_t(is_saturated) << block);
    });
  }
  // What a saturated block omits is assumed to have the block's colour. The background there would
  // be an error that makes the front layers grow without limit.
  for (int v = 0; v < Tile::kVectors; ++v) {
    const bool is_active = active_blocks >> (v / kBlockVectors) & 1;
    const Vec transmittance = pixels[v].transmittance;
    const Vec scale = is_active ? Vec(1.f) : 1.f / (1.f - transmittance);
    const Vec background = is_active ? step.background_colour * transmittance : Vec(0.f);
    for (Vec& plane : pixels[v].planes) plane = plane * scale + background;
  }
  for (int c = 0; c < Planes; ++c) {
    tile.write_plane(image + c * frame.plane_size,
                     [&](int v) -> Vec& { return pixels[v].planes[c]; });
  }
}

template <int Planes>
__attribute__((flatten)) void blend_tile_backward(Frame& frame, int tile_index, const float* image,
                                                  const float* d_image) {
  constexpr size_t kPrefetchDistance = 6;
  const std::vector<TileEntry>& entries = frame.entries[tile_index];
  if (entries.empty()) return;
  const Tile tile(frame, tile_index);
  struct Pixels {
    Vec transmittance, suffix_sum, gradient[Planes];
  } pixels[Tile::kVectors];
  for (int y = 0; y < kTileSize; ++y) {
    for (int c = 0; c < Planes; ++c) {
      tile.prefetch_row(d_image + c * frame.plane_size, y);
      tile.prefetch_row(image + c * frame.plane_size, y);
    }
  }
  for (int v = 0; v < Tile::kVectors; ++v) pixels[v].suffix_sum = 0.f;
  for (int c = 0; c < Planes; ++c) {
    tile.read_plane(d_image + c * frame.plane_size,
                    [&](int v) -> Vec& { return pixels[v].gradient[c]; });
    Vec rendered[Tile::kVectors];
    tile.read_plane(image + c * frame.plane_size, [&](int v) -> Vec& { return rendered[v]; });
    for (int v = 0; v < Tile::kVectors; ++v)
      pixels[v].suffix_sum = pixels[v].suffix_sum + rendered[v] * pixels[v].gradient[c];
  }
  for (int v = 0; v < Tile::kVectors; ++v)
    pixels[v].transmittance = tile.get_initial_transmittance(frame, v);

  const Splat* splats = frame.splats.data();
  Sums* slots = frame.sums.data();
  uint8_t* is_written = frame.is_written.data();
  const TileEntry* last_entry = &entries.back();
  for (const TileEntry* entry = entries.data(); entry <= last_entry; ++entry) {
    const TileEntry* prefetch_entry =
        entry + std::min<size_t>(kPrefetchDistance, last_entry - entry);
    __builtin_prefetch(splats + prefetch_entry->gaussian),
        __builtin_prefetch(slots + prefetch_entry->slot, 1);
    const Splat& splat = splats[entry->gaussian];
    const Vec features[4] = {splat.features[0], splat.features[1], splat.features[2],
                             splat.features[3]};
    Vec sums[kSumCount];
    VL_UNROLL for (Vec& value : sums) value = 0.f;
    for_each_sample<true>(tile, splat, entry->blocks,
                          [&](size_t v, const AlphaSample<Vec>& sample) {
                            BlendLayer<Vec>(sample, pixels[v].transmittance)
                                .accumulate_gradients<Planes>(features, pixels[v].gradient,
                                                              pixels[v].suffix_sum, sums);
                          });
    VL_UNROLL for (int q = 0; q < kSumCount / 4; ++q) slots[entry->slot].quads[q] =
        sum_four_vectors(sums + 4 * q);
    is_written[entry->slot] = 1;
  }
}

}  // namespace vl
