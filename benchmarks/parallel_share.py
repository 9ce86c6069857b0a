"""Measures the fraction of a run that Ray could distribute, and projects the speed-up.

    OMP_NUM_THREADS=1 python -m benchmarks.parallel_share INPUT [--preset fast]

Each job is timed on one core. The projection assigns each level's jobs to the first free worker,
and excludes transfer time, so it is an upper bound.
"""

from __future__ import annotations

import argparse
import heapq
import time
from unittest.mock import patch

import videolifter
from videolifter.lifting.hierarchy.executor import MergeExecutor


def compute_makespan(job_seconds: list[float], worker_count: int) -> float:
    finish_times = [0.0] * worker_count
    for duration in job_seconds:
        heapq.heapreplace(finish_times, finish_times[0] + duration)
    return max(finish_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("--preset", default="default")
    arguments, job_seconds_by_level, run_jobs = parser.parse_args(), [], MergeExecutor.run_jobs

    def run_timed_jobs(executor, jobs, *extra_arguments):
        job_seconds, start_time = [], time.process_time()
        for node_result in run_jobs(executor, jobs, *extra_arguments):
            job_seconds.append(time.process_time() - start_time)
            yield node_result
            start_time = time.process_time()
        if len(job_seconds) > 1:
            job_seconds_by_level.append(job_seconds)

    with patch.object(MergeExecutor, "run_jobs", run_timed_jobs):
        videolifter.lift(arguments.input, preset=arguments.preset, device="cpu")
    total_seconds, parallel_seconds = time.process_time(), sum(map(sum, job_seconds_by_level))
    print(
        f"{parallel_seconds:.1f} of {total_seconds:.1f} CPU seconds are parallel: "
        f"{parallel_seconds / total_seconds:.0%}"
    )
    for worker_count in (8, 64):
        parallel_makespan = sum(
            compute_makespan(job_seconds, worker_count) for job_seconds in job_seconds_by_level
        )
        speedup = total_seconds / (total_seconds - parallel_seconds + parallel_makespan)
        print(
            f"{worker_count} workers: {parallel_seconds / parallel_makespan:.1f}x on those jobs, "
            f"{speedup:.2f}x on the run"
        )


if __name__ == "__main__":
    main()
