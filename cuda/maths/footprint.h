// A Gaussian's projection onto the image, and the pixels that it covers.
#pragma once
#include "layout.h"
#include "vector3.h"

namespace vl {

// log2(alpha) = log2_opacity - u² - v², in the whitened coordinates u = ux dx + uy dy and
// v = vy dy. Unlike a conic, this form never cancels, however long and thin the Gaussian is.
template <class T>
struct Footprint {
  T x, y, ux, uy, vy, log2_opacity;
};

// The ellipse inside which alpha is at least 1/255, without the outer `tail_fraction` of its area.
template <class T>
struct Ellipse {
  T radius2;       // u² + v² on it; negative where the Gaussian is too transparent to render
  T shear, width;  // dx = (u + shear v) width
  T rightmost_v;
  T half_width, half_height;

  Ellipse() = default;
  VL_FN explicit Ellipse(const Footprint<T>& f, float tail_fraction = 0.f) {
    radius2 = (f.log2_opacity - kLog2MinAlpha) * (1.f - tail_fraction);
    const T radius = sqrt(max(radius2, T(0.f))), height = 1.f / f.vy;
    shear = -f.uy * height;
    width = 1.f / f.ux;
    const T shear_norm = sqrt(1.f + shear * shear);
    rightmost_v = shear * radius / shear_norm;
    half_width = radius * shear_norm * width;
    half_height = radius * height;
  }
};

// Computes the exact x range of an ellipse between rows `top` and `bottom`. Returns whether the
// range is non-empty.
template <class T, class S>
VL_FN auto compute_x_span(const Footprint<S>& f, const Ellipse<S>& ellipse, T top, T bottom,
                          T& left, T& right) {
  const T min_v = (top - f.y) * f.vy, max_v = (bottom - f.y) * f.vy;
  const T v_right = clamp(T(ellipse.rightmost_v), min_v, max_v);
  const T v_left = clamp(T(-ellipse.rightmost_v), min_v, max_v);
  const T u2_right = ellipse.radius2 - v_right * v_right;
  const T u2_left = ellipse.radius2 - v_left * v_left;
  right = f.x + (ellipse.shear * v_right + sqrt(max(u2_right, T(0.f)))) * ellipse.width;
  left = f.x + (ellipse.shear * v_left - sqrt(max(u2_left, T(0.f)))) * ellipse.width;
  return u2_right >= 0.f;
}

}  // namespace vl
