"""The binding to the CUDA kernels in `cuda/gpu`, and to gsplat."""
