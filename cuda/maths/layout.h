// Thresholds and memory layouts. videolifter/splatting/layout.py mirrors them.
//
// The headers in this directory hold all the maths, templated on a number type T: float on a CUDA
// thread, a SIMD vector on the CPU. They include no system header, so that NVRTC can compile them.
// A back end declares these before it includes them, for float and for its T: VL_FN, VL_UNROLL,
// load<T>, store, select, min, max, abs, sqrt, rsqrt, exp2, log2, and approx_exp2, approx_rsqrt and
// approx_reciprocal, which need only be accurate to 2e-4.
#pragma once

namespace vl {

// Rendering conventions, the same as gsplat's and so as most viewers'.
constexpr float kMaxAlpha = 0.999f;
constexpr float kLog2MinAlpha = -7.99435344f;  // 1/255
constexpr float kMinTransmittance = 1e-4f;
constexpr float kJacobianMargin = 0.15f;  // of the image's size, on each side

constexpr float kLog2E = 1.44269504f;

// A table is [groups][rows][kGroup]: one row of a group is one cache line and one AVX-512 vector.
constexpr int kGroupSize = 16;

// Rows of the parameter table. Coefficient k of channel c is at kShCoeffs + 3 k + c.
constexpr int kMean = 0, kLogScale = 3, kQuat = 6, kOpacityLogit = 10, kShCoeffs = 11;
VL_FN constexpr int get_sh_count(int degree) { return (degree + 1) * (degree + 1); }
VL_FN constexpr int get_row_count(int degree) { return kShCoeffs + 3 * get_sh_count(degree); }

// Rows of the moment table: Adam's two bias corrections, a flag that is 1 for a frozen Gaussian,
// then two moments for each parameter up to the base colour. All zero is the initial state.
constexpr int kFrozen = 2, kFirstMoment = 3, kAdamRows = kShCoeffs + 3;
constexpr int kMomentRows = kFirstMoment + 2 * kAdamRows;

// Rows of the statistics table, summed over steps to guide densification and pruning.
constexpr int kVisibleCount = 0, kCoverage = 1, kSensitivity = 2, kSplitScore = 3, kStatsRows = 4;

// Images are planar, with both sides padded to a multiple of kImagePadding. A render has the planes
// red, green, blue, depth and alpha; training needs only the first three. A target has bytes for
// red, green, blue and weight, all zero in the padding. Target images are stored unpadded.
constexpr int kImagePadding = 32;
constexpr int kColourPlanes = 3, kAllPlanes = 5, kTargetPlanes = 4;
VL_FN constexpr int pad_size(int n) {
  return (n + kImagePadding - 1) / kImagePadding * kImagePadding;
}

// One camera, with the optimiser state of its pose and gains.
struct View {
  float rotation[3][3], translation[3];  // cam_from_world
  float fx, fy, cx, cy, near_plane;
  float dilation;          // square pixels added to each footprint
  float gain[3];           // exposure and white balance: the target is gain × the rendering
  float gain_prior[3];     // the target of the gains' regularisation
  float pose_basis[6][6];  // twist = pose_basis × update; a unit update is 1 px of reprojection
  float pose_delta[6];     // the sum of all pose updates
  float corrections[2], moments[9][2];  // Adam's, for the pose and the gains
  float loss;                           // at its latest step
  int is_replay;  // a flag: its target is a rendering of finalised Gaussians, so it stays fixed
};

// The settings of one training step.
struct Step {
  int view;
  int stride, phase_x, phase_y;  // the sampled pixels are phase + i × stride
  int updates_gaussians;         // a flag; without it, only the view is updated
  float mean_rate;               // in pixels, so that convergence does not depend on depth
  float relative_mean_rate;      // added to mean_rate, in units of the Gaussian's extent
  float scale_rate, quat_rate, opacity_rate, colour_rate, sh_rate;
  float pose_rate, gain_rate;
  float track_weight;  // of the squared norm of View::pose_delta
  float gain_weight;   // of the squared distance of the gains from View::gain_prior
  float ssim_weight;
  float overdraw_weight;    // of the fraction of the image that each Gaussian covers
  float background_colour;  // a grey level; randomising it makes surfaces opaque
  float min_weight;         // a Gaussian with less blending weight in the sampled pixels is skipped
  float min_size;           // in those pixels; mean_rate is scaled down for a smaller footprint
  // A back end may omit these small contributions for speed. At 0, blending is exact.
  float tail_fraction;             // the outer fraction of each footprint's area
  float saturation_transmittance;  // what is behind pixels whose transmittance is lower
};

// Returns the camera whose pixels are those that `step` samples. Each is rendered exactly as in the
// full image.
VL_FN View subsample_view(View view, const Step& step) {
  const float scale = 1.f / step.stride;
  view.fx *= scale, view.fy *= scale, view.dilation *= scale * scale;
  view.cx = (view.cx - step.phase_x - 0.5f) * scale + 0.5f;
  view.cy = (view.cy - step.phase_y - 0.5f) * scale + 0.5f;
  return view;
}

// The targets of all views, at full size.
struct TargetImages {
  const unsigned char* bytes;
  int width, height;

  // Returns the first sample in row `y` of the pixels that `step` samples.
  VL_FN const unsigned char* get_row(const Step& step, int plane, int y) const {
    const long long first_row = (long long)(step.view * kTargetPlanes + plane) * height;
    return bytes + (first_row + step.phase_y + y * step.stride) * width + step.phase_x;
  }
};

// The entries of a table for one Gaussian, or for as many consecutive ones as T has lanes.
template <class T>
struct Column {
  float* data;
  VL_FN Column(float* table, int row_count, int index)
      : data(table + (long long)(index / kGroupSize) * row_count * kGroupSize +
             index % kGroupSize) {}
  VL_FN T operator[](int row) const { return load<T>(data + row * kGroupSize); }
  VL_FN void set_row(int row, T value) const { store(data + row * kGroupSize, value); }
};

}  // namespace vl
