// Converts gsplat's blending gradients, which are with respect to centre, conic and opacity.
#pragma once
#include "warp_ops.h"

namespace vl {

// One row of `Job::conic_gradients`. Alpha is opacity × exp(-(xx dx² + yy dy²) / 2 - xy dx dy).
struct ConicGradient {
  float x, y, xx, xy, yy, log_opacity, colour[3], weight;
  float abs_x, abs_y;  // sums of the absolute per-pixel gradients of x and y
};

// Converts `job.conic_gradients` to `job.sums`, with one thread per Gaussian.
VL_FN void convert_conic_gradients(const Job& job) {
  const int gaussian_index = get_global_thread_index();
  if (gaussian_index >= job.model.count) return;
  const ConicGradient gradient = ((const ConicGradient*)job.conic_gradients)[gaussian_index];
  if (!(gradient.weight > 0.f)) return;
  const Column<float> gaussian(job.model.parameters, get_row_count(job.model.degree),
                               gaussian_index);
  const auto f = Projection<float>(gaussian, job.get_view(), job.width, job.height).footprint;
  const float g_xx = -2.f * gradient.xx, g_xy = -gradient.xy, g_yy = -2.f * gradient.yy;
  const float g_ux = f.ux * g_xx + f.uy * g_xy, g_uy = f.ux * g_xy + f.uy * g_yy;

  float* const sums = job.sums[gaussian_index].values;
  sums[kSumG] = gradient.log_opacity;
  sums[kSumGU] = kWhitening * gradient.x / f.ux;
  sums[kSumGV] = (kWhitening * gradient.y - f.uy * sums[kSumGU]) / f.vy;
  sums[kSumGUU] = f.ux * g_ux + f.uy * g_uy;
  sums[kSumGUV] = f.vy * g_uy;
  sums[kSumGVV] = f.vy * f.vy * g_yy;
  VL_UNROLL for (int c = 0; c < 3; ++c) sums[kSumColour + c] = gradient.colour[c];
  // An estimate: the mean distance from the centre along one axis is 0.8 standard deviations.
  const float conic_xx = f.ux * f.ux / kWhitening,
              conic_yy = (f.uy * f.uy + f.vy * f.vy) / kWhitening;
  sums[kSumAbsG] = (gradient.abs_x * rsqrt(conic_xx) + gradient.abs_y * rsqrt(conic_yy)) / 1.6f;
  sums[kSumWeight] = gradient.weight;
}

}  // namespace vl
