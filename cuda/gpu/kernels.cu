// The kernels by name. videolifter/splatting/gpu compiles this with NVRTC and launches them.
#include "photometric_loss.h"
#include "conics.h"
#include "gaussians.h"
#include "sort.h"
#include "tiles.h"

// Turing's multiprocessors hold 1024 threads, and shared memory for two blocks of the loss. Later
// ones hold at least 1536 threads, and three such blocks.
#if __CUDA_ARCH__ >= 800
constexpr int kBlendBlocks = 5, kLossBlocks = 3;
#else
constexpr int kBlendBlocks = 4, kLossBlocks = 2;
#endif

// `blocks` should fit on a multiprocessor at once, which caps the registers.
#ifndef VL_KERNEL
#define VL_KERNEL(name, threads, blocks, body)                                            \
  extern "C" __global__ void __launch_bounds__(threads, blocks) name(const vl::Job job) { \
    vl::body(job);                                                                        \
  }
#endif

#define VL_KERNELS_OF_DEGREE(degree)                                           \
  VL_KERNEL(project_##degree, vl::kBlockSize, 3, project_gaussians<degree>)    \
  VL_KERNEL(update_##degree, vl::kSmallBlockSize, 3, update_gaussians<degree>) \
  VL_KERNEL(differentiate_##degree, vl::kSmallBlockSize, 2, differentiate_gaussians<degree>)

#define VL_KERNELS_OF_PLANES(planes)                                           \
  VL_KERNEL(blend_##planes, vl::kBlockSize, kBlendBlocks, blend_tile<planes>)  \
  VL_KERNEL(blend_backward_##planes, vl::kSmallBlockSize, planes == 3 ? 4 : 3, \
            blend_segments_backward<planes>)

VL_KERNELS_OF_DEGREE(0)
VL_KERNELS_OF_DEGREE(1)
VL_KERNELS_OF_DEGREE(2)
VL_KERNELS_OF_DEGREE(3)
VL_KERNELS_OF_PLANES(3)
VL_KERNELS_OF_PLANES(5)
VL_KERNEL(count_pairs, vl::kBlockSize, 4, count_pairs)
VL_KERNEL(allocate_ranges, vl::kBlockSize, 4, allocate_ranges)
VL_KERNEL(scatter_pairs, vl::kBlockSize, 4, scatter_pairs)
VL_KERNEL(sort_pairs, vl::kBlockSize, kBlendBlocks, sort_pairs)
VL_KERNEL(sample_target, vl::kBlockSize, 4, sample_target)
VL_KERNEL(compute_loss, vl::kBlockSize, kLossBlocks, compute_loss)
VL_KERNEL(compute_loss_backward, vl::kBlockSize, 4, compute_loss_backward)
VL_KERNEL(finish_step, vl::kWarpSize, 1, finish_step)
VL_KERNEL(convert_conic_gradients, vl::kBlockSize, 4, convert_conic_gradients)
