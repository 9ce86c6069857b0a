// The loss and its gradient. A block handles one square tile of one channel; a thread handles a run
// of consecutive pixels.
#pragma once
#include "warp_ops.h"

#include "../maths/loss.h"

namespace vl {

constexpr int kLossTile = kImagePadding, kRunLength = kLossTile * kLossTile / kBlockSize;

template <class Item>
struct alignas(kRunLength * sizeof(Item)) PixelRun {
  Item items[kRunLength];
};

// Returns the run that starts at `run_start`, to be loaded or stored with one instruction.
template <class Item>
VL_FN PixelRun<Item>& get_pixel_run(const Item* run_start) {
  return *(PixelRun<Item>*)run_start;
}

// Copies the step's sampled pixels to `job.target`, with one thread per padded run.
VL_FN void sample_target(const Job& job) {
  const int run_start = get_global_thread_index() * kRunLength, x = run_start % job.get_stride(),
            y = run_start / job.get_stride();
  const Step step = job.get_step();
  PixelRun<unsigned char> runs[kTargetPlanes];
  VL_UNROLL for (int plane = 0; plane < kTargetPlanes; ++plane) {
    const unsigned char* row = job.targets.get_row(step, plane, min(y, job.height - 1));
    VL_UNROLL for (int i = 0; i < kRunLength; ++i) {
      const unsigned char clamped_sample = row[min(x + i, job.width - 1) * step.stride];
      runs[plane].items[i] = x + i < job.width && y < job.height ? clamped_sample : 0;
    }
  }
  VL_UNROLL for (int plane = 0; plane < kTargetPlanes; ++plane) {
    get_pixel_run(job.target + plane * job.get_plane_size() + run_start) = runs[plane];
  }
}

struct LossTile {
  int channel, left, top;
  int offset;  // of this thread's run
  const float* rendered_plane;
  const unsigned char *target_plane, *weight;
  float gain, ssim_weight, normalisation;

  VL_FN explicit LossTile(const Job& job) {
    const int tile_index = blockIdx.x / kColourPlanes,
              tile_column_count = job.get_stride() / kLossTile;
    channel = blockIdx.x % kColourPlanes;
    left = tile_index % tile_column_count * kLossTile,
    top = tile_index / tile_column_count * kLossTile;
    offset = (top + get_row()) * job.get_stride() + left + get_column();
    rendered_plane = job.image + channel * job.get_plane_size();
    target_plane = job.target + channel * job.get_plane_size(),
    weight = job.target + kColourPlanes * job.get_plane_size();
    gain = job.get_view().gain[channel], ssim_weight = job.get_step().ssim_weight;
    normalisation = 1.f / (3.f * job.width * job.height);
  }

  VL_FN static int get_row() { return threadIdx.x * kRunLength / kLossTile; }
  VL_FN static int get_column() { return threadIdx.x * kRunLength % kLossTile; }

  VL_FN float* get_partials(const Job& job, int map) const {
    return job.partials + (channel * kPartialCount + map) * job.get_plane_size();
  }

  // Calls `callback(i, pixel_loss, rendered)` for the pixels of this thread's run.
  template <class Callback>
  VL_FN void for_each_pixel(const Callback& callback) const {
    const PixelRun<float> rendered_run = get_pixel_run(rendered_plane + offset);
    const PixelRun<unsigned char> target_run = get_pixel_run(target_plane + offset),
                                  weights = get_pixel_run(weight + offset);
    VL_UNROLL for (int i = 0; i < kRunLength; ++i) {
      const float value = rendered_run.items[i];
      callback(i, PixelLoss<float>(value, gain, target_run.items[i], weights.items[i]), value);
    }
  }

