// The loss and its gradient for a band of rows of one channel, streamed through two ring buffers.
#pragma once
#include "frame.h"

#include "../maths/loss.h"

namespace vl {

// Blurs `MapCount` maps. Rows are pushed in order, and each is readable kBlurRadius rows later.
template <int MapCount>
class RollingBlur {
 public:
  void reset_buffers(int stride) {
    vector_count = stride / kLaneCount;
    line_size = vector_count + 2 * kMargin;
    line.assign(MapCount * line_size, 0.f);
    ring.assign(size_t(kRowCount) * MapCount * vector_count, 0.f);
    newest_row_index = 0;
  }

  // `compute_values(vector, out)` writes one vector of each map of the next row.
  template <class Values>
  VL_FN void push_row(const Values& compute_values) {
    Vec* const line_start = line.data() + kMargin;
    const int row_vector_count = vector_count, map_stride = line_size;
    for (int v = 0; v < row_vector_count; ++v) {
      Vec out[MapCount];
      compute_values(v, out);
      VL_UNROLL for (int m = 0; m < MapCount; ++m) line_start[m * map_stride + v] = out[m];
    }
    Vec* const row = advance_row();
    for (int v = 0; v < row_vector_count; ++v) {
      VL_UNROLL for (int m = 0; m < MapCount; ++m) {
        const float* centre = (const float*)(line_start + m * map_stride + v);
        row[v * MapCount + m] =
            blur_samples<Vec>([&](int offset) { return load<Vec>(centre + offset); });
      }
    }
  }

  void push_zero_row() { std::fill_n(advance_row(), MapCount * vector_count, Vec(0.f)); }

  struct Window {
    const Vec* rows[2 * kBlurRadius + 1];
    VL_FN void read_blurred(int vector, Vec* out) const {
      VL_UNROLL for (int m = 0; m < MapCount; ++m) {
        out[m] = blur_samples<Vec>(
            [&](int offset) { return rows[kBlurRadius + offset][vector * MapCount + m]; });
      }
    }
  };

  VL_FN Window get_window() const {
    Window window;
    for (int i = 0; i < kRowCount; ++i)
      window.rows[i] = &ring[(newest_row_index + 1 + i) % kRowCount * MapCount * vector_count];
    return window;
  }

 private:
  static constexpr int kRowCount = 2 * kBlurRadius + 1,
                       kMargin = (kBlurRadius + kLaneCount - 1) / kLaneCount;
  Vec* advance_row() {
    return &ring[(newest_row_index = (newest_row_index + 1) % kRowCount) * MapCount * vector_count];
  }
  std::vector<Vec> line, ring;
  int vector_count, line_size, newest_row_index;
};

struct Band {
  int channel, top, bottom;
};

class BandLoss {
 public:
  // Writes the band's gradient to its plane of `d_image`. The green channel also writes the error
  // plane.
  __attribute__((flatten)) void compute_photometric_loss(Frame& frame, const Band& band,
                                                         const float* image, const uint8_t* target,
                                                         float gain, float ssim_weight,
                                                         float* d_image) {
    const int stride = frame.stride;
    const float* rendered_plane = image + band.channel * frame.plane_size;
    const uint8_t *target_plane = target + band.channel * frame.plane_size,
                  *weight_plane = target + 3 * frame.plane_size;
    float* d_rendered_plane = d_image + band.channel * frame.plane_size;
    const auto get_offset = [=](int y, int v) { return size_t(y) * stride + v * kLaneCount; };
    const auto create_pixel_loss = [=](size_t i) {
      return PixelLoss<Vec>(load<Vec>(rendered_plane + i), gain, load_bytes(target_plane + i),
                            load_bytes(weight_plane + i));
    };
    const auto is_inside = [&](int y) { return y >= 0 && y < frame.height; };
    const float normalisation = 1.f / (3.f * frame.width * frame.height);

    moments.reset_buffers(stride), partials.reset_buffers(stride);
    RowSums* const row_sums = &frame.row_sums[band.channel * frame.height];
    for (int leading_row = band.top - 2 * kBlurRadius; leading_row < band.bottom + 2 * kBlurRadius;
         ++leading_row) {
      if (!is_inside(leading_row))
        moments.push_zero_row();
      else
        moments.push_row([&](int v, Vec* out) {
          create_pixel_loss(get_offset(leading_row, v)).compute_moments(out);
        });

      const int loss_row = leading_row - kBlurRadius, y = loss_row - kBlurRadius;
      if (!is_inside(loss_row) || loss_row < band.top - kBlurRadius)
        partials.push_zero_row();
      else {
        const auto window = moments.get_window();
        Vec loss = 0.f;
        partials.push_row([&](int v, Vec* out) {
          Vec blurred[kMomentCount];
          window.read_blurred(v, blurred);
          loss = loss +
                 create_pixel_loss(get_offset(loss_row, v)).compute_loss(blurred, ssim_weight, out);
        });
        if (loss_row >= band.top && loss_row < band.bottom)
          row_sums[loss_row].loss = reduce_sum(loss) * normalisation;
      }

      if (y < band.top) continue;
      const auto window = partials.get_window();
      Vec d_gain = 0.f;
      for (int v = 0; v < stride / kLaneCount; ++v) {
        const size_t i = get_offset(y, v);
        Vec blurred[kPartialCount];
        window.read_blurred(v, blurred);
        const PixelLoss<Vec> pixel_loss = create_pixel_loss(i);
        const Vec gradient = pixel_loss.compute_gradient(blurred, ssim_weight) * normalisation;
        d_gain = d_gain + gradient * load<Vec>(rendered_plane + i);
        store(d_rendered_plane + i, gradient * gain);
      }
      row_sums[y].d_gain = reduce_sum(d_gain);
    }
  }

 private:
  RollingBlur<kMomentCount> moments;
  RollingBlur<kPartialCount> partials;
};

}  // namespace vl
