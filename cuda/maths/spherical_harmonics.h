// View-dependent colour from real spherical harmonics, with the signs that 3DGS files use.
#pragma once
#include "layout.h"
#include "vector3.h"

namespace vl {

constexpr float kY0 = 0.28209479f, kY1 = 0.48860251f;
constexpr float kY2a = 1.09254843f, kY2b = 0.31539157f, kY2c = 0.54627422f;
constexpr float kY3a = 0.59004359f, kY3b = 2.89061144f, kY3c = 0.45704580f, kY3d = 0.37317633f,
                kY3e = 1.44530572f;

template <class T, int Degree>
struct ShColour {
  static constexpr int kCount = get_sh_count(Degree);
  Vec3<T> direction;
  T inverse_distance, basis[kCount];
  T colour[3];  // before the clamp at zero

  // `offset` is the vector from the camera centre to the Gaussian, in world coordinates.
  VL_FN ShColour(const Column<T>& gaussian, const Vec3<T>& offset) {
    inverse_distance = rsqrt(dot(offset, offset));
    direction = offset * inverse_distance;
    const T x = direction.x, y = direction.y, z = direction.z, xx = x * x, yy = y * y, zz = z * z;
    basis[0] = kY0;
    if constexpr (Degree >= 1) basis[1] = -kY1 * y, basis[2] = kY1 * z, basis[3] = -kY1 * x;
    if constexpr (Degree >= 2) {
      basis[4] = kY2a * x * y;
      basis[5] = -kY2a * y * z;
      basis[6] = kY2b * (3.f * zz - 1.f);
      basis[7] = -kY2a * x * z;
      basis[8] = kY2c * (xx - yy);
    }
    if constexpr (Degree >= 3) {
      basis[9] = -kY3a * y * (3.f * xx - yy);
      basis[10] = kY3b * x * y * z;
      basis[11] = -kY3c * y * (5.f * zz - 1.f);
      basis[12] = kY3d * z * (5.f * zz - 3.f);
      basis[13] = -kY3c * x * (5.f * zz - 1.f);
      basis[14] = kY3e * z * (xx - yy);
      basis[15] = -kY3a * x * (xx - 3.f * yy);
    }
    VL_UNROLL for (int c = 0; c < 3; ++c) {
      colour[c] = 0.5f;
      VL_UNROLL for (int k = 0; k < kCount; ++k) {
        colour[c] = colour[c] + basis[k] * gaussian[kShCoeffs + 3 * k + c];
      }
    }
  }

  // Passes each coefficient's gradient to `sink(row, gradient)`, and returns the offset's.
  template <class Sink>
  VL_FN Vec3<T> backpropagate_gradients(const Column<T>& gaussian, const T* d_clamped,
                                        Sink& sink) const {
    T d_colour[3], g[kCount];
    VL_UNROLL for (int c = 0; c < 3; ++c) d_colour[c] =
        select(colour[c] > 0.f, d_clamped[c], T(0.f));
    VL_UNROLL for (int k = 0; k < kCount; ++k) {
      g[k] = 0.f;
      VL_UNROLL for (int c = 0; c < 3; ++c) {
        g[k] = g[k] + d_colour[c] * gaussian[kShCoeffs + 3 * k + c];
        sink(kShCoeffs + 3 * k + c, d_colour[c] * basis[k]);
      }
    }
    const T x = direction.x, y = direction.y, z = direction.z;
    Vec3<T> d = {0.f, 0.f, 0.f};
    if constexpr (Degree >= 1) d = {-kY1 * g[3], -kY1 * g[1], kY1 * g[2]};
    if constexpr (Degree >= 2) {
      d.x = d.x + kY2a * (y * g[4] - z * g[7]) + 2.f * kY2c * x * g[8];
      d.y = d.y + kY2a * (x * g[4] - z * g[5]) - 2.f * kY2c * y * g[8];
      d.z = d.z - kY2a * (y * g[5] + x * g[7]) + 6.f * kY2b * z * g[6];
    }
    if constexpr (Degree >= 3) {
      const T xy = x * y, xz = x * z, yz = y * z, xx_minus_yy = x * x - y * y,
              polar = 5.f * z * z - 1.f;
      d.x = d.x - kY3a * (6.f * xy * g[9] + 3.f * xx_minus_yy * g[15]) + kY3b * yz * g[10] -
            kY3c * polar * g[13] + 2.f * kY3e * xz * g[14];
      d.y = d.y + kY3a * (6.f * xy * g[15] - 3.f * xx_minus_yy * g[9]) + kY3b * xz * g[10] -
            kY3c * polar * g[11] - 2.f * kY3e * yz * g[14];
      d.z = d.z + kY3b * xy * g[10] - 10.f * kY3c * (yz * g[11] + xz * g[13]) +
            3.f * kY3d * polar * g[12] + kY3e * xx_minus_yy * g[14];
    }
    return (d - direction * dot(direction, d)) * inverse_distance;
  }
};

}  // namespace vl
