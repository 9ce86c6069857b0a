// The CPU back end: the order of the stages, and the C functions that Python calls.
// It is compiled once for each instruction set, into separate libraries.
#include <numeric>

#include "photometric_loss.h"
#include "gaussians.h"
#include "thread_pool.h"
#include "sample.h"
#include "sort.h"
#include "tiles.h"

namespace vl {

template <class Body>
void dispatch_degree(int degree, const Body& body) {
  switch (degree) {
    case 0:
      return body(std::integral_constant<int, 0>());
    case 1:
      return body(std::integral_constant<int, 1>());
    case 2:
      return body(std::integral_constant<int, 2>());
    default:
      return body(std::integral_constant<int, 3>());
  }
}

class Engine {
 public:
  enum Stage { kProject, kSort, kBlend, kLoss, kBlendBackward, kUpdate, kStageCount };

  explicit Engine(int thread_count) : pool(thread_count), workers(thread_count) {}

  template <int Planes>
  void render_image(const GaussianModel& model, const View& view, int width, int height,
                    float* image, const Step& step = {}) {
    frame.resize_buffers(width, height);
    project_gaussians(model, view, step.tail_fraction);
    pool.run_parallel(frame.tile_count, [&](int tile_index, int worker_index) {
      Worker& worker = workers[worker_index];
      const size_t pair_count =
          worker.run_timed(kSort, [&] { return worker.sorter.sort_pairs(frame, tile_index); });
      worker.run_timed(kBlend, [&] {
        blend_tile<Planes>(frame, tile_index, worker.sorter.get_pairs(), pair_count, step, image);
      });
    });
  }

  void compute_gradients(const GaussianModel& model, const View& view, int width, int height,
                         const float* d_image, float* d_parameters, float* d_twist) {
    float* image = allocate_planes(image_buffer, kAllPlanes, width, height);
    render_image<kAllPlanes>(model, view, width, height, image);
    run_backward_pass<kAllPlanes>(
        model, image, d_image, d_twist, 0, [&](auto degree, int first_gaussian, const Vec* sums) {
          return differentiate_gaussian<Vec, degree>(model.parameters, d_parameters, first_gaussian,
                                                     view, width, height, sums);
        });
  }

  void run_training_step(const GaussianModel& model, View& full_view, const TargetImages& targets,
                         const Step& step) {
    const View view = subsample_view(full_view, step);
    const int width = targets.width / step.stride, height = targets.height / step.stride;
    float* image = allocate_planes(image_buffer, kColourPlanes, width, height);
    float* d_image = allocate_planes(gradient_buffer, kColourPlanes, width, height);
    render_image<kColourPlanes>(model, view, width, height, image, step);
    ensure_size(target, kTargetPlanes * frame.plane_size);
    run_stage(kLoss, kTargetPlanes, [&](int plane, Worker&) {
      sample_target(frame, targets, step, plane, target.data());
    });
    ViewGradient gradient = compute_photometric_loss(image, view, step, d_image);
    run_backward_pass<kColourPlanes>(model, image, d_image, gradient.twist, step.min_weight,
                                     [=](auto degree, int first_gaussian, const Vec* sums) {
                                       return train_gaussian<Vec, degree>(
                                           model, first_gaussian, view, width, height, step, sums);
                                     });
    train_view(full_view, step, gradient);
  }

  // Adds each stage's mean seconds per thread since the last call to `seconds`.
  void pop_stage_seconds(double* seconds) {
    for (Worker& worker : workers) {
      for (int s = 0; s < kStageCount; ++s)
        seconds[s] += std::exchange(worker.seconds[s], 0) / workers.size();
    }
  }

 private:
  struct alignas(64) Worker {
    TileSorter sorter;
    BandLoss band_loss;
    double seconds[kStageCount] = {};

    template <class Operation>
    auto run_timed(Stage stage, const Operation& operation) {
      using Clock = std::chrono::steady_clock;
      struct Timer {
        double& total;
        Clock::time_point start;
        ~Timer() { total += std::chrono::duration<double>(Clock::now() - start).count(); }
      } timer{seconds[stage], Clock::now()};
      return operation();
    }
  };

  template <class Task>
  void run_stage(Stage stage, int task_count, const Task& task) {
    pool.run_parallel(task_count, [&](int i, int thread_index) {
      workers[thread_index].run_timed(stage, [&] { task(i, workers[thread_index]); });
    });
  }

  static float* allocate_planes(std::vector<Vec>& storage, int plane_count, int width, int height) {
    ensure_size(storage, size_t(plane_count) * pad_size(width) * pad_size(height) / kLaneCount);
    return (float*)storage.data();
  }

