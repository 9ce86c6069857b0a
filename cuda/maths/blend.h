// Alpha blending at a pixel. Both passes run front to back, so neither divides transmittance out.
#pragma once
#include "footprint.h"

namespace vl {

// Indices of the backward pass's sums over a Gaussian's pixels. With g the gradient of ln(alpha),
// the first six are the moments of g in whitened coordinates.
constexpr int kSumG = 0, kSumGU = 1, kSumGV = 2, kSumGUU = 3, kSumGUV = 4, kSumGVV = 5;
constexpr int kSumColour = 6;
// Training has no depth gradient, and sums |g| instead.
constexpr int kSumDepth = 9, kSumAbsG = 9;
constexpr int kSumWeight = 10, kSumCount = 12;  // padded to a multiple of four for SIMD reduction

// A footprint in coordinates relative to a tile's origin, for evaluation at its pixels.
template <class T>
struct TileSplat {
  T ux, uy, u0, vy, v0, log2_opacity;

  TileSplat() = default;
  VL_FN TileSplat(const Footprint<float>& f, float origin_x, float origin_y)
      : ux(f.ux),
        uy(f.uy),
        u0(f.ux * (origin_x - f.x) + f.uy * (origin_y - f.y)),
        vy(f.vy),
        v0(f.vy * (origin_y - f.y)),
        log2_opacity(f.log2_opacity) {}
};

// The alpha of one Gaussian at one pixel, independent of occlusion.
template <class T>
struct AlphaSample {
  T u, v, alpha, odds;

  AlphaSample() = default;
  VL_FN AlphaSample(const TileSplat<T>& tile_splat, T x, T y) {
    u = tile_splat.ux * x + (tile_splat.uy * y + tile_splat.u0);
    v = tile_splat.vy * y + tile_splat.v0;
    const T power = tile_splat.log2_opacity - v * v - u * u;
    alpha = select(power >= kLog2MinAlpha, min(approx_exp2(power), T(kMaxAlpha)), T(0.f));
    odds = alpha * approx_reciprocal(1.f - alpha);
  }
};

// An alpha sample composited behind the earlier ones. A saturated pixel has zero transmittance.
template <class T>
struct BlendLayer : AlphaSample<T> {
  using AlphaSample<T>::u, AlphaSample<T>::v, AlphaSample<T>::alpha, AlphaSample<T>::odds;
  decltype(T() > T()) is_active;
  T weight;

  VL_FN BlendLayer(const AlphaSample<T>& sample, T& transmittance) : AlphaSample<T>(sample) {
    const T next_transmittance = transmittance - alpha * transmittance;
    is_active = next_transmittance > kMinTransmittance;
    weight = select(is_active, alpha * transmittance, T(0.f));
    transmittance = select(is_active, next_transmittance, T(0.f));
  }

  VL_FN BlendLayer(const TileSplat<T>& tile_splat, T x, T y, T& transmittance)
      : BlendLayer(AlphaSample<T>(tile_splat, x, y), transmittance) {}

  // Adds the weighted `features`, colour and depth, to `pixel`.
  template <int Planes>
  VL_FN void accumulate_planes(const T* features, T* pixel) const {
    VL_UNROLL for (int c = 0; c < Planes; ++c) {
      pixel[c] = pixel[c] + (c < 4 ? weight * features[c] : weight);
    }
  }

  // Adds this layer's gradient terms to `sums`.
  // `suffix_sum` starts as d_pixel · pixel, and each layer subtracts its contribution.
  template <int Planes>
  VL_FN void accumulate_gradients(const T* features, const T* d_pixel, T& suffix_sum,
                                  T* sums) const {
    T d_weight = d_pixel[0] * features[0] + d_pixel[1] * features[1] + d_pixel[2] * features[2];
    if constexpr (Planes == kAllPlanes) d_weight = d_weight + d_pixel[3] * features[3] + d_pixel[4];
    const T contribution = weight * d_weight;
    suffix_sum = suffix_sum - contribution;
    const T g = select(is_active & (alpha < kMaxAlpha), contribution - suffix_sum * odds, T(0.f));
    const T gu = g * u, gv = g * v;
    sums[kSumG] = sums[kSumG] + g;
    sums[kSumGU] = sums[kSumGU] + gu;
    sums[kSumGV] = sums[kSumGV] + gv;
    sums[kSumGUU] = sums[kSumGUU] + gu * u;
    sums[kSumGUV] = sums[kSumGUV] + gu * v;
    sums[kSumGVV] = sums[kSumGVV] + gv * v;
    VL_UNROLL for (int c = 0; c < (Planes == kAllPlanes ? 4 : 3); ++c) {
      sums[kSumColour + c] = sums[kSumColour + c] + weight * d_pixel[c];
    }
    if constexpr (Planes == kColourPlanes) sums[kSumAbsG] = sums[kSumAbsG] + abs(g);
    sums[kSumWeight] = sums[kSumWeight] + weight;
  }
};

}  // namespace vl
