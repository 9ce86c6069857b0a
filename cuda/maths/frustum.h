// A conservative visibility test, which is much cheaper than a projection.
#pragma once
#include "layout.h"
#include "vector3.h"

namespace vl {

struct Frustum {
  float centre[2], half_size[2];  // of the image and the dilation's margin, at depth 1
  float max_stretch[2];           // of a unit length by the projection's Jacobian, at depth 1

  VL_FN Frustum(const View& view, int width, int height) {
    const float sizes[2] = {float(width), float(height)}, focals[2] = {view.fx, view.fy},
                principal_point[2] = {view.cx, view.cy};
    VL_UNROLL for (int i = 0; i < 2; ++i) {
      centre[i] = (0.5f * sizes[i] - principal_point[i]) / focals[i];
      half_size[i] = (0.5f * sizes[i] + kMaxRadius * sqrt(view.dilation)) / focals[i];
      const float max_ray = (centre[i] < 0.f ? -centre[i] : centre[i]) +
                            (0.5f + kJacobianMargin) * sizes[i] / focals[i];
      max_stretch[i] = sqrt(1.f + max_ray * max_ray);
    }
  }

  // Returns true for every Gaussian for which `Projection::is_visible` does.
  template <class T>
  VL_FN auto may_contain(const Column<T>& gaussian, const View& view) const {
    const Vec3<T> mean = {gaussian[kMean], gaussian[kMean + 1], gaussian[kMean + 2]};
    const Vec3<T> point =
        rotate_vector(view.rotation, mean) + broadcast_vector<T>(view.translation);
    const T log_scale =
        max(gaussian[kLogScale], max(gaussian[kLogScale + 1], gaussian[kLogScale + 2]));
    const T radius = kMaxRadius * exp2(kLog2E * log_scale);
    const auto is_in_range = [&](T coordinate, int i) {
      return abs(coordinate - centre[i] * point.z) <
             half_size[i] * point.z + max_stretch[i] * radius;
    };
    return (point.z > 0.f) & is_in_range(point.x, 0) & is_in_range(point.y, 1);
  }

 private:
  static constexpr float kMaxRadius = 3.34f;  // the standard deviations at which alpha is 1/255
};

}  // namespace vl