  void project_gaussians(const GaussianModel& model, const View& view, float tail_fraction) {
    // Several chunks per thread, because visibility, and so the cost, varies between chunks.
    const int64_t batch_count = (model.count + kPoseBatch - 1) / kPoseBatch;
    const int chunk_count = std::clamp<int64_t>(
        batch_count, 1, std::min(16 * pool.get_thread_count(), 32 + 4 * pool.get_thread_count()));
    ensure_size(frame.splats, batch_count * kPoseBatch),
        ensure_size(frame.slot_ends, batch_count * kPoseBatch);
    frame.d_poses.assign(batch_count, {});
    frame.chunks.resize(chunk_count);
    run_stage(kProject, chunk_count, [&](int i, Worker&) {
      Chunk& chunk = frame.chunks[i];
      chunk.begin = batch_count * i / chunk_count * kPoseBatch;
      chunk.end = std::min<int64_t>(batch_count * (i + 1) / chunk_count * kPoseBatch, model.count);
      dispatch_degree(model.degree, [&](auto degree) {
        project_chunk<degree>(frame, chunk, model.parameters, view, tail_fraction);
      });
    });
    slot_count = 0;
    for (Chunk& chunk : frame.chunks) chunk.first_slot = slot_count, slot_count += chunk.slot_count;
  }

  ViewGradient compute_photometric_loss(const float* image, const View& view, const Step& step,
                                        float* d_image) {
    // Each band recomputes its neighbours' border rows, so use the fewest that balance the load.
    const int bands_per_channel =
        std::min(pool.get_thread_count() / std::gcd(pool.get_thread_count(), 3),
                 pad_size(frame.height) / kTileSize);
    run_stage(kLoss, 3 * bands_per_channel, [&](int i, Worker& worker) {
      const int channel = i % 3, band_index = i / 3;
      const Band band = {channel, frame.height * band_index / bands_per_channel,
                         frame.height * (band_index + 1) / bands_per_channel};
      worker.band_loss.compute_photometric_loss(frame, band, image, target.data(),
                                                view.gain[channel], step.ssim_weight, d_image);
    });
    ViewGradient gradient = {};
    for (int row = 0; row < kColourPlanes * frame.height; ++row) {
      gradient.loss += frame.row_sums[row].loss;
      gradient.gain[row / frame.height] += frame.row_sums[row].d_gain;
    }
    return gradient;
  }

  template <int Planes, class PerVector>
  void run_backward_pass(const GaussianModel& model, const float* image, const float* d_image,
                         float* d_twist, float min_weight, const PerVector& callback) {
    ensure_size(frame.sums, slot_count);
    frame.is_written.assign(slot_count, 0);
    run_stage(kBlendBackward, frame.tile_count, [&](int tile_index, Worker&) {
      blend_tile_backward<Planes>(frame, tile_index, image, d_image);
    });
    run_stage(kUpdate, frame.chunks.size(), [&](int i, Worker&) {
      dispatch_degree(model.degree, [&](auto degree) {
        backpropagate_chunk<degree>(frame, frame.chunks[i], model, min_weight,
                                    [=](int first_gaussian, const Vec* sums) {
                                      return callback(degree, first_gaussian, sums);
                                    });
      });
    });
    Twist<float> total = {};
    for (const Twist<float>& d_pose : frame.d_poses)
      total = {total.translation + d_pose.translation, total.rotation + d_pose.rotation};
    std::memcpy(d_twist, &total, sizeof total);
  }

  ThreadPool pool;
  std::vector<Worker> workers;
  Frame frame;
  size_t slot_count = 0;
  std::vector<Vec> image_buffer, gradient_buffer;
  std::vector<uint8_t> target;
};

// Runs `body`, and returns false if it throws std::bad_alloc.
template <class Body>
bool catch_bad_alloc(const Body& body) {
  try {
    body();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace vl

using namespace vl;

#pragma GCC visibility push(default)
extern "C" {

// Returns 0 for the baseline, 1 for AVX2 and 2 for AVX-512. Call it in the baseline library, which
// runs on any processor.
int vl_best_instruction_set() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi"))
    return 0;
  return __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") ? 2 : 1;
#else
  return 0;
#endif
}

Engine* vl_create(int thread_count) { return new Engine(thread_count); }

void vl_destroy(Engine* engine) { delete engine; }

void vl_pop_stage_seconds(Engine* engine, double* seconds) { engine->pop_stage_seconds(seconds); }

bool vl_render(Engine* engine, const GaussianModel* model, const View* view, int width, int height,
               float* image) {
  return catch_bad_alloc(
      [&] { engine->render_image<kAllPlanes>(*model, *view, width, height, image); });
}

bool vl_differentiate(Engine* engine, const GaussianModel* model, const View* view, int width,
                      int height, const float* d_image, float* d_parameters, float* d_twist) {
  return catch_bad_alloc([&] {
    engine->compute_gradients(*model, *view, width, height, d_image, d_parameters, d_twist);
  });
}

bool vl_train(Engine* engine, const GaussianModel* model, View* views, int width, int height,
              const uint8_t* targets, const Step* steps, int step_count) {
  return catch_bad_alloc([&] {
    for (const Step* step = steps; step < steps + step_count; ++step) {
      engine->run_training_step(*model, views[step->view], {targets, width, height}, *step);
    }
  });
}
}
#pragma GCC visibility pop
