"""Distributes tasks among the machines and GPUs of a Ray cluster.

with open_ray_workers("local", use_gpu=False) as workers:
    futures = [workers.submit(function, item) for item in items]
"""

from videolifter.distributed.workers import RayWorkers, open_ray_workers

__all__ = ["RayWorkers", "open_ray_workers"]
