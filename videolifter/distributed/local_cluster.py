"""Runs a private Ray cluster until standard input closes, and then removes it.

    python -m videolifter.distributed.local_cluster CPUS...

It starts one node per CPU count, and prints the address. `ray.init()` is unsuitable: even with the
dashboard and usage statistics off, it starts a process that queries three clouds' metadata
services. Also, only a separate process can clean up after a driver that is killed.
"""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from videolifter.distributed.connection import LOOPBACK, patch_attributes

# Ray nests its sockets deeply, and a socket's path has at most 103 bytes.
_MAX_TEMPORARY_PATH_BYTES = 14


def main(cpu_counts: list[int]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    is_short_path = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMPORARY_PATH_BYTES
    with (
        tempfile.TemporaryDirectory(
            prefix="lifter-", dir=None if is_short_path else "/tmp"
        ) as directory,
        tempfile.TemporaryDirectory(prefix="videolifter-") as task_directory,
    ):
        os.environ.update(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this means "only loopback"
            RAY_USAGE_STATS_ENABLED="0",
            RAY_enable_metrics_collection="0",
            TMPDIR=task_directory,
        )
        os.environ.pop("RAY_REDIS_ADDRESS", None)
        try:
            # Ray makes its directory world-accessible, so it is nested in a private one.
            print(_start_nodes(cpu_counts, Path(directory, "ray")), flush=True)
            sys.stdin.read()
        finally:
            _kill_descendants()


def _start_nodes(cpu_counts: list[int], directory: Path) -> str:
    from ray._private import services
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ensure_token_if_auth_enabled()
    address = None
    with patch_attributes(services, start_api_server=lambda *_, **__: (None, None)):
        for cpu_count in cpu_counts:
            parameters = RayParams(
                gcs_address=address,
                node_ip_address=LOOPBACK,
                num_cpus=cpu_count or None,
                resources={"TPU": 0},  # TPU detection would query a metadata service
                temp_dir=str(directory),
                include_dashboard=False,
                include_log_monitor=False,
                no_monitor=True,
            )
            address = Node(parameters, head=address is None, shutdown_at_exit=False).gcs_address
    return str(address)


def _kill_descendants() -> None:
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), timeout=5)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
