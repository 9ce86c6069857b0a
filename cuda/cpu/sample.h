// Copies the pixels that a step samples from its target image.
#pragma once
#include "frame.h"

namespace vl {

// With a compile-time stride, the compiler vectorises the loop.
template <class Stride>
VL_FN void sample_row(const uint8_t* __restrict source, uint8_t* __restrict destination,
                      int pixel_count, Stride stride) {
  for (int x = 0; x < pixel_count; ++x) destination[x] = source[x * stride];
}

inline void sample_target(const Frame& frame, const TargetImages& targets, const Step& step,
                          int plane_index, uint8_t* target) {
  constexpr int kPrefetchRows = 4, kCacheLineBytes = 64;
  const int width = frame.width, height = frame.height;
  uint8_t* destination = target + plane_index * frame.plane_size;
  std::fill_n(destination, frame.plane_size, 0);
  for (int y = 0; y < height; ++y, destination += frame.stride) {
    const uint8_t* prefetch_row =
        targets.get_row(step, plane_index, std::min(y + kPrefetchRows, height - 1));
    for (int x = 0; x < targets.width; x += kCacheLineBytes) __builtin_prefetch(prefetch_row + x);
    const uint8_t* source = targets.get_row(step, plane_index, y);
    switch (step.stride) {
      case 1:
        sample_row(source, destination, width, std::integral_constant<int, 1>());
        break;
      case 2:
        sample_row(source, destination, width, std::integral_constant<int, 2>());
        break;
      default:
        sample_row(source, destination, width, step.stride);
    }
  }
}

}  // namespace vl
