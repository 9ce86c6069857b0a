// The parameter update of a training step: Adam on the visible Gaussians and on the view.
#pragma once
#include "projection.h"

namespace vl {

// Short averages: a Gaussian gets a few hundred updates between two splits.
constexpr float kBeta1 = 0.7f, kBeta2 = 0.98f, kEpsilonSquared = 1e-30f;

// Each Gaussian counts its own steps, since it is only updated when it is visible.
template <class T>
struct Adam {
  T correction1, correction2, bias_correction;  // a correction is 1 - beta^steps

  VL_FN Adam(T previous1, T previous2)
      : correction1(kBeta1 * previous1 + (1.f - kBeta1)),
        correction2(kBeta2 * previous2 + (1.f - kBeta2)),
        bias_correction(sqrt(correction2) / correction1) {}

  // Updates the moments and returns the amount to subtract at a learning rate of one.
  VL_FN T compute_update(T gradient, T& first_moment, T& second_moment) const {
    first_moment = kBeta1 * first_moment + (1.f - kBeta1) * gradient;
    second_moment = kBeta2 * second_moment + (1.f - kBeta2) * gradient * gradient;
    return bias_correction * first_moment * approx_rsqrt(second_moment + kEpsilonSquared);
  }

  // Returns the reciprocal of the gradient's root mean square.
  VL_FN T compute_inverse_rms(T second_moment) const {
    return bias_correction * correction1 * approx_rsqrt(second_moment + kEpsilonSquared);
  }
};

// The tables that training changes.
struct GaussianModel {
  float *parameters, *moments, *stats;
  int count, degree;
};

// Discards gradients, for steps that update only the view.
struct NullSink {
  template <class T>
  VL_FN void operator()(int, T) const {}
};

template <class T>
VL_FN Twist<T> mask_twist(decltype(T() > T()) is_visible, const Twist<T>& twist) {
  const auto mask_vector = [&](const Vec3<T>& v) -> Vec3<T> {
    return {select(is_visible, v.x, T(0.f)), select(is_visible, v.y, T(0.f)),
            select(is_visible, v.z, T(0.f))};
  };
  return {mask_vector(twist.translation), mask_vector(twist.rotation)};
}

// Runs a rendering's backward pass: writes `gradients`, and returns the pose's gradient.
template <class T, int Degree>
VL_FN Twist<T> differentiate_gaussian(float* parameters, float* gradients, int gaussian_index,
                                      const View& view, int width, int height, const T* sums) {
  const Column<T> gaussian(parameters, get_row_count(Degree), gaussian_index),
      gradient_column(gradients, get_row_count(Degree), gaussian_index);
  const auto is_visible = sums[kSumWeight] > 0.f;
  auto sink = [&](int row, T gradient) {
    gradient_column.set_row(row, select(is_visible, gradient, T(0.f)));
  };
  const Projection<T> projection(gaussian, view, width, height);
  return mask_twist(is_visible, projection.template backpropagate_gradients<Degree>(
                                    gaussian, view, sums, sums[kSumDepth], sink));
}

// Adds the gradient of a loss on the fraction of the image that a Gaussian covers. Rendering time
// is proportional to that fraction, and floaters have a large coverage per unit of error removed.
template <class T>
VL_FN void add_overdraw_gradient(const Footprint<T>& f, float weight, int pixel_count, T* sums) {
  const T radius2 = f.log2_opacity - kLog2MinAlpha;
  const T loss = weight * min(radius2 * (3.14159265f / pixel_count) / (f.ux * f.vy), T(1.f));
  sums[kSumG] = sums[kSumG] + loss * kLog2E / max(radius2, T(1.f));
  sums[kSumGUU] = sums[kSumGUU] + loss * kWhitening;
  sums[kSumGVV] = sums[kSumGVV] + loss * kWhitening;
}

// One parameter and its moments.
template <class T>
struct AdamEntry {
  T value, first_moment, second_moment;
};

// Updates each row as soon as its gradient is known. The GPU uses BatchedRowSchedule.
struct SequentialRowSchedule {
  template <int RowCount, class Read, class Write, class Backward>
  VL_FN static auto update_rows(const Read& read_row, const Write& write_row,
                                const Backward& backpropagate) {
    auto sink = [&](int row, auto gradient) { write_row(row, gradient, read_row(row)); };
    return backpropagate(sink);
  }
};

// Runs the backward pass of a training step, fused with Adam. Returns the pose's gradient.
// `view`, `width` and `height` are those of the sampled pixels.
template <class T, int Degree, class Schedule = SequentialRowSchedule>
VL_FN Twist<T> train_gaussian(const GaussianModel& model, int gaussian_index, const View& view,
                              int width, int height, const Step& step, const T* sums) {
  const Column<T> gaussian(model.parameters, get_row_count(Degree), gaussian_index);
  const Projection<T> projection(gaussian, view, width, height);
  const auto is_visible = sums[kSumWeight] > step.min_weight;
  if (!step.updates_gaussians) {
    NullSink sink;
    return mask_twist(is_visible, projection.template backpropagate_gradients<Degree>(
                                      gaussian, view, sums, T(0.f), sink));
  }

  const auto set_if_visible = [&](const Column<T>& column, int row, T value) {
    column.set_row(row, select(is_visible, value, column[row]));
  };
  const Column<T> stats(model.stats, kStatsRows, gaussian_index);
  set_if_visible(stats, kVisibleCount, stats[kVisibleCount] + 1.f);
  const float stride = step.stride, area = stride * stride;
  set_if_visible(stats, kCoverage, stats[kCoverage] + area * sums[kSumWeight]);
  // The loss is a mean, so multiplying by the pixel count makes these independent of image size.
  const T sensitivity = sums[kSumAbsG] * (area * width * height);
  const T inverse_radius = sqrt(projection.footprint.ux * projection.footprint.vy) * (1.f / stride);
  set_if_visible(stats, kSensitivity, stats[kSensitivity] + sensitivity);
  set_if_visible(stats, kSplitScore, stats[kSplitScore] + sensitivity * inverse_radius);

  const Column<T> moments(model.moments, kMomentRows, gaussian_index);
  const auto is_updated = is_visible & (moments[kFrozen] < 0.5f);
  const Adam<T> adam(moments[0], moments[1]);
  set_if_visible(moments, 0, adam.correction1), set_if_visible(moments, 1, adam.correction2);
  const T extent = projection.compute_extent(),
          pixel_size = projection.point.z * (1.f / (stride * view.fx));
  const T step_unit = min(pixel_size, extent * (1.f / max(step.min_size, 1e-9f)));
  const T mean_rate = step.mean_rate * step_unit + step.relative_mean_rate * extent;
  const auto read_row = [&](int row) -> AdamEntry<T> {
    if (row >= kAdamRows) return {gaussian[row], 0.f, 0.f};
    return {gaussian[row], moments[kFirstMoment + 2 * row], moments[kFirstMoment + 2 * row + 1]};
  };
  // In any direction, a band's mean squared gradient equals that of the base colour. So the higher
  // coefficients are scaled by its second moment and store none, which halves the tables.
  T sh_rates[3] = {0.f, 0.f, 0.f};
  const auto write_row = [&](int row, T gradient, const AdamEntry<T>& previous) {
    if (row >= kAdamRows) {
      const T value = previous.value - sh_rates[(row - kShCoeffs) % 3] * gradient;
      return gaussian.set_row(row, select(is_updated, value, previous.value));
    }
    const T rate = row < kLogScale       ? mean_rate
                   : row < kQuat         ? T(step.scale_rate)
                   : row < kOpacityLogit ? T(step.quat_rate)
                   : row < kShCoeffs     ? T(step.opacity_rate)
                                         : T(step.colour_rate);
    const int moment_row = kFirstMoment + 2 * row;
    T first_moment = previous.first_moment, second_moment = previous.second_moment;
    const T value =
        previous.value - rate * adam.compute_update(gradient, first_moment, second_moment);
    gaussian.set_row(row, select(is_updated, value, previous.value));
    moments.set_row(moment_row, select(is_updated, first_moment, previous.first_moment));
    moments.set_row(moment_row + 1, select(is_updated, second_moment, previous.second_moment));
    if (row >= kShCoeffs) {
      sh_rates[row - kShCoeffs] = step.sh_rate * adam.compute_inverse_rms(second_moment);
    }
  };
  T regularised_sums[kSumCount];
  VL_UNROLL for (int s = 0; s < kSumCount; ++s) regularised_sums[s] = sums[s];
  add_overdraw_gradient(projection.footprint, step.overdraw_weight, width * height,
                        regularised_sums);
  return mask_twist(is_visible, Schedule::template update_rows<get_row_count(Degree)>(
                                    read_row, write_row, [&](auto& sink) {
                                      return projection.template backpropagate_gradients<Degree>(
                                          gaussian, view, regularised_sums, T(0.f), sink);
                                    }));
}

// The loss and its gradients with respect to the view's parameters, summed over the image.
struct ViewGradient {
  float twist[6], gain[3], loss;
};

VL_FN void train_view(View& view, const Step& step, const ViewGradient& gradient) {
  view.loss = gradient.loss;
  if (view.is_replay) return;
  const Adam<float> adam(view.corrections[0], view.corrections[1]);
  view.corrections[0] = adam.correction1, view.corrections[1] = adam.correction2;
  const auto compute_update = [&](int i, float d) {
    return adam.compute_update(d, view.moments[i][0], view.moments[i][1]);
  };
  VL_UNROLL for (int c = 0; c < 3; ++c) {
    const float d_gain =
        gradient.gain[c] + 2.f * step.gain_weight * (view.gain[c] - view.gain_prior[c]);
    view.gain[c] -= step.gain_rate * compute_update(6 + c, d_gain);
  }

  float twist[6] = {};
  VL_UNROLL for (int j = 0; j < 6; ++j) {
    float d_delta = 2.f * step.track_weight * view.pose_delta[j];
    VL_UNROLL for (int i = 0; i < 6; ++i) d_delta += view.pose_basis[i][j] * gradient.twist[i];
    const float delta = -step.pose_rate * compute_update(j, d_delta);
    view.pose_delta[j] += delta;
    VL_UNROLL for (int i = 0; i < 6; ++i) twist[i] += view.pose_basis[i][j] * delta;
  }

  const Vec3<float> half_rotation = {0.5f * twist[3], 0.5f * twist[4], 0.5f * twist[5]};
  const float w = rsqrt(1.f + dot(half_rotation, half_rotation));
  Vec3<float> columns[3];
  compute_rotation_columns(w, half_rotation * w, columns);
  const auto rotate_column = [&](float& x, float& y, float& z) {
    const Vec3<float> rotated = columns[0] * x + columns[1] * y + columns[2] * z;
    x = rotated.x, y = rotated.y, z = rotated.z;
  };
  VL_UNROLL for (int j = 0; j < 3; ++j) {
    rotate_column(view.rotation[0][j], view.rotation[1][j], view.rotation[2][j]);
  }
  rotate_column(view.translation[0], view.translation[1], view.translation[2]);
  VL_UNROLL for (int i = 0; i < 3; ++i) view.translation[i] += twist[i];
}

}  // namespace vl
