// From a Gaussian's parameters to its footprint, and from the blend's sums back to gradients.
#pragma once
#include "blend.h"
#include "spherical_harmonics.h"

namespace vl {

// u² + v² = kWhitening × the squared Mahalanobis distance.
constexpr float kWhitening = 0.5f * kLog2E;

// The gradient with respect to a small rigid motion of the scene in the camera's frame: p -> p +
// translation + rotation × p.
template <class T>
struct Twist {
  Vec3<T> translation, rotation;
};

template <class T>
struct Projection {
  Vec3<T> point;    // the mean in the camera's frame
  Vec3<T> axes[3];  // the scaled axes in the camera's frame
  T quat_w, inverse_quat_norm;
  Vec3<T> quat_v;
  T inverse_z, ray_x, ray_y, clamped_x, clamped_y;  // clamped to near the image
  Vec3<T> extents_x, extents_y;                     // the three axes' extents in pixels
  T inverse_odds;                                   // 1 / opacity - 1
  Footprint<T> footprint;

  VL_FN Projection(const Column<T>& gaussian, const View& view, int width, int height) {
    const Vec3<T> mean = {gaussian[kMean], gaussian[kMean + 1], gaussian[kMean + 2]};
    point = rotate_vector(view.rotation, mean) + broadcast_vector<T>(view.translation);
    inverse_z = 1.f / max(point.z, T(view.near_plane));
    ray_x = point.x * inverse_z, ray_y = point.y * inverse_z;
    clamped_x = clamp_ray(ray_x, view.fx, view.cx, width),
    clamped_y = clamp_ray(ray_y, view.fy, view.cy, height);

    quat_w = gaussian[kQuat];
    quat_v = {gaussian[kQuat + 1], gaussian[kQuat + 2], gaussian[kQuat + 3]};
    inverse_quat_norm = rsqrt(quat_w * quat_w + dot(quat_v, quat_v) + 1e-30f);
    quat_w = quat_w * inverse_quat_norm, quat_v = quat_v * inverse_quat_norm;
    compute_rotation_columns(quat_w, quat_v, axes);
    VL_UNROLL for (int i = 0; i < 3; ++i) {
      axes[i] = rotate_vector(view.rotation, axes[i]) * exp2(kLog2E * gaussian[kLogScale + i]);
    }
    const Vec3<T> xs = {axes[0].x, axes[1].x, axes[2].x}, ys = {axes[0].y, axes[1].y, axes[2].y};
    extents_x = (xs - get_axis_depths() * clamped_x) * (view.fx * inverse_z);
    extents_y = (ys - get_axis_depths() * clamped_y) * (view.fy * inverse_z);

    // The determinant as a sum of squares, which stays positive for very anisotropic Gaussians.
    const T xx = dot(extents_x, extents_x), yy = dot(extents_y, extents_y) + view.dilation;
    const Vec3<T> area = cross(extents_x, extents_y);
    const T determinant = dot(area, area) + view.dilation * (xx + yy), inverse_yy = 1.f / yy;
    inverse_odds = exp2(-kLog2E * gaussian[kOpacityLogit]);
    footprint.x = view.fx * ray_x + view.cx;
    footprint.y = view.fy * ray_y + view.cy;
    footprint.ux = sqrt(kWhitening * yy / determinant);
    footprint.uy = -footprint.ux * dot(extents_x, extents_y) * inverse_yy;
    footprint.vy = sqrt(kWhitening * inverse_yy);
    footprint.log2_opacity = -log2(1.f + inverse_odds);
  }

  // Returns whether `ellipse` is beyond the near plane and overlaps the image. NaN gives false.
  VL_FN auto is_visible(const Ellipse<T>& ellipse, const View& view, int width, int height) const {
    const T x = footprint.x, y = footprint.y;
    return (point.z > view.near_plane) & (ellipse.radius2 > 0.f) & (ellipse.half_width < 1e9f) &
           (x + ellipse.half_width > 0.5f) & (x - ellipse.half_width < width - 0.5f) &
           (y + ellipse.half_height > 0.5f) & (y - ellipse.half_height < height - 0.5f);
  }

  template <int Degree>
  VL_FN ShColour<T, Degree> evaluate_sh(const Column<T>& gaussian, const View& view) const {
    return ShColour<T, Degree>(gaussian, rotate_vector_inverse(view.rotation, point));
  }

