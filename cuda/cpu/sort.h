// Sorts one tile's pairs by depth. Tiles are sorted independently, in cache and in parallel.
#pragma once
#include <utility>

#include "frame.h"

namespace vl {

class TileSorter {
 public:
  // Stable, so that Gaussians at one depth keep their order. Returns the pair count.
  size_t sort_pairs(const Frame& frame, int tile_index) {
    size_t pair_count = 0;
    for (const Chunk& chunk : frame.chunks) pair_count += chunk.bins[tile_index].size();
    if (!pair_count) return 0;
    ensure_size(sorted_pairs, pair_count), ensure_size(scratch_pairs, pair_count);
    uint32_t min_depth = ~0u, max_depth = 0;
    Pair* next_pair = sorted_pairs.data();
    for (const Chunk& chunk : frame.chunks) {
      for (const Pair& pair : chunk.bins[tile_index]) {
        min_depth = std::min(min_depth, pair.depth_bits),
        max_depth = std::max(max_depth, pair.depth_bits);
        *next_pair++ = {pair.depth_bits, pair.gaussian, pair.slot + chunk.first_slot};
      }
    }
    // A radix sort on only the bits in which this tile's depths differ.
    const int key_bits = 32 - __builtin_clz((max_depth - min_depth) | 1);
    const int pass_count = (key_bits + kMaxDigitBits - 1) / kMaxDigitBits,
              digit_bits = (key_bits + pass_count - 1) / pass_count;
    const uint32_t digit_count = 1u << digit_bits;
    for (int bit_shift = 0; bit_shift < key_bits; bit_shift += digit_bits) {
      const auto get_digit = [=](const Pair& pair) {
        return (pair.depth_bits - min_depth) >> bit_shift & (digit_count - 1);
      };
      const Pair* source = sorted_pairs.data();
      Pair* destination = scratch_pairs.data();
      uint32_t bucket_starts[1 << kMaxDigitBits];
      std::fill_n(bucket_starts, digit_count, 0);
      for (size_t i = 0; i < pair_count; ++i) ++bucket_starts[get_digit(source[i])];
      for (uint32_t d = 0, start = 0; d < digit_count; ++d)
        start += std::exchange(bucket_starts[d], start);
      for (size_t i = 0; i < pair_count; ++i)
        destination[bucket_starts[get_digit(source[i])]++] = source[i];
      sorted_pairs.swap(scratch_pairs);
    }
    return pair_count;
  }

  const Pair* get_pairs() const { return sorted_pairs.data(); }

 private:
  static constexpr int kMaxDigitBits = 9;
  std::vector<Pair> sorted_pairs, scratch_pairs;
};

}  // namespace vl
