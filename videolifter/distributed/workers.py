"""Ray tasks behind the standard library's `Executor`."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError
from concurrent.futures import wait as wait_for_futures
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from videolifter import __version__
from videolifter.distributed.connection import connect_to_cluster
from videolifter.errors import VideoLifterError
from videolifter.support.digests import digest_source_code
from videolifter.support.processes import limit_threads

TASK_NAME = "videolifter"

_MAX_RETRIES = 3
_PROBE_TIMEOUT_SECONDS = 120


@contextmanager
def open_ray_workers(
    address: str, use_gpu: bool, task_count: int | None = None
) -> Iterator[RayWorkers]:
    """Yield the workers at `address`, or of a new cluster for `local`. Exit cancels pending tasks.

    With `use_gpu`, each task takes one GPU if the cluster has any, and the node's CPUs per GPU.
    Otherwise it takes one CPU, or more if `task_count` is below the number of CPUs.
    """
    with connect_to_cluster(address):
        workers = RayWorkers(use_gpu, task_count)
        try:
            yield workers
        finally:
            workers.shutdown(cancel_futures=True)


class RayWorkers(Executor):
    """Copies arguments and results as a process pool does. For files, see `file_staging`.

    A task whose worker or node is lost runs again, so it must be idempotent.
    """

    def __init__(self, use_gpu: bool, task_count: int | None) -> None:
        import ray

        self.gpus_per_task = int(
            use_gpu and any(node.get("GPU") for node in _get_node_resources().values())
        )
        nodes = {
            name: node
            for name, node in _get_node_resources().items()
            if self._is_eligible_node(node)
        }
        if self.gpus_per_task:
            cpu_quota = min((node["CPU"] / node["GPU"] for node in nodes.values()), default=1)
        else:
            cpu_counts = [node["CPU"] for node in nodes.values()]
            cpu_quota = min([sum(cpu_counts) / task_count, *cpu_counts]) if task_count else 1
        self.cpus_per_task = max(1, int(cpu_quota))
        # `max_calls=1` ends a worker after its task, to free its GPU memory. 0 means no limit.
        self._remote_function: Any = ray.remote(max_calls=self.gpus_per_task)(
            _create_task_runner(__version__, digest_source_code())
        )
        self._pending_futures: set[Future[Any]] = set()
        self._probe_nodes(list(nodes))

    @property
    def capacity(self) -> int:
        """The maximum number of concurrent tasks on the live nodes."""
        slot_counts = (
            min(
                node["CPU"] // self.cpus_per_task,
                node["GPU"] if self.gpus_per_task else node["CPU"],
            )
            for node in filter(self._is_eligible_node, _get_node_resources().values())
        )
        return max(1, int(sum(slot_counts)))  # an autoscaling cluster grows when a task is queued

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        task = partial(_call_with_thread_limit, self.cpus_per_task, partial(fn, *args, **kwargs))
        return self._submit_task(
            task,
            name=TASK_NAME,
            num_cpus=self.cpus_per_task,
            num_gpus=self.gpus_per_task,
            max_retries=_MAX_RETRIES,
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            for future in self._pending_futures.copy():
                future.cancel()
        if wait:
            wait_for_futures(self._pending_futures.copy())

    def _is_eligible_node(self, node: dict[str, float]) -> bool:
        return node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= self.gpus_per_task

    def _probe_nodes(self, nodes: list[str]) -> None:
        """Run an empty task on each node, so that a wrong installation fails before real tasks."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as NodeAffinity

        probes = [
            self._submit_task(
                int, name="probe", num_cpus=0, scheduling_strategy=NodeAffinity(node, soft=True)
            )
            for node in nodes
        ]
        completed_probes, timed_out_probes = wait_for_futures(
            probes, _PROBE_TIMEOUT_SECONDS, "FIRST_EXCEPTION"
        )
        self.shutdown(cancel_futures=True)
        for probe in completed_probes:
            probe.result()
        if timed_out_probes:
            raise VideoLifterError(
                f"{len(timed_out_probes)} of Ray's nodes started no worker in "
                f"{_PROBE_TIMEOUT_SECONDS} s. "
                "Check them with `ray status`.",
                "cluster_unavailable",
            )

    def _submit_task(self, task: Callable[[], Any], **options: Any) -> Future[Any]:
        import ray

        # Ray's serialisation makes arrays read-only and precedes the version check, so send bytes.
        reference = self._remote_function.options(**options).remote(ray.cloudpickle.dumps(task))
        future: Future[Any] = Future()
        # A future keeps its callbacks, and Ray keeps a task's data while its reference lives.
        references = [reference]

        def release_reference(_: Future[Any]) -> None:
            reference = references.pop()
            if future.cancelled():
                future.set_running_or_notify_cancel()
                ray.cancel(reference, force=True)
            self._pending_futures.discard(future)

        self._pending_futures.add(future)
        future.add_done_callback(release_reference)
        reference.future().add_done_callback(partial(_resolve_future, future))
        return future


def _get_node_resources() -> dict[str, dict[str, float]]:
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _create_task_runner(version: str, code_digest: str) -> Callable[[bytes], bytes | str]:
    """Return a closure, which is pickled by value and so also runs on nodes without the package."""

    def run_task(task: bytes) -> bytes | str:
        import platform

        from ray import cloudpickle

        installed_package, node_digest = "no VideoLifter", None
        with suppress(ImportError):
            import videolifter

            installed_package = f"VideoLifter {videolifter.__version__} with different source code"
            from videolifter.support import digests

            node_digest = digests.digest_source_code()
        if node_digest != code_digest:
            return (
                f"The Ray node {platform.node()} has {installed_package}. Install the same code "
                f"on every node as on this machine (version {version}, source digest "
                f"{code_digest})."
            )
        try:
            return cloudpickle.dumps((pickle.loads(task)(), None))
        except Exception as error:
            if not isinstance(error, videolifter.VideoLifterError):
                error.add_note(f"On the Ray node {platform.node()}:\n{traceback.format_exc()}")
            return cloudpickle.dumps((None, error))

    return run_task


def _resolve_future(future: Future[Any], ray_future: Future[bytes | str]) -> None:
    try:
        outcome = ray_future.result()
        if isinstance(outcome, str):
            raise VideoLifterError(outcome, "version_mismatch")
        value, error = pickle.loads(outcome)
    except Exception as caught_error:
        value, error = None, _explain_ray_error(caught_error)
    with suppress(InvalidStateError):  # `future` was cancelled
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)


def _explain_ray_error(error: Exception) -> Exception:
    from ray import exceptions

    if isinstance(error, exceptions.OutOfMemoryError):
        return VideoLifterError(
            "The task's Ray node ran out of memory. Reduce the node's --num-cpus.", "out_of_memory"
        )
    if isinstance(error, exceptions.WorkerCrashedError | exceptions.NodeDiedError):
        return VideoLifterError(
            f"The task's Ray worker died in all {_MAX_RETRIES + 1} attempts.", "worker_failed"
        )
    if isinstance(error, exceptions.RayError):
        return VideoLifterError(f"Ray could not run the task: {error}", "worker_failed")
    return error


def _call_with_thread_limit(thread_count: int, task: Callable[[], Any]) -> Any:
    limit_threads(thread_count)
    return task()
