"""The thread pool of the tracking stage."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import cv2
import numpy as np
from threadpoolctl import ThreadpoolController

_MAX_WORKER_COUNT = 4
_LARGE_ALLOCATION_BYTES = 30 << 20


class WorkerPool:
    def __init__(self) -> None:
        # Freeing a block this large raises glibc's mmap threshold, so that it reuses smaller
        # blocks instead of unmapping each one and page-faulting it in again.
        np.empty(_LARGE_ALLOCATION_BYTES, np.uint8)
        # OpenCV's CPU count respects the process affinity and the container quota.
        self.executor = ThreadPoolExecutor(min(_MAX_WORKER_COUNT, cv2.getNumberOfCPUs()))
        self._thread_controller = ThreadpoolController()

    def limit_blas_threads(self) -> AbstractContextManager[object]:
        """Limit BLAS to one thread. More would busy-wait against the pool and change rounding."""
        return self._thread_controller.limit(limits=1, user_api="blas")

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)