  VL_FN T compute_extent() const {
    return sqrt(dot(axes[0], axes[0]) + dot(axes[1], axes[1]) + dot(axes[2], axes[2]));
  }

  // Passes each parameter's gradient to `sink(row, gradient)`, which may then change that row.
  template <int Degree, class Sink>
  VL_FN Twist<T> backpropagate_gradients(const Column<T>& gaussian, const View& view, const T* sums,
                                         T d_depth, Sink& sink) const {
    const Footprint<T>& f = footprint;
    sink(kOpacityLogit, sums[kSumG] * inverse_odds / (1.f + inverse_odds));

    const T unwhiten = 1.f / (kWhitening * kWhitening);
    const Vec3<T> us = (extents_x * f.ux + extents_y * f.uy) * unwhiten,
                  vs = extents_y * (f.vy * unwhiten);
    const Vec3<T> d_us = us * sums[kSumGUU] + vs * sums[kSumGUV];
    const Vec3<T> d_vs = us * sums[kSumGUV] + vs * sums[kSumGVV];
    const Vec3<T> d_extents_x = d_us * f.ux, d_extents_y = d_us * f.uy + d_vs * f.vy;
    const Vec3<T> d_xs = d_extents_x * (view.fx * inverse_z),
                  d_ys = d_extents_y * (view.fy * inverse_z);
    const Vec3<T> d_zs = d_xs * -clamped_x - d_ys * clamped_y;
    const Vec3<T> d_axes[3] = {
        {d_xs.x, d_ys.x, d_zs.x}, {d_xs.y, d_ys.y, d_zs.y}, {d_xs.z, d_ys.z, d_zs.z}};

    Vec3<T> torque = {0.f, 0.f, 0.f};
    VL_UNROLL for (int i = 0; i < 3; ++i) {
      sink(kLogScale + i, dot(axes[i], d_axes[i]));
      torque = torque + cross(axes[i], d_axes[i]);
    }
    // A torque t about the world's axes is the gradient 2 (0, t) q for the unit quaternion q.
    const Vec3<T> t = rotate_vector_inverse(view.rotation, torque) * (2.f * inverse_quat_norm);
    const Vec3<T> d_quat_v = t * quat_w + cross(t, quat_v);
    sink(kQuat, -dot(t, quat_v));
    sink(kQuat + 1, d_quat_v.x), sink(kQuat + 2, d_quat_v.y), sink(kQuat + 3, d_quat_v.z);

    const T d_x = f.ux * sums[kSumGU] * (1.f / kWhitening);
    const T d_y = (f.uy * sums[kSumGU] + f.vy * sums[kSumGV]) * (1.f / kWhitening);
    const T d_ray_x =
        view.fx * d_x - select(ray_x == clamped_x, dot(d_xs, get_axis_depths()), T(0.f));
    const T d_ray_y =
        view.fy * d_y - select(ray_y == clamped_y, dot(d_ys, get_axis_depths()), T(0.f));
    const T d_log_inverse_z = d_ray_x * ray_x + d_ray_y * ray_y + dot(d_extents_x, extents_x) +
                              dot(d_extents_y, extents_y);
    const Vec3<T> d_point = {d_ray_x * inverse_z, d_ray_y * inverse_z,
                             d_depth - d_log_inverse_z * inverse_z};
    const Vec3<T> d_offset = evaluate_sh<Degree>(gaussian, view)
                                 .backpropagate_gradients(gaussian, sums + kSumColour, sink);
    const Vec3<T> d_mean = rotate_vector_inverse(view.rotation, d_point) + d_offset;
    sink(kMean, d_mean.x), sink(kMean + 1, d_mean.y), sink(kMean + 2, d_mean.z);
    return {rotate_vector(view.rotation, d_mean), cross(point, d_point) + torque};
  }

 private:
  VL_FN Vec3<T> get_axis_depths() const { return {axes[0].z, axes[1].z, axes[2].z}; }

  VL_FN static T clamp_ray(T ray, float focal, float centre, int size) {
    const float margin = kJacobianMargin * size;
    return clamp(ray, T((-centre - margin) / focal), T((size - centre + margin) / focal));
  }
};

}  // namespace vl
