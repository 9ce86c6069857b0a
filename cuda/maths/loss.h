// The photometric loss at a pixel: (1 - s) L1 + s (1 - SSIM), weighted by the target's fourth
// plane.
//
// SSIM takes four blurred maps and gives three, whose blurs form its gradient. Each back end
// implements the blurs; outside the image, every map is zero.
#pragma once
#include "layout.h"

namespace vl {

constexpr int kBlurRadius = 5, kMomentCount = 4, kPartialCount = 3;
constexpr float kSaturationThreshold = 252.5f;  // compression leaves white slightly below 255

// Returns the weight of a Gaussian window with sigma 1.5 at `distance` from its centre.
VL_FN constexpr float get_blur_weight(int distance) {
  return distance == 0   ? 0.26601172f
         : distance == 1 ? 0.21300554f
         : distance == 2 ? 0.10936069f
         : distance == 3 ? 0.03600077f
         : distance == 4 ? 0.00759876f
                         : 0.00102838f;
}

// Returns the blurred value. `get_sample(offset)` reads one row or column.
template <class T, class Sampler>
VL_FN T blur_samples(const Sampler& get_sample) {
  T sum = get_blur_weight(0) * get_sample(0);
  VL_UNROLL for (int d = 1; d <= kBlurRadius; ++d) sum =
      sum + get_blur_weight(d) * (get_sample(-d) + get_sample(d));
  return sum;
}

// One channel of one pixel. Where the weight is zero, the target replaces the rendering.
template <class T>
struct PixelLoss {
  T predicted, target, weight, slope;

  VL_FN PixelLoss(T rendered, float gain, T target_byte, T weight_byte)
      : target(target_byte * (1.f / 255)), weight(weight_byte * (1.f / 255)) {
    // A saturated target pixel is only a lower bound on the scene's brightness.
    const T residual = gain * rendered - target;
    slope = select((target_byte > kSaturationThreshold) & (residual > 0.f), T(0.f), weight);
    predicted = target + slope * residual;
  }

  VL_FN void compute_moments(T* moments) const {
    moments[0] = predicted, moments[1] = target,
    moments[2] = predicted * predicted + target * target, moments[3] = predicted * target;
  }

  // Returns the pixel's loss, and SSIM's derivatives with respect to blurred moments 0, 2 and 3.
  VL_FN T compute_loss(const T* blurred, float ssim_weight, T* partials) const {
    constexpr float c1 = 0.01f * 0.01f, c2 = 0.03f * 0.03f;
    const T mean_predicted = blurred[0], mean_target = blurred[1];
    const T product = mean_predicted * mean_target,
            squares = mean_predicted * mean_predicted + mean_target * mean_target;
    const T a = 2.f * product + c1, b = 2.f * (blurred[3] - product) + c2;
    const T c = squares + c1, d = blurred[2] - squares + c2;
    const T inverse = 1.f / (c * d), ssim = a * b * inverse, scale = weight * inverse;
    partials[0] = 2.f * scale * (mean_target * (b - a) - mean_predicted * ssim * (d - c));
    partials[1] = -scale * ssim * c;
    partials[2] = 2.f * scale * a;
    return weight * ((1.f - ssim_weight) * abs(predicted - target) + ssim_weight * (1.f - ssim));
  }

  // Returns the gradient of the summed loss with respect to gain × rendering.
  VL_FN T compute_gradient(const T* blurred_partials, float ssim_weight) const {
    const T d_ssim =
        blurred_partials[0] + 2.f * predicted * blurred_partials[1] + target * blurred_partials[2];
    const T sign = select(predicted > target, weight, select(predicted < target, -weight, T(0.f)));
    return slope * ((1.f - ssim_weight) * sign - ssim_weight * d_ssim);
  }
};

}  // namespace vl