  // Blurs the maps that `read_maps(offset, values)` writes. Both passes slide a window over
  // registers, which saves most of their loads.
  template <int MapCount, class Read>
  VL_FN void blur_maps(const Job& job, const Read& read_maps,
                       float (&blurred)[kRunLength][MapCount]) const {
    constexpr int kPaddedSize = kLossTile + 2 * kBlurRadius;
    __shared__ float maps[kPaddedSize][MapCount * kPaddedSize +
                                       1];  // concatenated; an odd width avoids bank conflicts
    VL_UNROLL for (int first_element = 0; first_element < kPaddedSize * kPaddedSize;
                   first_element += kBlockSize) {
      // Reading the nearest pixel and discarding it needs no branch, so all the loads overlap.
      const unsigned i = first_element + threadIdx.x;
      const int x = left - kBlurRadius + int(i % kPaddedSize),
                y = top - kBlurRadius + int(i / kPaddedSize);
      const int clamped_x = clamp(x, 0, job.width - 1), clamped_y = clamp(y, 0, job.height - 1);
      float values[MapCount];
      read_maps(clamped_y * job.get_stride() + clamped_x, values);
      if (first_element + kBlockSize > kPaddedSize * kPaddedSize && i >= kPaddedSize * kPaddedSize)
        break;
      VL_UNROLL for (int m = 0; m < MapCount; ++m) {
        maps[i / kPaddedSize][m * kPaddedSize + i % kPaddedSize] =
            select((x == clamped_x) & (y == clamped_y), values[m], 0.f);
      }
    }
    __syncthreads();
    if (threadIdx.x < MapCount * kPaddedSize) {
      VL_UNROLL for (int y = 0; y < kLossTile; ++y) {
        maps[y][threadIdx.x] =
            blur_samples<float>([&](int d) { return maps[y + kBlurRadius + d][threadIdx.x]; });
      }
    }
    __syncthreads();
    VL_UNROLL for (int m = 0; m < MapCount; ++m) {
      const float* line = &maps[get_row()][m * kPaddedSize + get_column() + kBlurRadius];
      VL_UNROLL for (int i = 0; i < kRunLength; ++i) {
        blurred[i][m] = blur_samples<float>([&](int d) { return line[i + d]; });
      }
    }
  }
};

VL_FN void compute_loss(const Job& job) {
  if (!job.has_capacity()) return;
  const LossTile loss_tile(job);
  const auto read_moments = [&](int pixel_offset, float* out) {
    PixelLoss<float>(loss_tile.rendered_plane[pixel_offset], loss_tile.gain,
                     loss_tile.target_plane[pixel_offset], loss_tile.weight[pixel_offset])
        .compute_moments(out);
  };
  float blurred[kRunLength][kMomentCount], loss = 0.f;
  loss_tile.blur_maps(job, read_moments, blurred);
  PixelRun<float> maps[kPartialCount];
  loss_tile.for_each_pixel([&](int i, const PixelLoss<float>& pixel, float) {
    float partials[kPartialCount];
    loss +=
        pixel.compute_loss(blurred[i], loss_tile.ssim_weight, partials) * loss_tile.normalisation;
    VL_UNROLL for (int m = 0; m < kPartialCount; ++m) maps[m].items[i] = partials[m];
  });
  VL_UNROLL for (int m = 0; m < kPartialCount; ++m) {
    get_pixel_run(loss_tile.get_partials(job, m) + loss_tile.offset) = maps[m];
  }
  atomic_add_warp_sums<1>(&loss, &job.get_accumulator().loss);
}

// Writes the channel's plane of `d_image`.
VL_FN void compute_loss_backward(const Job& job) {
  if (!job.has_capacity()) return;
  const LossTile loss_tile(job);
  const auto read_partials = [&](int pixel_offset, float* out) {
    VL_UNROLL for (int m = 0; m < kPartialCount; ++m) out[m] =
        loss_tile.get_partials(job, m)[pixel_offset];
  };
  float blurred[kRunLength][kPartialCount], d_gain = 0.f;
  loss_tile.blur_maps(job, read_partials, blurred);
  PixelRun<float> d_rendered;
  loss_tile.for_each_pixel([&](int i, const PixelLoss<float>& pixel, float rendered) {
    const float gradient =
        pixel.compute_gradient(blurred[i], loss_tile.ssim_weight) * loss_tile.normalisation;
    d_gain += gradient * rendered;
    d_rendered.items[i] = gradient * loss_tile.gain;
  });
  float* const out = job.d_image + loss_tile.offset;
  get_pixel_run(out + loss_tile.channel * job.get_plane_size()) = d_rendered;
  atomic_add_warp_sums<1>(&d_gain, job.get_accumulator().gain + loss_tile.channel);
}

}  // namespace vl
